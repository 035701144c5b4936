"""What the supervisor and its child share: the wire format and the shared memory.

The pipes carry only 8-byte headers, which never block a writer. Anything longer lies in the
mailbox, and tensors in the region. Both are anonymous memory files, which the kernel frees when
the last process that has them ends, however it ends. A model is not copied: its open files pass
through the hatch, which is a socket.
"""

from __future__ import annotations

import _socket  # `socket` takes milliseconds to import, and gevent patches it.
import contextlib
import errno
import json
import math
import mmap
import os
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from inference_engine import errors
from inference_engine.runner import Model, RunnerSpec
from inference_engine.tensors import Array

#: A runner's number, and the length of the message in the mailbox. Without a message, a request
#: means "run, on inputs laid out as last time", and a reply "done, outputs laid out as last time".
HEADER = struct.Struct("<II")
DONE = HEADER.pack(0, 0)
ALIGNMENT = 64
#: A worker's tensors start here in its region. Byte 0 is set while it has a request in hand.
TENSORS = ALIGNMENT
#: The kernel's limit for one message, SCM_MAX_FD.
_MOST_DESCRIPTORS = 253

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


def send_descriptors(hatch: int, descriptors: Sequence[int]) -> None:
    """Leave copies of open files in a datagram socket, for its other end to collect."""
    with _as_socket(hatch) as socket:
        for start in range(0, len(descriptors), _MOST_DESCRIPTORS):
            numbers = np.array(descriptors[start : start + _MOST_DESCRIPTORS], np.intc)
            rights = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, numbers.tobytes())
            socket.sendmsg([b"."], [rights], _socket.MSG_DONTWAIT)


@contextlib.contextmanager
def received_descriptors(hatch: int, count: int) -> Iterator[list[int]]:
    """What `send_descriptors` left. They are closed on exit."""
    descriptors: list[int] = []
    room = _socket.CMSG_SPACE(4 * _MOST_DESCRIPTORS)
    try:
        with _as_socket(hatch) as socket:
            for _ in range(0, count, _MOST_DESCRIPTORS):
                for _, _, numbers in socket.recvmsg(1, room, _socket.MSG_CMSG_CLOEXEC)[1]:
                    descriptors += np.frombuffer(numbers, np.intc).tolist()
        if len(descriptors) < count:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        yield descriptors
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


@contextlib.contextmanager
def _as_socket(descriptor: int) -> Iterator[_socket.socket]:
    socket = _socket.socket(fileno=descriptor)
    try:
        yield socket
    finally:
        socket.detach()


@contextlib.contextmanager
def encoded_spec(spec: RunnerSpec) -> Iterator[tuple[dict[str, Any], list[int]]]:
    """Plain data, and the descriptors of the model's files, which are open until exit."""
    with spec.model.shared() as (model, descriptors):
        fields = {
            "runner": spec.runner,
            "device": spec.device,
            "options": dict(spec.options),
            "path_options": [k for k, v in spec.options.items() if isinstance(v, os.PathLike)],
            "model": model,
            "descriptors": len(descriptors),
        }
        yield fields, descriptors


def decode_spec(fields: dict[str, Any], hatch: int) -> RunnerSpec:
    with received_descriptors(hatch, fields["descriptors"]) as descriptors:
        model = Model.from_shared(fields["model"], descriptors)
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


def refill(views: Sequence[Array] | None, results: Sequence[Array]) -> bool:
    """Write results where the last call's lie. False if they need a new layout."""
    if views is None or len(views) != len(results):
        return False
    for view, result in zip(views, results, strict=True):
        if result.shape != view.shape or result.dtype != view.dtype:
            return False
        view[...] = result
    return True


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
