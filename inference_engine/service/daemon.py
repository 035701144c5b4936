"""The daemon's life: starting, following changes, and draining."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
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
from collections.abc import Callable
from ipaddress import ip_address
from pathlib import Path
from typing import TYPE_CHECKING, Any

from inference_engine._util.libraries import needed_for
from inference_engine._util.version import VERSION
from inference_engine.config.options import spelled
from inference_engine.config.reader import ENVIRONMENT_VARIABLE, SYSTEM_PATH, Config, read_config
from inference_engine.config.service import ServiceSettings, service_settings
from inference_engine.errors import ConfigError, InferenceEngineError
from inference_engine.service.calls import append
from inference_engine.service.connections import Listener
from inference_engine.service.leases import Copy
from inference_engine.service.repository import Repository
from inference_engine.service.store import Store, in_background
from inference_engine.service.watch import Watch

if TYPE_CHECKING:
    from inference_engine.service.web import Web

#: How long calls under way get to finish after SIGTERM.
DRAIN = 60.0
_POLL = 0.25
#: The share of a core that looking for changes may take. A large folder is looked at less often.
_POLLING_SHARE = 0.003
#: An event loop that has not turned for this long has hung.
_LONGEST_STALL = 10.0
_SHORTEST_TOKEN = 16
_INI = "the INI"
_AT_START = ("socket", "socket_mode", "http")

_log = logging.getLogger("inference_engine.service")


class Daemon:
    """Binds its sockets when it is made. `path` is the INI, or None for the usual one."""

    def __init__(self, path: str | None = None) -> None:
        self._path, self._started = path, time.monotonic()
        self._watch = Watch(self._ini_files())
        config, token = checked_config(path)
        self._store = Store(config)
        settings = self._first_settings = self._store.settings
        if settings.request_log:
            _open_log(settings.request_log)
        self._repository = Repository(self._store)
        self._wake, self._hung_up, self._stopping = threading.Event(), False, False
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
        faulthandler.enable()  # So that the log shows where it was when the watchdog ended it.
        signals, alarm = socket.socketpair()
        with signals, alarm:
            alarm.setblocking(False)
            signals.settimeout(_POLL)
            signal.set_wakeup_fd(alarm.fileno())
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
                signal.signal(number, lambda *_: None)
            try:
                # Loads are slow, so they happen on another thread than the one that takes signals.
                in_background(self._start)
                self._supervise(signals)
            finally:
                for number in (signal.SIGTERM, signal.SIGINT):  # A second one does not wait.
                    signal.signal(number, signal.SIG_DFL)
                signal.set_wakeup_fd(-1)
                self._drain()

    def status(self) -> dict[str, Any]:
        store, repository = self._store, self._repository
        served, problems = {}, dict(store.problems)
        for name, model in sorted(repository.models.items()):
            obstacle = repository.obstacle(model)
            served[name] = {"ready": not obstacle, "revision": model.lease and model.lease.revision}
            if obstacle or model.problem:
                problems[name] = obstacle or f"Its last good version serves. {model.problem}"
        with store.lock:
            copies = [self._describe(copy) for copy in store.copies]
            for copy in store.copies:
                if copy.problem and copy.problem not in problems.values():
                    problems[f"{copy.source.name} for {copy.owner or 'apps'}"] = copy.problem
                for lease in (each for each in copy.leases if each.problem):
                    problems[f"{lease.name} for {lease.client}"] = lease.problem
        return {
            "version": VERSION,
            "pid": os.getpid(),
            "uptime": time.monotonic() - self._started,
            "config": store.loader.config.title,
            "socket": self._listener.path,
            "http": self._web and self._web.url,
            "ready": all(each["ready"] for each in served.values()),
            "served": served,
            "models": copies,
            "problems": problems,
        }

    def _describe(self, copy: Copy) -> dict[str, Any]:
        session, counts = copy.session, sum(copy.counts.values(), Counter[Any]())
        apps = Counter((each.client, each.priority) for each in copy.leases if each.is_app)
        served = [each for each in self._repository.models.values() if each.lease in copy.leases]
        calls = counts["runs"] + counts["errors"]
        return {
            "name": copy.source.name,
            "digest": copy.digest,
            "ready": not copy.problem,
            "route": str(session.route),
            "label": session.route.label,
            "stateful": session.stateful,
            "workers": session.worker_pids,
            "owner": copy.owner and str(copy.owner),
            "clients": [
                {**client._asdict(), "priority": priority, "sessions": count}
                for (client, priority), count in apps.items()
            ],
            "http": [each.name for each in served],
            "waiting": len(self._store.waiting(copy)),
            "turned_away": counts["turned_away"],
            "mean_ms": 1e3 * counts["latency"] / calls if calls else None,
            "mean_waiting_ms": 1e3 * counts["waiting"] / calls if calls else None,
            # The session's own count of these has the daemon's trials too.
            "stats": session.stats.to_dict() | {key: counts[key] for key in ("runs", "errors")},
        }

    def _supervise(self, signals: socket.socket) -> None:
        """Until it is told to stop. Nothing here waits for a model, so only a hang stops it."""
        while True:
            with contextlib.suppress(TimeoutError):
                if signals.recv(1)[0] != signal.SIGHUP:
                    return
                self._hung_up = True
                self._wake.set()
            self._store.end_abandoned_runs()
            hung = self._web and time.monotonic() - self._web.alive_at > _LONGEST_STALL
            if "WATCHDOG_USEC" in os.environ and not hung:
                self._notify("WATCHDOG=1")

    def _start(self) -> None:
        self._listener.start()
        in_background(self._repeat, self._tidy, threading.Event())
        for load in self._repository.update(everything=True):
            load.join()
        self._repository.update()  # It drops the files that have turned out to be parts of others.
        if self._stopping:
            return
        if self._web:
            self._web.start()
        places = [self._listener.path, *([self._web.url] if self._web else [])]
        _log.info("Ready at %s", " and ".join(places))
        self._notify("READY=1")
        self._repeat(self._update, self._wake)

    def _repeat(self, step: Callable[[], None], wake: threading.Event) -> None:
        pause = _POLL
        while not self._stopping:
            wake.wait(pause)
            wake.clear()
            start = time.thread_time()
            try:
                step()
            except Exception:
                _log.exception("The service's upkeep failed.")
            pause = min(max(_POLL, (time.thread_time() - start) / _POLLING_SHARE), 5.0)

    def _tidy(self) -> None:
        self._store.recover()
        self._store.sweep()
        if self._store.has_garbage:
            # An error's traceback holds mappings in a cycle, and a quiet daemon seldom collects.
            self._store.has_garbage = False
            gc.collect()

    def _update(self) -> None:
        hung_up, self._hung_up = self._hung_up, False
        token_file = filter(None, [self._store.settings.token_file])
        if hung_up | self._watch.changed(self._ini_files()) | self._watch_token.changed(token_file):
            self._notify(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")
            try:
                self._reload(hung_up)
            finally:
                problem = self._store.problems.get(_INI, "")
                self._notify(f"READY=1\nSTATUS={' '.join(problem.split())}")
        self._repository.update()

    def _reload(self, afresh: bool) -> None:
        store = self._store
        try:
            config, token = checked_config(self._path, self._first_settings)
            if store.loader.config.sections and not config.sections:
                raise ConfigError(f"{config.title} is empty, as if it were half written.")
        except InferenceEngineError as error:
            store.problems[_INI] = f"The INI was not reloaded, so the last good one stays: {error}"
            _log.warning("%s", store.problems[_INI])
            return
        store.configure(config, afresh=afresh)
        store.problems.clear()
        for key in _AT_START:
            if getattr(store.settings, key) != getattr(self._first_settings, key):
                store.problems[_INI] = f"[service] {spelled(key)} changes at the next start."
                _log.warning("%s", store.problems[_INI])
        if self._web:
            self._web.token = token
        in_background(store.sweep, True).join(_POLL)
        with store.lock:
            groups = [[each for each in copy.leases if each.is_app] for copy in store.copies]
        for leases in filter(None, groups):
            in_background(store.renew, leases).join(_POLL)
        self._repository.update(everything=True, forced=afresh)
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


def checked_config(
    path: str | None, running: ServiceSettings | None = None
) -> tuple[Config, bytes | None]:
    """The INI and the token, if the service can run by them. `running` is what it started with."""
    config = read_config(path)
    if config.service_slips:  # A misspelt `token file` would leave HTTP open.
        slips = [slip.replace(", so it is ignored", "") for slip in config.service_slips]
        raise ConfigError(slips[0], details=slips[1:])
    settings = service_settings(config)
    # The address that is bound decides whether a token is needed.
    token = read_token(settings._replace(http=(running or settings).http))
    try:
        if settings.models:
            os.listdir(settings.models)
    except OSError as error:
        raise ConfigError(
            f"The folder {settings.models} cannot be listed: {error.strerror}.",
            advice="Correct [service] models.",
        ) from None
    return config, token


def read_token(settings: ServiceSettings) -> bytes | None:
    """The bearer token, without which only a loopback address or a Unix socket may be served."""
    making = "Make one with: (umask 077; openssl rand -hex 32 > FILE)"
    if (path := settings.token_file) is None:
        if isinstance(settings.http, tuple) and not ip_address(settings.http[0]).is_loopback:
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


def _open_log(path: str) -> None:
    try:
        append(path, "")
    except OSError as error:
        raise ConfigError(
            f"The request log {path} cannot be written: {error.strerror}.",
            advice="Correct [service] request log. Under systemd, also set LogsDirectory.",
        ) from None


def _web(store: Store, repository: Repository, token: bytes | None) -> Web:
    with needed_for("[service] http", extra="serve"):
        from inference_engine.service.web import Web
    return Web(store, repository, token)
