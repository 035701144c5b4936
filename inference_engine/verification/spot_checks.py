"""Runs one call in N again on the reference, behind the caller's back."""

from __future__ import annotations

import collections
import math
import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from inference_engine._util.log import warn
from inference_engine.errors import InferenceEngineError, ModelError, RouteGivenUpError
from inference_engine.isolation.health import DISAGREEMENT, Health
from inference_engine.models.source import Package
from inference_engine.routing.route import Route
from inference_engine.runner import Model, Runner
from inference_engine.tensors import Array
from inference_engine.verification.faults import is_refusal, lifetime
from inference_engine.verification.judge import Judge
from inference_engine.verification.kept import keep_disagreement
from inference_engine.verification.reference import Reference
from inference_engine.verification.tolerance import tolerance_for
from inference_engine.verification.trials import REAL, Oracle, Series, Trial
from inference_engine.verification.wrapper import Wrapper

_Call = tuple[list[Array], list[Array]]
_LOWEST_PRIORITY = 19
#: A disagreement expires after this many checks for each of `give up after`. A sound route has one
#: now and then at a near-tie, and these must not add up over months.
_CHECKS_A_DISAGREEMENT = 20
_TIME_TO_CLOSE = 2.0


def watched(runner: Runner, model: Model | Package, route: Route, reference: Reference) -> Runner:
    """The runner with spot checks, or else as it is. Either way its `info` gains a note."""
    every = route.options["spot_check"]
    try:
        if isinstance(model, Package):
            raise ModelError("no reference runs a package of several models")
        if runner.stateful:
            raise ModelError("a stateful model's outputs depend on earlier calls")
        reference = reference.beside(
            route, nice=_LOWEST_PRIORITY, threads=1, retry_after=route.options["retry_after"]
        )
        reference.readable(model)
        runner = _Watched(runner, _Checker(model, route, reference), every)
        note = f"One call in {every} is checked against {reference.name(model.format)}."
    except ModelError as error:
        note = f"It gets no spot checks: {error.reason.rstrip('.')}."
        warn(f"{model.name} on {route.label}: {note}")
    except BaseException:
        runner.close()
        raise
    runner.info = {**runner.info, "notes": [*runner.info.get("notes", ()), note]}
    return runner


def unwatched(runner: Runner) -> Runner:
    """For trials of our own, whose made-up inputs must not count against the route."""
    return runner.inner if isinstance(runner, _Watched) else runner


