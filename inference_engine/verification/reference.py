"""For each format, the backend whose answers count as right."""

from __future__ import annotations

import contextlib
import copy
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from inference_engine.config.reader import Config
from inference_engine.config.registry import Registry
from inference_engine.errors import (
    BackendCrashError,
    BackendUnavailableError,
    ConfigError,
    InferenceEngineError,
    InferenceTimeoutError,
    ModelError,
)
from inference_engine.isolation.binding import NOT_INSTALLED, Binding
from inference_engine.models.files import check_fits
from inference_engine.routing.builds import foreign_kernels
from inference_engine.routing.request import Request
from inference_engine.routing.route import Route
from inference_engine.routing.router import Router
from inference_engine.runner import Model, Runner
from inference_engine.tensors import Array, Signature, TensorSpec
from inference_engine.verification.faults import DAMAGED, is_passing, is_refusal, lifetime
from inference_engine.verification.nudging import has_float_weights, nudged
from inference_engine.verification.samples import Samples, with_lead_in
from inference_engine.verification.search import NO_TRIAL, generate
from inference_engine.verification.tolerance import Tolerance
from inference_engine.verification.trials import Oracle, Series
from inference_engine.verification.wrapper import Wrapper

#: A model whose trials would take the reference longer gets fewer.
_USUAL_SECONDS = 30.0
#: Of the inputs and outputs, in the app, the workers and the memory between them.
_COPIES = 4
_KEPT_KEYS = ("python", "environment", "cache")


class Exam(NamedTuple):
    """What a route is tried on. It may hold only known answers, or nothing."""

    series: Sequence[Series]
    oracle: Oracle | None = None
    #: Why the reference has no answers, and whether that is because it refuses every input.
    excuse: str | None = None
    no_valid_input: bool = False
    #: For how many seconds what follows from it may be reused.
    lifetime: float = math.inf


def answer_all(
    reference: Runner,
    samples: Samples,
    tolerance: Tolerance,
    specs: Sequence[TensorSpec] | None = None,
    seconds: float = math.inf,
) -> list[Series]:
    """The samples and generated inputs with this runner's answers, and then the known answers."""
    known, real = samples.read(reference)
    generated, failure = [], None
    try:
        generated = generate(reference, tolerance, specs, seconds, samples.pixel_spans(reference))
    except InferenceEngineError as error:
        if not real or is_passing(error):
            raise
        failure = error
    try:
        return [*(series.answered(reference) for series in real), *generated, *known]
    except InferenceEngineError as error:
        raise failure or (samples.unusable(error) if is_refusal(error) else error) from None


