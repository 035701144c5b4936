"""The daemon's life: starting, following changes, and draining."""

from __future__ import annotations

import contextlib
import gc
import ipaddress
import logging
import os
import re
import resource
import signal
import socket
import sys
import threading
import time
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from inference_engine._util.version import VERSION
from inference_engine.config.reader import (
    ENVIRONMENT_VARIABLE,
    SYSTEM_PATH,
    read_config,
)
from inference_engine.config.service import ServiceSettings, service_settings
from inference_engine.errors import BackendUnavailableError, ConfigError, InferenceEngineError
from inference_engine.service.connections import Listener
from inference_engine.service.leases import Loaded
from inference_engine.service.repository import FOLDER, Repository
from inference_engine.service.store import Store
from inference_engine.service.watch import Watch

if TYPE_CHECKING:
    from inference_engine.service.web import Web

#: How long calls under way get to finish after SIGTERM.
DRAIN = 60.0
_POLL = 0.25
_SHORTEST_TOKEN = 16
_AT_START = ("socket", "socket_mode", "http")

_log = logging.getLogger("inference_engine.service")


class Daemon:
    """Binds its sockets when it is made. `path` is the INI, or None for the usual one."""

    def __init__(self, path: str | None = None) -> None:
        self._path, self._started = path, time.monotonic()
        self._watch = Watch(self._ini_files())
        config = read_config(path)
        self._store = Store(config)
        settings = self._first_settings = self._store.settings
        token = read_token(settings)
        _check_folder(settings)
        self._repository = Repository(self._store)
        self._wake, self._hung_up, self._stopping = threading.Event(), False, False
        #: Why the INI as it now is on disk is not the one in use.
        self._problem = ""
        self._web = _web(self._store, self._repository, token) if settings.http else None
        self._listener = Listener(self._store, self.status)
        self._watch_token = Watch(filter(None, [settings.token_file]))

    def run(self) -> None:
        """Serve until SIGTERM or SIGINT. Call it on the main thread."""
        # Each worker takes ten descriptors, and the usual soft limit is 1024.
        with contextlib.suppress(OSError, ValueError):
            _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 16), most))
        # Workers inherit the environment, and none of them speaks for the unit.
        self._manager = os.environ.pop("NOTIFY_SOCKET", None)
        # A call takes the GIL several times, and would wait 5 ms for each while a model is read.
        sys.setswitchinterval(0.0005)
        gc.freeze()  # So that a collection, which holds up every call, skips the modules.
        signals, alarm = socket.socketpair()
        with signals, alarm:
            alarm.setblocking(False)
            signal.set_wakeup_fd(alarm.fileno())
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
                signal.signal(number, lambda *_: None)
            try:
                # Loads are slow, so they happen on another thread than the one that takes signals.
                threading.Thread(target=self._follow, name="updates", daemon=True).start()
                while signals.recv(1)[0] == signal.SIGHUP:
                    self._hung_up = True
                    self._wake.set()
            finally:
                for number in (signal.SIGTERM, signal.SIGINT):  # A second one does not wait.
                    signal.signal(number, signal.SIG_DFL)
                signal.set_wakeup_fd(-1)
                self._drain()

    def status(self) -> dict[str, Any]:
        store, entries = self._store, self._repository.entries
        with store.lock:
            models = [self._describe(model) for model in store.models]
        problems = {name: entry.problem for name, entry in entries.items() if entry.problem}
        return {
            "version": VERSION,
            "pid": os.getpid(),
            "uptime": time.monotonic() - self._started,
            "config": store.loader.config.title,
            "socket": self._listener.path,
            "http": self._web and self._web.url,
            "models": models,
            "problems": problems | ({"the INI": self._problem} if self._problem else {}),
        }

    def _describe(self, model: Loaded) -> dict[str, Any]:
        session, calls = model.session, sum(model.latencies)
        users = Counter((each.client, each.priority) for each in model.leases)
        served = [n for n, entry in self._repository.entries.items() if entry.lease in model.leases]
        return {
            "name": model.source.name,
            "digest": model.digest,
            "route": str(session.route),
            "label": session.route.label,
            "stateful": session.stateful,
            "workers": session.worker_pids,
            "clients": [
                {**client._asdict(), "priority": priority, "sessions": count}
                for (client, priority), count in users.items()
                if client is not FOLDER
            ],
            "http": served,
            "waiting": self._store.scheduler_of(model).waiting(model),
            "turned_away": model.turned_away,
            "mean_ms": 1e3 * model.seconds / calls if calls else None,
            "stats": session.stats.to_dict(),
        }

    def _follow(self) -> None:
        self._listener.start()
        self._guarded(lambda: self._repository.update(everything=True))
        if self._stopping:
            return
        if self._web:
            self._web.start()
        _log.info(
            "Ready at %s",
            " and ".join([self._listener.path, *([self._web.url] if self._web else [])]),
        )
        self._notify("READY=1")
        while not self._stopping:
            self._wake.wait(_POLL)
            self._wake.clear()
            self._guarded(self._update)

    def _guarded(self, step: Any) -> None:
        try:
            step()
        except Exception:
            _log.exception("An update failed.")

    def _update(self) -> None:
        hung_up, self._hung_up = self._hung_up, False
        token_file = filter(None, [self._store.settings.token_file])
        if hung_up | self._watch.changed(self._ini_files()) | self._watch_token.changed(token_file):
            self._notify(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")
            try:
                self._reload(hung_up)
            finally:
                self._notify("READY=1")
        self._repository.update()
        self._listener.notice_hang_ups()
        self._store.sweep()
        if self._store.has_garbage:
            # An error's traceback holds mappings in a cycle, and a quiet daemon seldom collects.
            self._store.has_garbage = False
            gc.collect()

    def _reload(self, afresh: bool) -> None:
        store = self._store
        try:
            config = read_config(self._path)
            settings = service_settings(config)
            if store.loader.config.sections and not config.sections:
                raise ConfigError(f"{config.title} is empty, as if it were half written.")
            # The address that is bound decides whether a token is needed.
            token = read_token(settings._replace(http=self._first_settings.http))
            _check_folder(settings)
        except InferenceEngineError as error:
            self._problem = str(error)
            _log.warning("The INI was not reloaded, so the last good one stays: %s", error)
            return
        self._problem = ""
        for key in _AT_START:
            if getattr(settings, key) != getattr(self._first_settings, key):
                _log.warning("[service] %s changes at the next start.", key.replace("_", " "))
        store.configure(config, afresh=afresh)
        if self._web:
            self._web.token = token
        store.sweep(everything_idle=True)
        self._repository.update(everything=True)
        with store.lock:
            groups = [[e for e in model.leases if e.client is not FOLDER] for model in store.models]
        for leases in groups:
            try:
                for lease in leases:
                    store.renew(lease)
            except InferenceEngineError as error:
                _log.warning("%s stays on its old route: %s", lease.model.source.name, error)
        _log.info("Reloaded %s.", config.title)

    def _drain(self) -> None:
        self._stopping = True
        self._notify("STOPPING=1")
        _log.info("Stopping, once the calls under way are answered.")
        deadline = time.monotonic() + DRAIN
        servers: list[Listener | Web] = [self._listener, *filter(None, [self._web])]
        for server in servers:
            server.stop()
        for server in servers:
            server.wait(max(deadline - time.monotonic(), 0))
        self._store.close()

    def _ini_files(self) -> list[str]:
        path = self._path or os.environ.get(ENVIRONMENT_VARIABLE) or SYSTEM_PATH
        return [path, f"{path}.d"]

    def _notify(self, state: str) -> None:
        """systemd's sd_notify protocol: one datagram."""
        if self._manager:
            with (
                socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager,
                contextlib.suppress(OSError),
            ):
                manager.sendto(state.encode(), re.sub("^@", "\0", self._manager))


def read_token(settings: ServiceSettings) -> bytes | None:
    """The bearer token, without which only a loopback address may be served."""
    making = "Make one with: (umask 077; openssl rand -hex 32 > FILE)"
    if (path := settings.token_file) is None:
        if settings.http and not ipaddress.ip_address(settings.http[0]).is_loopback:
            raise ConfigError(
                f"[service] http is {settings.http[0]}, which other machines can reach, so it "
                "needs a `token file`.",
                advice=f"Use 127.0.0.1, or name a file that holds a token. {making}",
            )
        return None
    try:
        token = Path(path).read_text("utf-8-sig", "replace").strip()
    except OSError as error:
        raise ConfigError(
            f"The token file {path} cannot be read: {error.strerror}.", advice=making
        ) from None
    if not re.fullmatch(f"[!-~]{{{_SHORTEST_TOKEN},1024}}", token):
        raise ConfigError(
            f"The token file {path} must hold one word of {_SHORTEST_TOKEN} to 1024 ASCII "
            "characters.",
            advice=making,
        )
    return token.encode()


def _check_folder(settings: ServiceSettings) -> None:
    try:
        if settings.models:
            os.listdir(settings.models)
    except OSError as error:
        raise ConfigError(
            f"The folder {settings.models} cannot be listed: {error.strerror}.",
            advice="Correct [service] models.",
        ) from None


def _web(store: Store, repository: Repository, token: bytes | None) -> Web:
    try:
        from inference_engine.service.web import Web
    except ImportError as error:
        raise BackendUnavailableError(
            f"[service] http needs {error.name}, which is not installed.",
            advice='Install it with: pip install "inference-engine[serve]"',
        ) from None
    return Web(store, repository, token)
