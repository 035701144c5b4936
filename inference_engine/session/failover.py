"""Which of a request's candidates serves: at load, after a give-up, and once that route is back."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from inference_engine import contract
from inference_engine._util.log import warn
from inference_engine.errors import (
    ConfigError,
    InferenceEngineError,
    InferenceError,
    ModelError,
    RouteGivenUpError,
)
from inference_engine.isolation.health import DISAGREEMENT, RETRY_DUE, Health
from inference_engine.models.source import Package, models_of
from inference_engine.routing.route import Route, with_reasons
from inference_engine.routing.router import Candidate
from inference_engine.runner import Model, Runner
from inference_engine.session.faults import Faults
from inference_engine.tensors import Array, Signature, TensorSpec

if TYPE_CHECKING:
    from inference_engine.verification.samples import Samples

Failures = list[tuple[str, InferenceEngineError]]
_Result = TypeVar("_Result")


class Opened(NamedTuple):
    """A route, loaded. `rank` is its place among the request's candidates."""

    runner: Runner
    route: Route
    form: Model | Package
    samples: Callable[[], Samples]
    rank: int = 0


def explained(failures: Failures, candidate: Candidate) -> list[str]:
    """Why the candidates before this one do not serve."""
    reasons = [f"{label} cannot serve: {error}" for label, error in failures]
    return reasons and [*reasons, f"{candidate.allowed_by}, so it falls back to {candidate.label}."]


def combined(
    failures: Failures, kind: type[InferenceEngineError] | None = None
) -> InferenceEngineError:
    """One error for all of these, by default of the class of the first."""
    first = failures[0][1]
    kind = kind or type(first)
    if len(failures) == 1:
        return kind(first.reason, **first.fields())
    lines = [line for label, error in failures for line in f"- {label}: {error}".split("\n")]
    transient = any(error.transient for _, error in failures)
    return kind("No route can serve this request:", details=lines, transient=transient)


