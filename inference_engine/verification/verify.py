"""A trial run at load, in a worker, compared with the reference on every output."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from inference_engine._util import cache
from inference_engine._util.log import warn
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
from inference_engine.verification.faults import is_passing, is_refusal, keeps, retried
from inference_engine.verification.judge import judge
from inference_engine.verification.patterns import seeded_inputs
from inference_engine.verification.reference import (
    Reference,
    UnderLoadTimeout,
    check_room,
    error_like,
)
from inference_engine.verification.search import NO_TRIAL, SIZES, choose_trials
from inference_engine.verification.tolerance import Tolerance, tolerance_for
from inference_engine.verification.trials import Trial

#: Options that cannot change what a runtime computes.
_IRRELEVANT = {
    "cache", "cpus", "fallback", "float_io", "give_up_after", "isolation", "load_timeout", "nice",
    "retry_after", "service_priority", "spot_check", "timeout", "timeout_is_default", "verify",
    "weight_cache",
}  # fmt: skip


class Finding(NamedTuple):
    """A verdict in words, as the cache keeps it. One that `passed` may not have been `compared`."""

    text: str
    passed: bool = True
    compared: bool = False

    def admit(self, model: Model, label: str, strict: bool) -> None:
        """Refuse what failed. What was not compared is logged, or if `strict` refused."""
        if not self.passed:
            raise ModelError(
                f"{label} cannot run {model.name} correctly: {self.text}",
                advice="Ask for another backend, or declare a fallback."
                if model.format not in ("tflite", "circle")
                else "Ask for another backend, declare a fallback, or move only the faulty "
                f"operators with {table.OP_FALLBACK_HINT}.",
            )
        if not self.compared and strict:
            raise ModelError(
                f"verify = strict refuses {model.name} on {label}. {self.text}",
                advice="To accept it unverified, set verify = yes.",
            )
        if not self.compared:
            warn(f"{model.name} is not verified on {label}. {self.text}")


def open_verified(binding: Binding, model: Model, reference: Reference) -> tuple[Runner, str]:
    """Open the model if it passes its trial, with a sentence for the route. Else ModelError."""
    attempt = functools.partial(_verified, binding, model, reference.beside(binding.route))
    runner, text = retried(attempt)
    return runner or binding.open(model), text


def fingerprint(binding: Binding) -> list[Any]:
    """The parts of a cache key that say which route ran."""
    route = binding.route
    options = {key: value for key, value in route.options.items() if key not in _IRRELEVANT}
    return [route.runtime, route.device, binding.python, binding.probe.version, options]


def model_key(model: Model, reference: Reference) -> list[Any]:
    """The parts of a cache key that say what ran, and against which reference."""
    entry = model.signature and model.signature.entry
    return [model.digest, entry, reference.identity(model.format)]


def route_tolerance(model: Model, options: Mapping[str, Any], device: str) -> Tolerance:
    return tolerance_for(model, fp16=allows_fp16(device, options))


def allows_fp16(device: str, options: Mapping[str, Any]) -> bool:
    return device != "cpu" and bool(options.get("allow_fp16"))


def uncompared(why: str, how: str = "") -> Finding:
    return Finding(f"It passed a trial run, but was not compared{how}: {why}.")


def agreement(
    reference: str | None, specs: Sequence[TensorSpec], trials: Sequence[Trial]
) -> Finding:
    """What it says of a route, that it passed these trials."""
    counted = [trial for trial in trials if trial.telling]
    if not counted:
        return uncompared(f"on {reference}, no trial input changes its outputs")
    firm = [t for t in counted if not all(map(t.is_loose, range(len(specs))))]
    if not firm or (all(t.optional for t in firm) and not all(t.optional for t in counted)):
        return uncompared(f"on {reference}, a rounding error can change its outputs wholly")
    loose = [f'"{s.name}"' for i, s in enumerate(specs) if all(t.is_loose(i) for t in firm)]
    counted = firm
    text = f"Verified: it agrees with {reference} on {len(counted)} trial input"
    text += "s" if len(counted) > 1 else ""
    for shapes in zip(*([list(array.shape) for array in t.inputs] for t in counted), strict=True):
        if len(sizes := dict.fromkeys(str(shape).replace(" ", "") for shape in shapes)) > 1:
            text += f", shaped {listing(sizes)}"
            break
    if loose:
        text += f". That says little of {listing(loose)}, which a rounding error can change wholly"
    return Finding(f"{text}.", compared=True)


def _verified(binding: Binding, model: Model, reference: Reference) -> tuple[Runner | None, str]:
    """With the runner, where the route wants one in a worker."""
    route, spec = binding.route, binding.spec(model)
    in_worker, root = route.isolation == "process", route.options["cache"]
    with contextlib.ExitStack() as stack:
        runner, identity = None, None
        if in_worker or binding.probe.version is None:
            runner = stack.enter_context(binding.worker().open(spec, owner=True))
            identity = [runner.info.get(key) for key in ("version", "provider", "notes")]
        name = cache.key(*model_key(model, reference), *fingerprint(binding), identity)
        if entry := cache.read("verdicts", name, root=root):
            cited = f"{entry[0]} (This verdict is from the cache in {cache_directory(root=root)}.)"
            finding = Finding(cited, *entry[1:])
        else:
            runner = runner or stack.enter_context(binding.worker().open(spec, owner=True))
            finding, seconds = _try_out(runner, model, route, reference)
            cache.write("verdicts", name, finding, seconds, root=root)
        finding.admit(model, binding.label, route.options["verify"] == "strict")
        if in_worker:
            stack.pop_all()
    return runner if in_worker else None, finding.text


def _try_out(
    runner: Runner, model: Model, route: Route, reference: Reference
) -> tuple[Finding, float]:
    """Try a runner out, and leave it reset. With the finding comes for how long it holds."""
    check_room(model, (*runner.inputs, *runner.outputs))
    tolerance = route_tolerance(model, route.options, route.device)
    name, lasts, trials, in_vain = reference.name(model.format), math.inf, [], False
    try:
        trials = reference.trials(model, tolerance, runner.inputs)
    except InferenceEngineError as error:
        finding, lasts = uncompared(reference.excuse(model, error)), keeps(error)
        in_vain = error.code == NO_TRIAL

    @functools.cache
    def with_noise() -> list[Trial]:
        try:
            return reference.answer(model, [trial.inputs for trial in trials], tolerance)
        except InferenceEngineError as error:
            reference.excuse(model, error)
            return trials

    limited = UnderLoadTimeout(runner, route.options["load_timeout"] or math.inf)
    try:
        if trials:
            verdict = judge(limited, trials, tolerance, with_noise=with_noise)
            finding = agreement(name, runner.outputs, verdict.trials)
            if verdict.fault:
                where = f"on trial input {len(verdict.trials)}, where {verdict.fault}"
                return Finding(f"it disagrees with {name} {where}.", False), lasts
        else:
            if (refusal := first_refusal(limited)) is not None:
                # Where the reference too refuses them all, the inputs may be at fault.
                if not in_vain or takes_any_values(runner.inputs):
                    raise refusal
                finding = Finding(f"It was not tried, as {name} too refuses every trial input.")
        runner.reset()
    except (InferenceError, InputError, ModelError) as error:
        late = isinstance(error, InferenceTimeoutError)
        text = f"its trial run failed. {error.reason}"
        if late:
            text = "its trial run went past `load timeout`, or the driver's `timeout`."
        if is_passing(error):
            reason = f"{model.name} cannot be verified on {route.label}: {text}"
            raise error_like(error, reason, "Raise that." if late else "Load it again.") from None
        if isinstance(error, BackendCrashError) and error.printed:  # Only this explains a crash.
            text += f" {' '.join(error.printed.split()).rstrip('.')}."
        return Finding(text, False), min(lasts, keeps(error))
    return finding, lasts


def takes_any_values(inputs: Sequence[TensorSpec]) -> bool:
    """Whether a refusal of seeded inputs cannot be put down to their sizes, axes or indices."""
    return all(not s.dynamic and (s.dtype.kind == "f" or s.quantization) for s in inputs)


def first_refusal(runner: Runner) -> InferenceEngineError | None:
    """None once any seeded input has run. Without a reference, nothing says which are valid."""
    try:
        runner.run(seeded_inputs(runner.inputs, size=SIZES[0]))
    except InferenceEngineError as error:
        if not is_refusal(error):
            raise
        try:  # It may take only other sizes, axes or indices.
            choose_trials(runner, Tolerance(), seconds=0)
        except ModelError as failure:
            if failure.code != NO_TRIAL:
                raise
            return error
    return None
