"""Runs an .onnx model on ONNX Runtime."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime as ort

from inference_engine.errors import (
    BackendUnavailableError,
    InferenceError,
    InputError,
    ModelError,
)
from inference_engine.runner import Model, Runner, deliver
from inference_engine.tensors import Array

_LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
_CPU = "CPUExecutionProvider"
_GPUS = [f"{name}ExecutionProvider" for name in ("CUDA", "MIGraphX", "ROCM", "WebGpu")]
_WAY_OUT = 'Ask for the CPU, or allow it with device="gpu,cpu".'
_FATAL_ONLY = 4
_STATUS = ort.capi.onnxruntime_pybind11_state


class OnnxRuntimeRunner(Runner):
    def __init__(self, model: Model, device: str, options: Mapping[str, Any]) -> None:
        super().__init__(model, device, options)
        if model.signature is None:
            raise BackendUnavailableError(
                f"Reading the tensors of {model.name} takes the onnx package.",
                advice="Run: pip install onnx",
            )
        settings = ort.SessionOptions()
        settings.intra_op_num_threads = options.get("threads") or 0
        level = _LEVELS[options.get("optimization") or "all"]
        settings.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
        settings.log_severity_level = _FATAL_ONLY  # It would print each error that it raises.
        provider = _CPU
        if device == "gpu":
            provider = _gpu_provider()
            settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        self._name = model.name
        # From a path, because it keeps bytes for as long as it lives.
        with model.as_files() as paths:
            try:
                self._session = ort.InferenceSession(
                    paths[0], settings, [provider], enable_fallback=False
                )
            except Exception as error:
                raise ModelError(
                    f"ONNX Runtime cannot load {model.name}: {_reason(error)}"
                ) from None
        if provider not in self._session.get_providers():
            raise BackendUnavailableError(f"{provider} did not start.", advice=_WAY_OUT)
        self._inputs = [spec.name for spec in self.inputs]
        self._outputs = [spec.name for spec in self.outputs]
        self.info = {
            "version": f"ONNX Runtime {ort.__version__}",
            "notes": [f"ONNX Runtime optimises at {level}."],
        }

    def run(self, inputs: Sequence[Array], out: Sequence[Array] | None = None) -> list[Array]:
        try:
            results = self._session.run(self._outputs, dict(zip(self._inputs, inputs, strict=True)))
        except Exception as error:
            kind = InputError if isinstance(error, _STATUS.InvalidArgument) else InferenceError
            raise kind(f"ONNX Runtime failed on {self._name}: {_reason(error)}") from None
        return deliver([np.array(result) for result in results], out)

    def close(self) -> None:
        self._session = None


def _gpu_provider() -> str:
    available = ort.get_available_providers()
    if provider := next((name for name in _GPUS if name in available), None):
        return provider
    raise BackendUnavailableError(
        f"ONNX Runtime {ort.__version__} was built without a GPU execution provider.",
        advice=f"Install onnxruntime-gpu in its place. {_WAY_OUT}",
    )


def _reason(error: Exception) -> str:
    return re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", " ".join(str(error).split()))
