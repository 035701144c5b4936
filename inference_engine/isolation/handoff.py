"""Runs a worker's short calls on the caller's own core, for as long as that saves time.

Left alone, the kernel wakes the worker on an idle core, and the caller's core has gone to sleep by
the time of the reply. So the worker is pinned to the caller's core, and the caller yields to it: a
caller that slept instead would be woken on another core. The caller's affinity is never changed.

It can also lose, as when the caller is on a LITTLE core, so it is held to a measured baseline.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import time

from inference_engine.isolation.channel import Message
from inference_engine.isolation.process import Process

#: Plain calls before each attempt. A runtime has started its threads by the first. The number
#: doubles after each attempt that loses or cannot be made.
_FEWEST_PLAIN, _MOST_PLAIN = 32, 4096
#: Plain calls that are timed for a baseline, and handed-off calls that one baseline serves.
_TIMED, _HANDOFFS = 7, 1000
#: Above this many seconds a call gains too little to risk a pin.
_LONGEST = 0.005

_current_cpu = ctypes.PyDLL(None).sched_getcpu
_yield = ctypes.CDLL(None).sched_yield  # `os.sched_yield` keeps the GIL on Python 3.11.


class Handoff:
    """It may be `enabled` only for a process that holds one runner."""

    def __init__(self, process: Process, enabled: bool) -> None:
        #: How many calls the runner should make by itself before it uses `exchange`. Below 0: all.
        self.plain_calls_left = _FEWEST_PLAIN if enabled else -1
        self._process, self._plain_calls = process, _FEWEST_PLAIN
        #: For each plain call that was timed, its seconds and how many tasks were running.
        self._samples: list[tuple[float, float]] = []
        self._handoffs_left = 0
        self._baseline = self._saved = 0.0
        self._cpu: int | None = None
        self._allowed: set[int] = set()

    def exchange(self, number: int, request: Message | None, seconds: float) -> Message | None:
        """`Process.exchange`. Only a call with the shapes of the one before is handed off."""
        if request is not None:
            self._stop_handing_off()
            return self._process.exchange(number, request, seconds)
        if not self._handoffs_left:
            return self._measure(number, seconds)
        start = time.perf_counter()
        if (cpu := _current_cpu()) != self._cpu:
            self._pin(cpu)
        reply = self._process.exchange(number, None, seconds, on_sent=_yield)
        self._saved += self._baseline - (time.perf_counter() - start)
        self._handoffs_left -= 1
        if self._saved < 0:
            self._stop_handing_off()
        elif not self._handoffs_left:
            self._pin(None)
            self._plain_calls = _FEWEST_PLAIN
        return reply

    def _measure(self, number: int, seconds: float) -> Message | None:
        """A plain call. One look at the load would often catch a task that runs for an instant."""
        running, start = _running(), time.perf_counter()
        reply = self._process.exchange(number, None, seconds)
        self._samples.append((time.perf_counter() - start, running))
        if len(self._samples) == _TIMED:
            columns, self._samples = zip(*self._samples, strict=True), []
            self._baseline, running = (sorted(each)[_TIMED // 2] for each in columns)
            idle_core = running < (os.cpu_count() or 1)  # A busy pool leaves none.
            if self._baseline < _LONGEST and idle_core and self._has_one_thread():
                # The worker's move makes the first call slow.
                self._handoffs_left, self._saved = _HANDOFFS, self._baseline + 2e-4
            else:
                self._stop_handing_off()
        return reply

    def _has_one_thread(self) -> bool:
        try:
            return len(self._threads()) == 1
        except OSError:
            return False

    def _stop_handing_off(self) -> None:
        self._pin(None)
        self._handoffs_left, self._samples = 0, []
        self.plain_calls_left = self._plain_calls = min(2 * self._plain_calls, _MOST_PLAIN)

    def _pin(self, cpu: int | None) -> None:
        """Confine the worker to one of the CPUs that it is allowed. None frees it."""
        pinned, self._cpu = self._cpu, cpu
        if pinned is None and cpu is None:
            return
        with contextlib.suppress(OSError):
            if (mask := os.sched_getaffinity(self._process.pid)) != {pinned}:
                self._allowed = mask  # Not our doing, so it is the worker's own.
            wanted = {cpu} if cpu is not None and cpu in self._allowed else self._allowed
            os.sched_setaffinity(self._process.pid, wanted)
            for thread in self._threads() if cpu is None else ():
                if os.sched_getaffinity(thread) != self._allowed:  # It has inherited a pin.
                    os.sched_setaffinity(thread, self._allowed)

    def _threads(self) -> list[int]:
        return list(map(int, os.listdir(f"/proc/{self._process.pid}/task")))


def _running() -> float:
    """How many tasks want a core at this instant, the caller among them."""
    try:
        with open("/proc/loadavg", "rb", buffering=0) as file:
            return int(file.read().split()[3].partition(b"/")[0])
    except (OSError, ValueError, IndexError):
        return math.inf
