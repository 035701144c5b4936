"""One call, from the socket or over HTTP: its turn, its run, and the record of it."""

from __future__ import annotations

import bisect
import contextlib
import datetime
import json
import logging
import math
import os
import select
import signal
import socket
import time
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

from inference_engine.errors import (
    BackendCrashError,
    InferenceEngineError,
    InferenceError,
    InferenceTimeoutError,
)
from inference_engine.isolation.deadline import Deadline
from inference_engine.service.leases import Client, Lease
from inference_engine.service.scheduler import QUEUE_FULL, WAITED, Scheduler
from inference_engine.service.store import Store
from inference_engine.session.session import Session
from inference_engine.tensors import Array

#: The upper edges of the histograms' buckets, in seconds.
BUCKETS = (
    0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0,
    math.inf,
)  # fmt: skip
#: The `code` of the error for a call whose caller has hung up.
ABANDONED = "abandoned"
#: How long such a run may go on, since ending it costs everyone a load: on the NPU, of all models.
_GRACE, _GRACE_ON_NPU = 0.5, 5.0

_Result = TypeVar("_Result")
_log = logging.getLogger("inference_engine.service")


class Call:
    """A `with` block, in which its `copy` stays loaded. It is counted and logged at the end."""

    def __init__(
        self,
        store: Store,
        lease: Lease,
        client: Client,
        connection: socket.socket,
        deadline: Deadline,
    ) -> None:
        self.lease, self.client, self.deadline = lease, client, deadline
        self._store, self._connection = store, connection
        #: In seconds, both without loading. Decoding a picture is running.
        self.waiting = self.running = 0.0
        #: For as long as it may be joined with others.
        self.inputs: Sequence[Array] = ()
        #: The calls that it runs along with its own.
        self._companions: list[Call] = []
        #: Once a joined run has served it: its outputs, and the seconds of that run.
        self.share: tuple[list[Array], float] | None = None
        self._had_turn = self._was_ended = False
        self._abandoned_at = math.inf
        with store.lock:
            self.copy = lease.copy
            self.copy.pins.append(self)

    def run(self, inputs: Sequence[Array], entry: str | None = None) -> list[Array]:
        """Wait for the turn, and run. With `max batch`, an earlier call may run it along."""
        self.inputs = inputs if entry is None else ()
        while True:
            self.find_copy()
            if self.copy.failures_in_a_row and not self.copy.session.stateful:
                # Before its turn, or a pause or a move to its fallback would hold up the NPU.
                with self.deadline.paused():
                    self._load_if_needed()
            queue = self._store.scheduler_of(self.copy)
            self.wait(queue)
            if self.share:
                outputs, seconds = self.share
                self.waiting, self.running = max(self.waiting - seconds, 0), self.running + seconds
                return outputs
            try:
                if not self._store.is_misplaced(self):  # A call before it may have caused that.
                    return self._run_joined(queue) or self._run_alone(queue, inputs, entry)
            finally:
                queue.leave()

    def find_copy(self) -> None:
        """Part from a client whose inputs keep crashing or hanging the model."""
        if self._store.is_misplaced(self):
            with self.deadline.paused():
                self._store.relocate(self)

    def wait(self, queue: Scheduler) -> None:
        """Take the turn, which the caller must `leave`, unless it gets a `share` instead."""
        if not queue.take():
            lease, room = self.lease, self._store.settings.max_waiting
            start = time.monotonic() - self.deadline.extension
            spent = self.waiting + self.running
            try:
                queue.enter(
                    self, self.client, lease.priority, lease.timeout, room, self.deadline, spent
                )
            finally:
                self.waiting += max(time.monotonic() - self.deadline.extension - start, 0.0)
            if not self.share and _has_hung_up(self._connection):
                queue.leave()
                raise InferenceError("The caller left before its turn.", code=ABANDONED)
        self._had_turn = True

    def watched(self, host: Any, work: Callable[..., _Result], *arguments: Any) -> _Result:
        """Do work in the `worker_pids` of `host`, which `end_if_abandoned` may kill."""
        store, start = self._store, time.monotonic()
        store.running[self] = host
        try:
            return work(*arguments)
        except (BackendCrashError, InferenceTimeoutError) as error:
            store.blame(self, error)
            if isinstance(error, BackendCrashError) and error.printed:
                # It goes back to before this call, so it may tell of other clients' tensors.
                _log.warning("%s: %s", self.lease.name, error.printed.strip())
                printed = "\n  The service's log has what the runtime printed."
                raise error.reworded(error.reason, printed=printed) from None
            raise
        finally:
            self.running += time.monotonic() - start
            with store.lock:
                del store.running[self]

    def end_if_abandoned(self, host: Any) -> None:
        """The store's lock must be held, so that no other call's run can begin meanwhile."""
        callers = (call._connection for call in (self, *self._companions))
        if self._was_ended or not all(map(_has_hung_up, callers)):
            return
        self._abandoned_at = min(self._abandoned_at, time.monotonic())
        grace = _GRACE
        if host is self.copy.session and self.copy.recipe.may_use_npu:
            others = (each for each in self._store.copies if each is not self.copy)
            holds_state = any(each.is_private and each.recipe.may_use_npu for each in others)
            grace = math.inf if holds_state else _GRACE_ON_NPU
        if time.monotonic() - self._abandoned_at >= grace:
            self._was_ended = True
            _log.warning("%s has gone, so its run of %s is ended.", self.client, self.lease.name)
            for pid in host.worker_pids:
                with contextlib.suppress(OSError):
                    os.killpg(pid, signal.SIGKILL)

    def _run_joined(self, queue: Scheduler) -> list[Array] | None:
        """Serve like calls of its priority too. They stay in the queue, under their timeouts."""
        copy, priority, is_misplaced = self.copy, self.lease.priority, self._store.is_misplaced
        if copy.session.batcher is None:
            return None
        others = [c for c in queue.waiting(priority) if c.copy is copy and not is_misplaced(c)]
        timeout = min(call.lease.timeout for call in (self, *others))
        self._companions = copy.session.companions(self, others, timeout)
        if not self._companions:
            return None
        calls, before = [self, *self._companions], self.running
        results = self._in_turn(queue, copy.session.run_together, calls)
        self._companions = []
        if not results:
            copy.is_warm = False
            for call in calls:
                call.inputs = ()
            if self._was_ended:
                raise InferenceError("The callers left during their run.", code=ABANDONED)
            return None
        copy.failures_in_a_row, copy.problem = 0, ""
        for call, outputs in zip(calls, results, strict=True):
            call.share = outputs, self.running - before
            queue.dismiss(call, call.client, priority)
        return results[0]

    def _run_alone(
        self, queue: Scheduler, inputs: Sequence[Array], entry: str | None
    ) -> list[Array]:
        results = self._in_turn(queue, _run_entry, self.copy.session, entry, inputs)
        self.copy.failures_in_a_row, self.copy.problem = 0, ""
        return results

    def _in_turn(self, queue: Scheduler, run: Callable[..., _Result], *arguments: Any) -> _Result:
        """Load again if that is needed, which no timeout counts, and run."""
        copy, session = self.copy, self.copy.session
        if copy.is_warm and queue is copy.scheduler and not _a_worker_has_died():
            return self._run_now(run, *arguments)
        with contextlib.ExitStack() as held:
            with queue.paused(), self.deadline.paused():
                # So that nothing else begins to load or run. A session takes them in this order.
                held.enter_context(session.turn)
                if queue is not copy.scheduler:
                    held.enter_context(self._store.npu.turn)
                if session.stateful and not self.lease.is_app:
                    session.reset()
                self._load_if_needed()
            results = self._run_now(run, *arguments)
        # A plan may have a part in the NPU's worker, which another model's fault replaces.
        copy.is_warm = not (session.stateful or copy.recipe.may_use_npu)
        return results

    def _run_now(self, run: Callable[..., _Result], *arguments: Any) -> _Result:
        copy = self.copy
        try:
            return self.watched(copy.session, run, *arguments)
        except InferenceEngineError as error:
            copy.is_warm = False
            if isinstance(error, BackendCrashError | InferenceTimeoutError):
                copy.failures_in_a_row += 1
                allowed = (route.options["give_up_after"] for route in copy.recipe.routes)
                if copy.failures_in_a_row >= sum(each or math.inf for each in allowed):
                    copy.problem = f"Its route was given up. The last failure: {error.reason}"
            raise

    def _load_if_needed(self) -> None:
        try:
            self.copy.session.ready()
        except InferenceEngineError as error:
            self.copy.problem = str(error)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        outcome = "ok" if kind is None else kind.__name__
        code = ABANDONED if self._was_ended else getattr(error, "code", None)
        if code in (QUEUE_FULL, WAITED, ABANDONED):
            outcome = str(code)
        route = self.copy.session.route.label
        with self._store.lock:
            self._count(outcome)
            self.copy.pins.remove(self)
            self.copy.used_at = time.monotonic()
        if path := self._store.settings.request_log:
            self._write_log(path, route, outcome)

    def _count(self, outcome: str) -> None:
        """A histogram's sum is under its name, and each bucket under the name and its position."""
        copy = self.copy
        counts = copy.counts[copy.label_for(self.lease)]
        if outcome in (QUEUE_FULL, WAITED):
            counts["turned_away"] += 1
        else:
            counts["runs" if outcome == "ok" else "errors"] += 1
        if self._had_turn:
            waiting, running = self.waiting, self.running
            times = ("waiting", waiting), ("running", running), ("latency", waiting + running)
            for name, seconds in times:
                counts[name] += seconds  # type: ignore[assignment]
                counts[name, bisect.bisect_left(BUCKETS, seconds)] += 1
        # The stats after runs and errors count under the name of the call that met them.
        stats, before = copy.session.stats, copy.counted_stats
        if stats[2:] != before[2:]:
            for key in stats._fields[2:]:
                counts[key] += getattr(stats, key) - getattr(before, key)
            copy.counted_stats = stats

    def _write_log(self, path: str, route: str, outcome: str) -> None:
        """No error's words go in, since they may quote a tensor."""
        record = {
            "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds"),
            "client": self.client._asdict(),
            "model": self.lease.name,
            "digest": self.copy.digest,
            "revision": self.lease.revision,
            "route": route,
            "waiting_ms": round(1e3 * self.waiting, 3),
            "running_ms": round(1e3 * self.running, 3),
            "outcome": outcome,
        }
        try:
            append(path, json.dumps(record) + "\n")
            self._store.problems.pop("the request log", None)
        except OSError as error:
            self._store.problems["the request log"] = f"{path}: {error.strerror}."


def append(path: str, text: str) -> None:
    """It opens the file each time, so that a log may be rotated by renaming it."""
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o640)
    try:
        os.write(descriptor, text.encode())
    finally:
        os.close(descriptor)


def _has_hung_up(connection: socket.socket) -> bool:
    if (descriptor := connection.fileno()) < 0:  # The HTTP server has noticed, and closed it.
        return True
    poll = select.poll()
    poll.register(descriptor, select.POLLHUP)
    return bool(poll.poll(0))


def _a_worker_has_died() -> bool:
    """Any of the daemon's. This is one system call, where asking the session takes ten steps."""
    try:
        return os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
    except ChildProcessError:
        return True


def _run_entry(session: Session, name: str | None, inputs: Sequence[Array]) -> list[Array]:
    if name is None:
        return session.run(*inputs)
    given = dict(zip(session.entry_point(name).inputs, inputs, strict=True))
    if name not in session.signatures:  # It only replaces default values.
        return session.run(given)
    return list(session.infer(given, signature=name).values())
