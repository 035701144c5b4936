"""Chooses a GPU execution provider, and makes sure that it does the computing."""

from __future__ import annotations

import os
from typing import Any

import onnxruntime as ort

from inference_engine.errors import BackendUnavailableError, ModelError

CPU = "CPUExecutionProvider"
_WEBGPU = "WebGpuExecutionProvider"
#: In order of preference, with their options. TF32 is as coarse as half precision.
PROVIDERS: dict[str, dict[str, str]] = {
    "CUDAExecutionProvider": {"use_tf32": "0"},
    "MIGraphXExecutionProvider": {},
    "ROCMExecutionProvider": {},
    _WEBGPU: {},
}
WAY_OUT = 'Ask for the CPU, or allow it with device="gpu,cpu".'
#: What exporters compute shapes with. Every provider leaves that work to the CPU on purpose.
_SIZE_OPERATORS = {
    *("Shape", "Size", "Gather", "Slice", "Concat", "Split", "Squeeze", "Unsqueeze", "Reshape"),
    *("Cast", "Add", "Sub", "Mul", "Div", "Floor", "Sqrt", "Equal", "Where", "ConstantOfShape"),
}


def choose_provider() -> str:
    available = ort.get_available_providers()
    provider = next((name for name in PROVIDERS if name in available), None)
    if provider is None:
        raise BackendUnavailableError(
            f"ONNX Runtime {ort.__version__} was built without a GPU execution provider.",
            advice=f"Install onnxruntime-gpu in its place. {WAY_OUT}",
        )
    named = os.environ.get("VK_ICD_FILENAMES") or os.environ.get("VK_DRIVER_FILES")
    if provider == _WEBGPU and not named:
        # WebGPU would settle for a driver that imitates a GPU on the CPU.
        kinds = {found.device.type for found in ort.get_ep_devices()}
        if ort.OrtHardwareDeviceType.GPU not in kinds:
            raise BackendUnavailableError(
                "ONNX Runtime found no GPU.",
                advice="If there is one, name its Vulkan driver's .json file in $VK_ICD_FILENAMES.",
            )
    return provider


def check_placement(session: Any, provider: str, model: str) -> str:
    """A sentence for the route, unless the CPU got more than arithmetic on sizes."""
    if provider not in session.get_providers():
        raise BackendUnavailableError(
            f"ONNX Runtime's {provider} did not start.", advice=f"Check its driver. {WAY_OUT}"
        )
    parts = session.get_provider_graph_assignment_info()
    left = {node.op_type for part in parts if part.ep_name == CPU for node in part.get_nodes()}
    # WebGPU leaves most of its own nodes out of that list, but its results lie in its memory.
    on_gpu = any(part.ep_name != CPU for part in parts) or any(
        memory.name != "Cpu" for memory in session.get_output_memory_infos()
    )
    if refused := left - _SIZE_OPERATORS if on_gpu else left:
        raise ModelError(
            f"ONNX Runtime would run {', '.join(sorted(refused))} of {model} on the CPU, because "
            f"its {provider} does not take that.",
            advice=WAY_OUT,
        )
    rest = f", and leaves some {', '.join(sorted(left))} to the CPU" if left else ""
    return f"ONNX Runtime computes on its {provider}{rest}."
