"""A trial run at load, in a worker, compared with the reference on every output."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from inference_engine._util import cache
from inference_engine._util.text import listing
from inference_engine.dispatch import table
from inference_engine.dispatch.binding import Binding
from inference_engine.dispatch.route import Route
from inference_engine.errors import (
    BackendCrashError,
    InferenceEngineError,
    InferenceError,
    InferenceTimeoutError,
    InputError,
    ModelError,
)
from inference_engine.runner import Model, Runner, cache_directory
from inference_engine.tensors import TensorSpec
from inference_engine.verification.judge import judge, keeps
from inference_engine.verification.reference import Reference, UnderLoadTimeout
from inference_engine.verification.tolerance import Tolerance, tolerance_for
from inference_engine.verification.trials import COUNT, EXTENTS, Trial, seeded_inputs

#: Options that cannot change what a runtime computes.
_IRRELEVANT = {"timeout", "load_timeout", "give_up_after", "fallback", "isolation", "float_io"}


class _Finding(NamedTuple):
    """A verdict in words, as the cache keeps it, and for how many seconds."""

    passed: bool
    text: str
    keeps: float = math.inf


def open_verified(binding: Binding, model: Model, reference: Reference) -> tuple[Runner, str]:
    """Open the model if it passes its trial, with a sentence for the route. Else ModelError."""
    spec = binding.spec(model)
    in_worker = binding.route.isolation == "process"
    runner: Runner | None = None
    try:
        identity: Any = binding.probe.version
        if in_worker or identity is None:
            runner = binding.worker().open(spec, owner=True)
            identity = [runner.info.get(key) for key in ("version", "provider", "notes")]
        name = cache.key(*fingerprint(model, binding), identity, reference.identity(model.format))
        if entry := cache.read("verdicts", name):
            passed, text = entry
            text += f" (This verdict is from the cache in {cache_directory()}.)"
        else:
            runner = runner or binding.worker().open(spec, owner=True)
            passed, text, seconds = _try_out(runner, model, binding.route, reference)
            cache.write("verdicts", name, [passed, text], seconds)
        if not passed:
            raise ModelError(
                f"{binding.label} cannot run {model.name} correctly: {text}",
                advice="Ask for another backend, declare a fallback, or move only the faulty "
                f"operators with {table.OP_FALLBACK_HINT}.",
            )
    except BaseException:
        if runner is not None:
            runner.close()
        raise
    if runner is not None and in_worker:
        return runner, text
    if runner is not None:
        runner.close()
    return binding.open(model), text


def fingerprint(model: Model, binding: Binding) -> list[Any]:
    """The parts of a cache key that say which model ran on which route."""
    route = binding.route
    options = {key: value for key, value in route.options.items() if key not in _IRRELEVANT}
    return [model.data, *model.companions, route.runtime, route.device, binding.python, options]


def route_tolerance(model: Model, options: Mapping[str, Any], device: str) -> Tolerance:
    return tolerance_for(model, fp16=allows_fp16(device, options))


def allows_fp16(device: str, options: Mapping[str, Any]) -> bool:
    return device != "cpu" and bool(options.get("allow_fp16"))


def _try_out(runner: Runner, model: Model, route: Route, reference: Reference) -> _Finding:
    """Try a runner out, and leave it reset."""
    tolerance = route_tolerance(model, route.options, route.device)
    seconds, name = route.options["load_timeout"] or math.inf, reference.name(model.format)
    try:
        trials = reference.trials(model, tolerance, seconds)
        finding = _Finding(True, agreement(name, runner.outputs, trials))
    except InferenceEngineError as error:
        trials, why = [], error.reason.partition("\n")[0][:200].rstrip(".")
        finding = _Finding(
            True, f"It passed a trial run, but was not compared: {why}.", keeps(error)
        )
    limited = UnderLoadTimeout(runner, seconds)
    try:
        if not trials:
            _run_unchecked(limited)
        outputs, fault, failure = judge(limited, trials, tolerance)
        if failure is not None:
            raise failure
        if fault:
            where = f"on trial input {len(outputs)}, where {fault}"
            return _Finding(False, f"it disagrees with {name} {where}.")
        runner.reset()
    except InferenceTimeoutError as error:
        limit = "`load timeout`, or the driver's `timeout`"
        return _Finding(False, f"its trial run went past {limit}.", keeps(error))
    except (InferenceError, InputError, ModelError) as error:
        return _Finding(False, f"its trial run failed. {error}", keeps(error))
    return finding


def agreement(reference: str | None, specs: Sequence[TensorSpec], trials: Sequence[Trial]) -> str:
    """The sentence for a route that passed these trials."""
    text = f"Verified: it agrees with {reference} on {len(trials)} trial inputs."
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
