"""The transport to the board's service, for `isolation = service`.

A connection is one session. The daemon makes its region, and seals that at a fixed size.
"""

from __future__ import annotations

import contextlib
import math
import select
import socket
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NoReturn

from inference_engine._util import forks
from inference_engine._util.frozen import FrozenDict
from inference_engine.config.options import as_text, option_text
from inference_engine.config.service import service_settings
from inference_engine.config.settings import Config
from inference_engine.contract import changed_meaning
from inference_engine.errors import (
    BackendCrashError,
    BackendUnavailableError,
    InferenceEngineError,
    InferenceError,
    InferenceTimeoutError,
    ModelError,
    RouteGivenUpError,
)
from inference_engine.isolation import channel
from inference_engine.isolation.channel import Caller, Message
from inference_engine.isolation.deadline import Deadline
from inference_engine.isolation.health import Health
from inference_engine.isolation.remote import RemoteRunner, UndeliveredError
from inference_engine.models.source import Package, models_of
from inference_engine.routing.request import Request
from inference_engine.routing.route import Route
from inference_engine.runner import Runner
from inference_engine.tensors import Signature

#: What the daemon says first. The number changes with the messages.
GREETING = {"protocol": 3}
#: How long a daemon that is alive may take to say it, unless a call has less time than that.
_TIME_TO_GREET = 5.0
#: How long the daemon gets to report a timeout itself, which keeps the connection and the state.
_GRACE = 0.1
#: A daemon that is loading a model may be slow to greet.
_SHORTEST_PROBE = 0.5
_LONGEST_WAIT = 86_400.0
#: Options that concern the app's own side.
_LOCAL = ("float_io", "isolation", "cache")


def connect(request: Request, route: Route, config: Config) -> tuple[Runner, Route]:
    """Have the daemon load the request. `route` is the app's own, which named the service."""
    runner = ServiceRunner(request, route, service_settings(config).socket)
    return runner, runner.info["route"]


def status(config: Config) -> dict[str, Any]:
    """What the daemon holds, for whom, and how it fares."""
    path = service_settings(config).socket
    with _reaching(path), _dial(path) as connection:
        channel.send(connection, {"do": "status"})
        return _checked(channel.receive(connection))


def unreachable(config: Config) -> str | None:
    """Why no daemon answers, if none does."""
    path = service_settings(config).socket
    try:
        with _reaching(path), _dial(path):
            return None
    except InferenceEngineError as error:
        return str(error)


class _Connection:
    """A `remote.Link`."""

    deadline: Deadline | None = None

    def __init__(self) -> None:
        self.busy = self.calling = False
        self.socket: socket.socket | None = None
        self.descriptors: list[int] = []
        forks.watch(self)

    def close(self) -> None:
        self.busy, self.deadline = True, None
        channel.close_all(self.descriptors)
        if self.socket is not None:
            self.socket.close()

    on_fork = __del__ = close


