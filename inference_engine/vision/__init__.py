"""Pictures in, answers out: labels, boxes, a mask or keypoints."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from inference_engine.vision.predictor import Predictor
    from inference_engine.vision.results import Classification, Detections, Keypoints, Segmentation

__all__ = ["Classification", "Detections", "Keypoints", "Predictor", "Segmentation"]


def __getattr__(name: str) -> Any:
    # Names load on first use, as every descriptor imports this package for its settings.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "predictor" if name == "Predictor" else "results"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
