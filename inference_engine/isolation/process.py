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
from collections.abc import Callable, Iterator, Sequence

from inference_engine._util import forks
from inference_engine._util.files import sweep_scratch
from inference_engine._util.memory_file import memory_file
from inference_engine.errors import BackendUnavailableError, is_shortage
from inference_engine.isolation import channel
from inference_engine.isolation.channel import Message
from inference_engine.isolation.launch import Launch
from inference_engine.isolation.remote import UndeliveredError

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


class LateError(Exception):
    """The deadline passed without an answer."""


class Process:
    """A fresh interpreter, never a fork, and everything that connects us to it."""

    finalizer: weakref.finalize[..., object]

    def __init__(self, launch: Launch) -> None:
        # See `remote.Link`.
        self.busy = self.calling = False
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
        sockets = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_STREAM)
        self._replies, their_socket = self._own(*(socket.detach() for socket in sockets))
        self._socket = _socket.socket(fileno=self._replies)
        self._socket.setblocking(True)  # Whatever default the app has set.
        self._output, their_output = self._own(*os.pipe())
        lifeline, _ = self._own(*os.pipe())
        (self._region,) = self._own(memory_file("inference-engine-tensors"))
        os.ftruncate(self._region, channel.TENSORS)
        self.region = channel.Region(self._region)
        # The usual call needs no message, and a bell takes half the time of a socket.
        (self._run_bell,) = self._own(os.eventfd(0))
        (self._done_bell,) = self._own(os.eventfd(0))
        theirs = [their_socket, self._region, self._run_bell, self._done_bell]
        self.pid, self._ours = launch.spawn(theirs, lifeline, their_output), True
        # When the app ends, even by SIGKILL, its end of the lifeline closes and the kernel kills
        # the worker's group. PR_SET_PDEATHSIG would fire when the loading *thread* ends, and a
        # watchdog thread could not run while a hung runtime holds the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -self.pid)
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        for descriptor in (their_socket, their_output, lifeline):
            self._close(descriptor)
        os.set_blocking(self._output, False)
        self._poll = select.poll()
        for descriptor in (self._replies, self._output, self._done_bell):
            self._poll.register(descriptor, select.POLLIN)

    def exchange(
        self,
        number: int,
        request: Message | None,
        seconds: float,
        descriptors: Sequence[int] = (),
        on_sent: Callable[[], object] | None = None,
    ) -> Message | None:
        """Send a request to one runner and wait for the reply. None is "run again", or "done".

        The caller clears `busy` when it has used the reply.
        """
        socket, deadline = self._socket, time.monotonic() + seconds
        self._printed = 0
        try:
            if request is None:
                self.busy = True
                os.eventfd_write(self._run_bell, number + 1)  # 0 would not ring.
            else:
                with self._until(deadline):
                    channel.send(socket, request, descriptors, number)
            if on_sent is not None:
                on_sent()
            while True:
                ready = dict(self._poll.poll(1e3 * min(seconds, _LONGEST_POLL)))
                if self._output in ready:
                    self._drain()
                if self._done_bell in ready:
                    os.eventfd_read(self._done_bell)
                    return None
                if self._replies in ready:
                    break
                if (seconds := deadline - time.monotonic()) <= 0:
                    raise LateError
            with self._until(deadline):
                return channel.receive(socket)
        except ConnectionError:
            # The worker sets its region's first byte while it has a request in hand.
            in_hand = os.pread(self._region, 1, 0)[0]
            raise DiedError if in_hand else UndeliveredError from None

    @contextlib.contextmanager
    def _until(self, deadline: float) -> Iterator[None]:
        """A message can be longer than the socket's buffer, and the worker may have stopped."""
        self.busy = True
        self._socket.settimeout(min(max(deadline - time.monotonic(), 0.05), _LONGEST_POLL))
        try:
            yield
        except TimeoutError:
            raise LateError from None
        self._socket.settimeout(None)

    def ended(self) -> bool:
        """Whether an idle process has died."""
        return bool(events := self._poll.poll(0)) and self._replies in dict(events)

    def printed(self, *, this_call: bool) -> str:
        """The last lines that the runtime printed, worded to end an error message."""
        text = self._kept[max(len(self._kept) - self._printed, 0) :] if this_call else self._kept
        lines = [line.strip()[:300] for line in text.decode(errors="replace").splitlines()]
        lines = [line for line in lines if line][-_KEPT_LINES:]
        return "\n    ".join(["\n  The runtime printed:", *lines]) if lines else ""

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
        with contextlib.suppress(OSError):
            self._socket.shutdown(_socket.SHUT_WR)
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
        if hasattr(self, "_socket"):
            self._socket.detach()
        while self._descriptors:
            os.close(self._descriptors.pop())
        if hasattr(self, "region"):
            self.region.release()

    def on_fork(self) -> None:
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
