"""One worker process: starting it, one exchange with it, and ending it."""

from __future__ import annotations

import _socket
import contextlib
import fcntl
import logging
import os
import select
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import NoReturn

from inference_engine._util import forks
from inference_engine._util.files import sweep_scratch
from inference_engine._util.memory_file import memory_file
from inference_engine.errors import BackendUnavailableError, is_shortage
from inference_engine.worker import channel
from inference_engine.worker.launch import Launch

#: The `code` of the error that no process could be started.
NOT_STARTED = "not-started"
_REAPER = "inference-engine-reaper"
_KEPT_BYTES = 8192
_KEPT_LINES = 12
_LONGEST_POLL = 86_400.0
_TIME_TO_CLOSE = 2.0

_log = logging.getLogger("inference_engine.worker")


class DiedError(Exception):
    """The process ended without answering."""


class DiedIdleError(DiedError):
    """It ended before it took the request."""


class LateError(Exception):
    """The deadline passed without an answer."""


def is_own_shortage(error: BaseException) -> bool:
    """Whether the app itself has just been refused memory or a descriptor."""
    return isinstance(error, OSError | MemoryError) and is_shortage(error)


class Process:
    """A fresh interpreter, never a fork, and everything that connects us to it."""

    finalizer: weakref.finalize[..., object]

    def __init__(self, launch: Launch) -> None:
        #: True from a request until its reply has been dealt with. Found true between calls, it
        #: means that one was cut short, and that the next reply would be a stale one.
        self.busy = False
        self._kept = b""
        #: The signal that ended it, once it has been stopped.
        self.signal: int | None = None
        self._printed = 0
        self._lock = threading.RLock()
        self._descriptors: list[int] = []
        #: Whether there is a process that is ours to kill and to wait for.
        self._ours = False
        self._reaper: threading.Thread | None = None
        forks.watch(self)
        try:
            self._start(launch)
        except BaseException as error:
            self.stop()
            if not isinstance(error, OSError | MemoryError):
                raise
            python, cause = launch.python, getattr(error, "strerror", None) or "memory ran out"
            raise BackendUnavailableError(
                f"A worker cannot be started with {python or sys.executable}: {cause}.",
                advice="Correct the `python` option." if python and not is_shortage(error) else "",
                code=NOT_STARTED,
            ) from None

    def _start(self, launch: Launch) -> None:
        # We keep the requests' and the hatch's other ends too, so that a write cannot fail.
        their_requests, self._requests = self._own(*os.pipe())
        self._replies, their_replies = self._own(*os.pipe())
        self._output, their_output = self._own(*os.pipe())
        lifeline, _ = self._own(*os.pipe())
        sockets = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_DGRAM)
        self.hatch, their_hatch = self._own(*(socket.detach() for socket in sockets))
        (self.mailbox,) = self._own(memory_file("inference-engine-mailbox"))
        (self._region,) = self._own(memory_file("inference-engine-tensors"))
        os.ftruncate(self._region, channel.TENSORS)
        self.region = channel.Region(self._region)

        theirs = [their_requests, their_replies, self.mailbox, self._region, their_hatch]
        self.pid, self._ours = launch.spawn(theirs, lifeline, their_output), True
        # When the app ends, even by SIGKILL, its end of the lifeline closes and the kernel kills
        # the worker's group. PR_SET_PDEATHSIG would fire when the loading *thread* ends, and a
        # watchdog thread could not run while a hung runtime holds the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -self.pid)
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        for descriptor in (their_replies, their_output, lifeline):
            self._close(descriptor)
        os.set_blocking(self._output, False)
        self._poll = select.poll()
        self._poll.register(self._replies, select.POLLIN)
        self._poll.register(self._output, select.POLLIN)
        self._answered = [(self._replies, select.POLLIN)]

    def exchange(
        self, request: bytes, seconds: float, on_sent: Callable[[], object] | None = None
    ) -> bytes:
        """Send a header and wait for the reply's. The caller clears `busy` when it has used it."""
        self.busy = True
        os.write(self._requests, request)
        self._printed = 0
        deadline = time.monotonic() + seconds
        if on_sent is not None:
            on_sent()
        while True:
            events = self._poll.poll(1e3 * (seconds if seconds < _LONGEST_POLL else _LONGEST_POLL))
            if events == self._answered:
                return os.read(self._replies, 8) or self._died()  # gevent reports no POLLHUP.
            ready = dict(events)
            if self._output in ready:
                self._drain()
            if self._replies in ready:
                return os.read(self._replies, 8) or self._died()
            if (seconds := deadline - time.monotonic()) <= 0:
                raise LateError

    def _died(self) -> NoReturn:
        raise DiedError if os.pread(self._region, 1, 0)[0] else DiedIdleError

    def ended(self) -> bool:
        """Whether an idle process has died."""
        return bool(events := self._poll.poll(0)) and self._replies in dict(events)

    def printed(self, *, this_call: bool) -> str:
        """The last lines that the runtime printed, worded to end an error message."""
        text = self._kept[max(len(self._kept) - self._printed, 0) :] if this_call else self._kept
        lines = [line.strip()[:300] for line in text.decode(errors="replace").splitlines()]
        lines = [line for line in lines if line][-_KEPT_LINES:]
        return "\n  ".join(["\nThe runtime printed:", *lines]) if lines else ""

    def kill(self) -> None:
        """End the process and all that it started. Any thread may call this."""
        with self._lock, contextlib.suppress(OSError):
            if self._ours:
                os.killpg(self.pid, signal.SIGKILL)

    def stop(self, patience: float = _TIME_TO_CLOSE) -> str:
        """End the process, free everything, and say how it ended, if it has within `patience`.

        An idle one first gets time to close its runners, since a driver may hold on to what is
        not released.
        """
        try:
            if self._ours and not self.busy and hasattr(self, "_poll"):
                self._ask_to_leave()
        finally:
            self.busy = True
            with self._lock:
                self.kill()
                ours, self._ours = self._ours, False
            status = self._reap(patience) if ours else ""
            if ours and hasattr(self, "_poll"):
                self._drain()
            self._release()
        if ours and status != 0:
            sweep_scratch()
        self.signal = -status if isinstance(status, int) and status < 0 else None
        return _ending(status)

    def wait_until_gone(self, seconds: float) -> None:
        """Wait for a process that `stop` did not see end."""
        if self._reaper is not None:
            self._reaper.join(min(seconds, _LONGEST_POLL))

    def _reap(self, patience: float) -> int | str:
        """Its return code, or words for why there is none."""
        deadline, pause = time.monotonic() + patience, 0.0002
        try:
            while not (ending := os.waitpid(self.pid, os.WNOHANG))[0]:
                if time.monotonic() > deadline:
                    # Stuck in a driver, or slow to give back its memory. The caller must not wait.
                    reaper = threading.Thread(None, _wait_for, _REAPER, [self.pid], daemon=True)
                    with contextlib.suppress(RuntimeError):
                        reaper.start()
                        self._reaper = reaper
                    return "stopped answering"
                time.sleep(pause := min(2 * pause, 0.01))
        except ChildProcessError:
            return "died (how is unknown, because the app ignores SIGCHLD or reaps every child)"
        return os.waitstatus_to_exitcode(ending[1])

    def _ask_to_leave(self) -> None:
        self._close(self._requests)
        deadline = time.monotonic() + _TIME_TO_CLOSE
        while (seconds := deadline - time.monotonic()) > 0:
            if self._replies in dict(self._poll.poll(1000 * seconds)):
                return
            self._drain()

    def _drain(self) -> None:
        try:
            text = os.read(self._output, 1 << 20)  # A whole pipeful, and no more: floods go on.
        except BlockingIOError:
            return
        if not text:
            with contextlib.suppress(KeyError):
                self._poll.unregister(self._output)
        elif _log.isEnabledFor(logging.DEBUG):
            _log.debug("worker %d: %s", self.pid, text.decode(errors="replace").rstrip())
        self._kept = (self._kept + text)[-_KEPT_BYTES:]
        self._printed += len(text)

    def _own(self, *descriptors: int) -> list[int]:
        """Take charge of descriptors, moving any that took the place of a closed stdio."""
        owned = [fcntl.fcntl(d, fcntl.F_DUPFD_CLOEXEC, 3) if d < 3 else d for d in descriptors]
        self._descriptors += owned
        for descriptor in set(descriptors) - set(owned):
            os.close(descriptor)
        return owned

    def _close(self, descriptor: int) -> None:
        self._descriptors.remove(descriptor)
        os.close(descriptor)

    def _release(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())
        if hasattr(self, "region"):
            self.region.release()

    def _inherited(self) -> None:
        self._ours, self._lock, self.busy = False, threading.RLock(), True
        self._release()


def _wait_for(pid: int) -> None:
    with contextlib.suppress(ChildProcessError):
        os.waitpid(pid, 0)


def _ending(status: int | str) -> str:
    if isinstance(status, str):
        return status
    if status >= 0:
        return f"exited with status {status}"
    name = next((s.name for s in signal.Signals if s == -status), f"signal {-status}")
    return f"died of {name} ({signal.strsignal(-status)})"