class FailoverRunner(Runner):
    """Runs on the best candidate that works. `open` loads one.

    Its tensors are those of the route that serves, under the names that the first one had. With
    float_io, it takes and gives the real values that they stand for.
    """

    def __init__(
        self,
        name: str,
        candidates: Iterable[Candidate],
        open: Callable[[Candidate], Opened],
        faults: Faults,
    ) -> None:
        self.faults = faults
        #: Whether a call is loading a fallback. That can take minutes, and cannot be ended.
        self.is_moving = False
        self._name, self._open = name, open
        # All are routed now, so that a fallback's faulty settings show at load.
        self._candidates = list(_distinct(candidates))
        self._health = list(map(_health_of, self._candidates))
        self._retry: _Retry | None = None
        self._closed = False
        self._observer: Callable[[str, float, float], object] | None = None
        #: The tensors that the app was told of.
        self._promised: Signature | None = None
        self._serve(self._next(None))

    def run(self, inputs: Sequence[Array], out: Sequence[Array] | None = None) -> list[Array]:
        try:
            if self._direct is not None:
                return self._direct(inputs, out)
            return self._run_after_move(inputs, out)
        except RouteGivenUpError as error:
            self._move_on(error)
        return self.run(inputs, out)

    def run_entry(self, name: str, inputs: Sequence[Array]) -> list[Array]:
        return self._failing_over(lambda: self._serving.runner.run_entry(name, inputs))

    def ready(self) -> None:
        self._failing_over(lambda: self._serving.runner.ready())

    def reset(self) -> None:
        self._serving.runner.reset()

    def interrupt(self) -> None:
        self._closed = True
        self._serving.runner.interrupt()

    def close(self) -> None:
        self._closed = True
        self._abandon_retry()
        self._serving.runner.close()

    @property
    def serving(self) -> Opened:
        return self._serving

    @property
    def route(self) -> Route:
        current = self._serving.runner.info.get("route")  # The service may move a model by itself.
        return current if isinstance(current, Route) else self._serving.route

    @property
    def pids(self) -> tuple[int, ...]:  # type: ignore[override]
        return self._serving.runner.pids

    @property
    def observer(self) -> Callable[[str, float, float], object] | None:
        return self._observer

    @observer.setter
    def observer(self, observer: Callable[[str, float, float], object] | None) -> None:
        self._observer = self._serving.runner.observer = observer

    def _failing_over(self, call: Callable[[], _Result]) -> _Result:
        while True:
            try:
                return call()
            except RouteGivenUpError as error:
                self._move_on(error)

    def _serve(self, opened: Opened) -> None:
        runner, first = opened.runner, self._promised is None
        if self._promised is None:
            self._promised = Signature(inputs=tuple(runner.inputs), outputs=tuple(runner.outputs))
        runner.observer, runner.reporter = self._observer, partial(self.faults.report, opened.route)
        self._health[opened.rank].succeeded()
        self.inputs = _named(runner.inputs, self._promised.inputs)
        self.outputs = _named(runner.outputs, self._promised.outputs)
        self.stateful = runner.stateful
        # Its state would be lost, so a stateful model stays where it is.
        may_return = not runner.stateful and self._retry_at(opened.rank) < math.inf
        direct = first and not may_return
        self.takes_any_layout = direct and runner.takes_any_layout and not _is_float_io(opened)
        self._serving, self._direct = opened, _caller(opened) if direct else None

    def _run_after_move(self, inputs: Sequence[Array], out: Sequence[Array] | None) -> list[Array]:
        """The inputs were checked for another route. This one may have a better one to go to."""
        if self._retry is not None and self._retry.done:
            self._come_back(self._retry)
        serving = self._serving
        inputs = contract.check_inputs(inputs, _taken_by(serving))
        due = self._retry_at(serving.rank) <= time.monotonic()
        if due and self._retry is None and not self.stateful:
            copies = [array.copy() for array in inputs]
            self._retry = _Retry(partial(self._try_better, serving.rank, copies))
        return _caller(serving)(inputs, out)

    def _retry_at(self, rank: int) -> float:
        """When a route that is better than this one may be tried again."""
        return min((health.retry_at for health in self._health[:rank]), default=math.inf)

    def _move_on(self, cause: RouteGivenUpError) -> None:
        """Leave a route that keeps failing for its declared fallback, or raise its history."""
        given_up = self._serving
        try:
            self.is_moving = True
            if not self._closed:
                self._abandon_retry()
                self._health[given_up.rank].failed(cause, for_good=cause.code == DISAGREEMENT)
                self._serve(self._next(given_up.rank))
                given_up.runner.close()
        except InferenceEngineError:
            if cause.code != RETRY_DUE:
                raise
        finally:
            self.is_moving = False
        if self._closed:
            raise InferenceError("The session was closed.")

    def _next(self, leaving: int | None) -> Opened:
        """The best route that works, other than the one of this rank."""
        original, loading = None, leaving is None
        for rank, candidate in enumerate(self._candidates):
            health = self._health[rank]
            if rank == leaving or health.retry_at > time.monotonic():
                continue
            try:
                opened = self._load(rank)
            except InferenceEngineError as error:
                if isinstance(error, ConfigError) and loading:
                    raise
                health.failed(error, for_good=loading and not error.transient)
                original = error.__cause__
                continue
            for warning in candidate.warnings:
                warn(f"{self._name}: {warning}")
            if history := explained(self._failures(rank), candidate):
                warn(f"{self._name}: {' '.join(history)}")
            return opened
        kind = None if loading else RouteGivenUpError
        raise combined(self._failures(len(self._candidates)), kind) from original

    def _try_better(self, than: int, inputs: Sequence[Array]) -> Opened | None:
        """A better route that is due, if it loads and runs these inputs. A thread calls this."""
        for rank, health in enumerate(self._health[:than]):
            if health.retry_at <= time.monotonic():
                try:
                    return self._load(rank, inputs)
                except InferenceEngineError as error:
                    health.failed(error)
        return None

    def _come_back(self, retry: _Retry) -> None:
        self._retry = None
        if opened := retry.take():
            fallback, label = self._serving.runner, self.route.label
            self._serve(opened)
            cause = f"It works again, and takes over from {label}."
            self.faults.report(opened.route, "return", cause)
            if not _in_background(fallback.close):
                fallback.close()

    def _abandon_retry(self) -> None:
        retry, self._retry = self._retry, None
        if retry is not None:
            retry.abandon()

    def _failures(self, before: int) -> Failures:
        pairs = zip(self._candidates[:before], self._health, strict=False)
        return [(each.label, health.failures[-1]) for each, health in pairs if health.failures]

    def _load(self, rank: int, trial_inputs: Sequence[Array] | None = None) -> Opened:
        candidate, opened = self._candidates[rank], None
        try:
            opened = self._open(candidate)
            self._check_takes_over(opened)
            if trial_inputs is not None:
                try_out(opened, trial_inputs)
        except BaseException as error:
            if opened is not None:
                opened.runner.close()
            if isinstance(candidate.outcome, Route):
                self.faults.failed(candidate.outcome, error)
            raise
        route = with_reasons(opened.route, explained(self._failures(rank), candidate))
        return opened._replace(route=route, rank=rank)

    def _check_takes_over(self, opened: Opened) -> None:
        """A descriptor's files may differ, and the app's arrays must go on meaning the same."""
        if self._promised is not None:
            runner = opened.runner
            tensors = Signature(inputs=tuple(runner.inputs), outputs=tuple(runner.outputs))
            if change := contract.changed_meaning(self._promised, tensors, _is_float_io(opened)):
                raise ModelError(f"It cannot take over a running session, because {change}.")


