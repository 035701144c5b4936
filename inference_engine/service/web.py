"""The HTTP server: its socket, who may use it, and limits on connections that misbehave."""

from __future__ import annotations

import asyncio
import hmac
import ipaddress
import os
import re
import socket
import threading
import time
from typing import Any

import uvicorn
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from inference_engine.errors import ConfigError
from inference_engine.service.endpoints import MOST_CONNECTIONS, Endpoints, answer
from inference_engine.service.repository import Repository
from inference_engine.service.store import Store

#: How long a client has to send a request, or to read its answer.
PATIENCE = 30.0
_LONGEST_HEAD = 1 << 16
_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::[0-9]+)?", re.ASCII)


class Web:
    """Binds at once, and serves on a thread from `start` on. Without a `token`, all may call."""

    def __init__(self, store: Store, repository: Repository, token: bytes | None) -> None:
        assert store.settings.http is not None
        self.token, self._store = token, store
        self._app = Endpoints(store, repository).app
        host, port = store.settings.http
        family, shown = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
        try:
            self._socket = socket.create_server(
                (host, port), family=family, backlog=MOST_CONNECTIONS
            )
        except OSError as error:
            raise ConfigError(
                f"The service cannot listen at {shown}:{port}: {os.strerror(error.errno or 0)}.",
                advice="Stop what uses that port, or correct [service] http.",
            ) from None
        # Connections inherit it. asyncio sets it only on a socket that it has made itself.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://{shown}:{self._socket.getsockname()[1]}"
        config = uvicorn.Config(
            self._guarded,
            interface="asgi3",
            http=_Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=int(PATIENCE),
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(
            target=self._server.run, args=([self._socket],), daemon=True
        )

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Take no more requests. Those under way are still answered."""
        self._server.should_exit = True

    def wait(self, seconds: float) -> None:
        if self._thread.is_alive():
            self._thread.join(seconds)

    async def _guarded(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        origin = headers.get(b"origin")
        if not self._is_ours(headers.get(b"host", b""), scope):
            # Else a web page could reach a loopback address by pointing its own name at it.
            text = "The Host header does not name this service. Add the name to [service] hosts."
            app: Any = answer({"error": text}, 400)
        elif origin is not None and not self._is_ours(origin.partition(b"://")[2], scope):
            app = answer({"error": "A web page of another host may not call this service."}, 403)
        elif self.token is not None and not self._bears(headers.get(b"authorization", b"")):
            text = "Send the token of [service] token file, as Authorization: Bearer TOKEN."
            app = answer({"error": text}, 401, {"www-authenticate": "Bearer"})
        else:
            app = self._app
        await app(scope, receive, send)

    def _is_ours(self, authority: bytes, scope: Scope) -> bool:
        if not (match := _AUTHORITY.fullmatch(authority.decode("latin-1").lower())):
            return False
        name = match[1] or match[2]
        if name in (scope["server"][0], "localhost", *self._store.settings.hosts):
            return True
        try:
            return ipaddress.ip_address(name).is_loopback
        except ValueError:
            return False

    def _bears(self, authorization: bytes) -> bool:
        scheme, _, token = authorization.partition(b" ")
        return hmac.compare_digest(token.strip(), self.token or b"") and scheme.lower() == b"bearer"


class _Connection(HttpToolsProtocol):
    """uvicorn's own waits for ever for a request, and takes headers of any length."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._since, self._unanswered, self._head = time.monotonic(), 0, 0
        self._alarm = self.loop.call_later(PATIENCE, self._check)
        if len(self.connections) > MOST_CONNECTIONS:
            # The one that has kept us waiting longest, so that idle ones cannot shut others out.
            idle = [
                c for c in self.connections if isinstance(c, _Connection) and c._keeps_us_waiting()
            ]
            oldest = min(idle, key=lambda each: each._since)
            self.connections.discard(oldest)
            oldest.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._alarm.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._head += len(data)
        super().data_received(data)
        if self._head > _LONGEST_HEAD and not self.transport.is_closing():
            self.send_400_response(f"The request's headers may have {_LONGEST_HEAD} bytes.")

    def on_message_begin(self) -> None:
        self._since = time.monotonic()
        super().on_message_begin()

    def on_body(self, body: bytes) -> None:
        self._head = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head, self._unanswered = 0, self._unanswered + 1
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._since, self._unanswered = time.monotonic(), self._unanswered - 1
        super().on_response_complete()

    def _keeps_us_waiting(self) -> bool:
        return self._unanswered <= 0 or self.transport.get_write_buffer_size() > 0

    def _check(self) -> None:
        left = self._since + PATIENCE - time.monotonic()
        if left <= 0 and self._keeps_us_waiting():
            self.transport.abort()
        else:
            self._alarm = self.loop.call_later(left if left > 0 else PATIENCE, self._check)