class Reference:
    """It runs on the CPU in a worker, whatever the INI says of delegates, MLAPI or policy."""

    def __init__(self, config: Config, registry: Registry) -> None:
        self._registry = registry
        self._options: dict[str, Any] = {"isolation": "process", "timeout": 600, "give_up_after": 9}
        self._bindings: dict[str, Binding | None] = {}
        #: Nothing of the INI but how to start each runtime, and where the cache is.
        self.config = Config(
            sections={
                name: {k: s for k, s in config.settings(name).items() if k in _KEPT_KEYS}
                for name in registry.backends
            }
        )

    def beside(self, route: Route, **options: Any) -> Reference:
        """The same under this route's `cache` and `load timeout`, and with these options."""
        twin = copy.copy(self)
        shared = {key: route.options[key] for key in ("cache", "load_timeout")}
        twin._options, twin._bindings = self._options | shared | options, {}
        return twin

    def name(self, format: str) -> str | None:
        return self._registry.reference_for(format)

    def binding(self, format: str) -> Binding | None:
        """None where the format has no reference, or its runtime is not installed."""
        if format not in self._bindings:
            binding = None
            if name := self.name(format):
                options = dict(self._options)
                if "weight_cache" in self._registry.options(name):  # A check should fill no cache.
                    options["weight_cache"] = "no"
                request = Request(name, "cpu", options)
                route = next(Router(request, self.config, self._registry).candidates()).outcome
                try:
                    binding = Binding(route, self._registry) if isinstance(route, Route) else None
                except BackendUnavailableError as error:
                    if error.code != NOT_INSTALLED:
                        raise
            self._bindings[format] = binding
        return self._bindings[format]

    def is_route(self, route: Route, format: str) -> bool:
        """Whether the route computes just as the reference does."""
        if self.name(format) != route.label or route.provider == "platform":
            return False
        binding = self.binding(format)
        if binding is None or route.options["python"] != binding.route.options["python"]:
            return False
        is_changed = route.fast_math or route.half_precision or route.compiled_tensors
        return not (is_changed or foreign_kernels(binding.backend, route.options))

    def identity(self, format: str) -> Any:
        """What a cached verdict depends on."""
        binding = self.binding(format)
        return binding and [binding.label, binding.probe.version, binding.python]

    def readable(self, model: Model) -> tuple[Binding, Model]:
        """The reference, and the model in a format that it reads. Else a ModelError."""
        if (name := self.name(model.format)) is None:
            raise ModelError(f"no backend is the reference for the {model.format} format")
        if (binding := self.binding(model.format)) is None:
            raise ModelError(f"the {name} backend is not installed")
        if model.format in binding.backend.format_names:
            return binding, model
        from inference_engine.models.tflite.cut import convert

        return binding, convert(model, binding.backend.format_names)

    def open(self, model: Model) -> Runner:
        binding, readable = self.readable(model)
        return binding.open(readable)

    def exam(
        self, model: Model, samples: Samples, tolerance: Tolerance, tensors: Runner | Signature
    ) -> Exam:
        """For a route with these tensors. A failure that may pass is a ModelError."""
        check_room(model, (*tensors.inputs, *tensors.outputs))
        limit = self._options.get("load_timeout") or math.inf
        try:
            with self.open(model) as runner:
                limited, seconds = UnderLoadTimeout(runner, limit), min(limit / 2, _USUAL_SECONDS)
                series = answer_all(limited, samples, tolerance, tensors.inputs, seconds)
            return Exam(series, self.oracle(model))
        except ConfigError:
            raise
        except InferenceEngineError as error:
            excuse, (known, _) = self.excuse(model, error), samples.read(tensors)
            return Exam(with_lead_in(known), None, excuse, error.code == NO_TRIAL, lifetime(error))

    def oracle(self, model: Model, opened: Runner | None = None) -> Oracle:
        oracle = Oracle.of(opened) if opened else Oracle(lambda: self._again(model))
        if has_float_weights(model):
            return Oracle(oracle.open, lambda random: self._again(nudged(model, random)))
        return oracle

    @contextlib.contextmanager
    def _again(self, model: Model) -> Iterator[Runner]:
        """It has run the model before, so a failure now says nothing of the route under test."""
        try:
            with self.open(model) as runner:
                yield runner
        except InferenceEngineError as error:
            reason = f"The reference ({self.name(model.format)}) failed: {error.reason}"
            raise error_like(error, reason, "Load it again.") from None

    def excuse(self, model: Model, error: InferenceEngineError) -> str:
        """Why the reference can never answer. Any other cause of its failure is a ModelError."""
        name, why = self.name(model.format), error.reason[:200].rstrip(".")
        if error.code == DAMAGED:
            raise ModelError(
                f"{model.name} is damaged, as the reference ({name}) finds: {why}.",
                advice="Copy or export it again.",
                code=DAMAGED,
            ) from None
        broken = BackendCrashError | BackendUnavailableError | InferenceTimeoutError
        if is_passing(error) or isinstance(error, broken):
            remedy = "Raise `load timeout`" if error.limit else "Load it again"
            if isinstance(error, BackendUnavailableError) and not is_passing(error):
                remedy = (error.advice or f"Reinstall the {name} backend's runtime").rstrip(".")
            raise error_like(
                error,
                f"{model.name} cannot be verified, because the reference ({name}) failed: {why}.",
                f"{remedy}. To go without the check, set verify = no and no op fallback.",
            ) from None
        return why


def check_room(model: Model, specs: Sequence[TensorSpec]) -> None:
    """Refuse at once what could run, but whose trial would have the kernel kill the app."""
    needed = _COPIES * sum(spec.nbytes for spec in specs)
    try:
        check_fits(needed, "a trial")
    except ModelError:
        raise ModelError(
            f"{model.name} cannot be verified: a trial would take about {needed >> 20:,} MiB, "
            "which is more memory than this machine has.",
            advice="To go without the check, set verify = no and no op fallback.",
        ) from None


def error_like(cause: InferenceEngineError, reason: str, advice: str) -> ModelError:
    """A passing fault, as the error that says that a route cannot load."""
    fields: dict[str, Any] = {**cause.fields(), "advice": advice, "transient": True}
    return ModelError(reason, **fields)


class UnderLoadTimeout(Wrapper):
    """Trials are part of loading, so all of them come under one limit, and not under `timeout`."""

    def __init__(self, inner: Runner, seconds: float) -> None:
        super().__init__(inner)
        self._deadline = time.monotonic() + seconds

    def run(self, inputs: Sequence[Array], out: Sequence[Array] | None = None) -> list[Array]:
        if time.monotonic() > self._deadline:
            raise InferenceTimeoutError("The time for trial runs is up.", limit="load timeout")
        return self.inner.run_until(self._deadline, inputs, out, "load timeout")


def time_limited(oracle: Oracle, deadline: float) -> Oracle:
    """The same, whose runs end at a `time.monotonic()`."""

    def limited(opener: Callable[..., Any]) -> Callable[..., Any]:
        @contextlib.contextmanager
        def open(*arguments: Any) -> Iterator[Runner]:
            with opener(*arguments) as runner:
                yield UnderLoadTimeout(runner, deadline - time.monotonic())

        return open

    return Oracle(limited(oracle.open), oracle.open_nudged and limited(oracle.open_nudged))
