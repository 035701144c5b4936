"""How calls cross to another process, be that a worker or the service.

Messages go over a Unix socket, as a header and then JSON, with any open files attached. Tensors lie
in a region of shared memory. Both are freed by the kernel, however the processes end.
"""

from __future__ import annotations

import _socket  # `socket` takes milliseconds to import, and gevent patches it.
import json
import math
import mmap
import os
import struct
from array import array as int_array
from collections.abc import Sequence
from typing import Any

import numpy as np

from inference_engine import errors
from inference_engine.tensors import Array

#: Which of the process's runners is meant, and the length of the message. A header alone means
#: "run, on inputs laid out as last time", or "done, with outputs laid out as last time".
HEADER = struct.Struct("<II")
DONE = HEADER.pack(0, 0)
ALIGNMENT = 64
#: Where tensors start in the region. What lies before them is each transport's own.
TENSORS = ALIGNMENT
#: The kernel's limit for one message, SCM_MAX_FD.
MOST_DESCRIPTORS = 253
_RIGHTS_ROOM = _socket.CMSG_SPACE(4 * MOST_DESCRIPTORS)
#: The `code` of the error for a call that is past the service's `max request size`.
TOO_LARGE = "too-large"

Message = dict[str, Any]
Layout = list[tuple[str, tuple[int, ...]]]
#: The position and shape of each string tensor.
Strings = list[tuple[int, tuple[int, ...]]]


def send(
    socket: _socket.socket, message: Message, descriptors: Sequence[int] = (), number: int = 0
) -> None:
    text = as_json(message).encode()
    data = HEADER.pack(number, len(text)) + text
    rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, int_array("i", descriptors))]
    sent = socket.sendmsg([data], rights if descriptors else [], _socket.MSG_NOSIGNAL)
    if sent < len(data):
        socket.sendall(data[sent:], _socket.MSG_NOSIGNAL)


def as_json(data: Any) -> str:
    return json.dumps(data, default=_plain)


def receive_start(socket: _socket.socket, descriptors: list[int]) -> bytes:
    """The start of the next header. Its open files join `descriptors`, for the caller to close."""
    start, rights, _, _ = socket.recvmsg(HEADER.size, _RIGHTS_ROOM, _socket.MSG_CMSG_CLOEXEC)
    for _, kind, numbers in rights:
        if kind == _socket.SCM_RIGHTS:
            descriptors += int_array("i", numbers)
    return start


def receive(socket: _socket.socket, start: bytes = b"", longest: int = 1 << 30) -> Message:
    """The message whose header began with these bytes. It is empty for a header alone."""
    _, length = HEADER.unpack(start + _read(socket, HEADER.size - len(start)))
    if length > longest:
        raise ValueError(f"a message may have {longest:,} bytes, and this has {length:,}")
    message = json.loads(_read(socket, length)) if length else {}
    if not isinstance(message, dict):
        raise ValueError("a message must be a JSON object")
    return message


def close_all(descriptors: list[int]) -> None:
    while descriptors:
        os.close(descriptors.pop())


def too_large(
    kind: type[errors.InferenceEngineError], what: str, nbytes: int, limit: float
) -> errors.InferenceEngineError:
    return kind(
        f"The call's {what} would take {nbytes:,} bytes, and the service allows {limit:,}.",
        advice="Make smaller calls, or raise [service] max request size.",
        code=TOO_LARGE,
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


class Caller:
    """Where one runner's tensors lie, as its caller sees it. `room` is the most bytes of inputs."""

    _inputs: list[Array]
    #: The shapes of the last call's inputs, where the next call may reuse their layout.
    _shapes: list[tuple[int, ...]] | None
    _only_shape: tuple[int, ...] | None

    def __init__(self, region: Region, room: float = math.inf) -> None:
        self._region, self._room = region, room
        #: Those of the last call. They are views, which the next call overwrites.
        self.outputs: list[Array] = []
        self.forget()

    def put(self, inputs: Sequence[Array], entry: str | None) -> Message | None:
        """Copy a call's inputs there. Returns the message that they need, unless they need none."""
        # One input of the last call's shape is spelled out: loops show in so short a call.
        if entry is None and inputs and inputs[0].shape == self._only_shape:
            self._inputs[0][...] = inputs[0]
            return None
        message, shapes = None, [array.shape for array in inputs]
        if entry is not None or shapes != self._shapes:
            self.forget()
            inputs, strings = pack_strings(inputs)
            if (nbytes := sum(array.nbytes for array in inputs)) > self._room:
                raise too_large(errors.InputError, "inputs", nbytes, self._room)
            layout = _layout_of(inputs)
            self._inputs, self._inputs_end = self._region.views(layout, TENSORS)
            if not strings and entry is None:
                self._shapes, self._only_shape = shapes, shapes[0] if len(shapes) == 1 else None
            message = {"do": "run", "layout": layout, "strings": strings, "entry": entry}
        # No local holds a view, or a traceback would keep the shared memory mapped.
        for position, given in enumerate(inputs):
            self._inputs[position][...] = given
        return message

    def follow(self, reply: Message) -> None:
        """Find the outputs, where the reply says that they have moved."""
        if "error" in reply:
            self.forget()  # The other side may have failed before it took the layout.
        elif "layout" in reply:
            self.outputs, _ = self._region.views(reply["layout"], self._inputs_end)
            self.outputs = unpack_strings(self.outputs, reply["strings"])

    def forget(self) -> None:
        """Have the next call say where its inputs lie."""
        self._only_shape = self._shapes = None
        self._inputs = []

    def release(self) -> None:
        self.forget()
        self.outputs = []


class Callee:
    """The same, as the process that runs it sees it. `room` is the most bytes of outputs."""

    inputs: list[Array] | None
    _outputs: list[Array] | None

    def __init__(self, region: Region, room: float = math.inf) -> None:
        self._region, self._room = region, room
        self.forget()

    def take(self, layout: Layout, strings: Strings) -> list[Array]:
        """The inputs of a call that says where they lie. The next call finds them in `inputs`."""
        self.forget()
        views, self._inputs_end = self._region.views(layout, TENSORS)
        self.inputs = views
        return unpack_strings(views, strings)

    def give(self, results: Sequence[Array]) -> Message:
        """Copy a call's outputs there. Returns the reply, which is empty unless they have moved."""
        views = self._outputs
        if views is not None and len(views) == len(results):
            for position, result in enumerate(results):
                view = views[position]
                if result.shape != view.shape or result.dtype != view.dtype:
                    break
                view[...] = result
            else:
                return {}
        self._outputs = None
        results, strings = pack_strings(results)
        if (nbytes := sum(result.nbytes for result in results)) > self._room:
            raise too_large(errors.InferenceError, "outputs", nbytes, self._room)
        layout = _layout_of(results)
        views, _ = self._region.views(layout, self._inputs_end)
        for view, result in zip(views, results, strict=True):
            view[...] = result
        self._outputs = None if strings else views
        return {"layout": layout, "strings": strings}

    def forget(self) -> None:
        self.inputs = self._outputs = None


def _layout_of(arrays: Sequence[Array]) -> Layout:
    return [(array.dtype.name, array.shape) for array in arrays]


def _read(socket: _socket.socket, count: int) -> bytes:
    pieces = []
    while count:
        pieces.append(socket.recv(min(count, 1 << 16)))
        if not pieces[-1]:
            raise ConnectionResetError("the connection was closed")
        count -= len(pieces[-1])
    return b"".join(pieces)


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f"{value!r} is not plain data, so it cannot cross to or from a worker")
