"""Time and memory of a session's bind, load and runs, and of each segment of its plan."""

from __future__ import annotations

import collections
import contextlib
import json
import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from inference_engine.errors import InferenceEngineError, printable

if TYPE_CHECKING:
    from inference_engine.routing.route import Route
    from inference_engine.runner import Runner
    from inference_engine.session.failover import FailoverRunner
    from inference_engine.tensors import Array

#: The trace keeps this many of the latest events. The statistics cover all of them.
TRACE_EVENTS = 10_000
_BUCKETS_PER_DOUBLING = 32
_SAMPLING_INTERVAL = 0.1


def memory_kib(pids: Iterable[int], field: str = "VmRSS") -> int:
    """The sum of one field of these processes' status: VmRSS is resident now, VmHWM its peak."""
    total = 0
    for pid in pids:
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/status", "rb") as file:
            total += int(file.read().partition(f"{field}:".encode())[2].split()[0])
    return total


class _Step:
    """One kind of step, in bounded memory. Percentiles come from a histogram, to about 1%."""

    def __init__(self) -> None:
        self.count, self.total, self.least, self.most = 0, 0.0, math.inf, 0.0
        self.buckets: collections.Counter[int] = collections.Counter()
        self.memory: dict[str, int] = {}

    def add(self, seconds: float) -> None:
        self.count += 1
        self.total += seconds
        self.least, self.most = min(self.least, seconds), max(self.most, seconds)
        self.buckets[round(math.log2(seconds + 1e-12) * _BUCKETS_PER_DOUBLING)] += 1

    def percentile(self, share: float) -> float:
        seen = 0
        for bucket in sorted(self.buckets):
            if (seen := seen + self.buckets[bucket]) >= share * self.count:
                break
        return min(max(2.0 ** (bucket / _BUCKETS_PER_DOUBLING), self.least), self.most)

    def to_dict(self) -> dict[str, Any]:
        times = {"total": self.total, "mean": self.total / self.count, "min": self.least}
        times |= {"p50": self.percentile(0.5), "p99": self.percentile(0.99), "max": self.most}
        return {
            "count": self.count,
            **{f"{k}_ms": 1e3 * v for k, v in times.items()},
            **self.memory,
        }


class Profiler:
    """Pass it as `load(..., profiler=…)`, or set `session.profiler` to profile runs from then on.

    A session without one has no profiling code in its path.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._origin = time.perf_counter()
        self._steps: dict[str, _Step] = collections.defaultdict(_Step)
        self._phases: collections.deque[tuple[str, float, float, int]] = collections.deque(
            maxlen=100
        )
        self._events = collections.deque[tuple[str, float, float, int]](maxlen=TRACE_EVENTS)
        self._model = ""
        self._route: Route | None = None
        self._next_sample = 0.0

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Measure a step that happens once, such as bind or load."""
        before, start = memory_kib([os.getpid()]), time.perf_counter()
        try:
            yield
        finally:
            end, after = time.perf_counter(), memory_kib([os.getpid()])
            with self._lock:
                self._steps[name].add(end - start)
                self._phases.append((name, start, end, threading.get_native_id()))
                memory = self._steps[name].memory
                memory["app_kib"] = after
                memory["app_growth_kib"] = memory.get("app_growth_kib", 0) + after - before

    def record(self, name: str, start: float, end: float) -> None:
        """Count one step, between two values of `time.perf_counter()`."""
        with self._lock:
            self._steps[name].add(end - start)
            self._events.append((name, start, end, threading.get_native_id()))

    def watch(
        self, run: Callable[..., list[Array]], runner: FailoverRunner, model: str
    ) -> Callable[..., list[Array]]:
        """A session calls this for the function that it then runs in place of `run`."""
        with self._lock:
            self._model, self._route = model, runner.route
            if "load" in self._steps:
                self._steps["load"].memory.setdefault("workers_kib", memory_kib(runner.pids))

        def measured(*arguments: Any) -> list[Array]:
            start, step = time.perf_counter(), "failed run"
            try:
                outputs, step = run(*arguments), "run"
                return outputs
            finally:
                end = time.perf_counter()
                self.record(step, start, end)
                self._route = runner.route
                if step == "run" and end > self._next_sample:
                    self._next_sample = end + _SAMPLING_INTERVAL
                    self._sample(runner)

        return measured

    def to_dict(self) -> dict[str, Any]:
        """The model, the route, and each step's times in ms and resident memory in KiB."""
        with self._lock:
            steps = {name: step.to_dict() for name, step in self._steps.items()}
        if (route := self._route) is None:
            return {"steps": steps}
        subject = {"model": self._model, "route": route.to_dict(), "summary": str(route)}
        return subject | {"steps": steps}

    def markdown(self) -> str:
        report = self.to_dict()
        times = ("mean", "min", "p50", "p99", "max")
        steps = report["steps"].items()
        subject = [[report.get("model", "none loaded"), report.get("summary", "")]]
        latency = [[k, v["count"], *(f"{v[t + '_ms']:.3f}" for t in times)] for k, v in steps]
        memory = [
            [k, *(v.get(column, "") for column in ("app_kib", "app_growth_kib", "workers_kib"))]
            for k, v in steps
            if "app_kib" in v
        ]
        tables = [
            _table(["model", "route"], subject),
            _table(["step", "count", *(f"{name} (ms)" for name in times)], latency),
            _table(["step", "app (KiB)", "app's growth (KiB)", "workers (KiB)"], memory),
        ]
        return "\n".join(tables)

    def trace(self) -> dict[str, Any]:
        """The latest events in Chrome's trace format, which Perfetto opens."""
        with self._lock:
            spans = sorted([*self._phases, *self._events], key=lambda span: span[1])
        events = [
            {"name": name, "cat": "inference", "ph": "X", "pid": os.getpid(), "tid": thread}
            | {"ts": 1e6 * (start - self._origin), "dur": 1e6 * (end - start)}
            for name, start, end, thread in spans
        ]
        return {"traceEvents": events, "displayTimeUnit": "ms"}

    def save(self, path: str | os.PathLike[str], format: str | None = None) -> None:
        """Write `markdown`, `json` or `trace`. By default, JSON for a .json path, else Markdown."""
        writers: dict[str, Callable[[], str]] = {
            "markdown": self.markdown,
            "json": lambda: json.dumps(self.to_dict(), indent=2) + "\n",
            "trace": lambda: json.dumps(self.trace()) + "\n",
        }
        format = format or ("json" if os.fspath(path).lower().endswith(".json") else "markdown")
        if format not in writers:
            raise InferenceEngineError(f'"{format}" is not a format. Use markdown, json or trace.')
        text = writers[format]()
        try:
            with open(path, "w", encoding="utf-8", errors="backslashreplace") as file:
                file.write(text)
        except OSError as error:
            raise InferenceEngineError(f"{path} cannot be written: {error.strerror}.") from None

    def _sample(self, runner: Runner) -> None:
        now = {"app_kib": memory_kib([os.getpid()]), "workers_kib": memory_kib(runner.pids)}
        with self._lock:
            memory = self._steps["run"].memory
            memory |= {key: max(value, memory.get(key, 0)) for key, value in now.items()}


def _table(header: list[str], rows: list[list[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    cells = ([printable(str(cell)).replace("|", "\\|") for cell in line] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)
