"""Seeded input arrays: textures for data, and guesses for inputs that are axes, sizes or counts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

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


def guess(
    spec: TensorSpec,
    shape: Shape,
    before: Shape,
    after: Sequence[Shape],
    random: np.random.Generator,
) -> Array:
    """Values that an operator might take to turn a tensor shaped `before` into those `after`."""
    count = math.prod(shape)
    steps, last = np.arange(count), after[0] if after else ()
    options: list[Array | Sequence[float]] = [
        *(np.full(count, value) for value in (0, 1, 1, 2, 3, -1)),
        *(steps + start for start in (0, 1, 2, -count)),
        random.permutation(max(count, len(before), len(last)))[:count],
        random.integers(0, 3, count),
        random.integers(1, 5, count),
        [-1] + [1] * (count - 1),
    ]
    for each in (before, last):
        # Were these taken for repeats or scales, a large shape would fill the memory.
        small = math.prod(each) * math.prod(before) <= 1 << 22 and spec.dtype.kind == "i"
        sizes = np.array(each, int) if small else np.minimum(each, 3)
        options += [
            sizes[-count:],
            sizes[-count:][::-1],
            sizes[:count],
            random.permutation(sizes)[:count],
        ]
    options += [[size] * count for size in last if size <= 64]
    options += [np.flatnonzero(np.equal(each, 1)) for each in (before, last, last)]
    if len(before) == len(last) and min((*before, *last), default=0) > 0:
        ratio, growth = np.divide(last, before), np.subtract(last, before)
        halves = np.stack([growth // 2, growth - growth // 2])
        options += [ratio, ratio, ratio[-count:], halves.ravel(), halves.T.ravel()]
        options += [halves[:, growth != 0].ravel(), np.flatnonzero(growth)] * 2
    if len(after) > 1 and (rank := min(map(len, after))):
        axis = random.integers(rank)
        options += [[each[axis] for each in after]] * 4
    if spec.dtype.kind == "f":
        options += [random.uniform(low, 2, count) for low in (-2, -2, 0, 0, 0.5, 0.5)]
    options = [option for option in options if len(option) == count]
    return np.array(options[random.integers(len(options))]).astype(spec.dtype).reshape(shape)
