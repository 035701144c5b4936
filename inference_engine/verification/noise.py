"""How far the right answers move under rounding errors, and the usual slips with a picture."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from inference_engine.errors import InferenceEngineError
from inference_engine.inputs.patterns import may_steer, picture_geometry
from inference_engine.runner import Runner
from inference_engine.tensors import Array, TensorSpec
from inference_engine.verification.faults import is_refusal
from inference_engine.verification.parts import Answer, Part
from inference_engine.verification.tolerance import QUANTIZED, Tolerance, peak
from inference_engine.verification.trials import Nudged, Oracle, Series

#: A larger trial gets one round.
_LARGE_BYTES = 32 << 20
_SMALLEST_PICTURE = 28 * 28
#: By the axis that each reverses.
_SLIPS = {"C": "with red and blue swapped", "W": "mirrored", "H": "upside down"}


class Noise:
    """Measured on the oracle, as far as it is asked for, by moving the inputs."""

    def __init__(
        self, series: Series, parts: Sequence[Part], tolerance: Tolerance, oracle: Oracle
    ) -> None:
        self._series, self._parts, self._tolerance, self._oracle = series, parts, tolerance, oracle
        self._random = np.random.default_rng(0)
        self._rounds: list[Array] = []
        self._nudged: Nudged | None = None

    def gaps(self, part: int, rounds: int) -> Array:
        """A part's Gap for each round and each trial."""
        if sum(array.nbytes for array in self._series.trials[0].inputs) > _LARGE_BYTES:
            rounds = 1
        if rounds > len(self._rounds):
            self._measure(rounds)
        return np.array([each[part] for each in self._rounds[:rounds]])

    def levels(self) -> Iterator[Noise]:
        """Itself, and then what costs more to measure: that with the weights moved too."""
        yield self
        if self._oracle.open_nudged and self._tolerance.jitter == QUANTIZED.jitter:
            yield self._with_weights

    @functools.cached_property
    def _with_weights(self) -> Noise:
        noise = Noise(self._series, self._parts, self._tolerance, self._oracle)
        noise._nudged = self._oracle.open_nudged
        return noise

    @functools.cached_property
    def slips(self) -> dict[str, list[Answer]]:
        """The right answers to the pictures, had they been mishandled in each way."""
        with self._oracle.open() as runner:
            return {
                words: self._answers(runner, functools.partial(_flipped, axis=axis))
                for axis, words in _SLIPS.items()
            }

    def _measure(self, rounds: int) -> None:
        nudged = self._nudged
        with self._oracle.open() as runner:
            # Anew, since a stored answer differs from this runner's by more than its noise.
            plain = self._answers(runner, lambda spec, array: array)
            while len(self._rounds) < rounds:
                with nudged(self._random) if nudged else contextlib.nullcontext(runner) as noisy:
                    moved = self._answers(noisy, self._jittered)
                self._rounds.append(np.array([list(map(p.gap, plain, moved)) for p in self._parts]))

    def _answers(
        self, runner: Runner, change: Callable[[TensorSpec, Array], Array]
    ) -> list[Answer]:
        answers: list[Answer] = []
        for trial in self._series.replay(runner):
            try:
                answers.append(runner.run(list(map(change, runner.inputs, trial.inputs))))
            except InferenceEngineError as error:
                if not is_refusal(error):
                    raise
                answers.append(trial.expected or ())  # The input lay on the edge of what is valid.
        return answers

    def _jittered(self, spec: TensorSpec, array: Array) -> Array:
        # A picture's pixels are rounded values too, whether or not the file gives them a scale.
        pixels = array.dtype == np.uint8 and array.ndim >= 3 and array.size >= _SMALLEST_PICTURE
        rounded = array.dtype.kind == "f" or spec.quantization or pixels
        if not rounded or may_steer(spec, array.shape, len(self._series.trials[0].inputs) == 1):
            return array
        signs = self._random.integers(-1, 2, array.shape, dtype=np.int8)
        if array.dtype.kind == "f":
            moved = signs * np.float32(self._tolerance.jitter * peak(array))
            return np.asarray(moved + array, array.dtype, order="C")
        limits = np.iinfo(array.dtype)
        up, down = (signs > 0) & (array < limits.max), (signs < 0) & (array > limits.min)
        return np.asarray(array + up - down, array.dtype, order="C")


def _flipped(spec: TensorSpec, array: Array, axis: str) -> Array:
    geometry = picture_geometry(spec, array.shape)
    if geometry is None or axis not in geometry.layout:
        return array
    return np.flip(array, geometry.layout.index(axis)).copy()
