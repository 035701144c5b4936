"""A trial run at load, in a worker, compared with the reference on every output."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from inference_engine._util.log import warn
from inference_engine._util.text import listing
from inference_engine.cache import findings
from inference_engine.config import table
from inference_engine.config.options import CORE
from inference_engine.errors import (
    BackendCrashError,
    InferenceEngineError,
    InferenceError,
    InferenceTimeoutError,
    InputError,
    ModelError,
)
from inference_engine.isolation.binding import Binding
from inference_engine.routing.route import Route
from inference_engine.runner import Model, Runner
from inference_engine.tensors import TensorSpec
from inference_engine.verification.faults import is_passing, lifetime, retried
from inference_engine.verification.judge import judge
from inference_engine.verification.reference import (
    Reference,
    UnderLoadTimeout,
    check_room,
    error_like,
)
from inference_engine.verification.search import NO_TRIAL
from inference_engine.verification.smoke import smoke_test
from inference_engine.verification.tolerance import Tolerance, tolerance_for
from inference_engine.verification.trials import Trial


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
    declared = CORE | {option.name: option for option in binding.options}
    options = {key: route.options[key] for key, each in declared.items() if each.affects_results}
    # Neither reaches the runtime. Its kernels may differ with the threads, and fail for memory.
    del options["fallback"], options["float_io"]
    options |= {key: route.options[key] for key in ("threads", "memory_limit")}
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
    in_worker, cache = route.isolation == "process", binding.cache
    with contextlib.ExitStack() as stack:
        runner, identity = None, None
        if in_worker or binding.probe.version is None:
            runner = stack.enter_context(binding.worker().open(spec, owner=True))
            identity = [runner.info.get(key) for key in ("version", "provider", "notes")]
        name = findings.key(*model_key(model, reference), *fingerprint(binding), identity)
        if entry := findings.read(cache, "verdicts", name):
            cited = f"{entry[0]} (This verdict is from the cache in {cache.root}.)"
            finding = Finding(cited, *entry[1:])
        else:
            runner = runner or stack.enter_context(binding.worker().open(spec, owner=True))
            finding, seconds = _try_out(runner, model, route, reference)
            findings.write(cache, "verdicts", name, finding, seconds)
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
        finding, lasts = uncompared(reference.excuse(model, error)), lifetime(error)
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
        elif refusal := smoke_test(limited):
            # Only where the reference too refuses them all may the inputs be at fault.
            if not in_vain:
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
        return Finding(text, False), min(lasts, lifetime(error))
    return finding, lasts
