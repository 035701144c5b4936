"""Fits a picture to a model's size, and maps places in the model's input back to the picture."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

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

    def to_source(self) -> tuple[Array, Array]:
        """(scale, offset), each as x, y: a point p of the canvas is p * scale + offset."""
        reduction = np.divide(self.source, self.size)
        scale = np.divide(self.window[2:], self.target[2:])
        return scale * reduction, (self.window[:2] - scale * self.target[:2]) * reduction


def place(size: Size, canvas: Size, fit: str | None, source: Size | None = None) -> Placement:
    window, target = (0, 0, *size), (0, 0, *canvas)
    if fit == "letterbox":
        target = _centred(size, canvas)
    elif fit == "crop":
        window = _centred(canvas, size)
    return Placement(size, canvas, window, target, source or size)


def _centred(shape: Size, within: Size) -> Rectangle:
    """The largest rectangle of that shape in the middle of `within`."""
    scale = min(within[0] / shape[0], within[1] / shape[1])
    width, height = (max(1, round(side * scale)) for side in shape)
    return (within[0] - width) // 2, (within[1] - height) // 2, width, height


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
