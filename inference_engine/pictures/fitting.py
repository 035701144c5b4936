"""Fits a picture to a model's size, and maps places in the model's input back to the picture."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, NamedTuple

import numpy as np

from inference_engine.errors import InputError
from inference_engine.pictures.preprocess import Preprocess
from inference_engine.tensors import Array

Size = tuple[int, int]
#: x, y, width and height.
Rectangle = tuple[int, int, int, int]


class Placement(NamedTuple):
    """The `window` of a picture of `size` becomes the `target` on the model's `canvas`."""

    size: Size
    canvas: Size
    window: Rectangle
    target: Rectangle
    #: The size that results refer to. It is above `size` for a JPEG decoded at reduced size.
    source: Size

    @functools.lru_cache(16)  # noqa: B019
    def scale_and_offset(self) -> tuple[Array, Array]:
        """Each as x, y: a point p of the canvas is p * scale + offset."""
        reduction = np.divide(self.source, self.size)
        scale = np.divide(self.window[2:], self.target[2:])
        return scale * reduction, (self.window[:2] - scale * self.target[:2]) * reduction

    @functools.lru_cache(16)  # noqa: B019
    def seen(self) -> tuple[Array, Array]:
        """The window's upper left and lower right, as places in the source."""
        start, end = np.reshape(self.window, (2, 2)).cumsum(0) * self.source / self.size
        return start, end


def place(
    size: Size, source: Size, region: Rectangle, canvas: Size, steps: Preprocess
) -> Placement:
    """Fits the `region` of a picture of `size` to the canvas."""
    window, target = region, (0, 0, *canvas)
    if steps.fit == "letterbox":
        target = _centred(region[2:], target)
        if steps.align == "top-left":
            target = (0, 0, *target[2:])
    elif steps.fit == "crop":
        window = _centred(canvas, region)
    return Placement(size, canvas, window, target, source)


def _centred(shape: Size, within: Rectangle) -> Rectangle:
    """The largest rectangle of that shape in the middle of `within`."""
    x, y, full_width, full_height = within
    scale = min(full_width / shape[0], full_height / shape[1])
    width, height = (max(1, round(side * scale)) for side in shape)
    return x + (full_width - width) // 2, y + (full_height - height) // 2, width, height


def region_within(size: Size, source: Size, corners: Any) -> Rectangle:
    """The pixels, at least one, that the source's (x1, y1, x2, y2) covers of it at `size`."""
    with contextlib.suppress(TypeError, ValueError):
        start, end = np.asarray(corners, float).reshape(2, 2).clip(0, source) * size / source
        if (start < end).all():
            start = np.minimum(start.round(), np.subtract(size, 1))
            sides = np.maximum(end.round() - start, 1)
            return int(start[0]), int(start[1]), int(sides[0]), int(sides[1])
    raise InputError(
        f"region={corners!r:.80} is no part of this picture of {source[0]}x{source[1]}.",
        advice="Give its corners in pixels, as (x1, y1, x2, y2).",
    )


def padded(pixels: Array, placement: Placement, fill: int) -> Array:
    """The target's pixels on the canvas, with opaque bars of `fill` around them."""
    x, y, width, height = placement.target
    if (width, height) == placement.canvas:
        return pixels
    canvas = np.full((*placement.canvas[::-1], *pixels.shape[2:]), fill, np.uint8)
    if pixels.shape[2:] == (4,):
        canvas[..., 3] = 255
    canvas[y : y + height, x : x + width] = pixels
    return canvas
