"""Seeded inputs on which a wrong kernel shows.

Uniform noise drives a classifier into one saturated answer, which hides most errors. So many
patterns are tried on the reference, and those are kept whose outputs are the least saturated and
the least alike.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from inference_engine.errors import (
    BackendCrashError,
    InferenceError,
    InferenceTimeoutError,
    InputError,
)
from inference_engine.runner import Runner
from inference_engine.tensors import Array, TensorSpec
from inference_engine.verification.tolerance import NOISE_MARGIN, Noise, Tolerance, disagreement

COUNT = 4
#: Sizes to try for a dynamic dimension after the first, since a convolution needs more than 1.
EXTENTS = (1, 64)

_CANDIDATES = 24
_JITTERS = 5
_SKETCH = 4096
_FLOAT_RANGES = ((-1.0, 1.0), (0.0, 1.0), (0.0, 255.0), (-4.0, 4.0))
_INTEGER_RANGES = ((0, 1), (1, 3), (0, 9), (-100, 100))


class Trial(NamedTuple):
    """`expected` is the reference's answer, if there is a reference."""

    inputs: list[Array]
    expected: list[Array] | None = None
    noise: Sequence[Noise] = ()

    def fault(
        self, specs: Sequence[TensorSpec], outputs: Sequence[Array], tolerance: Tolerance
    ) -> str | None:
        """What is wrong with these outputs, or None."""
        if self.expected is None:
            return None
        return disagreement(specs, self.expected, outputs, tolerance, self.noise)

    def is_loose(self, output: int) -> bool:
        """Whether this output's noise is so large that values anywhere in its range would pass."""
        if not self.expected or not self.noise or not self.noise[output].largest:
            return False
        values = self.expected[output].real.astype(np.float64)
        return values.size > 1 and NOISE_MARGIN * self.noise[output].largest >= float(
            np.ptp(values)
        )


def seeded_inputs(specs: Sequence[TensorSpec], seed: int = 0, extent: int = 1) -> list[Array]:
    """The same arrays for the same arguments. Each seed has its own texture, contrast and range."""
    random = np.random.default_rng(seed)
    return [_pattern(spec, seed, extent, random) for spec in specs]


def choose_trials(reference: Runner, tolerance: Tolerance, count: int = COUNT) -> list[Trial]:
    """The most telling inputs, with the reference's outputs. Empty where it can run none.

    For a stateful model, the trials are one sequence that starts from a reset.
    """
    sketches: dict[int, Array] = {}
    for extent in EXTENTS:
        for seed in range(_CANDIDATES if reference.inputs else 1):
            try:
                reference.reset()
                outputs = reference.run(seeded_inputs(reference.inputs, seed, extent))
            except (BackendCrashError, InferenceTimeoutError):
                raise
            except (InferenceError, InputError):  # Such as an index that is out of range.
                continue
            sketches[seed] = _sketch(outputs)
        if sketches:
            break
    chosen = [seeded_inputs(reference.inputs, s, extent) for s in _most_telling(sketches, count)]
    return answer(reference, chosen, tolerance)


def answer(reference: Runner, sequence: Sequence[list[Array]], tolerance: Tolerance) -> list[Trial]:
    """The reference's outputs for these inputs, run in order from a reset, and their noise."""
    reference.reset()
    answers = [reference.run(inputs) for inputs in sequence]
    noise = [[Noise()] * len(outputs) for outputs in answers]
    random = np.random.default_rng(0)
    for _ in range(_JITTERS):
        reference.reset()
        for position, inputs in enumerate(sequence):
            pairs = zip(reference.inputs, inputs, strict=True)
            moved = reference.run([_jittered(*pair, tolerance.jitter, random) for pair in pairs])
            noise[position] = list(map(Noise.widened, noise[position], answers[position], moved))
    return list(map(Trial, sequence, answers, noise))


def _jittered(spec: TensorSpec, array: Array, share: float, random: np.random.Generator) -> Array:
    signs = random.integers(-1, 2, array.shape, dtype=np.int8)
    if array.dtype.kind == "f":
        peak = float(np.abs(array[np.isfinite(array)]).max(initial=0))
        return np.asarray(array + signs * np.float32(share * peak), array.dtype, order="C")
    if spec.quantization is None:
        return array
    limits = np.iinfo(array.dtype)
    moved = np.clip(array.astype(np.int64) + signs, limits.min, limits.max)
    return np.asarray(moved, array.dtype, order="C")


def _pattern(spec: TensorSpec, seed: int, extent: int, random: np.random.Generator) -> Array:
    shape = [size if size != -1 else extent if axis else 1 for axis, size in enumerate(spec.shape)]
    # Blocks of one value, from single pixels to a third of an axis, under a little noise.
    cells = (2**30, 12, 6, 3)[seed // 2 % 4]
    field = random.random([min(size, cells) for size in shape], dtype=np.float32)
    for axis, size in enumerate(shape):
        field = np.take(field, np.arange(size) * field.shape[axis] // max(size, 1), axis)
    field = 0.9 * field + 0.1 * random.random(shape, dtype=np.float32)
    if spec.dtype.kind == "b":
        return np.asarray(field > 0.5, order="C")
    if spec.dtype.kind in "fc":
        low, high = _FLOAT_RANGES[(seed + seed // 8) % 4]
        return np.asarray(low + (high - low) * field, spec.dtype, order="C")
    limits = np.iinfo(spec.dtype)
    if spec.quantization is None:
        low, high = _INTEGER_RANGES[seed % 4]
    else:
        contrast = (1.0, 0.4, 0.12)[seed % 3]
        # Half of them lie about real zero, as audio features do, and half about mid-grey.
        zero = float(np.mean(spec.quantization.zero_point))
        middle = zero if seed % 2 else (limits.min + limits.max) / 2
        low = middle + (limits.min - middle) * contrast
        high = middle + (limits.max - middle) * contrast
    values = np.clip(np.rint(low + (high - low) * field.astype(np.float64)), limits.min, limits.max)
    return np.asarray(values, spec.dtype, order="C")


def _sketch(outputs: Sequence[Array]) -> Array:
    """A sample of every output's values, each output scaled to run from 0 to 1."""
    parts = [np.zeros(0)]
    for output in outputs:
        values = np.real(output.ravel()[:: max(output.size // _SKETCH, 1)]).astype(np.float64)
        if not np.isfinite(values).all():
            return np.array([np.nan])
        if values.size:
            parts.append((values - values.min()) / (np.ptp(values) or 1))
    return np.concatenate(parts)


def _most_telling(sketches: dict[int, Array], count: int) -> list[int]:
    # Runtimes differ legitimately in what they make of NaN and infinity.
    sketches = {seed: s for seed, s in sketches.items() if np.isfinite(s).all()} or sketches
    liveliness = {seed: float(np.nansum(np.minimum(s, 1 - s))) for seed, s in sketches.items()}
    waiting = sorted(sketches, key=lambda seed: -liveliness[seed])
    chosen, waiting = waiting[: (count + 1) // 2], waiting[(count + 1) // 2 :]

    def distance(seed: int) -> float:
        sketch = sketches[seed]
        others = (sketches[other] for other in chosen)
        return min(np.abs(sketch - s).sum() if s.shape == sketch.shape else np.inf for s in others)

    while waiting and len(chosen) < count:
        chosen.append(max(waiting, key=distance))
        waiting.remove(chosen[-1])
    return chosen
