"""Opens a model on ONNX Runtime, which is imported only then."""

import os
from collections.abc import Mapping
from typing import Any

from inference_engine.runner import Model, Runner


def open_onnxruntime(model: Model, device: str, options: Mapping[str, Any]) -> Runner:
    # Its wheels report their use to Microsoft, unless this is set before they are imported.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    if device == "gpu":
        from inference_engine_ort.gpu import open_gpu

        return open_gpu(model, options)
    if device == "npu":
        from inference_engine_ort.npu import NpuRunner

        return NpuRunner(model, options)
    from inference_engine_ort.session import OnnxRuntimeRunner

    return OnnxRuntimeRunner(model, device, options)
