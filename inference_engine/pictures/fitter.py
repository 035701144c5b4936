"""Turns a camera's frame or a picture into a model's input, shrinking it before anything else."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any, NamedTuple

import numpy as np

from inference_engine.errors import InputError
from inference_engine.pictures.fitting import (
    Placement,
    Rectangle,
    Size,
    padded,
    place,
    region_within,
)
from inference_engine.pictures.frames import YUV, YUV_420, frame_color, frame_size, read_frame
from inference_engine.pictures.normalizing import value_table
from inference_engine.pictures.pixels import (
    HALVED_FROM,
    converted,
    looked_up,
    opencv,
    raise_if_too_large,
    resized,
)
from inference_engine.pictures.preprocess import Geometry, Preprocess
from inference_engine.pictures.reading import on_white, read_picture
from inference_engine.tensors import Array, TensorSpec

#: BT.601 with video range, as OpenCV reads YUV: rows give R, G and B from (Y, U, V, 1).
_TO_RGB = np.array([[1.164, 0, 1.596], [1.164, -0.391, -0.813], [1.164, 2.018, 0]])
_TO_RGB = np.column_stack([_TO_RGB, -_TO_RGB @ (16, 128, 128)])
#: Reduced right down to the model's size, a JPEG is blurred enough to move an SSD's boxes.
_LINEAR_MARGIN = 1.5
#: OpenCV crashes on more.
_MOST_PIXELS = 1 << 30


class Origin(NamedTuple):
    """What a result needs to know of its picture. `notes` say what reading it involved."""

    placement: Placement
    color: str
    notes: tuple[str, ...] = ()

    @property
    def size(self) -> Size:
        """The picture's width and height."""
        return self.placement.source

    def to_source(self, points: Any, *, clip: bool = False) -> Array:
        """Points of [..., 2] as x, y in the input's pixels, as places in the picture.

        With `clip`, one that lies outside what the model saw of the picture moves to its edge.
        """
        scale, offset = self.placement.scale_and_offset()
        places = points * scale + offset
        if clip:
            start, end = self.placement.seen()
            places = np.minimum(np.maximum(places, start), end)
        return np.asarray(places, np.float32)


