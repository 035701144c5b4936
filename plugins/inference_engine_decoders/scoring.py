"""From a model's numbers to scores: an activation, then any calibration that its file has."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from inference_engine.tensors import Array
from inference_engine.vision import Facts, Output

#: How far quantisation can take a probability beyond 0 to 1.
SLACK = 0.05
_TINY = 1e-16
_TRANSFORMS = {
    "identity": lambda scores: scores,
    "log": lambda scores: np.log(scores.clip(_TINY)),
    "logit": lambda scores: np.log(scores.clip(_TINY) / (1 - scores).clip(_TINY)),
}


def sigmoid(values: Array) -> Array:
    return np.asarray(np.tanh(values / 2) / 2 + 0.5)


def softmax(values: Array) -> Array:
    """Along the last axis. A lone logit is that of a yes or a no."""
    if values.shape[-1] == 1:
        return sigmoid(values)
    powers = np.exp(values - values.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))


def first_given(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


class Scoring:
    """What the settings and the metadata say of the scores in these outputs."""

    def __init__(
        self,
        facts: Facts,
        outputs: Iterable[Output],
        classes: int | None,
        threshold: float | None,
        activation: str = "none",
    ) -> None:
        """`threshold` and `activation` are the kind's defaults."""
        decode, described = facts.decode, facts.metadata.outputs
        stated = [described[output.index] for output in outputs] if described else []
        self.threshold = first_given(decode.threshold, *(o.threshold for o in stated), threshold)
        self.activation = decode.activation or activation
        self._calibration = first_given(*(output.calibration for output in stated))
        if decode.activation == "none":
            self._calibration = None
        if self._calibration:
            self._curves = self._read_curves(facts, classes)
        #: Whether the highest of the model's numbers is also the highest score.
        self.keeps_order = self._calibration is None
        #: For a description, each with a comma after it.
        self.steps = "" if self.activation == "none" else f"{self.activation}, "
        self.steps += "calibrated, " if self._calibration else ""

    def activated(self, values: Array) -> Array:
        if self.activation == "none":
            return values
        return sigmoid(values) if self.activation == "sigmoid" else softmax(values)

    def calibrated(self, scores: Array, class_ids: Array | None = None) -> Array:
        """Without `class_ids`, the last axis has a score for each class."""
        if self._calibration is None:
            return scores
        curves = self._curves if class_ids is None else self._curves[class_ids]
        scale, slope, offset, lowest = curves.T
        transformed = _TRANSFORMS[self._calibration.transform](scores.astype(np.float64))
        calibrated = scale * sigmoid(transformed * slope + offset)
        return np.asarray(
            np.where(scores < lowest, self._calibration.default, calibrated), np.float32
        )

    def _read_curves(self, facts: Facts, classes: int | None) -> Array:
        """[classes, 4]: the scale, slope and offset, and the lowest score that they apply to."""
        lines = self._calibration.lines
        # Empty lines at the end of the file stand for classes too.
        curves = np.tile([0, 0, 0, np.inf], (classes or max(len(lines), len(facts.labels)), 1))
        try:
            if not lines or self._calibration.transform not in _TRANSFORMS:
                raise ValueError
            for class_id, line in enumerate(lines):
                if line.strip():
                    curves[class_id] = _curve(line)
        except (ValueError, IndexError):
            raise facts.misfit(
                "the calibration of its scores is damaged, or is for other classes",
                "Copy the model again. For scores without it, add `decode: {activation: none}`.",
            ) from None
        return curves


def _curve(line: str) -> list[float]:
    numbers = [float(word) for word in line.split(",")]
    if len(numbers) not in (3, 4) or numbers[0] < 0 or not np.isfinite(numbers).all():
        raise ValueError
    return [*numbers, -np.inf][:4]
