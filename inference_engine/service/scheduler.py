"""Decides whose call runs next on one model, or on one NPU."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections import deque
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from inference_engine.errors import InferenceError, InferenceTimeoutError
from inference_engine.isolation.deadline import Deadline

PRIORITIES = ("high", "normal", "low")
#: A priority that has been passed over this often in a row gets the next turn.
PATIENCE = 8
#: The `code`s of the errors for a call that finds its queue full, and one that times out in it.
QUEUE_FULL, WAITED = "queue-full", "waited"
#: The least that a waiting call sleeps before it looks at the clock again.
_SHORTEST_SLEEP = 0.01


class _Waiter(NamedTuple):
    turn: threading.Lock
    call: Any


class Scheduler:
    """One call at a time: by priority, then one from each client in rotation.

    A turn passes straight to the next call, so one that has just run cannot jump the queue.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._busy = False
        #: For each priority, the waiting calls by client. The first client is the next.
        self._queues: dict[str, dict[Hashable, deque[_Waiter]]] = {p: {} for p in PRIORITIES}
        self._passed_over = dict.fromkeys(PRIORITIES, 0)
        #: The length of all earlier pauses, and when the present one began.
        self._pauses: tuple[float, float | None] = 0.0, None

    def take(self) -> bool:
        """Take the turn if it is free. Whether it was."""
        with self._lock:
            busy, self._busy = self._busy, True
        return not busy

    def enter(
        self,
        call: object,
        client: Hashable,
        priority: str,
        seconds: float,
        room: int,
        deadline: Deadline,
        spent: float = 0.0,
    ) -> None:
        """Wait for the turn, which `leave` gives up. A client may have `room` calls waiting.

        Of the call's `seconds`, `spent` are gone. Pauses do not count, and extend its `deadline`.
        """
        with self._lock:
            if not self._busy:
                self._busy = True
                return
            self.check_room(client, priority, room)
            waiters = self._queues[priority].setdefault(client, deque())
            waiter = _Waiter(threading.Lock(), call)
            waiter.turn.acquire()
            waiters.append(waiter)
        if self._wait(waiter, seconds - spent, deadline):
            return
        with self._lock:
            if waiter not in waiters:  # Its turn came at the last moment.
                return
            self._wake(waiter, client, priority)
        raise InferenceTimeoutError(
            f"The call was still waiting for its turn in the service at its timeout of "
            f"{seconds:g} s, and did not run.",
            advice="Raise `timeout` or `service priority`. `inference-engine status` shows who "
            "else is calling.",
            code=WAITED,
            limit="timeout",
        )

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the waiting calls' clocks while a model loads. Only the turn's holder may."""
        self._pauses = self._pauses[0], time.monotonic()
        try:
            yield
        finally:
            self._pauses = self._time_paused(), None

    def check_room(self, client: Hashable, priority: str, room: int) -> None:
        if len(self._queues[priority].get(client, ())) >= room:
            raise InferenceError(
                f"The service's queue is full: {room} of this client's calls are already waiting.",
                advice="Make fewer calls at once, or raise [service] max waiting.",
                code=QUEUE_FULL,
                transient=True,
            )

    def leave(self) -> None:
        with self._lock:
            if not any(self._queues.values()):
                self._busy = False
                return
            waiting = [priority for priority in PRIORITIES if self._queues[priority]]
            chosen = next((p for p in waiting if self._passed_over[p] >= PATIENCE), waiting[0])
            for priority in PRIORITIES:
                passed = priority in waiting and priority != chosen
                self._passed_over[priority] = self._passed_over[priority] + 1 if passed else 0
            client, waiters = next(iter(self._queues[chosen].items()))
            self._wake(waiters[0], client, chosen)

    def waiting(self, priority: str | None = None) -> list[Any]:
        """The calls that wait. Those of one priority are in the order of their turns."""
        with self._lock:
            queues = [self._queues[priority]] if priority else self._queues.values()
            rounds = itertools.zip_longest(*(each for queue in queues for each in queue.values()))
            return [waiter.call for waiters in rounds for waiter in waiters if waiter]

    def dismiss(self, call: object, client: Hashable, priority: str) -> None:
        """End the wait of a call that has been served in another's turn, if it still waits."""
        with self._lock:
            for waiter in self._queues[priority].get(client, ()):
                if waiter.call is call:
                    return self._wake(waiter, client, priority)
        return None

    def _wake(self, waiter: _Waiter, client: Hashable, priority: str) -> None:
        """Its client goes to the back."""
        waiters = self._queues[priority].pop(client)
        waiters.remove(waiter)
        if waiters:
            self._queues[priority][client] = waiters
        waiter.turn.release()

    def _wait(self, waiter: _Waiter, seconds: float, deadline: Deadline) -> bool:
        left, counted = seconds, self._time_paused()
        end = time.monotonic() + seconds
        while left > 0:
            sleep = min(max(left, _SHORTEST_SLEEP), threading.TIMEOUT_MAX)
            came = waiter.turn.acquire(timeout=sleep)
            more = self._time_paused() - counted
            counted, end = counted + more, end + more
            deadline.extend(more)
            if came:
                return True
            left = end - time.monotonic()
        return False

    def _time_paused(self) -> float:
        earlier, since = self._pauses
        return earlier if since is None else earlier + time.monotonic() - since
