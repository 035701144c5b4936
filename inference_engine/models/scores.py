"""Finds a classifier's scores among a model's outputs, and ranks them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from inference_engine._util.text import listing
from inference_engine.contract import dequantize
from inference_engine.errors import InferenceError, InputError
from inference_engine.models.labels import fit_labels, fits
from inference_engine.tensors import Array, TensorSpec

DEFAULT_TOP = 5


def holds_reals(spec: TensorSpec) -> bool:
    """As opposed to ids or text. Some formats leave the scale of 8-bit scores unstated."""
    eight_bits = spec.dtype.kind in "iu" and spec.dtype.itemsize == 1
    return spec.dtype.kind == "f" or spec.quantization is not None or eight_bits


def holds_ids(spec: TensorSpec) -> bool:
    return spec.dtype.kind in "iu" and not holds_reals(spec)


def row_length(spec: TensorSpec) -> int | None:
    """How many scores an output holds for each sample: -1 if that varies, None if it is no row."""
    if not holds_reals(spec) or spec.unknown_rank or spec.shape == (-1,):
        return None
    sample = spec.shape[1:] if len(spec.shape) > 1 else spec.shape
    length, *others = [size for size in sample if size != 1] or [1]
    is_id = length == 1 and spec.dtype.kind != "f" and spec.quantization is None
    return None if others or is_id else length


def only_row(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> TensorSpec | None:
    """The output of a model that gives one row of scores for each sample, and no other reals."""
    reals = [spec for spec in outputs if holds_reals(spec)]
    if len(reals) != 1 or row_length(reals[0]) is None:
        return None
    # More rows than the input has samples are a detector's boxes.
    batches = {1, *(spec.shape[0] for spec in inputs if spec.shape)}
    return reals[0] if len(reals[0].shape) < 2 or reals[0].shape[0] in batches else None


def class_count(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> int | None:
    """How many classes such a model has, if its outputs say."""
    row = only_row(inputs, outputs)
    length = row_length(row) if row else None
    return length if length and length > 1 else None


def find_scores(
    specs: Sequence[TensorSpec], outputs: Sequence[Array], labels: Sequence[str] = ()
) -> int | None:
    """The position of the output that holds scores, unless that is in doubt.

    Several classes beat a single value, and labels choose among rows of different lengths.
    """
    lengths = {}
    for position, (spec, array) in enumerate(zip(specs, outputs, strict=True)):
        actual = replace(spec, shape=array.shape, unknown_rank=False) if spec.dynamic else spec
        if spec.shape != (-1,) and array.size and (length := row_length(actual)):
            lengths[position] = length
    rows = [position for position in lengths if lengths[position] > 1] or list(lengths)
    rows = [position for position in rows if labels and fits(labels, lengths[position])] or rows
    if len({lengths[position] for position in rows}) != 1:
        return None
    # With an id for each score, as from a TopK, a score's place says nothing of its class.
    ids = (array for spec, array in zip(specs, outputs, strict=True) if holds_ids(spec))
    return None if any(array.size == outputs[rows[0]].size for array in ids) else rows[0]


def best_classes(row: Array, top: int) -> Array:
    """The ids of the highest scores, best first. Ties go to the lower id."""
    if row.dtype.kind != "f":
        # Inverting the bits reverses the order of either kind of integer.
        return (~row).argsort(kind="stable")[:top]
    largest = np.partition(row, -min(top, len(row)))[-top:]
    if np.isnan(largest.max()):
        raise InferenceError(
            "The output holds NaN, so it has no result.",
            advice="Check the preprocessing, and the route with `inference-engine compare`.",
        )
    candidates = (row >= largest[0]).nonzero()[0]
    return np.asarray(candidates[(-row[candidates]).argsort(kind="stable")[:top]])


def both_classes(chance: Array) -> Array:
    """A lone score with two labels is the chance of the second. This puts the first's before it."""
    if chance.min() < 0 or chance.max() > 1:
        raise InputError(
            "The model gives one score for two labels, but it is not a probability from 0 to 1.",
            advice="If it is a logit, use `predict` with `decode: {activation: sigmoid}`.",
        )
    return np.concatenate([1 - chance, chance], axis=-1)


def ranking(
    specs: Sequence[TensorSpec], outputs: Sequence[Array], top: int, labels: Sequence[str]
) -> list[dict[str, Any]]:
    """The `index`, `label` and real `score` of the best classes, and in a batch their `row`."""
    position = find_scores(specs, outputs, labels)
    if position is None:
        shown = listing(f'"{spec.name}" {spec}' for spec in specs)
        raise InputError(
            f"The model gives {shown}, which is not one row of scores for each sample, so it has "
            "no top classes.",
            advice="Leave out --top and --labels, or save the outputs with --output.",
        )
    scores = dequantize(outputs[position], specs[position])
    rows = scores.reshape(len(scores) if scores.ndim > 1 else 1, -1)
    if rows.shape[1] == 1 and fits(labels, 2) and not fits(labels, 1):
        rows = both_classes(rows)
    if rows.shape[1] == 1 and not labels:
        raise InputError(
            "The model gives one number for each sample, so it has no top classes.",
            advice="Leave out --top. If that is the chance of a second class, give two labels.",
        )
    names = fit_labels(labels, rows.shape[1])
    ranked = []
    for number, row in enumerate(rows):
        for index in best_classes(row, top).tolist():
            label = names[index] if names else None
            entry = {"index": index, "label": label, "score": float(row[index])}
            ranked.append(entry | {"row": number} if len(rows) > 1 else entry)
    return ranked


def best_of(
    specs: Sequence[TensorSpec], outputs: Sequence[Array], top: int | None, labels: Sequence[str]
) -> list[dict[str, Any]] | None:
    """The ranking if `top` asks for it, or if a classifier has labels. Else None."""
    reals = [array for spec, array in zip(specs, outputs, strict=True) if holds_reals(spec)]
    is_one_row = len(reals) == 1 and reals[0].size == max(reals[0].shape, default=1)
    is_labelled = labels and is_one_row and find_scores(specs, outputs, labels) is not None
    return ranking(specs, outputs, top or DEFAULT_TOP, labels) if top or is_labelled else None
