"""The HTTP server: its socket, and who may use it."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import hmac
import ipaddress
import math
import os
import re
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

import uvicorn
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from inference_engine.errors import ConfigError
from inference_engine.service.connections import listen_at, peer_of
from inference_engine.service.endpoints import Endpoints, answer
from inference_engine.service.leases import Client
from inference_engine.service.repository import Repository
from inference_engine.service.store import Store

MOST_CONNECTIONS = 128
#: How long a client has to begin a request, to send it, and to read its answer.
PATIENCE = 30
_IP_FREEBIND = 15  # From <linux/in.h>.
_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::[0-9]+)?", re.ASCII)


class _Connection(socket.socket):
    """An accepted socket. The server tells an app nothing of it but its peer's address."""

    client: Client
    #: The `time.monotonic()` since which it has been the client's move.
    idle_since: float

    def getpeername(self) -> tuple[str, int]:
        """In the port's place is its number in `_Listener.connections`."""
        return self.client.name, id(self)

    @contextlib.contextmanager
    def excused(self) -> Iterator[None]:
        """While its call waits or runs."""
        self.idle_since = math.inf
        try:
            yield
        finally:
            self.idle_since = time.monotonic()


class _Listener(socket.socket):
    """It knows who each connection is from, and can end those that stall."""

    def __init__(self, bound: socket.socket) -> None:
        super().__init__(fileno=bound.detach())
        self.connections: dict[int, _Connection] = {}

    def accept(self) -> tuple[socket.socket, Any]:
        accepted, address = super().accept()
        connection = _Connection(fileno=accepted.detach())
        is_local = self.family == socket.AF_UNIX
        connection.client = peer_of(connection) if is_local else Client(address[0])
        connection.idle_since = time.monotonic()
        self.connections[id(connection)] = connection
        return connection, connection.getpeername()

    def end_stalled(self) -> None:
        for number, connection in list(self.connections.items()):
            if connection.fileno() < 0:
                del self.connections[number]
            elif time.monotonic() - connection.idle_since > PATIENCE:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)


class Web:
    """It binds when it is made. Without a `token`, whoever can connect may call."""

    def __init__(self, store: Store, repository: Repository, token: bytes | None) -> None:
        assert store.settings.http is not None
        self.token, self._store = token, store
        self._app = Endpoints(store, repository, MOST_CONNECTIONS).app
        address = store.settings.http
        #: That of its Unix socket, if it is on one.
        self._path = address if isinstance(address, str) else None
        if isinstance(address, str):
            bound = listen_at(address, store.settings.socket_mode, "http")
            self.url = f"unix:{address}"
        else:
            bound, self.url = _listen_on(*address)
        self._listener = _Listener(bound)
        #: The last `time.monotonic()` at which its event loop was seen to turn.
        self.alive_at = math.inf
        config = uvicorn.Config(
            self._guarded,
            interface="asgi3",
            # httptools has no limit on headers, and drops the body of a request that offers HTTP/2.
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            limit_concurrency=MOST_CONNECTIONS + 1,  # It counts the one that it refuses.
            timeout_keep_alive=PATIENCE,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Take no more connections or calls. Calls that were sent are still answered."""
        self._server.should_exit = True
        if self._path:
            with contextlib.suppress(OSError):
                os.unlink(self._path)

    def wait(self, seconds: float) -> None:
        if self._thread.is_alive():
            self._thread.join(seconds)

    async def _serve(self) -> None:
        serving = asyncio.create_task(self._server.serve([self._listener]))
        while not serving.done():
            self.alive_at = time.monotonic()
            self._listener.end_stalled()
            await asyncio.wait([serving], timeout=1)

    async def _guarded(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (connection := self._listener.connections.get(scope["client"][1])) is None:
            return  # It has been closed meanwhile.
        connection.idle_since = time.monotonic()
        scope["connection"], scope["bears_token"] = connection, self.token is not None
        await (self._refusal(scope) or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        headers = dict(scope["headers"])
        origin, names = headers.get(b"origin"), (scope["server"][0], *self._store.settings.hosts)
        if not self._path and not _is_among(headers.get(b"host", b""), names):
            # Else a web page could reach a loopback address by pointing its own name at it.
            text = "The Host header does not name this service. Add the name to [service] hosts."
            return answer({"error": text}, 400)
        if origin is not None and not _is_among(origin.partition(b"://")[2], names):
            return answer({"error": "A web page of another host may not call this service."}, 403)
        if self.token is not None and not self._bears(headers.get(b"authorization", b"")):
            text = "Send the token of [service] token file, as Authorization: Bearer TOKEN."
            return answer({"error": text}, 401, {"www-authenticate": "Bearer"})
        return None

    def _bears(self, authorization: bytes) -> bool:
        scheme, _, token = authorization.partition(b" ")
        return hmac.compare_digest(token.strip(), self.token or b"") and scheme.lower() == b"bearer"


def _listen_on(host: str, port: int) -> tuple[socket.socket, str]:
    """The socket, and its URL."""
    family, shown = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
    listener = socket.socket(family)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if family == socket.AF_INET6:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        # Connections inherit it. An answer's head and body are written apart.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listener.setsockopt(socket.IPPROTO_IP, _IP_FREEBIND, 1)  # The network may not be up yet.
        listener.bind((host, port))
        listener.listen(socket.SOMAXCONN)
    except OSError as error:
        listener.close()
        raise ConfigError(
            f"The service cannot listen at {shown}:{port}: {error.strerror}.",
            advice="Stop what uses that port, or correct [service] http.",
        ) from None
    return listener, f"http://{shown}:{listener.getsockname()[1]}"


@functools.lru_cache(16)
def _is_among(authority: bytes, names: tuple[str, ...]) -> bool:
    """Whether HOST[:PORT] has one of these names, or is the loopback."""
    match = len(authority) <= 300 and _AUTHORITY.fullmatch(authority.decode("latin-1").lower())
    if not match:
        return False
    name = match[1] or match[2]
    try:
        return name in ("localhost", *names) or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
