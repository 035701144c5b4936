"""The HTTP server: its socket, who may use it, and limits on connections that misbehave."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import hmac
import ipaddress
import os
import re
import selectors
import socket
import time
from http import HTTPStatus
from typing import Any, cast

import httptools
import uvicorn
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from inference_engine.errors import ConfigError
from inference_engine.service.acceptor import Acceptor
from inference_engine.service.bodies import SMALL
from inference_engine.service.endpoints import Endpoints, answer
from inference_engine.service.repository import Repository
from inference_engine.service.store import Store

MOST_CONNECTIONS = 128
#: How long a client has to send a request, or to read its answer.
PATIENCE = 30.0
_LONGEST_HEAD = 1 << 16
#: How many requests a client may send ahead of their answers. uvicorn would parse and keep all.
_MOST_AHEAD = 64
_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::[0-9]+)?", re.ASCII)


class _Joining:
    """A transport that sends an answer's head with its body, so that the client wakes once."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._pieces = transport, list[bytes]()
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        if len(data) > SMALL:
            self.flush()
            self._transport.write(data)
            return
        self._pieces.append(data)
        if data.startswith(b"HTTP/1.1 100 "):  # The client waits for it before it sends its body.
            self.flush()

    def flush(self) -> None:
        if self._pieces:
            pieces, self._pieces = self._pieces, []
            self._transport.write(b"".join(pieces))

    def close(self) -> None:
        self.flush()
        self._transport.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class _Parser(httptools.HttpRequestParser):
    """Reads a request that offers another protocol again, as if it had not.

    Java's client and `curl --http2` offer HTTP/2, and httptools would drop their bodies.
    """

    #: The head of that request, less the offer.
    head = b""

    def feed_data(self, data: Any) -> None:
        while True:
            try:
                return super().feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                if not self.head:
                    raise
                data, self.head = self.head + data[upgrade.args[0] :], b""


class _Connection(HttpToolsProtocol):
    """uvicorn's protocol, on an event loop of its own, and with limits on time and on headers.

    A call can then run where it was read. Passing it from one loop to a thread and back took as
    long as the whole of a small request, and running it on a shared loop would let it stall all.
    """

    def __init__(self, config: uvicorn.Config) -> None:
        loop = asyncio.SelectorEventLoop(selectors.PollSelector())
        super().__init__(config, ServerState(), {}, loop)
        self.parser: _Parser = _Parser(self)
        #: When the present request or answer began.
        self.since = time.monotonic()
        self.evicted = False
        self._unanswered = self._head = 0
        self._lost = loop.create_future()

    def serve(self, connection: socket.socket) -> None:
        async def until_lost() -> None:
            await self.loop.connect_accepted_socket(lambda: self, connection)
            self._check()
            await self._lost
            await asyncio.gather(*self.tasks)

        with contextlib.closing(self.loop), contextlib.suppress(OSError):
            self.loop.run_until_complete(until_lost())

    def end(self, *, at_once: bool) -> None:
        """Any thread may call this."""

        def end() -> None:
            if self.transport is None:
                self.loop.call_later(0.01, end)
            elif at_once:
                self.transport.abort()
            else:
                self.shutdown()

        with contextlib.suppress(RuntimeError):  # It has ended by itself.
            self.loop.call_soon_threadsafe(end)

    @property
    def keeps_us_waiting(self) -> bool:
        return self._unanswered <= 0 or self.flow.write_paused

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._joining = _Joining(transport)
        self.transport = cast(asyncio.Transport, self._joining)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._lost.set_result(None)

    def data_received(self, data: bytes) -> None:
        self._head += len(data)
        super().data_received(data)
        if self._head > _LONGEST_HEAD and not self.transport.is_closing():
            self._refuse_head()

    def pause_writing(self) -> None:
        self.since = time.monotonic()
        super().pause_writing()

    def on_message_begin(self) -> None:
        self.since = time.monotonic()
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        """What it raises stops the parser."""
        if self._head > _LONGEST_HEAD and len(self._whole_head()) > _LONGEST_HEAD:
            self._refuse_head()
            raise ConnectionAbortedError
        if len(self.pipeline) >= _MOST_AHEAD:
            self.transport.abort()
            raise ConnectionAbortedError
        if (
            self.parser.should_upgrade()
            and (kept := [pair for pair in self.headers if pair[0] != b"upgrade"]) != self.headers
        ):
            self.headers = kept
            self.parser.head = self._whole_head()
        else:
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.head:
            self._head, self._unanswered = 0, self._unanswered + 1
            super().on_message_complete()

    def on_response_complete(self) -> None:
        self._joining.flush()
        self.since, self._unanswered = time.monotonic(), self._unanswered - 1
        super().on_response_complete()

    def send_400_response(self, msg: str, status: int = 400) -> None:
        if not self.transport.is_closing():
            self.transport.write(_last_words(status, msg))
            self.transport.close()

    def _refuse_head(self) -> None:
        self.send_400_response(f"A request's headers may have {_LONGEST_HEAD:,} bytes.", 431)

    def _whole_head(self) -> bytes:
        version = self.parser.get_http_version().encode()
        start = b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)
        return b"\r\n".join([start, *map(b": ".join, self.headers), b"", b""])

    def _check(self) -> None:
        left = self.since + PATIENCE - time.monotonic()
        if left <= 0 and self.keeps_us_waiting:
            self.transport.abort()
        else:
            self.loop.call_later(left if left > 0 else PATIENCE, self._check)


