"""Reads TFLite Metadata (schema M001): what each input and output is.

The schema is published only inside tflite-support and mediapipe, of tens of megabytes each.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from inference_engine.errors import ModelError
from inference_engine.models.metadata import BoxFormat, Metadata, TensorMetadata, from_properties
from inference_engine.models.tflite.flatbuffer import Bytes, RepeatedError, Table, TruncatedError
from inference_engine.runner import Model

if TYPE_CHECKING:
    from inference_engine.models.tflite.packed import Packed

#: The names that the published writers give a detector's outputs.
_ROLES = {
    "location": "boxes", "category": "classes", "score": "scores", "probability": "scores",
    "number of detections": "count", "locations": "boxes", "classes": "classes", "scores": "scores",
}  # fmt: skip
_BOX_KINDS = {1: "corners", 2: "upper left", 3: "center"}
_IMAGE, _BOXES = 2, 3
_NORMALIZATION = 1
_LABEL_FILES = (2, 3)
#: A zip ends with this mark, then at most 64 KiB of comment.
_ZIP_END, _ZIP_TAIL = b"PK\x05\x06", 22 + 65535


def read(model: Model) -> Metadata:
    try:
        buffer = _metadata_buffer(model.buffer)
        if buffer is None and _ZIP_END not in bytes(model.buffer[-_ZIP_TAIL:]):
            return Metadata()  # As for most models, which so need not import zipfile.
        from inference_engine.models.tflite.packed import Packed

        packed = Packed(model.buffer, model.name)
        metadata = Metadata() if buffer is None else _model(Table.root(buffer), model, packed)
    except (TruncatedError, RepeatedError):
        raise ModelError("its tables do not hold together.") from None
    if settings := packed.settings():
        exported = from_properties(settings)
        return replace(metadata, labels=exported.labels or metadata.labels, properties=settings)
    return metadata


def _metadata_buffer(data: Bytes) -> Bytes | None:
    root = Table.root(data)
    for entry in root.tables(6):
        if entry.text(0) == "TFLITE_METADATA":
            buffers, index = root.tables(4), entry.scalar(1, "I")
            if index >= len(buffers):
                raise TruncatedError
            start, size = buffers[index].span(0, 1)
            if not size:
                start, size = buffers[index].scalar(1, "Q"), buffers[index].scalar(2, "Q")
            if data[start + 4 : start + 8] != b"M001":
                raise ModelError("it lacks the identifier M001.")
            return data[start : start + size]
    return None


def _model(root: Table, model: Model, packed: Packed) -> Metadata:
    assert model.signature is not None
    graphs, sides = root.tables(3), []
    for slot, side in ((2, "inputs"), (3, "outputs")):
        tables, count = (
            graphs[0].tables(slot) if graphs else [],
            len(getattr(model.signature, side)),
        )
        if tables and len(tables) != count:
            raise ModelError(f"it describes {len(tables)} {side}, and the model has {count}.")
        sides.append(tuple(_tensor(table, packed) for table in tables))
    inputs, outputs = sides
    for tensor, spec in zip(inputs, model.signature.inputs, strict=False):
        for numbers in filter(None, (tensor.mean, tensor.std)):
            if len(numbers) not in (1, *spec.shape) and not spec.dynamic:
                raise ModelError(f"it normalises {spec} by {len(numbers)} values.")
    labels = next((output.labels for output in outputs if output.labels), ())
    return Metadata(name=root.text(0), inputs=inputs, outputs=outputs, labels=labels)


def _tensor(table: Table, packed: Packed) -> TensorMetadata:
    name = table.text(0)
    tensor = TensorMetadata(name=name, role=_ROLES.get(name.lower()))
    content = table.table(3)
    kind, properties = (content.scalar(0, "B"), content.table(1)) if content else (0, None)
    if kind == _IMAGE:
        tensor = replace(tensor, role="image")
    elif kind == _BOXES and properties:
        order = properties.vector(0, "I") or (0, 1, 2, 3)
        if sorted(order) != [0, 1, 2, 3]:
            raise ModelError(f'the order of the box in "{name}" is {list(order[:8])}.')
        layout = _BOX_KINDS.get(properties.scalar(1, "b"), "corners")
        boxes = BoxFormat(order=order, kind=layout, pixels=properties.scalar(2, "b") == 1)
        tensor = replace(tensor, role="boxes", boxes=boxes)
    for unit in table.tables(4):
        if unit.scalar(0, "B") == _NORMALIZATION and (options := unit.table(1)):
            mean, std = options.vector(0, "f") or (0.0,), options.vector(1, "f") or (1.0,)
            if not (all(std) and all(map(math.isfinite, mean + std))):
                raise ModelError(f'"{name}" has the mean {mean[:4]} and the std {std[:4]}.')
            tensor = replace(tensor, mean=mean, std=std)
    # Further label files are translations of the first.
    files = [file.text(0) for file in table.tables(6) if file.scalar(2, "b") in _LABEL_FILES]
    return replace(tensor, labels=packed.labels(files[0])) if files else tensor
