"""HTTP bodies, read within the limit on each and on all that the daemon holds together."""

from __future__ import annotations

import threading
import zlib
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any

from inference_engine.errors import InferenceError, InputError
from inference_engine.isolation import channel
from inference_engine.service.scheduler import QUEUE_FULL

#: A body up to this size is always taken, or a few large ones could shut everyone out.
SMALL = 1 << 20
#: The `code` of the error for a body in an encoding that is not read.
UNSUPPORTED = "unsupported-encoding"
#: All the bodies in hand together may be this many times `max request size`.
_BODIES = 4

Headers = Mapping[bytes, bytes]


class Bodies:
    """Counts the bytes of requests and answers. What `read` and `hold` add, `release` takes off."""

    def __init__(self) -> None:
        self._lock, self._held = threading.Lock(), 0

    async def read(
        self, headers: Headers, receive: Callable[[], Awaitable[Any]], limit: int
    ) -> bytes:
        if (announced := number(headers, b"content-length", 0)) > limit:
            raise channel.too_large(InputError, "body", announced, limit)
        inflater = None
        if (encoding := headers.get(b"content-encoding", b"identity").lower()) != b"identity":
            if encoding not in (b"gzip", b"deflate"):
                raise InputError("Content-Encoding may be gzip or deflate.", code=UNSUPPORTED)
            inflater = zlib.decompressobj(32 + zlib.MAX_WBITS)
        pieces, size, more = [], 0, True
        try:
            while more:
                if (message := await receive())["type"] != "http.request":
                    raise InputError("The connection ended before the body did.")
                data, more = message["body"], message["more_body"]
                for piece in (data,) if inflater is None else _inflated(inflater, data):
                    if size + len(piece) > limit:
                        raise channel.too_large(InputError, "body", size + len(piece), limit)
                    self.hold(len(piece), limit, earlier=size)
                    size += len(piece)
                    pieces.append(piece)
            if inflater is not None and not inflater.eof:
                raise zlib.error("it ends too early")
            return b"".join(pieces)
        except BaseException as error:
            self.release(size)
            if isinstance(error, zlib.error):
                raise InputError(f"The body is not valid {encoding.decode()}: {error}.") from None
            raise

    def hold(self, nbytes: int, limit: int, earlier: int = 0) -> None:
        """Count more bytes of a body, of which `earlier` are counted already."""
        with self._lock:
            if earlier + nbytes > SMALL and self._held + nbytes > _BODIES * limit:
                raise InferenceError(
                    "The service has too many large requests and answers in hand.",
                    advice="Try again, or raise [service] max request size.",
                    code=QUEUE_FULL,
                    transient=True,
                )
            self._held += nbytes

    def release(self, nbytes: int) -> None:
        with self._lock:
            self._held -= nbytes


def number(headers: Headers, name: bytes, default: int) -> int:
    if (text := headers.get(name)) is None:
        return default
    if not text.isdigit() or len(text) > 20:
        raise InputError(f"The header {name.decode()} must be a number of bytes.")
    return int(text)


def _inflated(inflater: Any, data: bytes) -> Iterator[bytes]:
    """In steps, since a few kilobytes can stand for the whole limit."""
    while not inflater.eof and (piece := inflater.decompress(data, SMALL)):
        data = inflater.unconsumed_tail
        yield piece
