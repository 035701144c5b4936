"""Fits a picture to a model's size, and maps places in the model's input back to the picture."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from inference_engine.errors import BackendUnavailableError, InputError
from inference_engine.tensors import Array

if TYPE_CHECKING:
    from PIL.Image import Image

Size = tuple[int, int]
#: x, y, width and height.
Rectangle = tuple[int, int, int, int]
#: Rows that Pillow gets at once: few enough to stay in the CPU's cache.
_STRIP = 64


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


def opencv() -> Any:
    try:
        import cv2
    except ImportError as error:
        raise BackendUnavailableError(
            f"This needs OpenCV, which cannot be imported: {error}.",
            advice='To install it: pip install "inference-engine[vision]"',
        ) from None
    return cv2


def out_of_room(error: Exception) -> InputError:
    """For a MemoryError, or OpenCV's error for the same or for a side that it cannot handle."""
    reason = getattr(error, "err", "") or "memory ran out"
    return InputError(f"The picture is too large: {reason}.", advice="Scale it down first.")


def resized(picture: Image | Array, placement: Placement, resample: str) -> Array:
    """The window at the target's size. It may be a view of the given pixels."""
    x, y, width, height = placement.window
    size = placement.target[2:]
    if isinstance(picture, np.ndarray) or resample == "linear":
        pixels = np.asarray(picture)[y : y + height, x : x + width]
        if size == (width, height):
            return pixels
        if resample == "linear":
            return opencv().resize(pixels, size)  # type: ignore[no-any-return]
        return _antialiased(pixels, size)
    from PIL.Image import Resampling

    if picture.size != (width, height):
        picture = picture.crop((x, y, x + width, y + height))
    return np.asarray(picture.resize(size, Resampling.BILINEAR))


def _antialiased(pixels: Array, size: Size) -> Array:
    """Pillow's bilinear resize, without its copy of the whole frame where that can be avoided."""
    from PIL import Image

    height, width = pixels.shape[:2]
    bilinear = Image.Resampling.BILINEAR
    # It rounds between its two passes, and starts with the rows unless the picture is tall.
    if pixels.shape[2:] == (3,) and width - size[0] >= max(1, height - size[1]):
        image = Image.new("RGB", (size[0], height))
        for y in range(0, height, _STRIP):
            strip = Image.fromarray(pixels[y : y + _STRIP])
            image.paste(strip.resize((size[0], strip.height), bilinear), (0, y))
    else:
        image = Image.fromarray(pixels)
    return np.asarray(image.resize(size, bilinear))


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
