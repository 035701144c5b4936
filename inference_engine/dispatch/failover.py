"""Which of a request's candidates serves: at load, after a give-up, and once that route is back."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Iterator

from inference_engine._util.log import warn
from inference_engine.dispatch.route import Route, with_reasons
from inference_engine.dispatch.routing import Candidate
from inference_engine.errors import ConfigError, InferenceEngineError, ModelError, RouteGivenUpError
from inference_engine.session.checks import changed_meaning
from inference_engine.session.faults import Faults
from inference_engine.session.recovery import Opened
from inference_engine.tensors import Signature

Failures = list[tuple[str, InferenceEngineError]]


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
    causes = (f"- {label}: {error}".replace("\n", "\n  ") for label, error in failures)
    transient = any(error.transient for _, error in failures)
    return kind("\n".join(["No route can serve this request:", *causes]), transient=transient)


class _Standing:
    def __init__(self, candidate: Candidate) -> None:
        self.candidate = candidate
        self.failure: InferenceEngineError | None = None
        #: The `time.monotonic()` from which it may be tried.
        self.due = 0.0

    def fail(self, error: InferenceEngineError, *, for_good: bool) -> None:
        # A copy, since the traceback would keep a half-loaded runtime alive.
        self.failure, route = error.reworded(error.reason), self.candidate.outcome
        pause = None if for_good or not isinstance(route, Route) else route.options["retry_after"]
        self.due = time.monotonic() + (pause or math.inf)


class Failover:
    """Opens one request's candidates, by `open`. It is a session's `recovery.Successor`."""

    def __init__(
        self,
        name: str,
        candidates: Iterable[Candidate],
        open: Callable[[Candidate], Opened],
        faults: Faults,
    ) -> None:
        self.faults = faults
        self._name, self._open = name, open
        # All are routed now, so that a fallback's faulty settings show at load.
        self._all = list(map(_Standing, _distinct(candidates)))
        self._serving: _Standing | None = None
        #: The tensors that the app was told of, once a route has served.
        self._promised: Signature | None = None

    def next(self, cause: InferenceEngineError | None = None) -> Opened:
        """The best other route that works. `cause` is why the one that serves no longer does."""
        if self._serving is not None and cause is not None:
            # A route that gave wrong answers would give them again.
            self._serving.fail(cause, for_good=cause.code == "disagreement")
        original, loading = None, self._serving is None
        for standing in self._all:
            if standing is self._serving or standing.due > time.monotonic():
                continue
            try:
                opened = self._try(standing)
            except InferenceEngineError as error:
                if isinstance(error, ConfigError) and loading:
                    raise
                standing.fail(error, for_good=loading and not error.transient)
                original = error.__cause__
                continue
            for warning in standing.candidate.warnings:
                warn(f"{self._name}: {warning}")
            if history := explained(self._failures(standing), standing.candidate):
                warn(f"{self._name}: {' '.join(history)}")
            self.serve(opened)
            return opened
        raise combined(self._failures(None), None if loading else RouteGivenUpError) from original

    @property
    def due(self) -> float:
        """When a route that is better than the one that serves may be tried again."""
        return min((standing.due for standing in self._before(self._serving)), default=math.inf)

    def retry(self, trial: Callable[[Opened], object]) -> Opened | None:
        """Such a route, if it loads and passes the trial. Another thread may call this."""
        for standing in self._before(self._serving):
            if standing.due <= time.monotonic():
                try:
                    return self._try(standing, trial)
                except InferenceEngineError as error:
                    standing.fail(error, for_good=False)
        return None

    def serve(self, opened: Opened) -> None:
        self._serving = self._all[opened.rank]
        self._serving.failure = None

    def _before(self, standing: _Standing | None) -> list[_Standing]:
        return self._all[: self._all.index(standing)] if standing else self._all

    def _failures(self, before: _Standing | None) -> Failures:
        return [(s.candidate.label, s.failure) for s in self._before(before) if s.failure]

    def _try(self, standing: _Standing, trial: Callable[[Opened], object] = id) -> Opened:
        opened = None
        try:
            opened = self._open(standing.candidate)
            self._hold_to_promise(opened)
            trial(opened)
        except BaseException as error:
            if opened is not None:
                opened.runner.close()
            if isinstance(route := standing.candidate.outcome, Route):
                self.faults.failed(route, error)
            raise
        history = explained(self._failures(standing), standing.candidate)
        route = with_reasons(opened.route, history)
        return opened._replace(route=route, rank=self._all.index(standing))

    def _hold_to_promise(self, opened: Opened) -> None:
        """A descriptor's files may differ, and the app's arrays must go on meaning the same."""
        runner, float_io = opened.runner, opened.route.options["float_io"]
        tensors = Signature(inputs=tuple(runner.inputs), outputs=tuple(runner.outputs))
        if self._promised is None:
            self._promised = tensors
        elif change := changed_meaning(self._promised, tensors, float_io):
            raise ModelError(f"It cannot take over a running session, because {change}.")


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
