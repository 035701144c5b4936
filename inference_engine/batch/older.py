"""Tells what the settings of a results file meant when an earlier release began it.

Those releases stamped a row with the settings as they were typed, and had other defaults. The
stamp is a digest, so each way in which they could have been typed is tried.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from inference_engine.batch.predictions import Predictions
from inference_engine.batch.rows import Recipe, short_digest
from inference_engine.errors import ModelError
from inference_engine.models.files import read_file
from inference_engine.models.labels import Labels, is_background, packed_lines, readings_of
from inference_engine.models.metadata import Metadata
from inference_engine.models.scores import only_row, row_length
from inference_engine.pictures.preprocess import FITS, RESAMPLINGS, Preprocess


def changes_needed(recipe: Recipe, digest: str, is_picture: bool) -> list[str] | None:
    """What to set so that the recipe means what a row's settings did. None if nothing would."""
    if _was_read_otherwise(recipe):
        return None
    now = recipe.completed(recipe.preprocess)
    for typed, labels, from_metadata, (decoding, flags) in itertools.product(
        _spellings(recipe), _label_readings(recipe), _normalizations(recipe), _decodings(recipe)
    ):
        if digest == _digest(recipe, typed, labels, [*from_metadata, *decoding]):
            then = _meaning(recipe, typed, from_metadata)
            changes = [*_differences(then, now), *flags] if is_picture else []
            if labels and labels not in readings_of(recipe.labels):
                changes.append(f'labels that are a JSON list of whole lines, as "{labels[0]}"')
            return changes
    return None


def _was_read_otherwise(recipe: Recipe) -> bool:
    """Whether what the file or the labels say now gives results that no setting would undo."""
    if (model := recipe.model) is None:
        return False
    stated, labels = model.metadata.outputs, recipe.labels or model.metadata.labels
    row = only_row(model.inputs, model.outputs)
    if row and row_length(row) == 1 and len(labels) == 2:
        return True
    if not recipe.labels and any(each.display_names not in ((), each.labels) for each in stated):
        return bool(recipe.decoding)
    if not isinstance(recipe, Predictions):
        return False
    if any(each.calibration for each in stated):
        return True
    if recipe.decode.threshold is None and any(each.threshold is not None for each in stated):
        return True
    # Only an SSD, which has four outputs, used to leave out a background by its label.
    may_give_boxes = row is None and len(model.outputs) < 4 and len(model.outputs[0].shape) < 4
    may_give_boxes &= recipe.task in (None, "detect") and recipe.decode.background is None
    return may_give_boxes and bool(labels) and is_background(labels[0])


def _decodings(recipe: Recipe) -> Iterator[tuple[list[object], list[str]]]:
    """How `decode` could have been typed, each with the flags that would keep its meaning."""
    if not isinstance(recipe, Predictions):
        yield [], []
        return
    now, metadata = recipe.decode, recipe.model.metadata if recipe.model else Metadata()
    suppresses = metadata.is_ultralytics and metadata.properties.get("task") == "detect"
    # Some heads were taken for YOLOv8's unasked, and now have to be named.
    for kind in {now.kind, None if now.kind == "yolov8" else now.kind}:
        for overlap in {now.overlap, None if suppresses and now.overlap == 0.45 else now.overlap}:
            typed = replace(recipe, decode=now.updated(kind=kind, overlap=overlap))
            is_changed = suppresses and now.overlap is None and not metadata.lists_finished_boxes
            yield typed.decoding, ["--overlap 0.45"] if is_changed else []


def _spellings(recipe: Recipe) -> Iterator[Preprocess]:
    given, now = recipe.preprocess.without_preset(), recipe.completed(recipe.preprocess)
    normalizations = dict.fromkeys([(given.mean, given.std), (now.mean, now.std), (None, None)])
    for (mean, std), fit, resample in itertools.product(
        normalizations, (None, *FITS), (None, *RESAMPLINGS)
    ):
        yield replace(given, color=str(given.color), mean=mean, std=std, fit=fit, resample=resample)


def _label_readings(recipe: Recipe) -> list[tuple[str, ...]]:
    readings = [*readings_of(recipe.labels), ()]
    if isinstance(recipe.labels, Labels):  # 0.1.0 took most forms of file for one label a line.
        with contextlib.suppress(ModelError):
            lines = packed_lines(read_file(recipe.labels.origin), recipe.labels.origin)
            readings.append(tuple(line.strip() for line in lines))
    return readings


def _normalizations(recipe: Recipe) -> list[Sequence[Any]]:
    """0.2.0 added the metadata's mean and std to the stamp, where `run` applied them."""
    inputs = recipe.model.metadata.inputs if recipe.model else ()
    return [(), (inputs[0].mean, inputs[0].std)] if inputs and inputs[0].std else [()]


def _digest(recipe: Recipe, typed: Preprocess, labels: Sequence[str], more: list[object]) -> str:
    steps: list[object] = [typed.size, typed.color, typed.mean, typed.std]
    if (fitting := [typed.fit, typed.fill, typed.resample]) != [None, Preprocess.fill, None]:
        steps += fitting
    return short_digest([*recipe.routing, steps, recipe.top, labels, *more])


def _meaning(recipe: Recipe, typed: Preprocess, from_metadata: Sequence[Any]) -> Preprocess:
    if recipe.decoding:  # `predict` read the metadata, and letterboxed for RT-DETR too.
        meant = recipe.completed(typed.with_defaults(resample="linear"))
        is_ultralytics = recipe.model is not None and recipe.model.metadata.is_ultralytics
        is_refitted = is_ultralytics and not typed.fit and meant.fit == "stretch"
        return replace(meant, fit="letterbox") if is_refitted else meant
    meant = replace(typed, fit=typed.fit or "stretch", resample=typed.resample or "antialias")
    if from_metadata:
        return replace(meant, mean=from_metadata[0], std=from_metadata[1])
    if meant.is_normalizing or not recipe.completed(meant).is_normalizing or not recipe.model:
        return meant
    # It gave the model raw pixels, less 128 for int8, where the metadata now has a say.
    spec = recipe.model.inputs[0]
    if spec.quantization is None:
        return replace(meant, mean=(0.0,), std=(1.0,))
    offset = 128 if spec.dtype == np.int8 else 0
    mean, std = np.add(spec.quantization.zero_point, offset), np.divide(1, spec.quantization.scale)
    return replace(meant, mean=tuple(np.ravel(mean)), std=tuple(np.ravel(std)))


def _differences(then: Preprocess, now: Preprocess) -> Iterator[str]:
    for name, default in (("mean", 0.0), ("std", 1.0)):
        old, new = (getattr(steps, name) or (default,) for steps in (then, now))
        if not np.allclose(old, new, rtol=1e-5):
            yield f"--{name} {','.join(f'{number:g}' for number in old)}"
    if then.color != now.color:
        yield f"`preprocess: {{color: {then.color}}}` in a descriptor"
    if then.fit != (now.fit or "stretch"):
        yield f"--fit {then.fit}"
    if then.resample != now.resample:
        yield f"--resample {then.resample}"
