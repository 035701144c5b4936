"""Opens a model on ONNX Runtime, which is imported only then."""

from collections.abc import Mapping
from typing import Any

from inference_engine.runner import Model, Runner


def open_onnxruntime(model: Model, device: str, options: Mapping[str, Any]) -> Runner:
    from inference_engine_ort.session import OnnxRuntimeRunner

    return OnnxRuntimeRunner(model, device, options)
