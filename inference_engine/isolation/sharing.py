"""Several workers in one process, for a device that admits only one.

Each keeps its own timeouts, failures and reporter. A fault counts against the worker that was
calling; the others only load again at their next call.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from inference_engine.isolation.process import Process
from inference_engine.isolation.proxy import Hosting, WorkerRunner
from inference_engine.isolation.supervisor import Worker
from inference_engine.runner import RunnerSpec


class SharedProcess:
    """What its workers have in common. Each of them may be on a thread of its own."""

    def __init__(self) -> None:
        self.process: Process | None = None
        self.previous: Process | None = None
        self.numbers = itertools.count()
        self.workers: set[object] = set()
        self.turn = threading.RLock()
        #: Whose turn it is. It changes only under `handover`.
        self.caller: Worker | None = None
        self.handover = threading.Lock()


class SharingWorker(Worker):
    """Whichever starts the process gives it its interpreter, environment and name."""

    def __init__(self, label: str, shared: SharedProcess, **settings: Any) -> None:
        self._shared, self._runners = shared, list[WorkerRunner]()
        super().__init__(label, **settings)
        self._numbers, self._process_owner, self.may_hand_off = shared.numbers, shared, False

    @property
    def process(self) -> Process | None:
        return self._shared.process

    @process.setter
    def process(self, process: Process | None) -> None:
        self._shared.previous = self._shared.process or self._shared.previous
        self._shared.process = process

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        shared = self._shared
        with shared.turn:
            with shared.handover:
                before, shared.caller = shared.caller, self
            try:
                yield
            finally:
                with shared.handover:
                    shared.caller = before

    def interrupt(self) -> None:
        with self._shared.handover:
            self._closed = True
            if self._shared.caller is self:
                super().interrupt()

    def close(self) -> None:
        with self.turn():
            self._closed = True
            self._shared.workers.discard(self)
            if not self._shared.workers:
                self.discard()
            while self._runners:
                self._runners.pop().unload()

    def _runner(self, what: RunnerSpec | Hosting, owner: bool) -> WorkerRunner:
        with self.turn():
            self._shared.workers.add(self)
            self._runners.append(_SharingRunner(self, next(self._numbers), what, owner))
            return self._runners[-1]

    def _start(self) -> Process:
        if self._shared.previous is not None:
            self._shared.previous.wait_until_gone(self.load_timeout)
        return super()._start()


def _in_turn(method: Callable[..., Any], *, loads: bool = False) -> Any:
    @functools.wraps(method)
    def call(self: _SharingRunner, *arguments: Any, **keywords: Any) -> Any:
        if loads and not self._live_link():
            self.worker.back_off()  # Before its turn, or all the others would wait too.
        with self.worker.turn():
            return method(self, *arguments, **keywords)

    return call


class _SharingRunner(WorkerRunner):
    worker: SharingWorker

    run = _in_turn(WorkerRunner.run, loads=True)
    ready = _in_turn(WorkerRunner.ready, loads=True)
    reset = _in_turn(WorkerRunner.reset)
    unload = _in_turn(WorkerRunner.unload)
