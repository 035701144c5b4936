"""Brings a session back from its fallback, on a thread of its own so that no call waits."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Protocol

from inference_engine.errors import InferenceEngineError

if TYPE_CHECKING:
    from inference_engine.dispatch.route import Route
    from inference_engine.models.source import Package
    from inference_engine.runner import Model, Runner
    from inference_engine.session.faults import Faults


class Opened(NamedTuple):
    """A route, loaded. `rank` is its place among the request's candidates."""

    runner: Runner
    route: Route
    form: Model | Package
    rank: int = 0


class Successor(Protocol):
    """Where a session gets its other routes. `dispatch.failover.Failover` says what these do."""

    faults: Faults

    @property
    def due(self) -> float: ...

    def next(self, cause: InferenceEngineError) -> Opened: ...

    def retry(self, trial: Callable[[Opened], object]) -> Opened | None: ...

    def serve(self, opened: Opened) -> None: ...


class Retry:
    """One attempt. It does not hold the session, and frees what it loaded if nobody takes that."""

    def __init__(self, successor: Successor, trial: Callable[[Opened], object]) -> None:
        self.done = self._unwanted = False
        self._found: deque[Opened] = deque()
        if not in_background(lambda: self._attempt(successor, trial)):
            self.done = True

    def take(self) -> Opened | None:
        with contextlib.suppress(IndexError):
            return self._found.pop()
        return None

    def abandon(self) -> None:
        self._unwanted = True
        if opened := self.take():
            opened.runner.close()

    def _attempt(self, successor: Successor, trial: Callable[[Opened], object]) -> None:
        try:
            if opened := successor.retry(trial):
                self._found.append(opened)
            if self._unwanted:
                self.abandon()
        finally:
            self.done = True


def in_background(work: Callable[[], object]) -> bool:
    """Whether a thread could be started for it."""
    try:
        threading.Thread(target=work, name="inference-engine-recovery", daemon=True).start()
    except RuntimeError:
        return False
    return True
