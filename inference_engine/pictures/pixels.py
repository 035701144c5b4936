"""Resizes, reorders and maps arrays of uint8 pixels.

OpenCV is the fastest at these, but it is optional. Without it, Pillow and NumPy give the very same
values, so a picture makes one tensor on every machine.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from inference_engine._util.libraries import needed_for
from inference_engine.errors import BackendUnavailableError, InputError
from inference_engine.pictures.fitting import Placement, Size
from inference_engine.pictures.frames import YUV
from inference_engine.tensors import Array

#: Pillow's modes in which every channel is resized on its own. RGBA would be weighed by alpha.
_MODES = {1: "L", 3: "RGB", 4: "CMYK"}
#: The types that OpenCV's look-up table can hold.
_TABLE_TYPES = frozenset(map(np.dtype, "u1 i1 u2 i2 i4 f4 f8".split()))  # noqa: SIM905
#: A picture is halved while it is more than this many times too large, and only then filtered.
HALVED_FROM = 4
#: On so few pixels the filter alone takes under a millisecond.
_FEW_PIXELS = 1 << 18


@functools.cache
def optional_opencv() -> Any:
    try:
        import cv2
    except ImportError:
        return None
    return cv2


def opencv() -> Any:
    if (cv2 := optional_opencv()) is None:
        raise BackendUnavailableError(
            "This needs OpenCV (opencv-python-headless), which cannot be imported.",
            advice='To install it: pip install "inference-engine[vision]"',
        )
    return cv2


def raise_if_too_large(error: Exception) -> None:
    """For a MemoryError, or OpenCV's error for the same or for a side that it cannot handle."""
    if isinstance(error, MemoryError) or type(error).__module__ == "cv2":
        reason = getattr(error, "err", "") or "memory ran out"
        advice = "Scale it down first."
        raise InputError(f"The picture is too large: {reason}.", advice=advice) from error


def resized(pixels: Any, placement: Placement, resample: str | None) -> Array:
    """The window of an array or a Pillow image at the target's size. It may be a view."""
    x, y, width, height = placement.window
    size = placement.target[2:]
    if not isinstance(pixels, np.ndarray) and resample == "antialias" and pixels.mode != "RGBA":
        # It stays with Pillow, since copying it out and back takes as long as the filter.
        whole = pixels.size == (width, height)
        part = pixels if whole else pixels.crop((x, y, x + width, y + height))
        return _antialiased(part, width, height, size)
    window = np.asarray(pixels)[y : y + height, x : x + width]
    if size == (width, height):
        return window
    if resample == "antialias":
        return _antialiased(window, width, height, size)
    cv2 = optional_opencv()
    return np.asarray(cv2.resize(window, size)) if cv2 else _linear(window, size)


def converted(pixels: Array, order: str, wanted: str) -> Array:
    """From one of grey, rgb, bgr, rgba and bgra, or from YUV, to another. New alpha is opaque."""
    if order == wanted:
        return pixels
    if order in YUV:
        return np.asarray(opencv().cvtColor(pixels, _conversion(f"YUV2{wanted}_{order}")))
    if wanted == "grey":  # OpenCV rounds this one differently.
        return np.asarray(_image(converted(pixels, order, "rgb")).convert("L"))
    if cv2 := optional_opencv():
        return np.asarray(cv2.cvtColor(pixels, _conversion(f"{order}2{wanted}")))
    planes = {"a": np.full(pixels.shape[:2], 255, np.uint8)}
    if order == "grey":
        planes |= dict.fromkeys("rgb", pixels)
    else:
        planes |= {channel: pixels[..., position] for position, channel in enumerate(order)}
    return np.stack([planes[channel] for channel in wanted], axis=2)


def looked_up(pixels: Array, table: Array) -> Array:
    """Each value's entry in a table of [256, 1, channels], or of [256, 1, 1] for all channels."""
    if table.dtype in _TABLE_TYPES and (cv2 := optional_opencv()):
        return np.asarray(cv2.LUT(pixels, table))
    return np.asarray(table[np.atleast_3d(pixels), 0, np.arange(table.shape[2])])


@functools.cache
def _conversion(name: str) -> Any:
    return getattr(opencv(), "COLOR_" + name.upper().replace("GREY", "GRAY"))


@needed_for("A picture")
def _image(pixels: Any) -> Any:
    from PIL import Image

    if isinstance(pixels, Image.Image):
        return pixels
    mode = _MODES[pixels.shape[2] if pixels.ndim == 3 else 1]
    return Image.frombytes(mode, pixels.shape[1::-1], np.ascontiguousarray(pixels).data)


@needed_for("A picture")
def _antialiased(pixels: Any, width: float, height: float, size: Size) -> Array:
    """Pillow's bilinear filter, to within a few levels. On a whole frame that is slow."""
    from PIL.Image import Resampling

    while width * height > _FEW_PIXELS and min(width / size[0], height / size[1]) > HALVED_FROM:
        pixels, width, height = _halved(pixels), width / 2, height / 2
    return np.asarray(_image(pixels).resize(size, Resampling.BILINEAR, (0, 0, width, height)))


def _halved(pixels: Any) -> Any:
    """The mean of each 2x2 block. An odd side's last pixels count twice."""
    if not isinstance(pixels, np.ndarray) or (cv2 := optional_opencv()) is None:
        return _image(pixels).reduce(2)
    odd_rows, odd_columns = pixels.shape[0] % 2, pixels.shape[1] % 2
    if odd_rows or odd_columns:
        pixels = cv2.copyMakeBorder(pixels, 0, odd_rows, 0, odd_columns, cv2.BORDER_REPLICATE)
    return np.asarray(cv2.resize(pixels, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA))


def _linear(pixels: Array, size: Size) -> Array:
    """`cv2.resize`, in its fixed-point arithmetic of 11 bits."""
    channels = np.atleast_3d(pixels)
    left, right, across = _neighbours(pixels.shape[1], size[0])
    top, bottom, down = _neighbours(pixels.shape[0], size[1])

    def weighed(rows: Array, weights: Array) -> Array:
        row = channels[rows][:, left] * across[0] + channels[rows][:, right] * across[1]
        return np.asarray(((row >> 4) * weights[..., None]) >> 16)

    total = (weighed(top, down[0]) + weighed(bottom, down[1]) + 2) >> 2
    return np.asarray(total.astype(np.uint8).reshape(*size[::-1], *pixels.shape[2:]))


def _neighbours(length: int, wanted: int) -> tuple[Array, Array, Array]:
    """For each new pixel of an axis, the two old ones around it, and their weights."""
    places = ((np.arange(wanted) + 0.5) * (length / wanted) - 0.5).astype(np.float32)
    before = np.floor(places)
    weights = np.rint(np.stack([1 - (places - before), places - before]) * 2048).astype(np.int32)
    first, second = (np.clip(before + step, 0, length - 1).astype(int) for step in (0, 1))
    return first, second, weights[..., None]
