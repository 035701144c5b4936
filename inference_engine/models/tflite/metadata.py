"""Reads TFLite Metadata (schema M001): what each input and output is.

The schema is published only inside tflite-support and mediapipe, of tens of megabytes each.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from inference_engine.errors import ModelError
from inference_engine.models.metadata import (
    BoxFormat,
    Calibration,
    Metadata,
    TensorMetadata,
    from_properties,
)
from inference_engine.models.tflite import slots
from inference_engine.models.tflite.flatbuffer import Bytes, RepeatedError, Table, TruncatedError
from inference_engine.models.tflite.read import buffer_span
from inference_engine.runner import Model
from inference_engine.tensors import TensorSpec

if TYPE_CHECKING:
    from inference_engine.models.tflite.packed import Packed

# The slots of the metadata's schema. A table that has a name has it first.
_NAME = 0
_ROOT_GRAPHS = 3
_GRAPH_INPUTS, _GRAPH_OUTPUTS, _GRAPH_CUSTOM = 2, 3, 9
_CUSTOM_DATA = 1
_TENSOR_CONTENT, _TENSOR_UNITS, _TENSOR_FILES = 3, 4, 6
_UNION_TYPE, _UNION_VALUE = 0, 1
_BOX_ORDER, _BOX_KIND, _BOX_IN_PIXELS = 0, 1, 2
_NORMALIZATION_MEAN, _NORMALIZATION_STD = 0, 1
_CALIBRATION_TRANSFORM, _CALIBRATION_DEFAULT = 0, 1
_THRESHOLDING_SCORE = 0
_FILE_TYPE, _FILE_LOCALE = 2, 3
# The members of its unions and enums.
_IMAGE, _BOXES = 2, 3
_NORMALIZATION, _CALIBRATION, _THRESHOLDING = 1, 2, 3
_LABEL_FILES, _CALIBRATION_FILE = (2, 3), 4
_BOX_KINDS = {1: "corners", 2: "upper left", 3: "center"}
_TRANSFORMS = {0: "identity", 1: "log", 2: "logit"}

#: The names that the published writers give a detector's outputs.
_ROLES = {
    "location": "boxes", "category": "classes", "score": "scores", "probability": "scores",
    "number of detections": "count", "locations": "boxes", "classes": "classes", "scores": "scores",
}  # fmt: skip
#: A zip ends with this mark, then at most 64 KiB of comment.
_ZIP_END, _ZIP_TAIL = b"PK\x05\x06", 22 + 65535


def read(model: Model) -> Metadata:
    try:
        buffer = _metadata_buffer(model.buffer)
        if buffer is None and _ZIP_END not in bytes(model.buffer[-_ZIP_TAIL:]):
            return Metadata()  # As for most models, which so need not import zipfile.
        from inference_engine.models.tflite.packed import Packed

        packed = Packed(model.buffer, model.name)
        metadata = Metadata() if buffer is None else _model(buffer, model, packed)
    except (TruncatedError, RepeatedError):
        raise ModelError("its tables do not hold together.") from None
    if settings := packed.settings():
        exported = from_properties(settings)
        return replace(metadata, labels=exported.labels or metadata.labels, properties=settings)
    return metadata


def _metadata_buffer(data: Bytes) -> Bytes | None:
    root = Table.root(data)
    for entry in root.tables(slots.Model.METADATA):
        if entry.text(slots.Metadata.NAME) == "TFLITE_METADATA":
            buffers, index = (
                root.tables(slots.Model.BUFFERS),
                entry.scalar(slots.Metadata.BUFFER, "I"),
            )
            if index >= len(buffers):
                raise TruncatedError
            start, size = buffer_span(buffers[index], len(data))
            if data[start + 4 : start + 8] != b"M001":
                raise ModelError("it lacks the identifier M001.")
            return data[start : start + size]
    return None


def _model(data: Bytes, model: Model, packed: Packed) -> Metadata:
    assert model.signature is not None
    root = Table.root(data)
    if not (graphs := root.tables(_ROOT_GRAPHS)):
        return Metadata(name=root.text(_NAME))
    inputs = _side(graphs[0].tables(_GRAPH_INPUTS), model.signature.inputs, "inputs", packed)
    outputs = _side(graphs[0].tables(_GRAPH_OUTPUTS), model.signature.outputs, "outputs", packed)
    for tensor, spec in zip(inputs, model.signature.inputs, strict=False):
        for numbers in filter(None, (tensor.mean, tensor.std)):
            if len(numbers) not in (1, *spec.shape) and not spec.dynamic:
                raise ModelError(f"it normalises {spec} by {len(numbers)} values.")
    labels = next((each.display_names or each.labels for each in outputs if each.labels), ())
    entries = graphs[0].tables(_GRAPH_CUSTOM)
    custom = {entry.text(_NAME): entry.raw(_CUSTOM_DATA) for entry in entries}
    name = root.text(_NAME)
    return Metadata(name=name, inputs=inputs, outputs=outputs, labels=labels, custom=custom)


def _side(
    tables: list[Table], specs: tuple[TensorSpec, ...], side: str, packed: Packed
) -> tuple[TensorMetadata, ...]:
    if tables and len(tables) != len(specs):
        raise ModelError(f"it describes {len(tables)} {side}, and the model has {len(specs)}.")
    return tuple(_tensor(table, packed) for table in tables)


def _tensor(table: Table, packed: Packed) -> TensorMetadata:
    name, files = table.text(_NAME), table.tables(_TENSOR_FILES)
    tensor = TensorMetadata(name=name, role=_ROLES.get(name.lower()))
    content = _members([table.table(_TENSOR_CONTENT)])
    if _IMAGE in content:
        tensor = replace(tensor, role="image")
    elif properties := content.get(_BOXES):
        tensor = replace(tensor, role="boxes", boxes=_box_format(properties, name))
    units = _members([*table.tables(_TENSOR_UNITS)])
    if options := units.get(_NORMALIZATION):
        mean = options.vector(_NORMALIZATION_MEAN, "f") or (0.0,)
        std = options.vector(_NORMALIZATION_STD, "f") or (1.0,)
        if not (all(std) and all(map(math.isfinite, mean + std))):
            raise ModelError(f'"{name}" has the mean {mean[:4]} and the std {std[:4]}.')
        tensor = replace(tensor, mean=mean, std=std)
    if options := units.get(_THRESHOLDING):
        tensor = replace(tensor, threshold=options.scalar(_THRESHOLDING_SCORE, "f"))
    if options := units.get(_CALIBRATION):
        curves = [file for file in files if file.scalar(_FILE_TYPE, "b") == _CALIBRATION_FILE]
        calibration = Calibration(
            transform=_TRANSFORMS.get(options.scalar(_CALIBRATION_TRANSFORM, "b"), "unknown"),
            default=options.scalar(_CALIBRATION_DEFAULT, "f"),
            lines=packed.lines(curves[0].text(_NAME)) if curves else (),
        )
        tensor = replace(tensor, calibration=calibration)
    # The first label file holds the ids, and any others the names to show in some language.
    files = [file for file in files if file.scalar(_FILE_TYPE, "b") in _LABEL_FILES]
    if english := [file for file in files if file.text(_FILE_LOCALE) == "en"]:
        tensor = replace(tensor, display_names=packed.lines(english[0].text(_NAME)))
    return replace(tensor, labels=packed.lines(files[0].text(_NAME))) if files else tensor


def _members(unions: list[Table | None]) -> dict[int, Table | None]:
    """What these tables hold in their union, by its type."""
    return {each.scalar(_UNION_TYPE, "B"): each.table(_UNION_VALUE) for each in unions if each}


def _box_format(properties: Table, name: str) -> BoxFormat:
    order = properties.vector(_BOX_ORDER, "I") or (0, 1, 2, 3)
    if sorted(order) != [0, 1, 2, 3]:
        raise ModelError(f'the order of the box in "{name}" is {list(order[:8])}.')
    kind = _BOX_KINDS.get(properties.scalar(_BOX_KIND, "b"), "corners")
    return BoxFormat(order=order, kind=kind, pixels=properties.scalar(_BOX_IN_PIXELS, "b") == 1)
