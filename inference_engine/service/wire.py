"""What an app and the daemon say to each other over the Unix socket.

A connection is one session. A message is a worker channel's header and then JSON; a header alone
means "run, on inputs laid out as last time", or "done, outputs laid out as last time". Tensors lie
in a memory file that the daemon makes for this connection alone, and seals at a fixed size.
"""

from __future__ import annotations

import array
import json
import os
import socket
from collections.abc import Sequence
from typing import Any

from inference_engine.errors import InferenceEngineError
from inference_engine.worker.channel import ALIGNMENT, HEADER, Layout

VERSION = 1
#: The memory file starts with the seconds that the daemon has added to the present call's timeout,
#: for loading its model again. The tensors follow.
EXTENSION: Layout = [("float64", (1,))]
TENSORS = ALIGNMENT
#: The kernel's limit for one message.
MOST_DESCRIPTORS = 253
LONGEST_REQUEST = 1 << 20
MOST_AXES = 32
#: The `code` of the error for a call that is past `max request size`.
TOO_LARGE = "too-large"

Message = dict[str, Any]


def send(connection: socket.socket, message: Message, descriptors: Sequence[int] = ()) -> None:
    text = json.dumps(message).encode()
    data = HEADER.pack(VERSION, len(text)) + text
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))]
    sent = connection.sendmsg([data], rights if descriptors else [], socket.MSG_NOSIGNAL)
    if sent < len(data):
        connection.sendall(data[sent:], socket.MSG_NOSIGNAL)


def receive(connection: socket.socket, descriptors: list[int], longest: int = 1 << 30) -> Message:
    """The next message. Its open files join `descriptors`, for the caller to close in any case."""
    room = socket.CMSG_SPACE(4 * MOST_DESCRIPTORS)
    start, rights, _, _ = connection.recvmsg(HEADER.size, room, socket.MSG_CMSG_CLOEXEC)
    for _, kind, numbers in rights:
        if kind == socket.SCM_RIGHTS:
            descriptors += array.array("i", numbers)
    return finish(connection, start, longest)


def finish(connection: socket.socket, start: bytes, longest: int = 1 << 30) -> Message:
    """The message that began with these bytes, which is empty for a header alone."""
    version, length = HEADER.unpack(start + _read(connection, HEADER.size - len(start)))
    if not (version or length):
        return {}
    if version != VERSION:
        raise ValueError("it is not in this release's protocol")
    if length > longest:
        raise ValueError(f"a message may have {longest:,} bytes, and this has {length:,}")
    message = json.loads(_read(connection, length))
    if not isinstance(message, dict):
        raise ValueError("a message must be a JSON object")
    return message


def too_large(
    kind: type[InferenceEngineError], what: str, nbytes: int, limit: int
) -> InferenceEngineError:
    return kind(
        f"The call's {what} would take {nbytes:,} bytes, and the service allows {limit:,}.",
        advice="Make smaller calls, or raise [service] max request size.",
        code=TOO_LARGE,
    )


def close_all(descriptors: list[int]) -> None:
    while descriptors:
        os.close(descriptors.pop())


def _read(connection: socket.socket, count: int) -> bytes:
    pieces = []
    while count:
        pieces.append(connection.recv(min(count, 1 << 16)))
        if not pieces[-1]:
            raise ConnectionResetError("the connection was closed")
        count -= len(pieces[-1])
    return b"".join(pieces)
