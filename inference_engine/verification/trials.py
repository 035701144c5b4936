"""A trial: inputs, with the reference's answer and how far rounding can move that."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from inference_engine.errors import InferenceEngineError
from inference_engine.inputs.patterns import may_steer
from inference_engine.runner import Runner
from inference_engine.tensors import Array, TensorSpec
from inference_engine.verification.faults import is_refusal
from inference_engine.verification.tolerance import (
    NOISE_MARGIN,
    Noise,
    Tolerance,
    disagreement,
    peak,
)

JITTERS = 5
#: The noise of a larger run is measured once, and only where there is a doubt.
NOISE_BYTES = 32 << 20
_SMALLEST_PICTURE = 28 * 28


class Trial(NamedTuple):
    """`expected` is the reference's answer, if there is a reference."""

    inputs: list[Array]
    expected: list[Array] | None = None
    noise: Sequence[Noise] = ()
    #: Whether its outputs are seen to follow from its inputs. Only then does agreement count.
    telling: bool = True
    #: A route may refuse this size or these values with an error. It may not get them wrong.
    optional: bool = False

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
        values, allowed = self.expected[output], NOISE_MARGIN * self.noise[output].largest
        if values.dtype.kind == "O" or allowed == math.inf:
            return True
        return values.size > 1 and allowed >= float(values.real.max()) - float(values.real.min())


def answer(
    reference: Runner,
    sequence: Sequence[list[Array]],
    tolerance: Tolerance | None,
    jitters: int = JITTERS,
) -> list[Trial]:
    """The reference's outputs for these inputs in order. With a `tolerance`, their noise too."""
    answers = [reference.run(inputs) for inputs in replay(reference, sequence)]
    if tolerance is None:
        return list(map(Trial, sequence, answers))
    noise = [[Noise()] * len(outputs) for outputs in answers]
    random = np.random.default_rng(0)
    large = any(sum(array.nbytes for array in inputs) > NOISE_BYTES for inputs in sequence)
    for _ in range(1 if large else jitters):
        for position, inputs in enumerate(replay(reference, sequence)):
            moved = [
                array
                if may_steer(spec, array.shape, len(inputs) == 1)
                else _jittered(spec, array, tolerance.jitter, random)
                for spec, array in zip(reference.inputs, inputs, strict=True)
            ]
            try:
                outputs = reference.run(moved)
            except InferenceEngineError as error:
                if is_refusal(error):  # The input lay on the edge of what is valid.
                    continue
                raise
            noise[position] = list(map(Noise.widened, noise[position], answers[position], outputs))
    return list(map(Trial, sequence, answers, noise))


def replay(runner: Runner, sequence: Sequence[list[Array]]) -> Iterator[list[Array]]:
    """These inputs, with a reset before each stretch of one size: state has a size too."""
    for _, stretch in itertools.groupby(sequence, shapes_of):
        runner.reset()
        yield from stretch


def shapes_of(arrays: Sequence[Array]) -> list[tuple[int, ...]]:
    return [array.shape for array in arrays]


def _jittered(spec: TensorSpec, array: Array, share: float, random: np.random.Generator) -> Array:
    # A picture's pixels are rounded values too, whether or not the file gives them a scale.
    pixels = array.dtype == np.uint8 and array.ndim >= 3 and array.size >= _SMALLEST_PICTURE
    if array.dtype.kind != "f" and spec.quantization is None and not pixels:
        return array
    signs = random.integers(-1, 2, array.shape, dtype=np.int8)
    if array.dtype.kind == "f":
        moved = signs * np.float32(share * peak(array))
        return np.asarray(moved + array, array.dtype, order="C")
    limits = np.iinfo(array.dtype)
    up, down = (signs > 0) & (array < limits.max), (signs < 0) & (array > limits.min)
    return np.asarray(array + up - down, array.dtype, order="C")
