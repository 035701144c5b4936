"""The HTTP server: its socket, and who may use it."""

from __future__ import annotations

import functools
import hmac
import ipaddress
import os
import re
import socket
import threading

import uvicorn
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from inference_engine.errors import ConfigError
from inference_engine.service.endpoints import Endpoints, answer
from inference_engine.service.repository import Repository
from inference_engine.service.store import Store

MOST_CONNECTIONS = 128
_KEEP_ALIVE = 30
_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::[0-9]+)?", re.ASCII)


class Web:
    """It binds when it is made. Without a `token`, whoever can connect may call."""

    def __init__(self, store: Store, repository: Repository, token: bytes | None) -> None:
        assert store.settings.http is not None
        self.token, self._store = token, store
        self._app = Endpoints(store, repository, MOST_CONNECTIONS).app
        host, port = store.settings.http
        family, shown = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
        try:
            listener = socket.create_server((host, port), family=family, backlog=1024)
        except OSError as error:
            raise ConfigError(
                f"The service cannot listen at {shown}:{port}: {os.strerror(error.errno or 0)}.",
                advice="Stop what uses that port, or correct [service] http.",
            ) from None
        # Connections inherit it. An answer's head and body are written apart.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://{shown}:{listener.getsockname()[1]}"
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
            timeout_keep_alive=_KEEP_ALIVE,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(
            target=self._server.run, args=([listener],), name="http", daemon=True
        )

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Take no more connections or calls. Calls that were sent are still answered."""
        self._server.should_exit = True

    def wait(self, seconds: float) -> None:
        if self._thread.is_alive():
            self._thread.join(seconds)

    async def _guarded(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._refusal(scope) or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        headers = dict(scope["headers"])
        origin, names = headers.get(b"origin"), (scope["server"][0], *self._store.settings.hosts)
        if not _is_among(headers.get(b"host", b""), names):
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
