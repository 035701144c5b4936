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
from inference_engine.models.onnx.wire import read_varint
from inference_engine.models.tflite.flatbuffer import RepeatedError, Table, TruncatedError

#: Anything smaller is read, since it may be a shape.
_LARGE = 16 << 10
#: Past this many parts, reading the rest of the file is the quicker way.
_MOST_PARTS = 50_000
#: The fields of onnx.proto that lead to weights, by number. None holds a tensor's values.
_ONNX: dict[str, dict[int, str | None]] = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": dict.fromkeys((4, 5, 7, 9, 10, 11)),
}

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
    copy, done = io.BytesIO(bytes(len(file))), 0  # Nobody else has the zeros, so none is copied.
    with copy.getbuffer() as view:
        for start, size in [*spans, (len(file), 0)]:
            while count := os.preadv(descriptor, [view[done:start]], min(done, len(file))):
                done += count
            done = max(done, start + size)
    return copy.getvalue()


def _flatbuffer_weights(file: Any) -> Iterator[_Span]:
    root = Table.root(file)
    if root.count(4) + root.count(6) > _MOST_PARTS:
        return
    metadata = {entry.scalar(1, "I") for entry in root.tables(6)}
    for index, buffer in enumerate(root.tables(4)):
        for start, size in buffer.span(0, 1), (buffer.scalar(1, "Q"), buffer.scalar(2, "Q")):
            if start > 1 and size >= _LARGE and index not in metadata:
                yield start, size


def _onnx_weights(file: _Slices, at: int, end: int, kind: str = "model") -> Iterator[_Span | None]:
    """None for each other field, so that they can be counted."""
    while at < end:
        head = memoryview(file[at : at + 20])
        key, used = read_varint(head, 0)
        size = {1: 8, 5: 4}.get(key & 7, 0)
        if not size:
            value, used = read_varint(head, used)
            size = value if key & 7 == 2 else 0
        start, at = at + used, at + used + size
        if size < _LARGE or at > end or key >> 3 not in _ONNX[kind]:
            yield None
        elif inner := _ONNX[kind][key >> 3]:
            yield from _onnx_weights(file, start, at, inner)
        else:
            yield start, size
