"""Opens a model on OpenCV, which is imported only then."""

from collections.abc import Mapping
from typing import Any

from inference_engine.runner import Model, Runner


def open_opencv(model: Model, device: str, options: Mapping[str, Any]) -> Runner:
    from inference_engine_opencv.net import OpenCVRunner

    return OpenCVRunner(model, device, options)
