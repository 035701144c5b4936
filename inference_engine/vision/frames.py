"""Turns a camera's frame or a picture into a model's input, shrinking it before anything else."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from inference_engine.errors import InputError
from inference_engine.tensors import Array, TensorSpec, describe
from inference_engine.vision.fitting import Placement, Size, opencv, padded, place, resized
from inference_engine.vision.pictures import read_picture
from inference_engine.vision.preprocess import Geometry, Preprocess, choice, color_name

COLORS = ("rgb", "bgr", "grey", "nv12")
#: BT.601 with video range, as OpenCV reads NV12: rows give R, G and B from (Y, U, V, 1).
_YUV = np.array([[1.164, 0, 1.596], [1.164, -0.391, -0.813], [1.164, 2.018, 0]])
_YUV = np.column_stack([_YUV, -_YUV @ (16, 128, 128)])
#: The types that OpenCV's look-up table can hold.
_TABLE_TYPES = ("uint8", "int8", "uint16", "int16", "int32", "float32", "float64")


class Origin(NamedTuple):
    """What a result needs to know of its picture."""

    placement: Placement
    color: str


class Fitter:
    """`Preprocess` for one input of a fixed size, with all that does not depend on a picture done.

    With `real`, a quantised input is given as the float values that it stands for.
    """

    def __init__(self, steps: Preprocess, spec: TensorSpec, real: bool) -> None:
        self._cv2 = opencv()
        self._geometry = geometry = Geometry.of(spec)
        self.canvas = steps.canvas(spec, (1, 1))
        self._fit, self._fill, self._resample = steps.fit, steps.fill, steps.resample or "linear"
        self._order = steps.order(geometry).lower()
        self._place = functools.lru_cache(16)(place)
        fill = f", fill {steps.fill}" if steps.fit == "letterbox" else ""
        self.steps = [
            "{} to {}x{} ({}{})".format(steps.fit or "stretch", *self.canvas, self._resample, fill),
            f"{steps.order(geometry)}, {geometry.layout}",
        ]
        table = steps.table(spec, self.steps)
        if real and spec.quantization:
            table = spec.quantization.dequantize(table)
        if (table == table[..., :1]).all():
            table = table[..., :1].copy()
        unchanged = table.dtype == np.uint8 and np.array_equal(table.ravel(), range(256))
        self._table = None if unchanged else table
        self._by_opencv = table.dtype.name in _TABLE_TYPES

    def __call__(self, picture: Any, color: str) -> tuple[Array, Origin]:
        """A new array, which shares nothing with the picture."""
        if color not in COLORS:
            color = frame_color(color)
        source = None
        pixels: Any
        if isinstance(picture, np.ndarray):
            pixels, order = read_frame(picture, color)
            size = frame_size(pixels, order)
        elif color == "nv12" and isinstance(picture, bytes | bytearray | memoryview):
            raise InputError(
                "A frame in nv12 must be an array, since bytes do not say its size.",
                advice="Pass np.frombuffer(data, np.uint8).reshape(-1, width).",
            )
        else:
            pixels, source, _ = read_picture(picture, max(3, self._geometry.channels), self._spare)
            size, order, color = pixels.size, pixels.mode.lower(), "rgb"
        placement = self._place(size, self.canvas, self._fit, source)
        if order in ("rgba", "bgra") and self._resample != "linear" and _is_padding(pixels):
            pixels, order = pixels[..., :3], order[:3]  # Pillow would weigh colours by it.
        if order == "nv12":
            small, order = self._from_nv12(pixels, placement), "rgb"
        else:
            small = resized(pixels, placement, self._resample)
        has_alpha = order in ("rgba", "bgra") and self._geometry.channels < 4
        if has_alpha and not _is_padding(small) and small[..., 3].min() < 255:
            small, order = np.asarray(read_picture(small, 3).image), order[:3]
        small = padded(small, placement, self._fill)
        if order != self._order:
            small = converted(small, order, self._order)
        if self._order == "grey" and self._geometry.channels > 1:
            small = converted(small, "grey", "rgba"[: self._geometry.channels])
        if self._table is None:
            values = small if small.base is None else small.copy()
        elif self._by_opencv:
            values = self._cv2.LUT(small, self._table)
        else:
            values = self._table[np.atleast_3d(small), 0, np.arange(self._table.shape[2])]
        return self._geometry.arranged(values), Origin(placement, color)

    def _spare(self, size: Size) -> int:
        if self._resample != "linear":  # That is chosen to match training, which decoded it all.
            return 1
        # Reduced right down to the model's size, it is blurred enough to move an SSD's boxes.
        _, _, window, target, _ = place(size, self.canvas, self._fit)
        return int(min(window[2] / target[2], window[3] / target[3]) / 1.5)

    def _from_nv12(self, pixels: Array, placement: Placement) -> Array:
        cv2, (width, height) = self._cv2, placement.size
        # Converting last rounds a little differently, and pays only for a much larger frame.
        large = placement.window[2] * placement.window[3] > 9 * self.canvas[0] * self.canvas[1]
        if not large or self._resample != "linear" or any(side % 2 for side in placement.window):
            return resized(converted(pixels, "nv12", "rgb"), placement, self._resample)
        half: Any = tuple(side // 2 for side in placement.window)
        chroma = pixels[height:].reshape(height // 2, width // 2, 2)
        planes = [
            resized(pixels[:height], placement, "linear"),
            resized(chroma, placement._replace(window=half), "linear"),
        ]
        return cv2.transform(cv2.merge(planes), _YUV)  # type: ignore[no-any-return]


def _is_padding(pixels: Any) -> bool:
    """Whether a fourth channel is all 0, as where a camera pads each pixel to four bytes."""
    return isinstance(pixels, np.ndarray) and not pixels[..., 3].any()


def frame_color(color: str) -> str:
    return choice("color", color_name(color), COLORS)


def read_frame(frame: Array, color: str) -> tuple[Array, str]:
    """The pixels, and the order that they really have: also rgba or bgra."""
    shape, wanted = frame.shape, "uint8 pixels of [height, width] or [height, width, 1, 3 or 4]"
    if shape[2:] == (1,):
        frame, shape = frame[..., 0], shape[:2]
    if color == "nv12":
        wanted = "uint8 [height * 3 / 2, width], with an even height and width"
    elif color == "grey":
        wanted = "uint8 [height, width]"
    if frame.dtype == np.uint8 and frame.size:
        if len(shape) == 2 and color != "nv12":
            return frame, "grey"
        if len(shape) == 2 and shape[0] % 3 == shape[1] % 2 == 0:
            return frame, color
        if shape[2:] == (3,) and color in ("rgb", "bgr"):
            # OpenCV would copy the whole of a frame[..., ::-1].
            return (frame[..., ::-1], color[::-1]) if frame.strides[2] < 0 else (frame, color)
        if shape[2:] == (4,) and color in ("rgb", "bgr"):
            return frame, color + "a"
    raise InputError(f"A frame in {color} needs {wanted}, got {describe(frame.dtype, shape)}.")


def frame_size(pixels: Array, order: str) -> Size:
    return pixels.shape[1], len(pixels) * 2 // 3 if order == "nv12" else len(pixels)


def converted(pixels: Array, order: str, wanted: str) -> Array:
    import cv2

    return cv2.cvtColor(pixels, _conversion(order, wanted))  # type: ignore[no-any-return]


@functools.cache
def _conversion(order: str, wanted: str) -> Any:
    name = f"YUV2{wanted}_NV12" if order == "nv12" else f"{order}2{wanted}"
    return getattr(opencv(), "COLOR_" + name.upper().replace("GREY", "GRAY"))
