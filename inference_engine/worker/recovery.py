"""When a worker that has failed may start again, and the events that tell of it."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from inference_engine.errors import InferenceEngineError, RouteGivenUpError

#: The pause before the second restart in a row. It doubles up to the longest.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_KEPT = 1024


class Recovery:
    """Counts the failures since the last good run. None for either setting means never."""

    def __init__(self, label: str, give_up_after: int | None, retry_after: float | None) -> None:
        self.reporter: Callable[[str, str], object] | None = None
        self.failures: list[str] = []
        self._label = label
        self._give_up_after = give_up_after or math.inf
        self._retry_after = math.inf if retry_after is None else retry_after
        self._failed_at = 0.0
        self._given_up = self._refused = False

    def report(self, event: str, cause: str) -> None:
        if self.reporter is not None:
            self.reporter(event, cause)

    def failed(self, error: InferenceEngineError) -> None:
        self.failures = [*self.failures[1 - _KEPT :], error.reason.partition("\n")[0]]
        self._failed_at, self._refused = time.monotonic(), False
        if len(self.failures) >= self._give_up_after and not self._given_up:
            self._given_up = True
            self.report("give-up", f"{self._count()}. The last: {self.failures[-1]}")

    def succeeded(self) -> None:
        if self._given_up:
            self.report("return", f"{self._label} works again, after {self._count()}.")
        self.failures, self._given_up = [], False

    def check(self) -> None:
        """Refuse a route that is given up, until it is due for one more try.

        It refuses at least once, or an app that calls seldom would never reach its fallback.
        """
        if len(self.failures) < self._give_up_after:
            return
        left = self._failed_at + self._retry_after - time.monotonic()
        if left <= 0 and self._refused:
            return
        self._refused = True
        way_out = (
            "Load the model again to retry it, or declare a fallback."
            if left == math.inf
            else f"It is tried again in {max(math.ceil(left), 0)} s (`retry after`)."
        )
        history = (f"\n  {n}. {text}" for n, text in enumerate(self.failures, 1))
        raise RouteGivenUpError(
            f"{self._label} was given up after {self._count()}. {way_out}{''.join(history)}",
            code="retry-due" if left <= 0 else None,
        )

    def restart_at(self) -> float:
        """The `time.monotonic()` before which no restart is made. The first comes at once."""
        if not 2 <= len(self.failures) < self._give_up_after:
            return 0.0
        return self._failed_at + min(_FIRST_PAUSE * 2.0 ** (len(self.failures) - 2), _LONGEST_PAUSE)

    def _count(self) -> str:
        count = len(self.failures)
        return f"{count} failures in a row" if count > 1 else "1 failure"
