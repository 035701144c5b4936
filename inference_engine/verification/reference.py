"""For each format, the backend whose answers count as right."""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Sequence
from typing import Any

from inference_engine.config.reader import Config
from inference_engine.config.registry import Registry
from inference_engine.errors import (
    BackendCrashError,
    BackendUnavailableError,
    InferenceEngineError,
    InferenceTimeoutError,
    ModelError,
)
from inference_engine.isolation.binding import NOT_INSTALLED, Binding
from inference_engine.models.files import check_fits
from inference_engine.routing.request import Request
from inference_engine.routing.route import Route
from inference_engine.routing.router import Router
from inference_engine.runner import Model, Runner
from inference_engine.tensors import Array, TensorSpec
from inference_engine.verification.faults import DAMAGED, is_passing
from inference_engine.verification.search import choose_trials
from inference_engine.verification.tolerance import Tolerance
from inference_engine.verification.trials import Trial, answer

#: A model whose trials would take the reference longer gets fewer.
_USUAL_SECONDS = 30.0
#: Of the inputs and outputs, in the app, the workers and the memory between them.
_COPIES = 4
_KEPT_KEYS = ("python", "environment", "cache")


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

    def trials(
        self, model: Model, tolerance: Tolerance, specs: Sequence[TensorSpec] | None = None
    ) -> list[Trial]:
        """Telling inputs with their right outputs, or an error for `excuse`."""
        seconds = self._options.get("load_timeout") or math.inf
        with self.open(model) as runner:
            budget = min(seconds / 2, _USUAL_SECONDS)
            return choose_trials(UnderLoadTimeout(runner, seconds), tolerance, specs, budget)

    def answer(self, model: Model, inputs: list[list[Array]], tolerance: Tolerance) -> list[Trial]:
        """The right outputs for these inputs, with their noise, or an error for `excuse`."""
        with self.open(model) as runner:
            return answer(runner, inputs, tolerance)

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


class UnderLoadTimeout(Runner):
    """Trials are part of loading, so all of them come under one limit, and not under `timeout`."""

    def __init__(self, runner: Runner, seconds: float) -> None:
        self._runner, self._deadline = runner, time.monotonic() + seconds
        self.inputs, self.outputs, self.stateful = runner.inputs, runner.outputs, runner.stateful

    def run(self, inputs: Sequence[Array], out: Sequence[Array] | None = None) -> list[Array]:
        if time.monotonic() > self._deadline:
            raise InferenceTimeoutError("The time for trial runs is up.", limit="load timeout")
        return self._runner.run_until(self._deadline, inputs, out, "load timeout")

    def reset(self) -> None:
        self._runner.reset()
