"""Seeded input arrays: textures for any data, and pictures that resemble photographs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from inference_engine.errors import InputError
from inference_engine.pictures.preprocess import Geometry
from inference_engine.tensors import Array, TensorSpec

Shape = tuple[int, ...]
Span = tuple[float, float]

#: Sums of products of larger float16 values overflow.
LARGEST_HALF = 16

_FLOAT_SPANS = ((-1.0, 1.0), (0.0, 1.0), (0.0, 255.0), (-4.0, 4.0))
_INTEGER_SPANS = ((0, 1), (1, 3), (0, 9), (-100, 100))
_WORDS = np.array(["a", "b", "the", "cat", "Dog", "good day", "0", "1", "-2.5", "é"], object)
#: A larger tensor repeats a texture of this many values. A prime, so that no two rows are alike.
_LONGEST_TEXTURE = 4_194_301
_MOST_AXES = 8
_SHORTEST_SIDE, _ELLIPSES = 16, 400


class Size(NamedTuple):
    """What to make of dynamic dimensions: the first, and the others by odd and even position."""

    batch: int = 1
    odd: int = 1
    even: int = 1
    #: For a tensor whose rank is unknown too.
    whole: Shape = ()

    def shapes(self, specs: Sequence[TensorSpec]) -> list[Shape]:
        # A vector's one dimension is a length, unless it goes with a batch.
        batched = any(len(spec.shape) > 1 and spec.shape[0] == -1 for spec in specs)

        def shape(spec: TensorSpec) -> Shape:
            sizes = [self.batch if batched else self.odd, *[self.odd, self.even] * len(spec.shape)]
            pairs = zip(spec.shape, sizes, strict=False)
            return tuple(new if old == -1 else old for old, new in pairs)

        return [self.whole if spec.unknown_rank else shape(spec) for spec in specs]


#: Large enough for an unpadded convolution, and for a time that means something.
USUAL_SIZE = Size(1, 64, 64, (1, 64))


def seeded_inputs(
    specs: Sequence[TensorSpec], seed: int = 0, size: Size = USUAL_SIZE
) -> list[Array]:
    """The same arrays for the same arguments. Each seed has its own texture, contrast and range."""
    random = np.random.default_rng(seed)
    return [pattern(*pair, seed, random) for pair in zip(specs, size.shapes(specs), strict=True)]


def pattern(
    spec: TensorSpec, shape: Shape, seed: int, random: np.random.Generator, span: Span | None = None
) -> Array:
    """A texture. With a `span`, its values reach both ends of that."""
    if math.prod(shape) > _LONGEST_TEXTURE:
        return np.resize(pattern(spec, (_LONGEST_TEXTURE,), seed, random, span), shape)
    # Blocks of one value, from single pixels to a third of an axis, under a little noise.
    cells = (2**30, 12, 6, 3)[seed // 2 % 4]
    field = random.random([min(size, cells) for size in shape], dtype=np.float32)
    for axis, size in enumerate(shape):
        field = np.take(field, np.arange(size) * field.shape[axis] // max(size, 1), axis)
    field = np.asarray(0.9 * field + 0.1 * random.random(shape, dtype=np.float32))
    if span and field.size > 1:
        field = (field - field.min()) / (np.ptp(field) or 1)
    if spec.dtype.kind == "b":
        return np.asarray(field > 0.5, order="C")
    if spec.dtype.kind == "O":
        return np.reshape(_WORDS[(field.ravel() * 1000).astype(int) % len(_WORDS)], shape)
    if spec.dtype.kind in "fc":
        low, high = span or _FLOAT_SPANS[(seed + seed // 8) % 4]
        high = min(high, LARGEST_HALF) if spec.dtype == np.float16 else high
        return np.asarray(low + (high - low) * field, spec.dtype, order="C")
    limits = np.iinfo(spec.dtype)
    if spec.quantization is None:
        low, high = span or _INTEGER_SPANS[seed % 4]
        low, high = max(low, limits.min), min(high, limits.max)
    else:
        contrast = (1.0, 0.4, 0.12)[seed % 3]
        # Half of them lie about real zero, as audio features do, and half about mid-grey.
        zero = float(np.mean(spec.quantization.zero_point))
        middle = zero if seed % 2 else (limits.min + limits.max) / 2
        low = middle + (limits.min - middle) * contrast
        high = middle + (limits.max - middle) * contrast
    values = np.clip(np.rint(low + (high - low) * field.astype(np.float64)), limits.min, limits.max)
    return np.asarray(values, spec.dtype, order="C")


def may_steer(spec: TensorSpec, shape: Shape, alone: bool) -> bool:
    """Whether an input is small enough to hold axes, sizes, pads or scales, and not data."""
    if spec.quantization is not None or not 0 < math.prod(shape) <= _MOST_AXES:
        return False
    if spec.dtype.kind == "f":
        return len(shape) <= 1 and not alone
    return spec.dtype.kind == "i" and len(shape) <= 2


def picture_geometry(spec: TensorSpec, shape: Shape) -> Geometry | None:
    """How an input of this shape holds one picture, if it could."""
    if len(shape) < 3 or not (spec.dtype.kind == "f" or spec.quantization or spec.dtype == "uint8"):
        return None
    try:
        geometry = Geometry.of(replace(spec, shape=shape))
    except InputError:
        return None
    return geometry if min(geometry.height, geometry.width) >= _SHORTEST_SIDE else None


def photograph(spec: TensorSpec, geometry: Geometry, seed: int, span: Span | None = None) -> Array:
    """A picture for this input. `span` is what black and white are as floats, if that is known."""
    pixels = _ellipses(geometry, np.random.default_rng(seed))
    if spec.dtype.kind == "f":
        low, high = span or _FLOAT_SPANS[seed % 3]
        return geometry.arranged((low + (high - low) * pixels).astype(spec.dtype))
    limits = np.iinfo(spec.dtype)
    values = np.rint(limits.min + (limits.max - limits.min) * pixels.astype(np.float64))
    return geometry.arranged(values.astype(spec.dtype))


def _ellipses(geometry: Geometry, random: np.random.Generator) -> Array:
    """Values of 0 to 1 with the statistics of a photograph: objects of all sizes hide each other.

    A vision model answers noise with near-ties, which any rounding error turns over.
    """
    height, width, channels, _ = geometry
    # Drawn at twice the size and then reduced, for soft edges.
    rows = (np.arange(2 * height, dtype=np.float32) + 0.5) / (2 * height)
    columns = (np.arange(2 * width, dtype=np.float32) + 0.5) / (2 * width)
    uppermost = np.zeros((len(rows), len(columns)), np.int16)
    for number, (y, x, turn, flatness, rarity) in enumerate(random.random((_ELLIPSES, 5), "f")):
        radius = 1 / (50 - 48 * rarity)  # A power law, from a fiftieth of a side to a half.
        down = slice(*np.searchsorted(rows, (y - radius, y + radius)))
        across = slice(*np.searchsorted(columns, (x - radius, x + radius)))
        dy, dx = rows[down, None] - y, columns[across] - x
        cos, sin = math.cos(turn * math.pi), math.sin(turn * math.pi)
        along, aside = cos * dx + sin * dy, (cos * dy - sin * dx) / (1 - 0.7 * flatness)
        uppermost[down, across][along**2 + aside**2 < radius**2] = number
    brightness = random.uniform(0.05, 0.95, (_ELLIPSES, 1))
    colours = (brightness + random.normal(0, 0.16, (_ELLIPSES, channels))).clip(0, 1).astype("f")
    pixels = sum(colours[uppermost[row::2, column::2]] for row, column in np.ndindex(2, 2)) / 4
    grain = random.standard_normal((height, width, channels), np.float32) / 128
    return np.asarray((pixels + grain).clip(0, 1))