class Fitter:
    """Applies completed `steps` for one input. Threads may share it.

    With `real`, a quantised input is given as the float values that it stands for.
    """

    def __init__(self, steps: Preprocess, spec: TensorSpec, real: bool = False) -> None:
        self.steps, self._spec = steps, spec
        self._geometry = geometry = Geometry.of(spec)
        #: The input's width and height. Where the model leaves one open, it follows each picture.
        self.canvas = steps.canvas(spec, (-1, -1))
        self._order = steps.order(geometry).lower()
        self._place = functools.lru_cache(16)(self._placement)
        table, formula = value_table(steps, spec, geometry.channels)
        #: What becomes of the pixels once they have the input's size.
        self.description = f"{steps.order(geometry)}, {geometry.layout}, {formula}"
        if real and spec.quantization:
            table = spec.quantization.dequantize(table)
        if (table == table[..., :1]).all():
            table = table[..., :1].copy()
        unchanged = np.array_equal(table.ravel(), range(256))
        self._table, self._dtype = None if unchanged else table, table.dtype

    def __call__(
        self, picture: Any, color: str = "rgb", region: Any = None
    ) -> tuple[Array, Origin]:
        """A new array, which shares nothing with the picture."""
        try:
            return self._fit(picture, frame_color(color), region)
        except Exception as error:
            raise_if_too_large(error)
            raise

    def explain(self, origin: Origin) -> str:
        """What was done to one picture."""
        placement, notes = origin.placement, list(origin.notes)
        if placement.size != placement.canvas:
            sizes = "{}x{} to {}x{}".format(*placement.size, *placement.canvas)
            fit = "" if self.steps.fit == "stretch" else f", {self.steps.fit}"
            notes.append(f"resized from {sizes} ({self.steps.resample}{fit})")
        return ", ".join([*notes, self.description])

    def _fit(self, picture: Any, color: str, region: Any) -> tuple[Array, Origin]:
        channels, resample = self._geometry.channels, self.steps.resample
        pixels: Any  # An array, or a Pillow image.
        notes: tuple[str, ...] = ()
        if isinstance(picture, np.ndarray):
            pixels, order = read_frame(picture, color, keeps_alpha=channels == 4)
            size = source = frame_size(pixels, order)
        elif color in YUV and isinstance(picture, bytes | bytearray | memoryview):
            shape = "-1, width" if color in YUV_420 else "-1, width, 2"
            raise InputError(
                f"A frame in {color} must be an array, since bytes do not say its size.",
                advice=f"Pass np.frombuffer(data, np.uint8).reshape({shape}).",
            )
        else:
            reduction = self._reduction if region is None else None
            read = read_picture(picture, channels == 4, self.steps.bits, reduction)
            pixels, source, notes = read
            size, order, color = pixels.size, read.order, "rgb"
        if math.prod(size) > _MOST_PIXELS:
            raise MemoryError
        part = None if region is None else region_within(size, source, region)
        placement = self._place(size, source, part)

        if order in YUV:
            small, order = self._from_yuv(pixels, order, placement), "rgb"
        else:
            small = resized(pixels, placement, resample)
        has_alpha = color in ("rgba", "bgra") and small.shape[2:] == (4,)
        if has_alpha and channels < 4 and small[..., 3].min() < 255:
            small, order = resized(on_white(pixels), placement, resample), order[:3]

        small = padded(small, placement, self.steps.fill)
        small = converted(small, order, self._order)
        if self._order == "grey" and channels > 1:
            small = converted(small, "grey", "rgba"[:channels])
        if self._table is not None:
            small = looked_up(small, self._table)
        elif small.base is not None:
            small = small.copy()
        return self._geometry.arranged(small, self._dtype), Origin(placement, color, notes)

    def _placement(self, size: Size, source: Size, part: Rectangle | None) -> Placement:
        canvas = self.steps.canvas(self._spec, part[2:] if part else source)
        return place(size, source, part or (0, 0, *size), canvas, self.steps)

    def _reduction(self, size: Size) -> int:
        """By what factor a picture of this size may be reduced while it is decoded."""
        _, _, window, target, _ = self._place(size, size, None)
        excess = min(window[2] / target[2], window[3] / target[3])
        margin = _LINEAR_MARGIN if self.steps.resample == "linear" else HALVED_FROM
        return int(excess / margin)

    def _from_yuv(self, pixels: Array, order: str, placement: Placement) -> Array:
        """The target's pixels in RGB."""
        cv2, (width, height) = opencv(), placement.size
        window, canvas = placement.window, placement.canvas
        # Converting last rounds a little differently, and pays only for a much larger frame.
        pays = math.prod(window[2:]) > 9 * math.prod(canvas) and self.steps.resample == "linear"
        if not pays or any(side % 2 for side in window):
            return resized(converted(pixels, order, "rgb"), placement, self.steps.resample)

        def fitted(plane: Array, across: int = 1, down: int = 1) -> Array:
            """For a plane with one value for each block of so many pixels."""
            own: Any = tuple(map(operator.floordiv, window, (across, down, across, down)))
            return resized(plane, placement._replace(window=own), "linear")

        if order == "yuyv":
            pairs = pixels.reshape(height, width // 2, 4)
            planes = [fitted(pixels)[..., 0], fitted(pairs, 2)[..., 1::2]]
        elif order == "i420":
            u, v = pixels[height:].reshape(2, height // 2, width // 2)
            planes = [fitted(pixels[:height]), fitted(u, 2, 2), fitted(v, 2, 2)]
        else:
            chroma = pixels[height:].reshape(height // 2, width // 2, 2)
            planes = [fitted(pixels[:height]), fitted(chroma, 2, 2)]
        matrix = _TO_RGB[:, (0, 2, 1, 3)] if order == "nv21" else _TO_RGB
        return np.asarray(cv2.transform(cv2.merge(planes), matrix))
