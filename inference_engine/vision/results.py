"""What a Predictor answers. Places are in the source picture's own pixels, best first."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Self

import numpy as np

from inference_engine._util.json_data import plain
from inference_engine.errors import InputError
from inference_engine.tensors import Array
from inference_engine.vision.drawing import Canvas


@dataclass(kw_only=True, eq=False)
class Result:
    task: ClassVar[str]
    #: The picture's width and height.
    size: tuple[int, int]
    #: The `color` of the frame that it was found in.
    color: str = field(default="rgb", repr=False)
    #: How many bits a 16-bit picture was said to use.
    bits: int | None = field(default=None, repr=False)

    def draw(self, picture: Any, color: str | None = None) -> Array:
        """A copy of the picture with this drawn on it: BGR for a BGR frame, and otherwise RGB."""
        canvas = Canvas(picture, color or self.color, self.size, self.bits)
        self._draw(canvas)
        return canvas.pixels

    def to_dict(self) -> dict[str, Any]:
        """Plain data, fit for JSON."""
        return {"task": self.task, "width": self.size[0], "height": self.size[1], **self._data()}

    def _draw(self, canvas: Canvas) -> None:
        raise InputError(f"A result of the task {self.task} cannot be drawn.")

    def _data(self) -> dict[str, Any]:
        """By default, the fields that a plugin's subclass adds and shows."""
        own = [each.name for each in fields(self) if each.repr and each.name != "size"]
        return {name: plain(getattr(self, name)) for name in own}


@dataclass(kw_only=True, eq=False)
class Scored(Result):
    """An index, a slice, a mask or a list of positions gives a result of just those."""

    class_ids: Array
    scores: Array
    #: The name of each of `class_ids`. A class without one is "class 7".
    labels: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: Any) -> Self:
        rows = np.atleast_1d(np.arange(len(self))[index])
        if rows.ndim > 1:  # As from found[found.labels == "cat"], which compares a tuple.
            raise IndexError(f"{index!r:.60} is no position, slice, mask or list of positions.")
        arrays = {name: each[rows] for name, each in vars(self).items() if hasattr(each, "dtype")}
        return replace(self, labels=tuple(self.labels[row] for row in rows), **arrays)

    def __iter__(self) -> Iterator[Self]:
        return (self[row] for row in range(len(self)))

    def _captions(self) -> list[tuple[int, str]]:
        rows = zip(self.class_ids.tolist(), self.labels, self.scores, strict=True)
        return [(class_id, f"{label} {score:.2f}") for class_id, label, score in rows]

    def _data(self) -> dict[str, Any]:
        ids, scores = self.class_ids.tolist(), _rounded(self.scores, 6)
        return {"class_ids": ids, "scores": scores, "labels": list(self.labels)}


@dataclass(kw_only=True, eq=False)
class Classification(Scored):
    task = "classify"

    def _draw(self, canvas: Canvas) -> None:
        canvas.legend(self._captions())


@dataclass(kw_only=True, eq=False)
class Detections(Scored):
    task = "detect"
    #: float32 [N, 4] as x1, y1, x2, y2.
    boxes: Array

    def _draw(self, canvas: Canvas) -> None:
        canvas.boxes(self.boxes, self._captions())

    def _data(self) -> dict[str, Any]:
        return super()._data() | {"boxes": _rounded(self.boxes, 2)}


@dataclass(kw_only=True, eq=False)
class Segmentation(Result):
    """`to_dict` does not hold the mask, only how many pixels each class has."""

    task = "segment"
    #: The class of each pixel, as [height, width]: uint8, or uint16 past 256 classes.
    mask: Array = field(repr=False)
    #: Every class's name.
    labels: tuple[str, ...]

    def _areas(self) -> list[tuple[int, int]]:
        counts = np.bincount(self.mask.ravel())
        return [(int(i), int(counts[i])) for i in np.argsort(-counts, kind="stable") if counts[i]]

    def _draw(self, canvas: Canvas) -> None:
        canvas.tint(self.mask)
        shares = [(i, pixels / self.mask.size) for i, pixels in self._areas() if i]
        canvas.legend(
            [(i, f"{self.labels[i]}: {share:.0%}") for i, share in shares if share > 0.005]
        )

    def _data(self) -> dict[str, Any]:
        classes = [{"class_id": i, "label": self.labels[i], "pixels": n} for i, n in self._areas()]
        return {"classes": classes}


@dataclass(kw_only=True, eq=False)
class Keypoints(Result):
    task = "pose"
    #: float32 [people, K, 2] as x, y.
    points: Array
    #: float32 [people, K].
    scores: Array

    def __len__(self) -> int:
        return len(self.scores)

    def _draw(self, canvas: Canvas) -> None:
        for person, (points, scores) in enumerate(zip(self.points, self.scores, strict=True)):
            canvas.skeleton(points, scores, person)

    def _data(self) -> dict[str, Any]:
        return {"points": _rounded(self.points, 2), "scores": _rounded(self.scores, 6)}


def _rounded(values: Array, digits: int) -> Any:
    return plain(values.astype(np.float64).round(digits))
