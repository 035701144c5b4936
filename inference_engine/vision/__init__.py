"""Pictures in, answers out: labels, boxes, a mask or keypoints. Also what a decoder is made of."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from inference_engine.models.scores import DEFAULT_TOP, best_classes, both_classes, holds_reals
    from inference_engine.models.tflite.flatbuffer import Table
    from inference_engine.pictures.fitter import Origin
    from inference_engine.pictures.pixels import opencv
    from inference_engine.vision.decoder import Decoder, Layout
    from inference_engine.vision.outputs import Facts, Output
    from inference_engine.vision.predictor import Predictor
    from inference_engine.vision.results import (
        Classification,
        Detections,
        Keypoints,
        Result,
        Segmentation,
    )

__all__ = [
    "DEFAULT_TOP", "Classification", "Decoder", "Detections", "Facts", "Keypoints", "Layout",
    "Origin", "Output", "Predictor", "Result", "Segmentation", "Table", "best_classes",
    "both_classes", "holds_reals", "opencv",
]  # fmt: skip
_MODULES = (
    "vision.results", "vision.predictor", "vision.decoder", "models.scores", "pictures.pixels",
    "models.tflite.flatbuffer",
)  # fmt: skip


def __getattr__(name: str) -> Any:
    # Names load on first use, so that importing the package costs an app nothing.
    for module in _MODULES if name in __all__ else ():
        if value := getattr(importlib.import_module(f"inference_engine.{module}"), name, None):
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