class ServiceRunner(RemoteRunner[_Connection]):
    """Once it is given up, a fallback may take over. Without one, each call tries: it is cheap."""

    def __init__(self, request: Request, route: Route, path: str) -> None:
        name = request.source.name if request.source else "the model"
        health = Health("The service", route.options["give_up_after"], retry_after=0)
        super().__init__(name, "its connection to the service", health)
        self._request, self._own_route, self._path = request, route, path
        self._load_limit = min(route.options["load_timeout"] or math.inf, _LONGEST_WAIT)
        #: The latest one, which may still be loading.
        self._connection: _Connection | None = None
        self._closed = False
        #: A call's timeout, once the daemon has said it.
        self._limit = math.inf
        tensors = self._load()
        self.inputs, self.outputs, self.stateful = tensors.inputs, tensors.outputs, tensors.stateful

    def interrupt(self) -> None:
        self._closed = True
        if (connection := self._connection) and connection.socket:
            with contextlib.suppress(OSError):
                connection.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._closed = True
        self._hang_up()

    def _exchange(
        self, link: _Connection, request: Message | None, deadline: float | None
    ) -> Message | None:
        connection = link.socket
        assert connection is not None and link.deadline is not None
        link.deadline.restart()  # The daemon may have frozen before it could.
        try:
            if request is None:
                connection.send(channel.DONE, socket.MSG_NOSIGNAL)
            else:
                channel.send(connection, request)
            try:
                start = connection.recv(channel.HEADER.size)
            except TimeoutError:
                start = self._wait_longer(link, connection)
            if start == channel.DONE:
                return None
            reply = channel.receive(connection, start)
        except ConnectionError:
            raise UndeliveredError from None
        if "route" in reply:
            self._adopt(connection, reply)
        if reply.get("restarted"):
            self._report("restart", "Its worker in the service was replaced.")
        if reply.get("joined"):
            self._report("batch", "")
        return reply

    def _wait_longer(self, link: _Connection, connection: socket.socket) -> bytes:
        """Past the timeout, wait only for as long as the daemon has spent on loading again."""
        start = time.monotonic()
        assert link.deadline is not None
        while time.monotonic() - start < min(link.deadline.extension, self._load_limit):
            if self._has_reply(connection):
                return connection.recv(channel.HEADER.size)
        raise InferenceTimeoutError(
            f"The service had not finished running {self._name} at its timeout of "
            f"{self._limit:g} s, which includes waiting for its turn.",
            advice="If it needs longer, raise `timeout` or `service priority`.",
            limit="timeout",
        )

    def _has_reply(self, connection: socket.socket) -> bool:
        """Wait a moment for a daemon that is loading. One that has frozen meanwhile is an error."""
        poll = select.poll()
        poll.register(connection, select.POLLIN)
        if poll.poll(1e3 * _GRACE):
            return True
        try:
            self._dial(max(self._limit, _SHORTEST_PROBE)).close()
        except (OSError, BackendUnavailableError) as error:  # It may be full, or stopping.
            if getattr(error, "limit", None):
                raise
        return bool(poll.poll(0))

    def _dial(self, seconds: float) -> socket.socket:
        try:
            return _dial(self._path, min(seconds + _GRACE, _TIME_TO_GREET))
        except TimeoutError:
            # At a first load, where there is no limit yet, this is as if there were no daemon.
            kind = BackendUnavailableError if seconds == math.inf else InferenceTimeoutError
            reason = f"The service at {self._path} does not answer in time."
            advice = "Read its log, and restart it if it has hung."
            raise kind(reason, advice=advice, limit="timeout", transient=True) from None

    def _load_again(self) -> _Connection:
        if self._closed:
            raise InferenceError("The connection to the service is closed.")
        try:
            self._load(like=Signature(inputs=self.inputs, outputs=self.outputs))
        except InferenceEngineError as error:
            raise self._counted(error) from None
        self._report("restart", "It connected to the service again.")
        assert self._link is not None
        return self._link

    def _load(self, like: Signature | None = None) -> Signature:
        """`like` are the tensors that the app was told of."""
        self._hang_up()
        link = self._connection = _Connection()
        try:
            with _reaching(self._path), _described(self._request) as (message, descriptors):
                connection = link.socket = self._dial(self._limit)
                if self._closed:
                    raise InferenceError("The connection to the service is closed.")
                message["timeout"] = self._own_route.options["timeout"]
                channel.send(connection, message, descriptors)
                reply = self._loaded(connection, link.descriptors)
                tensors = Signature.from_dict(reply["tensors"])
                if like and (change := changed_meaning(like, tensors)):
                    raise ModelError(f"The service now serves {self._name} otherwise: {change}.")
                region = channel.Region(link.descriptors[0])
                link.deadline = Deadline(region)
                self._adopt(connection, reply)
                self._attach(link, Caller(region, reply["room"]))
        except BaseException:
            self._hang_up()
            raise
        return tensors

    def _loaded(self, connection: socket.socket, descriptors: list[int]) -> Message:
        end = time.monotonic() + self._load_limit + 10 * _GRACE
        while not self._has_reply(connection):
            if time.monotonic() > end:
                raise InferenceTimeoutError(
                    f"The service was still loading {self._name} at its load timeout of "
                    f"{self._load_limit:g} s.",
                    advice="If it needs longer, raise `load timeout`.",
                    limit="load timeout",
                )
        reply = _checked(
            channel.receive(connection, channel.receive_start(connection, descriptors))
        )
        if not descriptors:
            raise BackendUnavailableError(
                "This process has no free descriptor for the service's shared memory.",
                transient=True,
            )
        return reply

    def _adopt(self, connection: socket.socket, news: Message) -> None:
        fields, own = news["route"], self._own_route
        self._limit = min(news["timeout"], _LONGEST_WAIT)
        options = {key: _frozen(value) for key, value in fields["options"].items()}
        options |= {key: own.options[key] for key in ("float_io", "isolation")}
        options["timeout"] = None if news["timeout"] == math.inf else news["timeout"]
        route = replace(
            Route(**fields),
            isolation="service",
            options=FrozenDict(options),
            shares=FrozenDict(fields["shares"]),
            reasons=(
                *(reason for reason in own.reasons if reason not in fields["reasons"]),
                f"The service at {self._path} routes it by {news['config']}.",
                *fields["reasons"],
                *self._unused_samples(options),
            ),
        )
        # The daemon's own fallbacks and reloads change both.
        self.info, self.pids = {"route": route}, tuple(news["pids"])
        connection.settimeout(self._limit + _GRACE)

    def _unused_samples(self, options: Message) -> list[str]:
        """The daemon reads no path that an app names."""
        source = self._request.source
        if options["samples"] or not (source and source.descriptor and source.descriptor.samples):
            return []
        return [
            "The descriptor's `samples` do not reach the service, so it was not checked on them or "
            f"on their known answers. Name them in the service's INI, under [model {source.name}]."
        ]

    def _drop_dead_link(self, link: _Connection) -> None:
        self._hang_up()

    def _fail(self, link: _Connection, cause: BaseException, doing: str, limit: str) -> NoReturn:
        self._hang_up()
        if isinstance(cause, InferenceTimeoutError):
            self._health.failed(cause)
        if not isinstance(cause, UndeliveredError):
            raise cause
        reason = f"The service ended the connection while {doing}."
        raise self._counted(BackendCrashError(reason, advice="Its log says why.")) from None

    def _error_in(self, link: _Connection, reply: Message, doing: str) -> InferenceEngineError:
        return channel.decode_error(reply, "The service", "")

    def _counted(self, error: InferenceEngineError) -> InferenceEngineError:
        if self._closed:
            return error
        self._health.failed(error)
        if not self._health.given_up:
            return error
        reason = f"The service has failed {len(self._health.failures)} calls in a row."
        return RouteGivenUpError(f"{reason} {error.reason}", **error.fields())

    def _report(self, event: str, cause: str) -> None:
        if not self._closed:
            self._health.report(event, cause)

    def _hang_up(self) -> None:
        self._unlink()
        connection, self._connection, self.pids = self._connection, None, ()
        vars(self).pop("_tensors", None)  # It holds the region's mapping.
        if connection is not None:
            connection.close()


