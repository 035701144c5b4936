"""A trial run at load, in a worker, compared with the tflite backend on every output."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from inference_engine import cache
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
from inference_engine.runner import Model, Runner, cache_directory
from inference_engine.target import Target
from inference_engine.tensors import Array, TensorSpec
from inference_engine.verification.agreement import Tolerance, tolerance_for
from inference_engine.verification.trials import COUNT, EXTENTS, Trial, choose_trials, seeded_inputs
from inference_engine.wording import listing
from inference_engine.worker.supervisor import WorkerRunner

#: Options that cannot change what a runtime computes.
_IRRELEVANT = {"timeout", "load_timeout", "give_up_after", "fallback", "isolation", "float_io"}


class Verdict(NamedTuple):
    passed: bool
    text: str
    #: For how many seconds it may be reused: a failed run may have been the machine's doing.
    keeps: float = math.inf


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

    def trials(self, model: Model, tolerance: Tolerance, seconds: float = math.inf) -> list[Trial]:
        """Telling inputs with their right outputs, or an error that says why there are none."""
        with contextlib.closing(self.open(model)) as runner:
            try:
                if trials := choose_trials(_Limited(runner, seconds), tolerance):
                    return trials
            except InferenceTimeoutError:
                late = "the tflite backend needs longer for its trial runs than `load timeout`"
                raise InferenceTimeoutError(late) from None
        raise ModelError("the tflite backend refuses every trial input")


class _Limited(Runner):
    """Trials are part of loading, so all of them come under one limit, and not under `timeout`."""

    def __init__(self, runner: Runner, seconds: float) -> None:
        assert isinstance(runner, WorkerRunner)
        self._runner, self._deadline = runner, time.monotonic() + seconds
        self.inputs, self.outputs = runner.inputs, runner.outputs

    def run(self, inputs: Sequence[Array], out: Sequence[Array] | None = None) -> list[Array]:
        if time.monotonic() > self._deadline:
            raise InferenceTimeoutError("The time for trial runs is up.")
        return self._runner.run(inputs, out, self._deadline)

    def reset(self) -> None:
        self._runner.reset()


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
        entry = cache.read("verdicts", name)
        if entry and abs(time.time() - entry["time"]) < Verdict(*entry["verdict"]).keeps:
            verdict = Verdict(*entry["verdict"])
            text = f"{verdict.text} (This verdict is from the cache in {cache_directory()}.)"
        else:
            runner = runner or target.worker().open(spec, owner=True)
            verdict = _judge(runner, model, target.route, reference)
            text = verdict.text
            if verdict.keeps:
                cache.write("verdicts", name, {"verdict": verdict, "time": time.time()})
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


def route_tolerance(model: Model, options: Mapping[str, Any], device: str) -> Tolerance:
    return tolerance_for(model, fp16=allows_fp16(device, options))


def allows_fp16(device: str, options: Mapping[str, Any]) -> bool:
    return device != "cpu" and bool(options.get("allow_fp16"))


def _judge(runner: Runner, model: Model, route: Route, reference: Reference) -> Verdict:
    """Try a runner out, and leave it reset."""
    tolerance = route_tolerance(model, route.options, route.device)
    seconds = route.options["load_timeout"] or math.inf
    try:
        trials = reference.trials(model, tolerance, seconds)
        verdict = Verdict(True, _agreed(runner.outputs, trials))
    except InferenceEngineError as error:
        trials, why = [], str(error).splitlines()[0][:200].rstrip(".")
        keeps = _keeps(error) if isinstance(error, InferenceError) else math.inf
        verdict = Verdict(True, f"It passed a trial run, but was not compared: {why}.", keeps)
    limited = _Limited(runner, seconds)
    try:
        if not trials:
            _run_unchecked(limited)
        for number, trial in enumerate(trials, 1):
            if wrong := trial.fault(runner.outputs, limited.run(trial.inputs), tolerance):
                where = f"on trial input {number}, where {wrong}"
                return Verdict(False, f"it disagrees with tflite {where}.")
        runner.reset()
    except InferenceTimeoutError:
        limit = "`load timeout`, or the driver's `timeout`"
        return Verdict(False, f"its trial run went past {limit}.", keeps=0)
    except (InferenceError, InputError, ModelError) as error:
        return Verdict(False, f"its trial run failed. {error}", _keeps(error))
    return verdict


def _agreed(specs: Sequence[TensorSpec], trials: Sequence[Trial]) -> str:
    text = f"Verified: it agrees with tflite on {len(trials)} trial inputs."
    loose = [f'"{s.name}"' for i, s in enumerate(specs) if all(t.is_loose(i) for t in trials)]
    if loose:
        text += f" That says little of {listing(loose)}, which a rounding error can change wholly."
    return text


def _run_unchecked(runner: Runner) -> None:
    """Without a reference nothing says which inputs are valid, so one clean run is enough."""
    extents = EXTENTS if any(-1 in spec.shape[1:] for spec in runner.inputs) else EXTENTS[:1]
    attempts = [(seed, extent) for extent in extents for seed in range(COUNT)]
    for seed, extent in attempts:
        try:
            runner.run(seeded_inputs(runner.inputs, seed, extent))
            return
        except (InferenceError, InputError) as error:
            fatal = isinstance(error, BackendCrashError | InferenceTimeoutError)
            if (fatal and extent == extents[-1]) or (seed, extent) == attempts[-1]:
                raise


def _keeps(error: InferenceEngineError) -> float:
    # SIGKILL comes from outside, as it does when memory is short.
    passing = isinstance(error, InferenceTimeoutError) or "SIGKILL" in str(error)
    return 0 if passing else cache.A_WHILE