class _Checker:
    """A thread with the reference's worker, which it starts at the first check."""

    def __init__(self, model: Model, route: Route, reference: Reference) -> None:
        self.reporter: Callable[[str, str], object] | None = None
        #: Whether it is free for a call. Only the caller clears this, and only the thread sets it.
        self.idle = True
        #: Its failures are the disagreements that have not expired.
        self.health = Health(route.label, route.options["give_up_after"], retry_after=None)
        self._model, self._route, self._reference = model, route, reference
        self._tolerance = tolerance_for([model], route)
        #: Whether each of the latest checks was a disagreement.
        window = _CHECKS_A_DISAGREEMENT * route.options["give_up_after"]
        self._recent: collections.deque[bool] = collections.deque(maxlen=window)
        self._calls: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._runner: Runner | None = None
        self._oracle: Oracle | None = None
        self._answered = self._stopped = self._warned = False
        self._thread = threading.Thread(
            target=self._serve, name="inference-engine-spot-checks", daemon=True
        )
        try:
            self._thread.start()
        except RuntimeError as error:
            raise ModelError(f"their thread cannot be started ({error})") from None

    def submit(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        self.idle = False
        self._calls.put(([array.copy() for array in inputs], [array.copy() for array in outputs]))

    def refusal(self) -> RouteGivenUpError:
        count = len(self.health.failures)
        return self.health.refusal(DISAGREEMENT).reworded(
            f"{self._route.label} was given up after {count} wrong "
            f"{'answers' if count > 1 else 'answer'} in spot checks.",
            advice="Ask for another backend, or declare a fallback.",
        )

    def stop(self) -> None:
        self._stopped = True
        self._calls.put(None)
        if not self.idle and (runner := self._runner):
            runner.interrupt()

    def join(self) -> None:
        if self._runner is not None:  # One that is still loading is ended as soon as it has.
            self._thread.join(_TIME_TO_CLOSE)

    def _serve(self) -> None:
        try:
            while (call := self._calls.get()) is not None:
                try:
                    self._check(*call)
                except (InferenceEngineError, MemoryError) as error:
                    if not (self._warned or self._stopped):
                        warn(f"A spot check of {self._model.name} could not be made: {error}")
                    self._warned = True
                    if isinstance(error, ModelError) and lifetime(error) == math.inf:
                        return  # The reference will never load this model.
                if self.health.given_up:
                    return
                del call
                self.idle = True
        finally:
            if self._runner is not None:
                self._runner.close()

    def _check(self, inputs: list[Array], outputs: list[Array]) -> None:
        # Runtimes differ legitimately in what they make of NaN and infinity.
        if not all(np.isfinite(array).all() for array in inputs if array.dtype.kind in "fc"):
            return
        runner = self._runner = self._runner or self._reference.open(self._model)
        if self._stopped:
            return
        self._oracle = self._oracle or self._reference.oracle(self._model, runner)
        judge = Judge(runner, self._tolerance, self._oracle)
        try:
            series = Series([Trial("a call", inputs)], REAL).answered(runner)
            self._answered = True
            judge.grade(series, [outputs])
            fault = judge.fault
        except InferenceEngineError as error:
            if not (self._answered and is_refusal(error)):
                raise
            fault = f"the route answered an input that is not valid ({error.reason.rstrip('.')})"
        self._recent.append(bool(fault))
        if fault:
            self._disagreed(f"Against {self._reference.name(self._model.format)}, {fault}.", inputs)
        self._report("spot check", "")

    def _disagreed(self, fault: str, inputs: list[Array]) -> None:
        if folder := self._route.options["keep_disagreements"]:
            fault += f" {keep_disagreement(folder, self._model.name, inputs)}"
        while len(self.health.failures) >= sum(self._recent):
            del self.health.failures[0]
        self.health.failed(ModelError(fault), for_good=True)
        self._report("disagreement", fault)
        if self.health.given_up:
            self._report("give-up", self.refusal().reason)

    def _report(self, event: str, cause: str) -> None:
        if self.reporter is not None:
            self.reporter(event, cause)


class _Watched(Wrapper):
    def __init__(self, inner: Runner, checker: _Checker, every: int) -> None:
        super().__init__(inner)
        self._run, self._checker = inner.run, checker
        self._every = self._left = every
        self._stop = weakref.finalize(self, checker.stop)

    def run(
        self,
        inputs: Sequence[Array],
        out: Sequence[Array] | None = None,
        run: Callable[..., list[Array]] | None = None,
    ) -> list[Array]:
        checker = self._checker
        if checker.health.given_up:
            raise checker.refusal()
        outputs = (run or self._run)(inputs, out)
        self._left -= 1
        if not self._left:
            self._left = self._every
            if checker.idle:
                checker.submit(inputs, outputs)
        return outputs

    def run_until(
        self,
        deadline: float,
        inputs: Sequence[Array],
        out: Sequence[Array] | None = None,
        limit: str = "timeout",
    ) -> list[Array]:
        return self.run(inputs, out, partial(self.inner.run_until, deadline, limit=limit))

    def run_entry(self, name: str, inputs: Sequence[Array]) -> list[Array]:
        if self._checker.health.given_up:
            raise self._checker.refusal()
        return self.inner.run_entry(name, inputs)

    def close(self) -> None:
        self._stop()
        try:
            self.inner.close()
        finally:
            self._checker.join()

    @property
    def reporter(self) -> Callable[[str, str], object] | None:
        return self._checker.reporter

    @reporter.setter
    def reporter(self, reporter: Callable[[str, str], object] | None) -> None:
        self.inner.reporter = self._checker.reporter = reporter
