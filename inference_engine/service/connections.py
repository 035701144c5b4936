"""The daemon's Unix socket, on which each connection is one app's session."""

from __future__ import annotations

import contextlib
import errno
import logging
import math
import os
import socket
import stat
import struct
import threading
import time
from collections.abc import Callable, Collection

from inference_engine._util import contents
from inference_engine._util.memory_file import memory_file
from inference_engine.errors import (
    BackendUnavailableError,
    ConfigError,
    InferenceEngineError,
    InputError,
    printable,
)
from inference_engine.isolation import channel
from inference_engine.isolation.deadline import Deadline
from inference_engine.isolation.service import GREETING
from inference_engine.service import intake
from inference_engine.service.calls import Call
from inference_engine.service.leases import Client, Copy, Lease
from inference_engine.service.store import Store
from inference_engine.tensors import Array

#: How long a new connection has to say what it wants.
_HANDSHAKE = 10.0
#: Connections that a process may have beyond its sessions, so that `status` still answers.
_SPARE = 4
# From <linux/fcntl.h>: F_SEAL_SEAL, F_SEAL_SHRINK and F_SEAL_GROW.
_FIXED_SIZE = 0x1 | 0x2 | 0x4
_NONSENSE = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)

_log = logging.getLogger("inference_engine.service")


class Listener:
    """Each connection has a thread. `status` makes the answer to that request."""

    def __init__(self, store: Store, status: Callable[[], channel.Message]) -> None:
        self.path = store.settings.socket
        self._listener = listen_at(self.path, store.settings.socket_mode, "socket")
        self._changed = threading.Condition()
        self._peers: dict[socket.socket, Client] = {}
        self._stopping = False
        self._store, self._status = store, status
        self._sessions: set[socket.socket] = set()

    def start(self) -> None:
        threading.Thread(target=self._accept, name="accept", daemon=True).start()

    def stop(self) -> None:
        """Take no more connections or calls. Calls that were sent are still answered."""
        with contextlib.suppress(OSError):
            os.unlink(self.path)
        with self._changed:
            self._stopping = True
            for each in (self._listener, *self._peers):
                with contextlib.suppress(OSError):
                    each.shutdown(socket.SHUT_RD)

    def wait(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._peers, seconds)

    def _accept(self) -> None:
        with self._listener:
            while not self._stopping:
                try:
                    self._take(self._listener.accept()[0])
                except OSError:  # Out of descriptors, for now.
                    time.sleep(0.05)

    def _take(self, connection: socket.socket) -> None:
        try:
            with self._changed:
                if self._stopping:
                    raise ConnectionAbortedError("the service is stopping")
                peer = peer_of(connection)
                self._check_room(peer, list(self._peers), _SPARE)
                threading.Thread(target=self._run, args=(connection, peer), daemon=True).start()
                self._peers[connection] = peer
        except Exception as error:
            with connection, contextlib.suppress(OSError):
                connection.setblocking(False)
                self._refuse(connection, error)

    def _run(self, connection: socket.socket, peer: Client) -> None:
        try:
            self._serve(connection, peer)
        finally:
            with self._changed:
                del self._peers[connection]
                self._store.has_garbage = True
                connection.close()
                self._changed.notify_all()

    def _refuse(self, connection: socket.socket, error: Exception) -> None:
        if not isinstance(error, InferenceEngineError):
            error = BackendUnavailableError(
                f"The service takes no session: {error}.", transient=True
            )
        channel.send(connection, channel.encode_error(error))

    def _serve(self, connection: socket.socket, peer: Client) -> None:
        with contextlib.ExitStack() as cleanup:
            try:
                if lease := self._open(connection, peer):
                    cleanup.callback(self._release, lease)
                    _Session(connection, lease, self._store, cleanup).serve()
            except (ConnectionError, TimeoutError):
                pass
            except Exception as error:
                with contextlib.suppress(OSError):
                    connection.settimeout(_HANDSHAKE)
                    channel.send(connection, _report(error))
            with self._changed:  # Before the unloading, which may be slow.
                self._sessions.discard(connection)

    def _release(self, lease: Lease) -> None:
        copy = lease.copy
        self._store.release(lease, keep=not (copy.is_private or copy.failures_in_a_row))
        self._store.sweep()

    def _open(self, connection: socket.socket, client: Client) -> Lease | None:
        descriptors: list[int] = []
        try:
            connection.settimeout(_HANDSHAKE)
            channel.send(connection, GREETING)
            message = channel.receive(
                connection, channel.receive_start(connection, descriptors), intake.LONGEST_REQUEST
            )
            if message["do"] == "status":
                channel.send(connection, self._status())
                return None
            with self._changed:
                self._check_room(client, self._sessions, 0)
                self._sessions.add(connection)
            request = intake.read_request(message, descriptors, self._store.loader)
        finally:
            channel.close_all(descriptors)
        limit = float(message["timeout"] or math.inf)
        return self._store.open(Lease(request, client, limit if limit > 0 else math.inf))

    def _check_room(self, client: Client, others: Collection[socket.socket], spare: int) -> None:
        most = self._store.settings.max_sessions
        own = sum(self._peers[each].pid == client.pid for each in others) if client.pid else 0
        if len(others) >= most + 2 * spare or own >= (most + 1) // 2 + spare:
            whose = "This process has half of" if len(others) < most else "Apps have all of"
            raise BackendUnavailableError(
                f"{whose} the service's {most} sessions.",
                advice="Close sessions that are not in use, or raise [service] max sessions.",
                transient=True,
            )


