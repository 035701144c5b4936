"""For each format, the backend whose answers count as right."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Sequence
from typing import Any

from inference_engine.config.reader import Config
from inference_engine.dispatch.binding import Binding
from inference_engine.dispatch.registry import Registry
from inference_engine.dispatch.request import Request
from inference_engine.dispatch.route import Route
from inference_engine.dispatch.routing import Router
from inference_engine.errors import BackendUnavailableError, InferenceTimeoutError, ModelError
from inference_engine.runner import Model, Runner
from inference_engine.tensors import Array
from inference_engine.verification.tolerance import Tolerance
from inference_engine.verification.trials import Trial, choose_trials


class Reference:
    """It runs on the CPU in a worker, whatever the INI says of delegates or MLAPI."""

    def __init__(self, config: Config, registry: Registry) -> None:
        self._registry = registry
        self._bindings: dict[str, Binding | None] = {}
        #: Nothing of the INI but where each runtime is installed.
        self.config = Config(
            sections={
                name: {"python": config.section(name)["python"]}
                for name in registry.backends
                if "python" in config.section(name)
            }
        )

    def name(self, format: str) -> str | None:
        return self._registry.reference_for(format)

    def binding(self, format: str) -> Binding | None:
        """None where the format has no reference, or its runtime is not installed."""
        if format not in self._bindings:
            self._bindings[format] = None
            if name := self.name(format):
                request = Request(name, "cpu", {"isolation": "process", "timeout": 600})
                route = next(Router(request, self.config, self._registry).candidates()).outcome
                if isinstance(route, Route):
                    with contextlib.suppress(BackendUnavailableError):
                        self._bindings[format] = Binding(route, self._registry)
        return self._bindings[format]

    def identity(self, format: str) -> Any:
        """What a cached verdict depends on."""
        binding = self.binding(format)
        return binding and [binding.label, binding.probe.version, binding.python]

    def readable(self, model: Model) -> Model:
        """The model in a format that its reference reads, or a ModelError where it has none."""
        if (name := self.name(model.format)) is None:
            raise ModelError(f"no backend is the reference for the {model.format} format")
        formats = self._registry.get(name).format_names
        if model.format in formats:
            return model
        from inference_engine.models.tflite.cut import convert

        return convert(model, formats)

    def open(self, model: Model) -> Runner:
        readable = self.readable(model)
        if (binding := self.binding(model.format)) is None:
            raise ModelError(f"the {self.name(model.format)} backend is not installed")
        return binding.open(readable)

    def trials(self, model: Model, tolerance: Tolerance, seconds: float = math.inf) -> list[Trial]:
        """Telling inputs with their right outputs, or an error that says why there are none."""
        backend = f"the {self.name(model.format)} backend"
        with self.open(model) as runner:
            try:
                if trials := choose_trials(UnderLoadTimeout(runner, seconds), tolerance):
                    return trials
            except InferenceTimeoutError:
                late = f"{backend} needs longer for its trial runs than `load timeout`"
                raise InferenceTimeoutError(late, limit="load timeout") from None
        raise ModelError(f"{backend} refuses every trial input")


class UnderLoadTimeout(Runner):
    """Trials are part of loading, so all of them come under one limit, and not under `timeout`."""

    def __init__(self, runner: Runner, seconds: float) -> None:
        self._runner, self._deadline = runner, time.monotonic() + seconds
        self.inputs, self.outputs = runner.inputs, runner.outputs

    def run(self, inputs: Sequence[Array], out: Sequence[Array] | None = None) -> list[Array]:
        if time.monotonic() > self._deadline:
            raise InferenceTimeoutError("The time for trial runs is up.", limit="load timeout")
        return self._runner.run_until(self._deadline, inputs, out, "load timeout")

    def reset(self) -> None:
        self._runner.reset()
