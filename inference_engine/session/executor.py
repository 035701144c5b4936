"""Sessions of one model, each on a thread of its own, that take jobs from one queue.

The queue takes no lock, so that a finalizer, a signal handler or a Ctrl-C can come at any point.
"""

from __future__ import annotations

import atexit
import contextlib
import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError, Future, InvalidStateError
from queue import Empty, SimpleQueue
from types import GeneratorType
from typing import Any, TypeVar

from inference_engine._util import forks
from inference_engine._util.log import warn
from inference_engine._util.text import listing
from inference_engine.contract import changed_meaning, with_quantization
from inference_engine.errors import (
    BackendUnavailableError,
    InferenceEngineError,
    InferenceError,
    ModelError,
    RouteGivenUpError,
    is_shortage,
)
from inference_engine.isolation.health import Health
from inference_engine.pictures.preprocess import SETTINGS
from inference_engine.session.ahead import read_ahead, read_ahead_on_thread
from inference_engine.session.faults import Stats, total
from inference_engine.session.session import Session
from inference_engine.tensors import Array, Signature, TensorSpec

_CLOSED = "This pool is closed. Make a new one."
_FORKED = (
    "This pool belongs to the process that made it, and this one is a fork of that. "
    "Make the pool after forking."
)
#: How long a cancelling close waits for what cannot be ended: a load, or a run in this process.
_PATIENCE, _RETIRED_PATIENCE = 5.0, 1.0
#: The longest that `map` holds back a result, in seconds, and only while inputs are waiting.
_GATHERING = 0.003
_BYTES_AHEAD = 1 << 20
_FEWEST_AHEAD, _MOST_AHEAD = 2, 32

#: It returns its result or an exception. One that it raises may count against the member.
#: Work whose run may be joined with others is a generator, which uses `joinable_run`.
Work = Callable[[Session, Any], Any]
_Result = TypeVar("_Result")
Steps = Generator[Sequence[Any], list[Array] | None, _Result]


def joinable_run(session: Session, inputs: Sequence[Any]) -> Steps[list[Array]]:
    """`outputs = yield from joinable_run(session, inputs)` in place of `session.run(*inputs)`."""
    outputs = (yield inputs) if session.batcher else None
    return session.run(*inputs) if outputs is None else outputs


class Job:
    """One input on its way through."""

    def __init__(self, work: Work, item: Any) -> None:
        self.work, self.item = work, item
        self.future: Future[Any] = Future()
        #: Whether a member has given it back, and how often it has itself met a lost route.
        self.is_returned, self.refusals = False, 0
        #: While its work waits for a run: that work, and the run's inputs.
        self.steps: Steps[Any] | None = None
        self.inputs: Sequence[Any] = ()

    def advance(self, session: Session, outputs: list[Array] | None) -> None:
        """Begin its work or go on with it, until that ends or waits for a run."""
        steps, self.steps = self.steps, None
        if steps is None:
            if session.stateful:
                session.reset()
            steps = self.work(session, self.item)
        if not isinstance(steps, GeneratorType):
            return self.finish(steps)
        try:
            self.inputs, self.steps = steps.send(outputs), steps
        except StopIteration as end:
            self.finish(end.value)
        return None

    def start(self) -> bool:
        """Whether it is still wanted."""
        return self.is_returned or self.future.set_running_or_notify_cancel()

    def finish(self, outcome: Any) -> None:
        with contextlib.suppress(InvalidStateError):  # A close has stopped waiting for this run.
            if isinstance(outcome, Exception):
                self.future.set_exception(outcome)
            else:
                self.future.set_result(outcome)

    def drop(self, error: Exception) -> None:
        """It is in the queue, and will never be taken."""
        self.future.cancel()
        if self.start():  # It is this that wakes `concurrent.futures.wait`.
            self.finish(error)

    def orphan(self, error: Exception) -> None:
        """This process is a fork, without the thread that would have finished it."""
        # Anew, as its lock may be held by a lost thread and its callbacks are the parent's.
        Future.__init__(self.future)
        self.finish(error)


