"""A loaded copy of a model, and each client's use of one."""

from __future__ import annotations

import bisect
import logging
import math
import os
import threading
import time
import weakref
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from inference_engine.errors import (
    BackendCrashError,
    InferenceError,
    InferenceTimeoutError,
    printable,
)
from inference_engine.isolation.deadline import Deadline
from inference_engine.isolation.health import Health
from inference_engine.models.source import Source
from inference_engine.routing.request import Request
from inference_engine.service.scheduler import WAITED, Scheduler
from inference_engine.session.session import Session
from inference_engine.tensors import Array, Signature

if TYPE_CHECKING:
    from inference_engine.models.descriptor import Descriptor
    from inference_engine.service.store import Store

#: The upper edges of the latency histogram's buckets, in seconds.
BUCKETS = (
    0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0,
    math.inf,
)  # fmt: skip
#: After this many crashes or timeouts in a row, a copy is left to the client that had the last.
_STRIKES = 2
_PEEK = os.WEXITED | os.WNOHANG | os.WNOWAIT

_log = logging.getLogger("inference_engine.service")


class Client(NamedTuple):
    """Who calls: a process on the socket, or the models folder, which HTTP serves."""

    name: str
    pid: int | None = None
    uid: int | None = None


class Loaded:
    """One loaded copy of a model."""

    def __init__(self, session: Session, source: Source, key: Hashable, config: str) -> None:
        self.session, self.source, self.key, self.config = session, source, key, config
        self.name, self.digest = printable(os.path.splitext(source.name)[0]), session.digest
        self.scheduler = Scheduler()
        self.leases: set[Lease] = set()
        #: The one that each lease came with. A call that has pinned this copy still finds it here.
        self.descriptors = weakref.WeakKeyDictionary[Lease, "Descriptor | None"]()
        #: The lease of each call under way, and those on their way in. They keep it loaded.
        self.pins: list[Lease] = []
        self.used_at = time.monotonic()
        #: The calls in each of BUCKETS, and the time of all of them. Both include waiting.
        self.latencies, self.seconds = [0] * len(BUCKETS), 0.0
        #: The calls that found the queue full, or timed out in it. Its session saw none of them.
        self.turned_away = 0
        #: Whether the next run can begin at once, unless its worker has died meanwhile.
        self.settled = False
        #: Its crashes and timeouts in a row.
        self.health = Health(self.name, _STRIKES, retry_after=None)
        self.left_to: Client | None = None
        #: What a front end has worked out about it.
        self.derived: dict[Hashable, Any] = {}

    @property
    def label(self) -> tuple[str, str]:
        return self.name, self.session.route.label

    def add_counts(self, totals: dict[tuple[str, str], list[float]]) -> None:
        """Add its `seconds`, `latencies`, `turned_away` and stats to the list under its label."""
        counts = [self.seconds, *self.latencies, self.turned_away, *self.session.stats]
        earlier = totals.get(self.label, [0] * len(counts))
        totals[self.label] = [a + b for a, b in zip(earlier, counts, strict=True)]

    @property
    def tensors(self) -> Signature:
        session = self.session
        return Signature(inputs=session.inputs, outputs=session.outputs, stateful=session.stateful)


