"""Reads TFLite Metadata (schema M001), and the files that are zipped onto the end of a model.

The schema is published only inside tflite-support and mediapipe, of tens of megabytes each.
"""

from __future__ import annotations

import io
import json
import math
import zipfile
from dataclasses import replace

from inference_engine._util.log import warn
from inference_engine.errors import ModelError
from inference_engine.models.label_forms import parse_literal
from inference_engine.models.labels import LARGEST_FILE, parse_labels
from inference_engine.models.metadata import BoxFormat, Metadata, TensorMetadata, from_properties
from inference_engine.models.tflite.flatbuffer import Bytes, RepeatedError, Table, TruncatedError
from inference_engine.runner import Model

#: The names that the published writers give a detector's outputs.
_ROLES = {
    "location": "boxes", "category": "classes", "score": "scores", "probability": "scores",
    "number of detections": "count", "locations": "boxes", "classes": "classes", "scores": "scores",
}  # fmt: skip
_BOX_KINDS = {1: "corners", 2: "upper left", 3: "center"}
_IMAGE, _BOXES = 2, 3
_NORMALIZATION = 1
_LABEL_FILES = (2, 3)
#: Where Ultralytics' exports keep their settings.
_SETTINGS_FILES = ("metadata.json", "TFLITE_ULTRALYTICS_METADATA.json", "temp_meta.txt")


def read(model: Model) -> Metadata:
    packed = _Packed(model.buffer, model.name)
    try:
        buffer = _metadata_buffer(model.buffer)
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


def _model(root: Table, model: Model, packed: _Packed) -> Metadata:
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


def _tensor(table: Table, packed: _Packed) -> TensorMetadata:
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


class _Packed:
    """The zip at the end of a model, if there is one."""

    def __init__(self, data: Bytes, title: str) -> None:
        self._title = title
        self._labels: dict[str, tuple[str, ...]] = {}
        self._allowance = LARGEST_FILE
        try:
            self._zip: zipfile.ZipFile | None = zipfile.ZipFile(_Reader(data))
        except Exception:  # Most models have none, and weights can look like the end of one.
            self._zip = None

    def labels(self, name: str) -> tuple[str, ...]:
        if name not in self._labels:
            try:
                self._labels[name] = parse_labels(self._read(name), name)
            except ModelError as error:  # The normalisation matters more, and still holds.
                self._labels[name] = ()
                warn(f"The metadata of {self._title} is damaged, so it gives no labels: {error}")
        return self._labels[name]

    def settings(self) -> dict[str, str]:
        for name in _SETTINGS_FILES:
            if self._zip is not None and name in self._zip.namelist():
                settings = parse_literal(self._read(name).decode(errors="replace"), name)
                try:
                    return {
                        str(key): value if isinstance(value, str) else json.dumps(value)
                        for key, value in settings.items()
                    }
                except (AttributeError, TypeError, ValueError, RecursionError):
                    raise ModelError(f"{name} is not a mapping of plain values.") from None
        return {}

    def _read(self, name: str) -> bytes:
        if self._zip is None or name not in self._zip.namelist():
            raise ModelError(f"it names the file {name}, which is not packed in the model.")
        member = self._zip.getinfo(name)
        self._allowance -= member.file_size
        # zipfile bounds what it unpacks at a time for these two methods only.
        if self._allowance < 0 or member.compress_type not in (
            zipfile.ZIP_STORED,
            zipfile.ZIP_DEFLATED,
        ):
            raise ModelError(f"{name} is over {LARGEST_FILE >> 20} MiB, or oddly compressed.")
        try:
            with self._zip.open(member) as file:
                return file.read(member.file_size)
        except Exception as error:  # zipfile and zlib each have their own errors.
            raise ModelError(f"{name} cannot be unpacked: {error}.") from None


class _Reader(io.RawIOBase):
    """A buffer as a file. BytesIO would copy it."""

    def __init__(self, data: Bytes) -> None:
        self._data, self._position = data, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, len(self._data))[whence])
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        end = None if size is None or size < 0 else self._position + size
        part = bytes(self._data[self._position : end])
        self._position += len(part)
        return part