def try_out(opened: Opened, inputs: Sequence[Array] | None = None) -> InferenceEngineError | None:
    """The smoke test: on the inputs of an app's call, else on the model's samples if it has any."""
    from inference_engine.verification.smoke import smoke_test, try_samples
    from inference_engine.verification.tolerance import tolerance_for

    if inputs is not None:
        inputs = contract.check_inputs(inputs, _taken_by(opened))
        if _is_float_io(opened):
            inputs = list(map(contract.quantize, inputs, opened.runner.inputs))
    try:
        if inputs is not None or (samples := opened.samples()).path is None:
            return smoke_test(opened.runner, inputs)
        try_samples(opened.runner, samples, tolerance_for(models_of(opened.form), opened.route))
    except InferenceEngineError:
        raise
    except Exception as error:
        raise InferenceError(f"Its trial run failed: {type(error).__name__}: {error}") from error
    return None


class _Retry:
    """One attempt on a thread, so that no call waits. It frees a route that nobody takes."""

    def __init__(self, attempt: Callable[[], Opened | None]) -> None:
        self.done = self._unwanted = False
        self._found: deque[Opened] = deque()
        if not _in_background(partial(self._make, attempt)):
            self.done = True

    def take(self) -> Opened | None:
        with contextlib.suppress(IndexError):
            return self._found.pop()
        return None

    def abandon(self) -> None:
        self._unwanted = True
        if opened := self.take():
            opened.runner.close()

    def _make(self, attempt: Callable[[], Opened | None]) -> None:
        try:
            if opened := attempt():
                self._found.append(opened)
            if self._unwanted:
                self.abandon()
        finally:
            self.done = True


def _in_background(work: Callable[[], object]) -> bool:
    """Whether a thread could be started for it."""
    try:
        threading.Thread(target=work, name="inference-engine-recovery", daemon=True).start()
    except RuntimeError:
        return False
    return True


def _is_float_io(opened: Opened) -> bool:
    return bool(opened.route.options["float_io"])


def _taken_by(opened: Opened) -> Sequence[TensorSpec]:
    specs = opened.runner.inputs
    return list(map(contract.as_float, specs)) if _is_float_io(opened) else specs


def _caller(opened: Opened) -> Callable[..., list[Array]]:
    runner = opened.runner
    if _is_float_io(opened):
        return contract.with_float_io(runner.run, runner.inputs, runner.outputs)
    return runner.run


def _named(specs: Sequence[TensorSpec], like: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
    pairs = zip(specs, like, strict=True)
    return tuple(s if s.name == other.name else replace(s, name=other.name) for s, other in pairs)


def _health_of(candidate: Candidate) -> Health:
    route = candidate.outcome
    retry_after = route.options["retry_after"] if isinstance(route, Route) else None
    return Health(candidate.label, 1, retry_after)


def _distinct(candidates: Iterable[Candidate]) -> Iterator[Candidate]:
    """Skips a fallback that would do exactly what an earlier candidate did."""
    seen: list[object] = []
    for candidate in candidates:
        identity: object = candidate.label
        if isinstance(route := candidate.outcome, Route):
            identity = route.runtime, route.device, {**route.options, "fallback": ()}
        if identity not in seen:
            seen.append(identity)
            yield candidate
