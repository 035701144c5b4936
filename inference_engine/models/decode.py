"""The settings that say how a model's outputs become a result."""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from inference_engine.errors import InputError
from inference_engine.pictures.preprocess import choice

TASKS = ("classify", "detect", "segment", "pose")
#: The settings that are one of a few words.
CHOICES = {
    "box_order": ("xyxy", "yxyx", "xywh", "cxcywh"),
    "units": ("pixels", "fractions"),
    "activation": ("sigmoid", "softmax", "none"),
}
OTHER_TASK_NAMES = {
    "classification": "classify", "image-classification": "classify",
    "detection": "detect", "object-detection": "detect",
    "segmentation": "segment", "semantic": "segment", "semantic-segmentation": "segment",
    "keypoints": "pose",
}  # fmt: skip
_OTHER_KIND_NAMES = {"yolo11": "yolov8", "yolov11": "yolov8", "yolo26": "yolov10"}


@dataclass(frozen=True, kw_only=True)
class Decode:
    """A descriptor's `decode` section. What is None comes from the file, or has a default."""

    #: The name of a decoder, which a plugin provides.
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
    #: What each number in a row is.
    columns: tuple[str, ...] | None = None
    activation: str | None = None
    #: The only classes to give, by label or id.
    classes: tuple[str | int, ...] | None = None

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def updated(self, **settings: Any) -> Decode:
        return replace(self, **settings)

    def __post_init__(self) -> None:
        for name, value in self.given.items():
            object.__setattr__(self, name, _checked(name, value))


def task_name(typed: object) -> str:
    return choice("task", OTHER_TASK_NAMES.get(str(typed).lower(), typed), TASKS)


def typed_classes(words: Iterable[str]) -> list[str | int]:
    """In a descriptor or a flag, a number is an id and anything else a label."""
    return [int(word) if word.strip().isdecimal() else word.strip() for word in words]


def _checked(name: str, value: Any) -> object:
    if name == "kind":
        word = str(value).strip().lower()
        return _OTHER_KIND_NAMES.get(word, word)
    if name in CHOICES:
        return choice(name, value, CHOICES[name])
    if name in ("threshold", "overlap"):
        if isinstance(value, numbers.Real) and 0 <= float(value) <= 1:
            return float(value)
        raise InputError(f"{name}={value!r} is not valid. Give a number from 0 to 1.")
    if name in ("top", "background"):
        return _whole(name, value, lowest=1 if name == "top" else 0)
    items = [value] if isinstance(value, str) or not isinstance(value, Iterable) else list(value)
    if not items:
        raise InputError(f"{name} is empty. Name at least one, or leave it out.")
    if name == "columns":
        return tuple(",".join(map(str, items)).lower().replace(",", " ").split())
    return tuple(item if isinstance(item, str) else _whole(name, item, 0) for item in items)


def _whole(name: str, value: Any, lowest: int) -> int:
    # background=False would be class 0, the opposite of what it says.
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if is_number and lowest <= value < 2**63 and value == int(value):
        return int(value)
    raise InputError(f"{name}={value!r} is not valid. Give a whole number from {lowest}.")
