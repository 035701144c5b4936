"""Runs on a GPU's execution provider, and makes sure that it does the computing."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
from collections.abc import Mapping
from typing import Any

import onnxruntime as ort

from inference_engine.errors import BackendUnavailableError, InferenceEngineError, ModelError
from inference_engine.runner import Model, cached_directory, locked_directory
from inference_engine_ort.providers import CPU, Provider, as_text, full_name
from inference_engine_ort.session import ProviderRunner

_CUDA, _TENSORRT = "CUDAExecutionProvider", "TensorrtExecutionProvider"
_WEBGPU = "WebGpuExecutionProvider"
#: In order of preference, with their options. TF32 is as coarse as half precision.
_PROVIDERS: dict[str, dict[str, str]] = {
    _CUDA: {"use_tf32": "0"},
    "MIGraphXExecutionProvider": {},
    "ROCMExecutionProvider": {},
    _WEBGPU: {},
}
_WAY_OUT = 'Ask for the CPU, or allow it with device="gpu,cpu".'
#: What exporters compute shapes with. Every provider leaves that work to the CPU on purpose.
_SIZE_OPERATORS = {
    *("Shape", "Size", "Gather", "Slice", "Concat", "Split", "Squeeze", "Unsqueeze", "Reshape"),
    *("Cast", "Add", "Sub", "Mul", "Div", "Floor", "Sqrt", "Equal", "Where", "ConstantOfShape"),
}


def open_gpu(model: Model, options: Mapping[str, Any]) -> GpuRunner:
    name, given = _choose(options.get("execution_provider")), options.get("provider_options")
    if name == _TENSORRT:
        return _open_tensorrt(model, options)
    return GpuRunner(model, options, [Provider(name, _PROVIDERS[name] | as_text(given))])


def _open_tensorrt(model: Model, options: Mapping[str, Any]) -> GpuRunner:
    """With CUDA for the operators that it leaves, and a cache, as an engine takes minutes."""
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # TensorRT has no option for it.
    settings = {"trt_fp16_enable": str(bool(options.get("allow_fp16")))}
    settings |= as_text(options.get("provider_options"))
    variant = hashlib.sha256(repr([ort.__version__, sorted(settings.items())]).encode())
    folder = cached_directory(model, f"tensorrt-{variant.hexdigest()[:16]}", options.get("cache"))
    with contextlib.suppress(OSError):
        os.makedirs(folder, exist_ok=True)

    def open_with(**cache: str) -> GpuRunner:
        providers = [Provider(_TENSORRT, cache | settings), Provider(_CUDA, _PROVIDERS[_CUDA])]
        return GpuRunner(model, options, providers)

    if not os.access(folder, os.W_OK):
        return open_with()
    cache = {"trt_engine_cache_enable": "True", "trt_engine_cache_path": folder}
    with locked_directory(os.path.dirname(folder)):
        if os.listdir(folder):
            # An engine that is half written, or from another TensorRT, fails to load.
            with contextlib.suppress(InferenceEngineError):
                return open_with(**cache)
            shutil.rmtree(folder)
            os.mkdir(folder)
        return open_with(**cache)


def _choose(named: str | None) -> str:
    available = ort.get_available_providers()
    wanted = [full_name(named)] if named else _PROVIDERS
    provider = next((name for name in wanted if name in available), None)
    if provider is None:
        lacking = full_name(named) if named else "a GPU execution provider"
        raise BackendUnavailableError(
            f"ONNX Runtime {ort.__version__} was built without {lacking}.",
            advice=f"Install onnxruntime-gpu, or the board's own build, in its place. {_WAY_OUT}",
        )
    driver = os.environ.get("VK_ICD_FILENAMES") or os.environ.get("VK_DRIVER_FILES")
    if provider == _WEBGPU and not driver:
        # WebGPU would settle for a driver that imitates a GPU on the CPU.
        kinds = {found.device.type for found in ort.get_ep_devices()}
        if ort.OrtHardwareDeviceType.GPU not in kinds:
            raise BackendUnavailableError(
                "ONNX Runtime found no GPU.",
                advice="If there is one, name its Vulkan driver's .json file in $VK_ICD_FILENAMES.",
            )
    return provider


class GpuRunner(ProviderRunner):
    """It refuses a model of which the CPU would get more than arithmetic on sizes."""

    def _account_for(self, placed: Mapping[str, list[str]]) -> str:
        provider, left = self._providers[0].name, set(placed.get(CPU, ()))
        on_gpu = bool(placed.keys() - {CPU})
        if provider == _WEBGPU and not on_gpu:
            # It leaves most of its own nodes out of the list, but its results lie in its memory.
            on_gpu = any(each.name != "Cpu" for each in self._session.get_output_memory_infos())
        if refused := left - _SIZE_OPERATORS if on_gpu else left:
            raise ModelError(
                f"ONNX Runtime would run {', '.join(sorted(refused))} of {self._model.name} on the "
                f"CPU, because its {provider} does not take that.",
                advice=_WAY_OUT,
            )
        if provider == _TENSORRT:
            if provider not in placed:
                raise ModelError(
                    f"{provider} took none of the operators of {self._model.name}.",
                    advice="To run it on CUDA, remove `execution provider`.",
                )
            self.info = {**self.info, "shares": self._shares(placed)}
        rest = f", and leaves some {', '.join(sorted(left))} to the CPU" if left else ""
        return f"ONNX Runtime computes on its {provider}{rest}."
