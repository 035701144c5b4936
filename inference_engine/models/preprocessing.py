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

#: ONNX's Image.BitmapPixelFormat, and its Image.NominalPixelRange as a mean and a std.
_ONNX_COLORS = {"gray8": "grey", "rgb8": "rgb", "rgba8": "rgb", "bgr8": "bgr", "bgra8": "bgr"}
_ONNX_RANGES = {
    "nominalrange_0_255": (0, 1),
    "normalized_0_1": (0, 255),
    "normalized_1_1": (127.5, 127.5),
    "nominalrange_16_235": (-16 * 255 / 219, 255 / 219),
}


def for_kind(steps: Preprocess, kind: str | None) -> Preprocess:
    """With what naming this kind of output says of the input."""
    if kind == "yolox":
        return steps.with_defaults(color="bgr", std=1, fit="letterbox", align="top-left")
    return steps


def completed(steps: Preprocess, index: int, tensors: Signature, metadata: Metadata) -> Preprocess:
    """The steps for one input, with what the metadata says and with every default chosen."""
    spec = tensors.inputs[index]
    stated = {key.lower(): value.lower() for key, value in metadata.properties.items()}
    if color := _ONNX_COLORS.get(stated.get("image.bitmappixelformat", "")):
        steps = steps.with_defaults(color=color)
    steps = steps.without_preset()
    # The mean and std of a uint8 input only say what its quantisation already does.
    takes_reals = spec.dtype.kind == "f" or (spec.quantization and spec.dtype != "uint8")
    if takes_reals and not steps.is_normalizing:
        steps = _as_tflite_says(steps, index, spec, metadata)
        if scale := _ONNX_RANGES.get(stated.get("image.nominalpixelrange", "")):
            steps = steps.with_defaults(mean=scale[0], std=scale[1])
    if metadata.is_ultralytics:
        steps = _as_ultralytics(steps, spec, stated)
    # Classifiers are trained on smoothly reduced pictures, and the others mostly with OpenCV.
    resample = "antialias" if only_row(tensors.inputs, tensors.outputs) else "linear"
    return steps.with_defaults(fit="stretch", resample=resample)


def _as_tflite_says(
    steps: Preprocess, index: int, spec: TensorSpec, metadata: Metadata
) -> Preprocess:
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
    if spec.dtype.kind == "f" or spec.quantization:
        steps = steps.with_defaults(std=255)
    sides = re.fullmatch(r"\[([1-9]\d{0,3}), ([1-9]\d{0,3})]", stated.get("imgsz", ""))
    if sides and Geometry.of(spec)[:2] == (-1, -1):
        steps = steps.with_defaults(size=(int(sides[2]), int(sides[1])))
    if stated.get("task") == "classify":
        return steps.with_defaults(fit="crop", resample="antialias")
    # Exports from before there was a `head` name the model in their description.
    is_detr = re.search("rt-?detr", stated.get("head") or stated.get("description", ""))
    return steps.with_defaults(fit="stretch" if is_detr else "letterbox", resample="linear")
