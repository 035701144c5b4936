"""One input on its way through a pool, and how its outcome reaches whoever waits for it."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from threading import Lock
from typing import Any

from inference_engine.session.session import Session

Work = Callable[[Session, Any], Any]


class Job:
    """For one waiter, at a fraction of a Future's cost. An outcome is a result or an exception."""

    outcome: Any = None
    done = False
    unwanted = False
    #: How often a member has given it back.
    returns = 0

    def __init__(self, work: Work, item: Any) -> None:
        self.work, self.item = work, item
        self._pending = Lock()
        self._pending.acquire()

    def start(self) -> bool:
        """Whether it is still to be done."""
        return not self.unwanted

    def finish(self, outcome: Any) -> None:
        if not self.done:
            self.outcome, self.item, self.done = outcome, None, True
            self._pending.release()

    def drop(self, error: Exception) -> None:
        """It is in the queue, and will never be taken."""
        self.finish(error)

    def orphan(self, error: Exception) -> None:
        """This process is a fork, without the thread that would have finished it."""
        self.finish(error)

    def wait(self, seconds: float = -1) -> None:
        if not self.done:
            self._pending.acquire(timeout=seconds)


class FutureJob(Job):
    def __init__(self, work: Work, item: Any) -> None:
        self.work, self.item = work, item
        self.future: Future[Any] = Future()

    def start(self) -> bool:
        return self.returns > 0 or self.future.set_running_or_notify_cancel()

    def finish(self, outcome: Any) -> None:
        try:
            if isinstance(outcome, Exception):
                self.future.set_exception(outcome)
            else:
                self.future.set_result(outcome)
        except InvalidStateError:  # A close has stopped waiting for this run.
            pass

    def drop(self, error: Exception) -> None:
        self.future.cancel()
        if self.start():  # It is this that wakes `concurrent.futures.wait`.
            self.finish(error)

    def orphan(self, error: Exception) -> None:
        # Anew, as its lock may be held by a lost thread and its callbacks are the parent's.
        Future.__init__(self.future)
        self.finish(error)