def is_members_fault(error: BaseException) -> bool:
    """Whether a session refused a run because its route is gone, whatever the input."""
    if isinstance(error, ModelError):
        return error.code != SETTINGS
    return isinstance(error, RouteGivenUpError | BackendUnavailableError)


class Member:
    def __init__(self, load: Callable[[], Session]) -> None:
        self.load = load
        self.session = load()
        #: Those that it has taken and not finished.
        self.jobs: list[Job] = []
        #: It is given up from when its route is lost until it has loaded again.
        self.health = Health("A member", 1, self.session.route.options["retry_after"])
        self.retired = False
        #: Counts of its earlier sessions, and corrections for calls that were not the app's.
        self.past = Stats()
        #: What wakes it while it waits to be tried again.
        self.alarm: SimpleQueue[None] = SimpleQueue()

    @property
    def most_jobs(self) -> int:
        return self.session.batcher.most if self.session.batcher else 1


class Executor:
    """Its threads keep it alive, so its owner must `close` or `dismiss` it."""

    def __init__(self, loaders: Sequence[Callable[[], Session]]) -> None:
        self.members: list[Member] = []
        self._jobs: deque[Job] = deque()
        self._bell: SimpleQueue[None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._refusal: str | None = None
        self._cancelled = False
        self._leaving = threading.Lock()
        self._size = self._working = len(loaders)
        try:
            for load in loaders:
                self.members.append(Member(load))
                self.first = self.members[0].session
                _check_alike(self.first, self.members[-1].session)
                self.members[-1].session.start_batching(self.first.batcher)
            # After the loads, so that it runs before the exit handler that ends their workers.
            atexit.register(self._at_exit)
            forks.watch(self)
            for member in self.members:
                thread = threading.Thread(
                    target=self._work, args=(member,), name="inference-engine-pool", daemon=True
                )
                try:
                    thread.start()
                except RuntimeError as error:
                    raise InferenceError(
                        f"The pool cannot start a thread for each of {self._size} members.",
                        advice="Make a smaller pool, or raise the limit on threads or memory.",
                        transient=True,
                    ) from error
                self._threads.append(thread)
        except BaseException:
            self.close(cancel=True)
            atexit.unregister(self._at_exit)
            for member in self.members:
                member.session.close()
            raise

    @property
    def stats(self) -> Stats:
        return total(each for m in self.members for each in (m.past, m.session.stats))

    def check_open(self) -> None:
        if self._refusal is not None:
            raise InferenceError(self._refusal)

    def submit(self, work: Work, item: Any) -> Future[Any]:
        """`work(session, item)`, on whichever member is free."""
        self.check_open()
        self._jobs.append(job := Job(work, item))
        if self._bell.qsize() < self._size:
            self._bell.put(None)
        if self._refusal is not None:
            with contextlib.suppress(ValueError):  # A member took it before it saw the pool close.
                self._jobs.remove(job)
                self.check_open()
        return job.future

    def map(
        self,
        work: Work,
        items: Iterator[Any],
        return_exceptions: bool = False,
        *,
        may_pause: bool = False,
    ) -> Generator[Any, None, None]:
        """`work(session, item)` for each item in order, with a bounded number read ahead.

        Items that `may_pause` are read on a thread, so that no result waits for the next of them.
        """
        sizes = sum(spec.nbytes for spec in self.first.inputs + self.first.outputs)
        fewest = _FEWEST_AHEAD * max(member.most_jobs for member in self.members)
        room = self._size * max(fewest, min(_MOST_AHEAD, _BYTES_AHEAD // (sizes or 1)))
        futures = (self.submit(work, item) for item in items)
        ahead = read_ahead_on_thread(futures, room) if may_pause else read_ahead(futures, room)
        with contextlib.closing(ahead):
            for future in ahead:
                if not future.done():
                    self._let_results_gather()
                try:
                    error = future.exception()
                except CancelledError:
                    error = InferenceError(self._refusal)
                if error is not None and not return_exceptions:
                    raise error
                yield future.result() if error is None else error

    def _let_results_gather(self) -> None:
        """Waking for each result of a small model would take a sixth of the members' time."""
        with contextlib.suppress(IndexError, CancelledError, TimeoutError):
            self._jobs[len(self._jobs) // 2].future.exception(timeout=_GATHERING)

    def dismiss(self) -> None:
        """Take no more jobs; the members leave when none is left. It does not wait."""
        self._refusal = self._refusal or _CLOSED
        for member in self.members:
            self._bell.put(None)
            member.alarm.put(None)

    def close(self, *, cancel: bool) -> None:
        self.dismiss()
        if not cancel:
            try:
                return self._join(None)
            except BaseException:
                self.close(cancel=True)
                raise
        self._cancelled = True
        self._drop_jobs()
        for member in self.members:
            if member.session.worker_pids or member.session.route.isolation == "process":
                _close(member.session)
        self._join(time.monotonic() + _PATIENCE)
        for member in self.members:
            for job in list(member.jobs):
                job.finish(InferenceError(self._refusal))
        return None

    def _at_exit(self) -> None:
        self.close(cancel=True)

    def _join(self, deadline: float | None) -> None:
        # A future's callback runs on a member's thread, and two of them could wait for each other.
        if threading.current_thread() not in self._threads:
            for member, thread in zip(self.members, self._threads, strict=False):
                # One that is trying to come back has no job, and frees itself once it has loaded.
                if deadline is not None:
                    thread.join(max(deadline - time.monotonic(), 0))
                else:
                    thread.join(_RETIRED_PATIENCE if member.retired else None)

    def _drop_jobs(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._jobs.popleft().drop(InferenceError(self._refusal))

    def _work(self, member: Member) -> None:
        counted = True
        try:
            while not self._cancelled:
                closing = self._refusal  # Read first: no job can come after it is set.
                self._take(member)
                if not member.jobs:
                    if closing:
                        break
                    self._bell.get()
                    continue
                if not self._serve(member) and not self._revive(member) and self._retire(member):
                    counted = False  # Among those that work.
                    if not self._regain(member):
                        break
                    counted = True
        finally:
            _close(member.session)
            member.load = _no_longer  # It holds the model.
            with self._leaving:
                self._working -= 1 if counted else 0
                last = counted and not self._working
            if last:
                self.dismiss()
                self._drop_jobs()
                if not self._cancelled or not any(other.jobs for other in self.members):
                    atexit.unregister(self._at_exit)

    def _take(self, member: Member) -> None:
        """Give it the next job that is still wanted, or for a batch its share of those waiting."""
        if (most := member.most_jobs) > 1:
            idle = sum(not (each.jobs or each.retired) for each in self.members)
            most = max(1, min(most, math.ceil(len(self._jobs) / idle)))
        with contextlib.suppress(IndexError):
            while len(member.jobs) < most:
                if (job := self._jobs.popleft()).start():
                    member.jobs.append(job)

    def _serve(self, member: Member) -> bool:
        """Finish its jobs, or give some back and return False if this member has lost its route."""
        if member.health.given_up and not self._revive(member):
            member.past = total([member.past, Stats(errors=len(member.jobs))])
            reason = f"No member of the pool is left: {member.health.failures[-1]}"
            while member.jobs:
                member.jobs.pop(0).finish(BackendUnavailableError(reason))
            return True
        for job in list(member.jobs):
            self._advance(member, job)
        while member.jobs:
            first, *others = member.jobs
            # A run that was joined may be what lost the route.
            others = [job for job in others if not (job.is_returned or first.is_returned)]
            jobs = [first, *member.session.companions(first, others)]
            results = member.session.run_together(jobs) if len(jobs) > 1 else []
            for job, outputs in itertools.zip_longest(jobs, results):
                self._advance(member, job, outputs)
        return not member.health.given_up

    def _advance(self, member: Member, job: Job, outputs: list[Array] | None = None) -> None:
        """The member keeps the job only if that now waits for a run."""
        session = member.session
        if member.health.given_up:  # It has given the job back.
            return
        try:
            job.advance(session, outputs)
        except Exception as error:
            outcome = InferenceError(self._refusal) if self._cancelled else error
            # With a limit, in case a plugin raises such an error for one input after all.
            if is_members_fault(outcome) and job.refusals < self._size:
                job.refusals += 1
                member.past = total([member.past, Stats(errors=-1)])
                member.health.failed(InferenceError(str(outcome)))
                self._give_back(member)
                return
            job.finish(outcome)
        except BaseException as error:  # A plugin's sys.exit() would leave the job unanswered.
            job.finish(InferenceError(f"{session.route.runtime} failed: {error!r}"))
        if job.steps is None:
            member.jobs.remove(job)

    def _give_back(self, member: Member) -> None:
        while member.jobs:
            job = member.jobs.pop()
            job.is_returned, job.steps = True, None
            self._jobs.appendleft(job)
            self._bell.put(None)

    def _revive(self, member: Member) -> bool:
        """Load again. A route is given up after several crashes, but bad inputs cause those too."""
        _close(member.session)
        if self._cancelled:
            return False
        try:
            session, batcher = member.load(), member.session.batcher
            member.past, member.session = total([member.past, member.session.stats]), session
            _check_alike(self.first, session)
            session.start_batching(batcher)
            if (member.retired or self._working > 1) and not self._cancelled:
                session.try_out()
        except BaseException as error:
            _close(member.session)
            reason = str(error) or repr(error)
            member.health.failed(InferenceError(reason, transient=is_shortage(error)))
            return False
        member.health.succeeded()
        return True

    def _regain(self, member: Member) -> bool:
        """Try a retired member after each `retry after`, until it is back or the pool closes."""
        health = member.health
        while health.retry_at < math.inf and self._refusal is None:
            due = health.retry_at
            if health.failures[-1].transient:  # The machine may soon have room again.
                due = min(due, health.back_off_until)
            with contextlib.suppress(Empty):
                member.alarm.get(timeout=min(max(due - time.monotonic(), 0), threading.TIMEOUT_MAX))
            if self._refusal is None and self._revive(member):
                with self._leaving:
                    self._working += 1
                    member.retired = False
                member.session.report("return", "It serves the pool again.")
                return True
        return False

    def _retire(self, member: Member) -> bool:
        """Leave the work to the others. The last member stays, and tries again for each job."""
        with self._leaving:
            if self._working == 1 or self._cancelled:
                return False
            self._working -= 1
            member.retired = True
        member.session.report(
            "give-up",
            f"The pool goes on without {member.session.route}: {member.health.failures[-1]}",
        )
        return True

    def on_fork(self) -> None:
        self._refusal, self._threads = self._refusal or _FORKED, []
        for job in itertools.chain(self._jobs, *(member.jobs for member in self.members)):
            job.orphan(InferenceError(self._refusal))
        self._jobs.clear()
        self._bell = SimpleQueue()


def _close(session: Session) -> None:
    try:
        session.close()
    except InferenceEngineError as error:
        warn(str(error))


def _check_alike(first: Session, other: Session) -> None:
    tensors = [Signature(inputs=each.inputs, outputs=each.outputs) for each in (first, other)]
    if changed_meaning(tensors[0], tensors[1]):
        rows = (
            f"- {each.route}: {_described(each.inputs + each.outputs)}" for each in (first, other)
        )
        raise ModelError(
            "A pool's members must have the same tensors, but those below differ.",
            details=rows,
            advice="Give them the same float_io, or make a pool for each.",
        )


def _described(specs: Sequence[TensorSpec]) -> str:
    return listing(f'"{spec.name}" {with_quantization(spec)}' for spec in specs)


def _no_longer() -> Session:
    raise InferenceError(_CLOSED)
