"""What the supervisor and its child share: the wire format and the shared memory.

The pipes carry only 8-byte headers, which never block a writer. Anything longer lies in the
mailbox, and tensors in the region. Both are anonymous memory files, which the kernel frees when
the last process that has them ends, however it ends.
"""

from __future__ import annotations

import json
import math
import mmap
import os
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from inference_engine import errors
from inference_engine.runner import Model, RunnerSpec
from inference_engine.tensors import Array, Signature

#: A runner's number, and the length of the message in the mailbox. Without a message, a request
#: means "run, on inputs laid out as last time", and a reply "done, outputs laid out as last time".
HEADER = struct.Struct("<II")
DONE = HEADER.pack(0, 0)
ALIGNMENT = 64
#: A worker's tensors start here in its region. Byte 0 is set while it has a request in hand.
TENSORS = ALIGNMENT

Layout = list[tuple[str, tuple[int, ...]]]
#: The position and shape of each string tensor.
Strings = list[tuple[int, tuple[int, ...]]]


def post(mailbox: int, number: int, message: dict[str, Any], blobs: Sequence[bytes] = ()) -> bytes:
    """Put a message and its blobs in the mailbox, and return the header that announces them."""
    text = json.dumps({**message, "blobs": list(map(len, blobs))}, default=_plain).encode()
    with open(mailbox, "r+b", closefd=False) as file:
        file.seek(0)
        file.writelines([text, *blobs])
    return HEADER.pack(number, len(text))


def collect(mailbox: int, length: int) -> tuple[dict[str, Any], list[bytes]]:
    """Take the message and its blobs out of the mailbox."""
    with open(mailbox, "rb", closefd=False) as file:
        file.seek(0)
        message = json.loads(file.read(length))
        blobs = [file.read(size) for size in message.pop("blobs")]
    os.ftruncate(mailbox, 0)
    return message, blobs


def encode_spec(spec: RunnerSpec) -> tuple[dict[str, Any], list[bytes]]:
    model = spec.model
    fields = {
        "runner": spec.runner,
        "device": spec.device,
        "options": dict(spec.options),
        "path_options": [k for k, value in spec.options.items() if isinstance(value, os.PathLike)],
        "format": model.format,
        "paths": model.paths,
        "operator_numbers": list(model.operator_numbers),
        "signature": model.signature and model.signature.to_dict(),
    }
    return fields, [model.data, *model.companions]


def decode_spec(fields: dict[str, Any], blobs: Sequence[bytes]) -> RunnerSpec:
    model = Model(
        format=fields["format"],
        data=blobs[0],
        paths=tuple(fields["paths"]),
        signature=fields["signature"] and Signature.from_dict(fields["signature"]),
        companions=tuple(blobs[1:]),
        operator_numbers=tuple(fields["operator_numbers"]),
    )
    options = fields["options"]
    for key in fields["path_options"]:
        from pathlib import Path

        options[key] = Path(options[key])
    return RunnerSpec(
        runner=fields["runner"], model=model, device=fields["device"], options=options
    )


def encode_error(error: Exception) -> dict[str, Any]:
    """One of our errors with its fields, or any other exception as its words."""
    if not isinstance(error, errors.InferenceEngineError):
        reason = f"{type(error).__name__}: {error}".removesuffix(": ")
        return {"error": None, "reason": reason, "fields": {"transient": errors.is_shortage(error)}}
    kind = next(each for each in type(error).__mro__ if each.__module__ == errors.__name__)
    return {"error": kind.__name__, "reason": error.reason or str(error), "fields": error.fields()}


def decode_error(message: dict[str, Any], label: str, printed: str) -> errors.InferenceEngineError:
    """`label` names whoever failed, and `printed` is what it printed meanwhile."""
    fields = message["fields"] | {"printed": message["fields"].get("printed", "") + printed}
    if message["error"] is None:
        return errors.InferenceError(f"{label} failed: {message['reason']}", **fields)
    kind: type[errors.InferenceEngineError] = getattr(errors, message["error"])
    return kind(message["reason"], **fields)


def layout_of(arrays: Sequence[Array]) -> Layout:
    return [(array.dtype.name, array.shape) for array in arrays]


def pack_strings(arrays: Sequence[Array]) -> tuple[list[Array], Strings]:
    """The arrays with each string tensor as a uint8 one, and what `unpack_strings` needs.

    That holds an int64 length for each item, inverted for a `str`, and then the items' bytes.
    """
    packed, strings = list(arrays), []
    for position, array in enumerate(arrays):
        if array.dtype == object:
            lengths, texts = [], []
            for item in array.flat:
                is_str = isinstance(item, str)
                texts.append(item.encode(errors="surrogatepass") if is_str else item)
                lengths.append(~len(texts[-1]) if is_str else len(item))
            data = b"".join([np.array(lengths, "<i8").tobytes(), *texts])
            packed[position] = np.frombuffer(data, np.uint8)
            strings.append((position, array.shape))
    return packed, strings


def unpack_strings(packed: Sequence[Array], strings: Strings) -> list[Array]:
    arrays = list(packed)
    for position, shape in strings:
        data, count = packed[position].tobytes(), math.prod(shape)
        lengths = np.frombuffer(data, "<i8", count).tolist()
        items, end = np.empty(count, object), 8 * count
        for index, length in enumerate(lengths):
            start, end = end, end + (~length if length < 0 else length)
            text = data[start:end]
            items[index] = text.decode(errors="surrogatepass") if length < 0 else text
        arrays[position] = items.reshape(shape)
    return arrays


class Region:
    """The memory that tensors cross in: a call's inputs, then its outputs.

    Calls take turns, so all of a worker's runners use the same bytes. It only grows, which keeps
    earlier views valid.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._map: mmap.mmap | None = None

    def views(self, layout: Layout, start: int = 0) -> tuple[list[Array], int]:
        """An array for each tensor from `start` on, and where the last one ends."""
        offsets, end = [], start
        for dtype, shape in layout:
            offsets.append(end)
            end += -(-math.prod(shape) * np.dtype(dtype).itemsize // ALIGNMENT) * ALIGNMENT
        if self._map is None or len(self._map) < end:
            # Doubling keeps the mappings few; pages that are never touched cost nothing.
            size = max(1 << end.bit_length(), mmap.PAGESIZE)
            if (room := os.fstat(self._descriptor).st_size) >= max(end, 1):
                size = min(size, room)  # The file may be sealed against growing.
            else:
                os.ftruncate(self._descriptor, size)
            self._map = mmap.mmap(self._descriptor, size)
        return [
            np.ndarray(shape, dtype, self._map, offset)
            for (dtype, shape), offset in zip(layout, offsets, strict=True)
        ], end

    def release(self) -> None:
        """The mapping goes with its last view. Closing it under a view would crash the app."""
        self._map = None


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f"{value!r} is not plain data, so it cannot cross to or from a worker")