class _Session:
    """One app's calls, and the shared memory that their tensors cross in."""

    def __init__(
        self, connection: socket.socket, lease: Lease, store: Store, cleanup: contextlib.ExitStack
    ) -> None:
        self._connection, self._lease, self._store = connection, lease, store
        self._room = store.settings.max_request_size
        self._memory = memory_file("inference-engine-service")
        cleanup.callback(os.close, self._memory)
        # Only the pages that are used take memory. Sealed, it cannot be cut short under us.
        os.ftruncate(self._memory, 2 * (self._room + (1 << 16)))
        contents.seal(self._memory, _FIXED_SIZE)
        if not contents.is_sealed(self._memory, _FIXED_SIZE):
            raise BackendUnavailableError("The service needs memfd_create, from Linux 3.17 on.")
        region = channel.Region(self._memory)
        self._tensors = channel.Callee(region, self._room)
        self._deadline = Deadline(region)
        self._told: tuple[object, ...] = ()

    def serve(self) -> None:
        connection, lease = self._connection, self._lease
        opened = {"tensors": lease.copy.tensors.to_dict(), "room": self._room}
        channel.send(connection, opened | self._news(lease.copy), [self._memory])
        connection.settimeout(None)
        # A descriptor that comes with these bytes is closed by the kernel.
        while start := connection.recv(8):
            message = {}
            if start != channel.DONE:
                message = channel.receive(connection, start, intake.LONGEST_REQUEST)
            if reply := self._answer(message):
                channel.send(connection, reply)
            else:
                connection.send(channel.DONE, socket.MSG_NOSIGNAL)
            self._deadline.restart()

    def _answer(self, message: channel.Message) -> channel.Message:
        store, lease, reply = self._store, self._lease, {}
        try:
            if message.get("do") != "reset":
                with Call(store, lease, lease.client, self._connection, self._deadline) as call:
                    outputs = call.run(self._inputs(message), message.get("entry"))
                    reply = self._tensors.give(outputs)
                    if call.share:
                        reply["joined"] = True
            elif lease.copy.is_private:
                lease.copy.session.reset()
        except Exception as error:
            self._tensors.forget()
            reply = _report(error)
        return reply | news if (news := self._news(lease.copy)) else reply

    def _inputs(self, message: channel.Message) -> list[Array]:
        if message:
            return self._tensors.take(intake.read_layout(message, self._room), message["strings"])
        if self._tensors.inputs is None:
            raise ValueError("no inputs have been laid out")
        return self._tensors.inputs

    def _news(self, copy: Copy) -> channel.Message:
        """The route and its workers, if they have changed since the client was told."""
        route, pids = copy.session.route, copy.session.worker_pids
        if (route, pids) == self._told:
            return {}
        restarted = bool(self._told and pids) and route is self._told[0]
        self._told = route, pids
        return {
            "route": route.to_dict(),
            "config": copy.recipe.loader.config.title,
            "timeout": self._lease.timeout,
            "pids": pids,
            "restarted": restarted,
        }


def _report(error: Exception) -> channel.Message:
    if isinstance(error, _NONSENSE):
        error = InputError(f"The service cannot read this request: {error!r:.200}.")
    elif not isinstance(error, InferenceEngineError | OSError | MemoryError):
        _log.error("A request failed.", exc_info=error)
    return channel.encode_error(error)


def peer_of(connection: socket.socket) -> Client:
    """The kernel says who it is. A process in a PID namespace that we cannot see has pid 0."""
    pid, uid, _ = struct.unpack(
        "iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    )
    name = "?"
    with contextlib.suppress(OSError), open(f"/proc/{pid}/comm", errors="replace") as file:
        name = printable(file.read().strip())
    return Client(name, pid, uid)


def listen_at(path: str, mode: int, key: str) -> socket.socket:
    """A Unix socket, for this key of [service]."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        try:
            listener.bind(path)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            _remove_stale(path, key)
            listener.bind(path)
        os.chmod(path, mode)  # Nobody can connect before `listen`.
        listener.listen(socket.SOMAXCONN)
    except BaseException as error:
        listener.close()
        if not isinstance(error, OSError):
            raise
        raise ConfigError(
            f"The service cannot listen at {path}: {error.strerror or error}.",
            advice=f"Set [service] {key} to a path of under 108 bytes that this user may create.",
        ) from None
    return listener


def _remove_stale(path: str, key: str) -> None:
    advice = f"Remove or stop that, or set [service] {key} to another path."
    if not stat.S_ISSOCK(os.lstat(path).st_mode):
        raise ConfigError(f"{path} exists and is not a socket.", advice=advice)
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if probe.connect_ex(path) != errno.ECONNREFUSED:
            raise ConfigError(f"Another service is listening at {path}.", advice=advice)
    os.unlink(path)
