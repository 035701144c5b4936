"""`isolation = service` in the app: a Runner whose model lives in the daemon."""

from __future__ import annotations

import contextlib
import math
import socket
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from inference_engine._util import forks
from inference_engine._util.frozen import FrozenDict
from inference_engine.config.service import service_settings
from inference_engine.dispatch.route import Route
from inference_engine.errors import (
    BackendCrashError,
    BackendUnavailableError,
    InferenceEngineError,
    InferenceError,
    InferenceTimeoutError,
    InputError,
    ModelError,
    RouteGivenUpError,
)
from inference_engine.runner import Runner, deliver
from inference_engine.service import link, wire
from inference_engine.session.checks import changed_meaning
from inference_engine.tensors import Array, Signature
from inference_engine.worker import channel

if TYPE_CHECKING:
    from inference_engine.config.reader import Config
    from inference_engine.dispatch.request import Request

#: How long the daemon gets to report a timeout itself, which keeps the connection and the state.
_GRACE = 0.1
_LONGEST_WAIT = 86_400.0


def connect(request: Request, route: Route, config: Config) -> tuple[Runner, Route]:
    """Have the daemon load the request. `route` is the app's own, which named the service."""
    runner = ServiceRunner(request, route, service_settings(config).socket)
    return runner, runner.info["route"]


def status(config: Config) -> dict[str, Any]:
    """What the daemon holds, for whom, and how it fares."""
    path = service_settings(config).socket
    with link.reaching(path), link.dial(path) as connection:
        wire.send(connection, {"do": "status"})
        return link.checked(wire.finish(connection, b""))


def unreachable(config: Config) -> str | None:
    """Why no daemon answers, if none does."""
    path = service_settings(config).socket
    try:
        with link.reaching(path), link.dial(path):
            return None
    except InferenceEngineError as error:
        return str(error)


