"""Completes a model's preprocessing with what its file says, the same way for every caller."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from inference_engine.errors import ModelError
from inference_engine.models.metadata import Metadata
from inference_engine.models.scores import only_row
from inference_engine.pictures.preprocess import SETTINGS, Geometry, Preprocess
from inference_engine.tensors import Signature, TensorSpec


def completed(steps: Preprocess, index: int, tensors: Signature, metadata: Metadata) -> Preprocess:
    """The steps for one input, with the metadata's normalisation and with every default chosen."""
    spec = tensors.inputs[index]
    steps = steps.without_preset()
    if not steps.is_normalizing:
        steps = _normalizing(steps, index, spec, metadata)
    if metadata.properties.get("author") == "Ultralytics":
        steps = _as_ultralytics(steps, spec, metadata.properties)
    # Classifiers are trained on smoothly reduced pictures, and the others mostly with OpenCV.
    resample = "antialias" if only_row(tensors.inputs, tensors.outputs) else "linear"
    return replace(steps, fit=steps.fit or "stretch", resample=steps.resample or resample)


def _normalizing(steps: Preprocess, index: int, spec: TensorSpec, metadata: Metadata) -> Preprocess:
    # The mean and std of a uint8 input only say what its quantisation already does.
    if spec.dtype.kind != "f" and (spec.dtype == "uint8" or spec.quantization is None):
        return steps
    if metadata.damage:
        raise ModelError(
            f'The metadata that would say how to normalise input "{spec.name}" is damaged: '
            f"{metadata.damage}",
            advice="Copy the model again, or give mean and std.",
            code=SETTINGS,
        )
    if index >= len(metadata.inputs):
        return steps
    return replace(steps, mean=metadata.inputs[index].mean, std=metadata.inputs[index].std)


def _as_ultralytics(steps: Preprocess, spec: TensorSpec, stated: Mapping[str, str]) -> Preprocess:
    if not steps.is_normalizing and (spec.dtype.kind == "f" or spec.quantization):
        steps = replace(steps, std=(255.0,))
    sides = re.fullmatch(r"\[([1-9]\d{0,3}), ([1-9]\d{0,3})]", stated.get("imgsz", ""))
    if sides and not steps.size and Geometry.of(spec)[:2] == (-1, -1):
        steps = replace(steps, size=(int(sides[2]), int(sides[1])))
    classifies = stated.get("task") == "classify"
    fit, resample = ("crop", "antialias") if classifies else ("letterbox", "linear")
    return replace(steps, fit=steps.fit or fit, resample=steps.resample or resample)
