"""Gives each connection a thread, so that one which stalls or waits holds up no other."""

from __future__ import annotations

import contextlib
import socket
import threading
import time
from typing import Generic, TypeVar

Peer = TypeVar("Peer")


class Acceptor(Generic[Peer]):
    """It accepts from `start` on. A subclass keeps a `Peer` for each connection."""

    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._changed = threading.Condition()
        self._peers: dict[socket.socket, Peer] = {}
        self._stopping = False

    def start(self) -> None:
        threading.Thread(target=self._accept, name="accept", daemon=True).start()

    def stop(self) -> None:
        """Take no more connections or calls. Calls that were sent are still answered."""
        with self._changed:
            self._stopping = True
            with contextlib.suppress(OSError):
                self._listener.shutdown(socket.SHUT_RD)
            for connection, peer in self._peers.items():
                self._wind_down(connection, peer)

    def wait(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._peers, seconds)

    def _admit(self, connection: socket.socket) -> Peer:
        """It runs under `_changed`, and what it raises goes to `_refuse`."""
        raise NotImplementedError

    def _refuse(self, connection: socket.socket, error: Exception) -> None:
        raise NotImplementedError

    def _serve(self, connection: socket.socket, peer: Peer) -> None:
        raise NotImplementedError

    def _wind_down(self, connection: socket.socket, peer: Peer) -> None:
        raise NotImplementedError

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
                peer = self._admit(connection)
                threading.Thread(target=self._run, args=(connection, peer), daemon=True).start()
                self._peers[connection] = peer
        except Exception as error:
            with connection, contextlib.suppress(OSError):
                connection.setblocking(False)
                self._refuse(connection, error)

    def _run(self, connection: socket.socket, peer: Peer) -> None:
        try:
            self._serve(connection, peer)
        finally:
            with self._changed:
                del self._peers[connection]
                connection.close()
                self._changed.notify_all()
