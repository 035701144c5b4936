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

from inference_engine.batch.rows import Recipe, short_digest
from inference_engine.errors import ModelError
from inference_engine.models.files import read_file
from inference_engine.models.labels import Labels, packed_labels, readings_of
from inference_engine.pictures.preprocess import FITS, RESAMPLINGS, Preprocess


def changes_needed(recipe: Recipe, digest: str, is_picture: bool) -> list[str] | None:
    """What to set so that the recipe means what a row's settings did. None if those are unknown."""
    now = recipe.completed(recipe.preprocess)
    for typed, labels in itertools.product(_spellings(recipe), _label_readings(recipe)):
        for from_metadata in _normalizations(recipe):
            if digest != _digest(recipe, typed, labels, from_metadata):
                continue
            then = _meaning(recipe, typed, from_metadata)
            changes = list(_differences(then, now)) if is_picture else []
            if labels and labels not in readings_of(recipe.labels):
                changes.append(f'labels that are a JSON list of whole lines, as "{labels[0]}"')
            return changes
    return None


def _spellings(recipe: Recipe) -> Iterator[Preprocess]:
    given, now = recipe.preprocess.without_preset(), recipe.completed(recipe.preprocess)
    normalizations = dict.fromkeys([(given.mean, given.std), (now.mean, now.std), (None, None)])
    for (mean, std), fit, resample in itertools.product(
        normalizations, (None, *FITS), (None, *RESAMPLINGS)
    ):
        yield replace(given, mean=mean, std=std, fit=fit, resample=resample)


def _label_readings(recipe: Recipe) -> list[tuple[str, ...]]:
    readings = [*readings_of(recipe.labels), ()]
    if isinstance(recipe.labels, Labels):  # 0.1.0 took most forms of file for one label a line.
        with contextlib.suppress(ModelError):
            lines = packed_labels(read_file(recipe.labels.origin), recipe.labels.origin)
            readings.append(tuple(line.strip() for line in lines))
    return readings


def _normalizations(recipe: Recipe) -> list[Sequence[Any]]:
    """0.2.0 added the metadata's mean and std to the stamp, where `run` applied them."""
    inputs = recipe.model.metadata.inputs if recipe.model else ()
    return [(), (inputs[0].mean, inputs[0].std)] if inputs and inputs[0].std else [()]


def _digest(
    recipe: Recipe, typed: Preprocess, labels: tuple[str, ...], from_metadata: Sequence[Any]
) -> str:
    steps: list[object] = [typed.size, typed.color, typed.mean, typed.std]
    if (fitting := [typed.fit, typed.fill, typed.resample]) != [None, Preprocess.fill, None]:
        steps += fitting
    settings = [*recipe.routing, steps, recipe.top, labels, *from_metadata, *recipe.decoding]
    return short_digest(settings)


def _meaning(recipe: Recipe, typed: Preprocess, from_metadata: Sequence[Any]) -> Preprocess:
    if recipe.decoding:  # `predict` read the metadata as it does now.
        return recipe.completed(replace(typed, resample=typed.resample or "linear"))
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
    if then.fit != (now.fit or "stretch"):
        yield f"--fit {then.fit}"
    if then.resample != now.resample:
        yield f"--resample {then.resample}"
