"""The one policy for whatever keeps failing: when to back off, to give up, and to come back."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from inference_engine.errors import InferenceEngineError, RouteGivenUpError

#: The pause after the second failure in a row. It doubles up to the longest.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_KEPT = 1024
#: The `code` of a refusal that only offers the fallback its turn: the route itself is due again.
RETRY_DUE = "retry-due"
#: The `code` of the refusal of a route that gave wrong answers, and so would give them again.
DISAGREEMENT = "disagreement"


class Health:
    """Counts the failures since the last success. None for either setting means never."""

    def __init__(self, label: str, give_up_after: int | None, retry_after: float | None) -> None:
        #: It is called with "give-up" or "return", and the cause.
        self.reporter: Callable[[str, str], object] | None = None
        #: Copies, since a traceback would keep a half-loaded runtime alive.
        self.failures: list[InferenceEngineError] = []
        self.given_up = False
        self._label = label
        self._give_up_after = give_up_after or math.inf
        self._retry_after = math.inf if retry_after is None else retry_after
        self._failed_at = 0.0
        self._for_good = self._refused = False

    def report(self, event: str, cause: str) -> None:
        if self.reporter is not None:
            self.reporter(event, cause)

    def failed(self, error: InferenceEngineError, *, for_good: bool = False) -> None:
        self.failures = [*self.failures[1 - _KEPT :], error.reworded(error.reason)]
        self._failed_at, self._for_good, self._refused = time.monotonic(), for_good, False
        if len(self.failures) >= self._give_up_after and not self.given_up:
            self.given_up = True
            self.report("give-up", f"{self._count()}. The last: {error.reason}")

    def succeeded(self) -> None:
        if self.given_up:
            self.report("return", f"{self._label} works again, after {self._count()}.")
        self.failures, self.given_up = [], False

    @property
    def retry_at(self) -> float:
        """The `time.monotonic()` from which it may be tried. 0 unless it is given up."""
        if not self.given_up:
            return 0.0
        return math.inf if self._for_good else self._failed_at + self._retry_after

    @property
    def back_off_until(self) -> float:
        """The end of the short pause that follows each failure in a row but the first."""
        if len(self.failures) < 2:
            return 0.0
        doublings = min(len(self.failures) - 2, 16)
        return self._failed_at + min(_FIRST_PAUSE * 2.0**doublings, _LONGEST_PAUSE)

    def check(self) -> None:
        """Refuse a route that is given up, until it is due for one more try.

        It refuses at least once, or an app that calls seldom would never reach its fallback.
        """
        if not self.given_up:
            return
        due = self.retry_at <= time.monotonic()
        if not (due and self._refused):
            self._refused = True
            raise self.refusal(code=RETRY_DUE if due else None)

    def refusal(self, code: str | None = None) -> RouteGivenUpError:
        left = self.retry_at - time.monotonic()
        if left == math.inf:
            advice = "Load the model again to retry it, or declare a fallback."
        else:
            advice = f"It is tried again in {max(math.ceil(left), 0)} s (`retry after`)."
        return RouteGivenUpError(
            f"{self._label} was given up after {self._count()}.",
            advice=advice,
            details=[f"{n}. {error.reason}" for n, error in enumerate(self.failures, 1)],
            code=code,
            transient=self.failures[-1].transient,
        )

    def _count(self) -> str:
        count = len(self.failures)
        return f"{count} failures in a row" if count > 1 else "1 failure"
