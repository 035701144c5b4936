"""The settings that say how a model's outputs become a result."""

from __future__ import annotations

import numbers
from dataclasses import dataclass, replace
from typing import Any

from inference_engine.errors import InputError
from inference_engine.pictures.preprocess import choice

TASKS = ("classify", "detect", "segment", "pose")
#: The task of each kind of output.
KINDS = {
    "scores": "classify", "logits": "classify",
    "ssd": "detect", "boxes": "detect", "yolov5": "detect", "yolov8": "detect",
    "yolov10": "detect", "mask": "segment", "movenet": "pose",
}  # fmt: skip
BOX_ORDERS = ("xyxy", "yxyx", "xywh", "cxcywh")
_CHOICES = {"kind": tuple(KINDS), "box_order": BOX_ORDERS, "units": ("pixels", "fractions")}
_OTHER_NAMES = {
    "classification": "classify", "detection": "detect", "segmentation": "segment",
    "keypoints": "pose", "yolo11": "yolov8", "yolov11": "yolov8", "yolo26": "yolov10",
}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Decode:
    """A descriptor's `decode` section. What is None follows from the outputs, or has a default."""

    kind: str | None = None
    #: The lowest score that counts.
    threshold: float | None = None
    #: Of two boxes of one class whose intersection over union is above this, the worse is dropped.
    overlap: float | None = None
    #: The most results to give.
    top: int | None = None
    box_order: str | None = None
    units: str | None = None
    #: A class that is never a result.
    background: int | None = None

    def updated(self, **settings: Any) -> Decode:
        return replace(self, **settings)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None:
                object.__setattr__(self, name, _checked(name, value))


def task_name(typed: object) -> str:
    return _word("task", typed, TASKS)


def _word(name: str, typed: object, known: tuple[str, ...]) -> str:
    other = _OTHER_NAMES.get(str(typed).lower())
    return choice(name, other if other in known else typed, known)


def _checked(name: str, value: object) -> str | float:
    if name in _CHOICES:
        return _word(name, value, _CHOICES[name])
    number = float(value) if isinstance(value, numbers.Real) else float("nan")
    if name in ("threshold", "overlap"):
        if 0 <= number <= 1:
            return number
        raise InputError(f"{name}={value!r} is not valid. Give a number from 0 to 1.")
    lowest = 1 if name == "top" else 0
    # background=False would be class 0, the opposite of what it says.
    if number.is_integer() and number >= lowest and not isinstance(value, bool):
        return int(number)
    raise InputError(f"{name}={value!r} is not valid. Give a whole number from {lowest}.")