def _dial(path: str, seconds: float = _TIME_TO_GREET) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(seconds)
        connection.connect(path)
        if _checked(channel.receive(connection)) != GREETING:
            raise ValueError("it is not in this release's protocol")
    except BaseException:
        connection.close()
        raise
    return connection


def _checked(reply: Message) -> Message:
    if "error" in reply:
        raise channel.decode_error(reply, "The service", "")
    return reply


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


@contextlib.contextmanager
def _reaching(path: str) -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise BackendUnavailableError(
            f"This user may not connect to the service at {path}.",
            advice="Add the user to the socket's group, or set [service] socket mode.",
        ) from None
    except (FileNotFoundError, ConnectionRefusedError):
        raise BackendUnavailableError(
            f"No service is listening at {path}.",
            advice="Start it with `inference-engine serve`, or correct [service] socket.",
            transient=True,
        ) from None
    except (OSError, ValueError) as error:
        raise BackendUnavailableError(
            f"The service at {path} does not answer: {getattr(error, 'strerror', None) or error}.",
            advice="Read its log, and restart it if it has hung or is of another release.",
            transient=True,
        ) from None


@contextlib.contextmanager
def _described(request: Request) -> Iterator[tuple[channel.Message, list[int]]]:
    """The message that opens a request, and its model's open files. No path is in it."""
    assert request.source is not None
    forms, descriptors = [], list[int]()
    with contextlib.ExitStack() as stack:
        for form in request.source.forms:
            models = []
            for model in models_of(form):
                fields, own = stack.enter_context(model.shared())
                names = [path.rpartition("/")[2] for path in fields["paths"]]
                models.append({**fields, "paths": names, "origins": None, "descriptors": len(own)})
                descriptors += own
            wiring = {**form._asdict(), "models": None} if isinstance(form, Package) else None
            forms.append({"models": models, "package": wiring})
        if len(descriptors) > channel.MOST_DESCRIPTORS:
            raise ModelError(
                f"{request.source.name} has {len(descriptors)} large files, and the service takes "
                f"{channel.MOST_DESCRIPTORS}.",
                advice="Export it with its weights in one file.",
            )
        options = {
            key.lower(): option_text(key.lower(), value)
            for key, value in request.options.items()
            if key.lower() not in _LOCAL and (value is not None or key.lower().endswith("timeout"))
        }
        message = {
            "do": "open",
            "name": request.source.name,
            "forms": forms,
            "backend": request.backend,
            "device": request.device and as_text(request.device),
            "options": options,
        }
        yield message, descriptors
