"""Reads a classifier's output."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from inference_engine.errors import InputError
from inference_engine.models.labels import count_mismatch
from inference_engine.session.checks import dequantize
from inference_engine.tensors import Array, TensorSpec, describe

DEFAULT_TOP = 5


class Score(NamedTuple):
    index: int  # type: ignore[assignment]
    label: str | None
    score: float


def is_scores(array: Array) -> bool:
    """Whether this is one row of scores, whatever axes of size 1 are around it."""
    return array.dtype.kind in "biuf" and array.size == max(array.shape, default=1) > 0


def top_scores(
    array: Array, spec: TensorSpec, count: int, labels: Sequence[str] = ()
) -> list[Score]:
    """The best `count` classes, with real (dequantised) scores. Ties go to the lower index."""
    if not is_scores(array):
        raise InputError(
            f'Output "{spec.name}" is {describe(array.dtype, array.shape)}, not one row of scores, '
            "so it has no top classes. Leave out --top and --labels, or save it with --output."
        )
    scores = dequantize(array, spec).ravel().astype(np.float64)
    best = np.argsort(-scores, kind="stable")[:count].tolist()
    return [Score(i, labels[i] if i < len(labels) else None, float(scores[i])) for i in best]


def label_mismatch(array: Array, labels: Sequence[str]) -> str | None:
    return count_mismatch(len(labels), array.size)
