"""Counts what happens to a session, and logs each fault once."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable
from logging import ERROR, INFO, WARNING
from typing import TYPE_CHECKING, NamedTuple

from inference_engine._util.log import logger
from inference_engine.errors import (
    BackendCrashError,
    InferenceTimeoutError,
    RouteGivenUpError,
    printable,
)

if TYPE_CHECKING:
    from inference_engine.routing.route import Route

#: Of one event of one model, this many are logged at once, and then one in each interval.
BURST, INTERVAL = 10, 10.0
_COUNTED = {
    "crash": "crashes",
    "timeout": "timeouts",
    "restart": "restarts",
    "spot check": "spot_checks",
    "disagreement": "disagreements",
    "batch": "batches",
}


class Stats(NamedTuple):
    """Counts since the load. A call is either one of the `runs` or one of the `errors`."""

    runs: int = 0
    errors: int = 0
    crashes: int = 0
    timeouts: int = 0
    restarts: int = 0
    spot_checks: int = 0
    disagreements: int = 0
    #: The runs that served more than one call.
    batches: int = 0

    def to_dict(self) -> dict[str, int]:
        return self._asdict()


def total(stats: Iterable[Stats]) -> Stats:
    return Stats(*map(sum, zip(*stats, strict=True)))


def event_of(error: BaseException) -> str | None:
    """The event that an error stands for, if it is a crash or a timeout."""
    if isinstance(error, InferenceTimeoutError):
        return "timeout"
    crashed = isinstance(error, BackendCrashError) and not isinstance(error, RouteGivenUpError)
    return "crash" if crashed else None


class FaultLog:
    """All the sessions of one Loader share one, so that a pool's storm is limited as a whole."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        #: By model and event: how many may be logged now, since when, and how many were left out.
        self._allowances: dict[tuple[str, str], tuple[float, float, int]] = {}

    def write(self, event: str, model: str, route: Route, cause: str, level: int) -> None:
        now = time.monotonic()
        with self._lock:
            allowed, since, left_out = self._allowances.get((model, event), (BURST, now, 0))
            allowed = min(BURST, allowed + (now - since) / INTERVAL)
            if allowed < 1:
                self._allowances[model, event] = allowed, now, left_out + 1
                return
            self._allowances[model, event] = allowed - 1, now, 0
        # One line, so that what a runtime printed cannot pass for another record.
        text = f"{model} on {route.label}: {event}: {' '.join(cause.split())}"
        if left_out:
            text += f" ({left_out} more like this were not logged.)"
        elif allowed < 2:
            text += f" (Further ones are logged once in {INTERVAL:g} s.)"
        fields = {"event": event, "model": model, "route": str(route), "cause": cause}
        logger.log(level, "%s", printable(text), extra={**fields, "suppressed": left_out})


class Faults:
    """One session's. Its runner holds this and not the session, which must stay collectable."""

    def __init__(self, model: str, log: FaultLog) -> None:
        self.counts = dict.fromkeys(_COUNTED.values(), 0)
        self._model, self._log = model, log
        #: A fault that the runner has reported, and whose error may be on its way to the caller.
        self._told: str | None = None
        self._faulted = False

    def report(self, route: Route, event: str, cause: str) -> None:
        if event in _COUNTED:
            self.counts[_COUNTED[event]] += 1
        if event in ("crash", "timeout", "restart"):
            self._told = event
        level = ERROR if event == "give-up" else WARNING
        if event in ("crash", "timeout"):
            self._faulted = True
        elif event == "restart":  # One after Ctrl-C is no fault.
            level, self._faulted = level if self._faulted else INFO, False
        if event not in ("spot check", "batch"):
            self._log.write(event, self._model, route, cause, level)

    def failed(self, route: Route, error: BaseException) -> None:
        """Report what the runner has not, such as a timeout that a driver itself enforces."""
        if (event := event_of(error)) and event != self._told:
            self.report(route, event, str(error))
        self._told = None
