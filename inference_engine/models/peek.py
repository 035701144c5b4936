"""Reads a model's file without its weights, for what only describes or routes a model."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Iterator
from itertools import islice
from typing import Any

from inference_engine.errors import ModelError
from inference_engine.models.onnx.read import sniff
from inference_engine.models.onnx.wire import SCHEMA, read_field
from inference_engine.models.tflite import slots
from inference_engine.models.tflite.flatbuffer import RepeatedError, Table, TruncatedError
from inference_engine.models.tflite.read import buffer_span

#: Anything smaller is read, since it may be a shape.
_LARGE = 16 << 10
#: Past this many parts, reading the rest of the file is the quicker way.
_MOST_PARTS = 50_000
#: TensorProto's fields of values: floats, int32s, int64s, raw bytes, doubles and uint64s.
_ONNX_VALUES = (4, 5, 7, 9, 10, 11)
#: The longest that a protobuf field's key and length can be.
_FIELD_HEAD = 20
_Span = tuple[int, int]


class _Slices:
    """A file that is read a slice at a time. A mapping would give SIGBUS if it were truncated."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._size = descriptor, os.fstat(descriptor).st_size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, part: slice) -> bytes:
        start, stop, _ = part.indices(self._size)
        return os.pread(self._descriptor, max(stop - start, 0), start)


def without_weights(descriptor: int) -> bytes:
    """The file with zeros for its large weights. Those are neither read nor given memory."""
    file, spans = _Slices(descriptor), []
    # What is wrong with a damaged file is for its reader to say.
    with contextlib.suppress(ModelError, RecursionError, RepeatedError, TruncatedError):
        if file[4:8] in (b"TFL3", b"CIR0"):
            spans = sorted(_flatbuffer_weights(file))
        elif sniff(file[:4]):
            spans = list(filter(None, islice(_onnx_weights(file, 0, len(file)), _MOST_PARTS)))
    copy = io.BytesIO(bytes(len(file)))  # Pages of zeros take no memory until they are written.
    done = 0
    with copy.getbuffer() as view:
        for start, size in [*spans, (len(file), 0)]:
            while count := os.preadv(descriptor, [view[done:start]], min(done, len(file))):
                done += count
            done = max(done, start + size)
    return copy.getvalue()


def _flatbuffer_weights(file: Any) -> Iterator[_Span]:
    root = Table.root(file)
    if root.count(slots.Model.BUFFERS) + root.count(slots.Model.METADATA) > _MOST_PARTS:
        return
    entries = root.tables(slots.Model.METADATA)
    metadata = {entry.scalar(slots.Metadata.BUFFER, "I") for entry in entries}
    for index, buffer in enumerate(root.tables(slots.Model.BUFFERS)):
        start, size = buffer_span(buffer, len(file))
        if size >= _LARGE and index not in metadata:
            yield start, size


def _onnx_weights(file: _Slices, at: int, end: int, kind: str = "model") -> Iterator[_Span | None]:
    """None for each other field, so that they can be counted."""
    messages: dict[int, str] = dict(f for f in SCHEMA[kind].values() if isinstance(f, tuple))
    while at < end:
        key, _, first, last = read_field(memoryview(file[at : at + _FIELD_HEAD]), 0)
        number, start, at = key >> 3, at + first, at + last
        is_large = start + _LARGE <= at <= end
        if is_large and number in messages:
            yield from _onnx_weights(file, start, at, messages[number])
        elif is_large and kind == "tensor" and number in _ONNX_VALUES:
            yield start, at - start
        else:
            yield None
