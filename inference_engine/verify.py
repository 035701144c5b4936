"""A trial run at load, in a worker, compared with the tflite backend on every output."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from inference_engine import cache
from inference_engine.agreement import Tolerance, tolerance_for
from inference_engine.config.reader import Config
from inference_engine.errors import (
    BackendCrashError,
    BackendUnavailableError,
    InferenceEngineError,
    InferenceError,
    InferenceTimeoutError,
    InputError,
    ModelError,
)
from inference_engine.registry import Registry
from inference_engine.routing import Request, Route, Router
from inference_engine.runner import Model, Runner
from inference_engine.target import Target
from inference_engine.tensors import Array
from inference_engine.trials import COUNT, EXTENTS, Trial, choose_trials, seeded_inputs
from inference_engine.worker.supervisor import WorkerRunner

#: Options that cannot change what a runtime computes.
_IRRELEVANT = {"timeout", "load_timeout", "give_up_after", "fallback", "isolation", "float_io"}


class Verdict(NamedTuple):
    passed: bool
    text: str
    #: False where the outcome may have been the machine's doing, so that it must not be cached.
    lasting: bool = True


class Reference:
    """The tflite backend on the CPU, in a worker, whatever the INI says of delegates or MLAPI."""

    def __init__(self, config: Config, registry: Registry) -> None:
        options: dict[str, Any] = {"isolation": "process", "timeout": 600}
        if python := config.section("tflite").get("python"):
            options["python"] = python.value
        router = Router(Request("tflite", "cpu", options), Config(), registry, lambda name: True)
        route = next(router.candidates()).outcome
        #: None where LiteRT is not installed.
        self.target: Target | None = None
        with contextlib.suppress(BackendUnavailableError):
            self.target = Target(route, registry) if isinstance(route, Route) else None

    @property
    def identity(self) -> Any:
        """What a cached verdict depends on."""
        return self.target and [self.target.probe.version, self.target.python]

    def open(self, model: Model) -> Runner:
        if model.format != "tflite":
            raise ModelError(f"the tflite backend does not read the {model.format} format")
        if self.target is None:
            raise BackendUnavailableError("the tflite backend is not installed")
        return self.target.open(model)

    def trials(self, model: Model, tolerance: Tolerance, count: int = COUNT) -> list[Trial]:
        """Telling inputs with their right outputs, or an error that says why there are none."""
        runner = self.open(model)
        try:
            if trials := choose_trials(runner, tolerance, count):
                return trials
        finally:
            runner.close()
        raise ModelError("the tflite backend refuses every trial input")


def open_verified(target: Target, model: Model, reference: Reference) -> tuple[Runner, str]:
    """Open the model if it passes its trial, with a sentence for the route. Else ModelError."""
    spec = target.spec(model)
    in_worker = target.route.isolation == "process"
    runner: WorkerRunner | None = None
    try:
        identity: Any = target.probe.version
        if in_worker or identity is None:
            runner = target.worker().open(spec, owner=True)
            identity = [runner.info.get(key) for key in ("version", "provider", "notes")]
        name = cache.key(*fingerprint(model, target), identity, reference.identity)
        if remembered := cache.read("verdicts", name):
            verdict = Verdict(*remembered)
        else:
            runner = runner or target.worker().open(spec, owner=True)
            verdict = judge(runner, _limited(runner), model, target.route, reference)
            if verdict.lasting:
                cache.write("verdicts", name, verdict)
        text = verdict.text + " (This verdict is from the cache.)" * bool(remembered)
        if not verdict.passed:
            raise ModelError(
                f"{target.label} cannot run {model.name} correctly: {text}\nAsk for another "
                "backend, declare a fallback, or move only the faulty operators with "
                "op fallback = TFLITE."
            )
    except BaseException:
        if runner is not None:
            runner.close()
        raise
    if runner is not None and in_worker:
        return runner, text
    if runner is not None:
        runner.close()
    return target.open(model), text


def fingerprint(model: Model, target: Target) -> list[Any]:
    """The parts of a cache key that say which model ran on which route."""
    route = target.route
    options = {key: value for key, value in route.options.items() if key not in _IRRELEVANT}
    return [model.data, *model.companions, route.runtime, route.device, target.python, options]


def judge(
    runner: Runner,
    run: Callable[[Sequence[Array]], list[Array]],
    model: Model,
    route: Route,
    reference: Reference,
) -> Verdict:
    """Try a runner out through `run`, and leave it reset."""
    tolerance = route_tolerance(model, route.options)
    try:
        trials, absent, lasting = reference.trials(model, tolerance), "", True
    except InferenceEngineError as error:
        trials, absent = [], str(error).splitlines()[0][:200].rstrip(".")
        lasting = not _circumstantial(error)
    try:
        if absent:
            _run_unchecked(runner, run)
            verdict = Verdict(
                True, f"It passed a trial run, but was not compared: {absent}.", lasting
            )
        elif wrong := first_fault(runner, run, trials, tolerance):
            return Verdict(False, f"it disagrees with tflite {wrong}.")
        else:
            verdict = Verdict(
                True, f"Verified: it agrees with tflite on {len(trials)} trial inputs."
            )
        runner.reset()
    except InferenceTimeoutError:
        limit = "`load timeout`, or the driver's `timeout`"
        return Verdict(False, f"its trial run went past {limit}.", lasting=False)
    except (InferenceError, InputError, ModelError) as error:
        return Verdict(False, f"its trial run failed. {error}", not _circumstantial(error))
    return verdict


def route_tolerance(model: Model, options: Mapping[str, Any]) -> Tolerance:
    return tolerance_for(model, fp16=bool(options.get("allow_fp16")))


def first_fault(
    runner: Runner,
    run: Callable[[Sequence[Array]], list[Array]],
    trials: Sequence[Trial],
    tolerance: Tolerance,
) -> str | None:
    """Where the outputs first depart from those expected. The runner's own errors are raised."""
    for number, trial in enumerate(trials, 1):
        if wrong := trial.fault(runner.outputs, run(trial.inputs), tolerance):
            return f"on trial input {number}, where {wrong}"
    return None


def _run_unchecked(runner: Runner, run: Callable[[Sequence[Array]], list[Array]]) -> None:
    """Without a reference nothing says which inputs are valid, so one clean run is enough."""
    extents = EXTENTS if any(-1 in spec.shape[1:] for spec in runner.inputs) else EXTENTS[:1]
    attempts = [(seed, extent) for extent in extents for seed in range(COUNT)]
    for seed, extent in attempts:
        try:
            run(seeded_inputs(runner.inputs, seed, extent))
            return
        except (InferenceError, InputError) as error:
            fatal = isinstance(error, BackendCrashError | InferenceTimeoutError)
            if (fatal and extent == extents[-1]) or (seed, extent) == attempts[-1]:
                raise


def _limited(runner: WorkerRunner) -> Callable[[Sequence[Array]], list[Array]]:
    """A trial is part of loading, so it comes under `load timeout` and not under `timeout`."""
    return functools.partial(runner.run, deadline=time.monotonic() + runner.worker.load_timeout)


def _circumstantial(error: InferenceEngineError) -> bool:
    # SIGKILL comes from outside, as it does when memory is short.
    return isinstance(error, InferenceTimeoutError) or "SIGKILL" in str(error)