class ServiceRunner(Runner):
    """It connects again at the next call if the daemon has gone, or a call was cut short."""

    isolated = True
    #: The shapes of the inputs as they are laid out, where the next call may reuse that.
    _shapes: list[tuple[int, ...]] | None
    _inputs: list[Array]
    _outputs: list[Array]

    def __init__(self, request: Request, route: Route, path: str) -> None:
        self._connection: socket.socket | None = None
        self._descriptors: list[int] = []
        self._request, self._own_route, self._path = request, route, path
        options = route.options
        self._failures, self._give_up_after = 0, options["give_up_after"]
        self._own_limit = options["timeout"]
        self._load_limit = options["load_timeout"] or _LONGEST_WAIT
        self._name = request.source.name if request.source else "the model"
        self._closed = self._calling = False
        #: Fresh means that it has no state to lose.
        self._fresh = True
        forks.watch(self)
        tensors = self._open()
        self.inputs, self.outputs, self.stateful = tensors.inputs, tensors.outputs, tensors.stateful

    def run(self, inputs: Sequence[Array], out: Sequence[Array] | None = None) -> list[Array]:
        self._call(inputs, None)
        if out is not None:
            return deliver(self._outputs, out)
        views = self._outputs
        return [views[0].copy()] if len(views) == 1 else [view.copy() for view in views]

    def run_entry(self, name: str, inputs: Sequence[Array]) -> list[Array]:
        self._shapes = None
        self._call(inputs, {"entry": name})
        return [view.copy() for view in self._outputs]

    def reset(self) -> None:
        if self.stateful and self._connection is not None:
            self._shapes = None
            # A new connection starts afresh too.
            with contextlib.suppress(_LostError):
                self._exchange((), {"do": "reset"})
        self._fresh = True

    def ready(self) -> None:
        if self._connection is not None:
            return
        if self._closed:
            raise InferenceError("The connection to the service is closed.")
        if self.stateful and not self._fresh:
            raise InferenceError(
                f"{self._name} lost its state with its connection to the service. Call reset(), "
                "and start the sequence again."
            )
        try:
            before = Signature(inputs=self.inputs, outputs=self.outputs)
            if change := changed_meaning(before, self._open()):
                self._drop()
                raise ModelError(f"The service now serves {self._name} otherwise: {change}.")
        except InferenceEngineError as error:
            raise self._counted(error) from None
        self._report("restart", "It connected to the service again.")

    def interrupt(self) -> None:
        self._closed = True
        if connection := self._connection:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._closed = True
        self._drop()

    def __del__(self) -> None:
        self._drop()

    def _inherited(self) -> None:
        self.close()

    def _call(self, inputs: Sequence[Array], extra: wire.Message | None) -> None:
        """A call that finds the daemon gone is made again, once. Lost state refuses that."""
        for last in (False, True):
            if self._connection is None:
                self.ready()
            try:
                self._exchange(inputs, extra)
            except _LostError:
                if last and not self._closed:
                    error = BackendCrashError(
                        f"The service ended the connection while running {self._name}.",
                        advice="Its log says why.",
                    )
                    raise self._counted(error) from None
            else:
                self._fresh = False
                if self._failures >= self._give_up_after:
                    self._report("return", "The service answers again.")
                self._failures = 0
                return

    def _counted(self, error: InferenceEngineError) -> InferenceEngineError:
        """Giving up lets a fallback take over. Without one, every call still tries: it is cheap."""
        self._failures += 1
        if self._failures < self._give_up_after:
            return error
        reason = f"The service has failed {self._failures} calls in a row. {error.reason}"
        if self._failures == self._give_up_after:
            self._report("give-up", reason)
        return RouteGivenUpError(reason, **error.fields())

    def _exchange(self, inputs: Sequence[Array], extra: wire.Message | None) -> None:
        connection = self._connection
        assert connection is not None
        if self._calling:
            raise InferenceError("A signal handler cannot use the session that it interrupted.")
        message = self._put(inputs, extra)
        try:
            self._calling = True
            if message is None:
                connection.send(channel.DONE, socket.MSG_NOSIGNAL)
            else:
                wire.send(connection, message)
            try:
                start = connection.recv(8)
            except TimeoutError:
                start = self._wait_longer(connection)
            if start == channel.DONE:
                return
            news = wire.finish(connection, start)
        except BaseException as error:
            self._drop()
            if isinstance(error, ConnectionError):
                raise _LostError from None
            self._fresh = False
            raise
        finally:
            self._calling = False
        self._take(news)

    def _put(self, inputs: Sequence[Array], extra: wire.Message | None) -> wire.Message | None:
        """Copy the inputs into shared memory. Returns the message that they need, if any."""
        # One input of the last call's shape is spelled out: loops show in so short a call.
        if len(inputs) == 1 and [inputs[0].shape] == self._shapes:
            self._inputs[0][...] = inputs[0]
            return None
        message, shapes = None, [array.shape for array in inputs]
        if shapes != self._shapes:
            self._shapes = None
            inputs, strings = channel.pack_strings(inputs)
            if (nbytes := sum(array.nbytes for array in inputs)) > self._room:
                raise wire.too_large(InputError, "inputs", nbytes, self._room)
            layout = channel.layout_of(inputs)
            self._inputs, self._inputs_end = self._region.views(layout, wire.TENSORS)
            self._shapes = None if strings or extra else shapes
            message = {"do": "run", "layout": layout, "strings": strings, **(extra or {})}
        for position, array in enumerate(inputs):
            self._inputs[position][...] = array
        return message

    def _wait_longer(self, connection: socket.socket) -> bytes:
        """Past the timeout, wait only for as long as the daemon has spent on loading again."""
        start = time.monotonic()
        connection.settimeout(_GRACE)
        while time.monotonic() - start < min(self._extension[0], self._load_limit):
            with contextlib.suppress(TimeoutError):
                reply = connection.recv(8)
                connection.settimeout(self._limit + _GRACE)
                return reply
        raise InferenceTimeoutError(
            f"The service had not finished running {self._name} at its timeout of "
            f"{self._limit:g} s, which includes waiting for its turn.",
            advice="If it needs longer, raise `timeout` or `service priority`.",
            limit="timeout",
        )

    def _take(self, news: wire.Message) -> None:
        if "route" in news:
            self._adopt(news)
        for event, cause in news.get("events", ()):
            self._report(event, cause)
        if "error" in news:
            self._shapes = None  # The daemon may have failed before it took the layout.
            raise channel.decode_error(news, "The service", "")
        if "layout" in news:
            views, _ = self._region.views(news["layout"], self._inputs_end)
            self._outputs = channel.unpack_strings(views, news["strings"])

    def _open(self) -> Signature:
        self._drop()
        try:
            with link.reaching(self._path), link.described(self._request) as (message, descriptors):
                connection = self._connection = link.dial(self._path)
                if self._closed:
                    raise InferenceError("The connection to the service is closed.")
                wire.send(connection, {**message, "timeout": self._own_limit}, descriptors)
                connection.settimeout(min(self._load_limit, _LONGEST_WAIT) + 10 * _GRACE)
                try:
                    reply = link.checked(wire.receive(connection, self._descriptors))
                except TimeoutError:
                    raise InferenceTimeoutError(
                        f"The service was still loading {self._name} at its load timeout of "
                        f"{self._load_limit:g} s.",
                        advice="If it needs longer, raise `load timeout`.",
                        limit="load timeout",
                    ) from None
                if not self._descriptors:
                    raise BackendUnavailableError(
                        "This process has no free descriptor for the service's shared memory.",
                        transient=True,
                    )
                self._region, self._room = channel.Region(self._descriptors[0]), reply["room"]
                (self._extension,), _ = self._region.views(wire.EXTENSION)
                self._adopt(reply)
        except BaseException:
            self._drop()
            raise
        return Signature.from_dict(reply["tensors"])

    def _adopt(self, news: wire.Message) -> None:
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
            ),
        )
        # The daemon's own fallbacks and reloads change both.
        self.info, self.pids = {"route": route}, tuple(news["pids"])
        if self._connection is not None:
            self._connection.settimeout(self._limit + _GRACE)

    def _report(self, event: str, cause: str) -> None:
        if self.reporter is not None and not self._closed:
            self.reporter(event, cause)

    def _drop(self) -> None:
        connection, self._connection = self._connection, None
        self._shapes, self._inputs, self._outputs, self.pids = None, [], [], ()
        vars(self).pop("_region", None)
        vars(self).pop("_extension", None)
        wire.close_all(self._descriptors)
        if connection is not None:
            connection.close()


class _LostError(Exception):
    """The daemon closed the connection without answering."""


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