class Web(Acceptor[_Connection]):
    """Without a `token`, whoever can connect may call."""

    def __init__(self, store: Store, repository: Repository, token: bytes | None) -> None:
        assert store.settings.http is not None
        self.token, self._store = token, store
        self._endpoints = Endpoints(store, repository)
        host, port = store.settings.http
        family, shown = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
        try:
            super().__init__(socket.create_server((host, port), family=family, backlog=1024))
        except OSError as error:
            raise ConfigError(
                f"The service cannot listen at {shown}:{port}: {os.strerror(error.errno or 0)}.",
                advice="Stop what uses that port, or correct [service] http.",
            ) from None
        self.url = f"http://{shown}:{self._listener.getsockname()[1]}"
        self._config = uvicorn.Config(
            self._guarded,
            interface="asgi3",
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=int(PATIENCE),
        )
        self._config.load()

    def _admit(self, connection: socket.socket) -> _Connection:
        if len(peers := [p for p in self._peers.values() if not p.evicted]) >= MOST_CONNECTIONS:
            # The one that has kept us waiting longest goes, so that idle ones shut nobody out.
            if not (idle := [peer for peer in peers if peer.keeps_us_waiting]):
                raise ConnectionRefusedError("all of its connections have a call under way")
            oldest = min(idle, key=lambda peer: peer.since)
            oldest.evicted = True
            oldest.end(at_once=True)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return _Connection(self._config)

    def _refuse(self, connection: socket.socket, error: Exception) -> None:
        connection.send(_last_words(503, f"The service takes no request now: {error}."))

    def _serve(self, connection: socket.socket, peer: _Connection) -> None:
        peer.serve(connection)

    def _wind_down(self, connection: socket.socket, peer: _Connection) -> None:
        peer.end(at_once=False)

    async def _guarded(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        origin, names = headers.get(b"origin"), (scope["server"][0], *self._store.settings.hosts)
        if not _is_among(headers.get(b"host", b""), names):
            # Else a web page could reach a loopback address by pointing its own name at it.
            text = "The Host header does not name this service. Add the name to [service] hosts."
            refusal = answer({"error": text}, 400)
        elif origin is not None and not _is_among(origin.partition(b"://")[2], names):
            refusal = answer(
                {"error": "A web page of another host may not call this service."}, 403
            )
        elif self.token is not None and not self._bears(headers.get(b"authorization", b"")):
            text = "Send the token of [service] token file, as Authorization: Bearer TOKEN."
            refusal = answer({"error": text}, 401, {"www-authenticate": "Bearer"})
        else:
            return await self._endpoints(scope, headers, receive, send)
        return await refusal(scope, receive, send)

    def _bears(self, authorization: bytes) -> bool:
        scheme, _, token = authorization.partition(b" ")
        return hmac.compare_digest(token.strip(), self.token or b"") and scheme.lower() == b"bearer"


def _last_words(status: int, error: str) -> bytes:
    """A whole answer, for a connection that is closed before any endpoint sees it."""
    body = answer({"error": error}).body
    head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nconnection: close\r\n"
    head += f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
    return head.encode() + body


@functools.lru_cache(16)
def _is_among(authority: bytes, names: tuple[str, ...]) -> bool:
    """Whether HOST[:PORT] has one of these names, or is the loopback."""
    if len(authority) > 300 or not (
        match := _AUTHORITY.fullmatch(authority.decode("latin-1").lower())
    ):
        return False
    try:
        return (name := match[1] or match[2]) in ("localhost", *names) or ipaddress.ip_address(
            name
        ).is_loopback
    except ValueError:
        return False
