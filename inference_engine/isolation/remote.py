"""A runner whose model lives in another process. A subclass is the transport to that process."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Generic, NoReturn, Protocol, TypeVar

from inference_engine.errors import InferenceEngineError, InferenceError, InputError, is_shortage
from inference_engine.isolation.channel import Caller, Message
from inference_engine.isolation.health import Health
from inference_engine.runner import Runner, deliver
from inference_engine.tensors import Array


class Link(Protocol):
    """One connection to the other process."""

    #: True from a request until its reply has been dealt with, and for good once it has ended.
    #: Found true between calls, it means that one was cut short, and that the two sides may
    #: disagree on where tensors lie. So such a link is never used again.
    busy: bool
    #: True while a call is under way, which only a signal handler can see.
    calling: bool


LinkT = TypeVar("LinkT", bound=Link)


class UndeliveredError(Exception):
    """The other process had gone, so the call may be made again on a new link."""


def is_own_shortage(error: BaseException) -> bool:
    """Whether the app itself has just been refused memory or a descriptor."""
    return isinstance(error, OSError | MemoryError) and is_shortage(error)


class RemoteRunner(Runner, Generic[LinkT]):
    """After a fault it loads its model again, from the same bytes, at the next call."""

    isolated = takes_any_layout = True

    _tensors: Caller

    def __init__(self, name: str, place: str, health: Health, judges_health: bool = True) -> None:
        """`place` is what a message calls the other process.

        With `judges_health`, a good run of this runner clears the failures before it.
        """
        self._name, self._place = name, place
        self._health, self._judges_health = health, judges_health
        self._link: LinkT | None = None
        #: Whether it has no state to lose.
        self._fresh = True

    def run(
        self,
        inputs: Sequence[Array],
        out: Sequence[Array] | None = None,
        deadline: float | None = None,
        limit: str = "timeout",
        entry: str | None = None,
        repeated: bool = False,
    ) -> list[Array]:
        link = self._link
        if link is None or link.busy:
            link = self._linked()
        tensors, sent = self._tensors, False
        try:
            link.busy = link.calling = True
            request = tensors.put(inputs, entry)
            sent = True
            if reply := self._exchange(link, request, deadline):
                tensors.follow(reply)
            link.busy = link.calling = self._fresh = False
        except BaseException as cause:
            link.calling = False
            if not sent and (is_own_shortage(cause) or isinstance(cause, InputError)):
                tensors.forget()
                link.busy = False
                raise self._unsent(cause) from None
            self._unlink()
            if isinstance(cause, UndeliveredError) and not repeated:
                start = time.monotonic()
                self._drop_dead_link(link)
                self._linked()
                deadline = deadline and deadline + time.monotonic() - start
                return self.run(inputs, out, deadline, limit, entry, repeated=True)
            self._fresh = False
            self._fail(link, cause, f"running {self._name}", limit)
        if reply and "error" in reply:
            raise self._error_in(link, reply, f"running {self._name}")
        if self._health.failures and self._judges_health:
            self._health.succeeded()
        if out is not None:
            return deliver(tensors.outputs, out)
        views = tensors.outputs
        return [views[0].copy()] if len(views) == 1 else [view.copy() for view in views]

    def run_entry(self, name: str, inputs: Sequence[Array]) -> list[Array]:
        return self.run(inputs, entry=name)

    def run_until(
        self,
        deadline: float,
        inputs: Sequence[Array],
        out: Sequence[Array] | None = None,
        limit: str = "timeout",
    ) -> list[Array]:
        return self.run(inputs, out, deadline, limit)

    def ready(self) -> None:
        self._linked()

    def reset(self) -> None:
        if self.stateful and (link := self._live_link()):
            self._manage(link, {"do": "reset"}, "resetting")
        self._fresh = True

    @property
    def reporter(self) -> Callable[[str, str], object] | None:
        """That of its health, so that a fault is reported once however many runners share it."""
        return self._health.reporter

    @reporter.setter
    def reporter(self, reporter: Callable[[str, str], object] | None) -> None:
        self._health.reporter = reporter

    def _live_link(self) -> LinkT | None:
        return self._link if self._link is not None and not self._link.busy else None

    def _linked(self) -> LinkT:
        """Load again if the link has ended. That comes under `load timeout`, not `timeout`."""
        if self._link is not None and self._link.calling:
            raise InferenceError("A signal handler cannot use the session that it interrupted.")
        if link := self._live_link():
            return link
        self._unlink()
        if self.stateful and not self._fresh:
            raise InferenceError(
                f"{self._name} lost its state when {self._place} ended.",
                advice="Call reset(), and start the sequence again.",
            )
        return self._load_again()

    def _attach(self, link: LinkT, tensors: Caller) -> None:
        self._tensors, self._fresh = tensors, True
        self._link = link

    def _unlink(self) -> None:
        link, self._link = self._link, None
        if link is not None:
            self._tensors.release()

    def _manage(self, link: LinkT, message: Message, doing: str) -> None:
        """A request that a new link would fulfil as well as this one."""
        doing = f"{doing} {self._name}"
        try:
            link.busy = True
            self._tensors.forget()
            reply = self._exchange(link, message, None)
            link.busy = False
        except BaseException as cause:
            self._unlink()
            if not isinstance(cause, UndeliveredError):
                self._fail(link, cause, doing, "load timeout")
            self._drop_dead_link(link)
            return
        if reply and "error" in reply:
            raise self._error_in(link, reply, doing)

    def _unsent(self, cause: BaseException) -> InferenceEngineError:
        """For a call that failed in the app, which is no failure of the route."""
        if isinstance(cause, InputError):
            return cause
        words = getattr(cause, "strerror", None) or "Out of memory"
        return InferenceError(
            f"The app could not share tensors with {self._place} for running {self._name}: "
            f"{words}.",
            transient=True,
        )

    def _load_again(self) -> LinkT:
        """Make a link, load the model over it, and `_attach` it."""
        raise NotImplementedError

    def _exchange(
        self, link: LinkT, request: Message | None, deadline: float | None
    ) -> Message | None:
        """Send a request and wait for the reply. None stands for a header alone."""
        raise NotImplementedError

    def _drop_dead_link(self, link: LinkT) -> None:
        """Deal with a link whose other end had gone before the request."""
        raise NotImplementedError

    def _fail(self, link: LinkT, cause: BaseException, doing: str, limit: str) -> NoReturn:
        """End a link that brought no reply. `limit` is the key whose time it was under."""
        raise NotImplementedError

    def _error_in(self, link: LinkT, reply: Message, doing: str) -> InferenceEngineError:
        raise NotImplementedError