class Lease:
    """A client's use of a model. An update moves it to another copy between two calls."""

    model: Loaded
    priority: str

    def __init__(self, store: Store, request: Request, client: Client, limit: float) -> None:
        self.request, self.client = request, client
        #: The timeout that the client itself asks for, which can only shorten the route's.
        self.limit = limit
        self.moving = threading.Lock()
        #: Whether its client has hung up, so that nobody waits for its call.
        self.abandoned = False
        self._store = store

    @property
    def timeout(self) -> float:
        return min(self.limit, self.model.session.route.options["timeout"] or math.inf)

    def pin(self, deadline: Deadline) -> Loaded:
        """The copy that serves now, which stays loaded until `unpin`."""
        if self.model.left_to is not None and self.displaced:
            with deadline.paused():
                self._store.renew(self)
        with self._store.lock:
            model = self.model
            model.pins.append(self)
        return model

    def unpin(self, model: Loaded) -> None:
        with self._store.lock:
            model.pins.remove(self)

    def check_room(self, caller: Hashable) -> None:
        """Refuse now a call that would find the queue full, before its inputs are read."""
        model, store = self.model, self._store
        try:
            store.scheduler_of(model).check_room(caller, self.priority, store.settings.max_waiting)
        except InferenceError:
            model.turned_away += 1
            raise

    def run(
        self,
        model: Loaded,
        inputs: Sequence[Array],
        caller: Hashable,
        deadline: Deadline,
        entry: str | None = None,
        *,
        afresh: bool = False,
    ) -> list[Array]:
        """Wait for the turn, and run a pinned copy. `afresh` resets a stateful one first."""
        # This path is tuned: the model's run has emptied the caches, so each step shows.
        session, start, scheduler = model.session, time.monotonic(), None
        held: list[threading.RLock] = []
        try:
            if model.health.failures and not session.stateful:
                # Before its turn, or a pause or a move to its fallback would hold up the NPU.
                with deadline.paused():
                    session.ready()
            if not (queue := self._store.scheduler_of(model)).take():
                self._wait(model, queue, caller, deadline)
            scheduler = queue
            # Only a run that ends well says so again.
            settled, model.settled = model.settled, False
            if not settled or queue is not model.scheduler or _a_worker_has_died():
                settled = self._prepare(model, queue, afresh, held, deadline)
            results = session.run(*inputs) if entry is None else _run_entry(model, entry, inputs)
            model.settled = settled
            if model.health.failures:
                model.health.succeeded()
            return results
        except (BackendCrashError, InferenceTimeoutError) as error:
            if error.code == WAITED:
                raise
            model.health.failed(error)
            if model.health.given_up and model.left_to is None:
                self._store.withdraw(model, self.client)
            if isinstance(error, BackendCrashError) and error.printed:
                # It goes back to before this call, so it may tell of other clients' tensors.
                _log.warning("%s: %s", model.source.name, error.printed.strip())
                printed = "\n  The service's log has what the runtime printed."
                raise error.reworded(error.reason, printed=printed) from None
            raise
        finally:
            while held:
                held.pop().release()
            if scheduler is not None:
                seconds = time.monotonic() - start
                model.latencies[bisect.bisect_left(BUCKETS, seconds)] += 1
                model.seconds += seconds
                scheduler.leave()

    def _wait(self, model: Loaded, queue: Scheduler, caller: Hashable, deadline: Deadline) -> None:
        room = self._store.settings.max_waiting
        try:
            queue.enter(model, caller, self.priority, self.timeout, room, deadline)
        except InferenceError:
            model.turned_away += 1
            raise

    def _prepare(
        self,
        model: Loaded,
        queue: Scheduler,
        afresh: bool,
        held: list[threading.RLock],
        deadline: Deadline,
    ) -> bool:
        """Wait out any load that a run would meet. Returns whether later calls can skip this."""
        session = model.session
        with queue.paused(), deadline.paused():
            if queue is not model.scheduler:
                # So that no other model begins to load. A session takes them in this order too.
                for lock in (session.turn, self._store.npu.turn):
                    lock.acquire()
                    held.append(lock)
            if afresh and session.stateful:
                session.reset()
            session.ready()
        # A plan may have a part in the NPU's worker, which another model's fault replaces.
        options = session.route.options
        return not (session.stateful or options["op_fallback"] or options["op_backends"])

    @property
    def displaced(self) -> bool:
        """Whether its copy has been left to a client whose calls keep crashing it."""
        return self.model.left_to is not None and self.model.left_to != self.client

    def close(self) -> None:
        with self.moving, self._store.lock:
            self.model.leases.discard(self)
            self.model.used_at = time.monotonic()
        self._store.sweep()


def _a_worker_has_died() -> bool:
    """Any of the daemon's. This is one system call, where asking the session takes ten steps."""
    try:
        return os.waitid(os.P_ALL, 0, _PEEK) is not None
    except ChildProcessError:
        return True


def _run_entry(model: Loaded, name: str, inputs: Sequence[Array]) -> list[Array]:
    session = model.session
    given = dict(zip(session.entry_point(name).inputs, inputs, strict=True))
    if name not in session.signatures:  # It only replaces default values.
        return session.run(given)
    return list(session.infer(given, signature=name).values())
