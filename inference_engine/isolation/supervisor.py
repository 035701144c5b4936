"""A supervised worker: a process that holds runners, and is replaced when it fails."""

from __future__ import annotations

import itertools
import math
import signal
import time
import weakref
from collections.abc import Iterable
from typing import Any, NoReturn, Self

from inference_engine.errors import (
    BackendCrashError,
    InferenceEngineError,
    InferenceError,
    InferenceTimeoutError,
    InputError,
)
from inference_engine.isolation import channel
from inference_engine.isolation.health import Health
from inference_engine.isolation.launch import Launch
from inference_engine.isolation.limits import Limits
from inference_engine.isolation.process import DiedError, LateError, Process
from inference_engine.isolation.proxy import EXHAUSTED, Hosting, WorkerRunner
from inference_engine.isolation.remote import UndeliveredError, is_own_shortage
from inference_engine.runner import RunnerSpec

#: How long a call that has already timed out waits for its killed worker to be gone.
_PATIENCE_WHEN_LATE = 0.03
#: How often a pause before a restart looks whether the worker has been closed.
_POLL_INTERVAL = 0.02


class Worker:
    """Holds runners in a process of its own, and replaces that process when it dies or hangs.

    One thread at a time may use a worker and its runners, apart from `interrupt`. `packages` are
    import strings whose packages another `python` must be able to see. After `give_up_after`
    failures in a row no new process is started for `retry_after` seconds; None means never, for
    both. `model` names the process in `ps`, where the first runner's own model should not.
    """

    process: Process | None = None

    def __init__(
        self,
        label: str,
        *,
        python: str | None = None,
        packages: Iterable[str] = (),
        timeout: float | None = None,
        load_timeout: float | None = None,
        grace: float = 0.0,
        give_up_after: int | None = None,
        retry_after: float | None = None,
        limits: Limits | None = None,
        environment: Iterable[tuple[str, str]] = (),
        model: str | None = None,
    ) -> None:
        self.label = label
        self.timeout = timeout or math.inf
        self.load_timeout = load_timeout or math.inf
        self.grace = grace
        #: A good run of an `owner` clears its failures. Other runners' user calls `succeeded`.
        self.health = Health(label, give_up_after, retry_after)
        self._python, self._packages = python, tuple(packages)
        self.limits, self._environment = limits or Limits(), dict(environment)
        self._model = model
        #: Whether calls may run on the caller's core. `cpus` has chosen the cores already.
        self.may_hand_off = not self.limits.cpus
        #: How the last process ended, until another has started.
        self._ending: str | None = None
        self._numbers = itertools.count()
        self._closed = False
        #: The process ends when this is collected, or else this worker.
        self._process_owner: object = None

    def open(self, spec: RunnerSpec, *, owner: bool = False) -> WorkerRunner:
        """Load a runner in the worker. The worker ends with an `owner`, opened or not."""
        return self._open(spec, owner)

    def host(self, name: str, factory: str, argument: bytes) -> WorkerRunner:
        """Call one of our own import strings in the worker, for a Runner that then owns it."""
        return self._open(Hosting(name, factory, argument), True)

    def _open(self, what: RunnerSpec | Hosting, owner: bool) -> WorkerRunner:
        self._model = self._model or (what.name if isinstance(what, Hosting) else what.model.name)
        try:
            return self._runner(what, owner)
        except BaseException:
            if owner:
                self.close()
            raise

    def _runner(self, what: RunnerSpec | Hosting, owner: bool) -> WorkerRunner:
        return WorkerRunner(self, next(self._numbers), what, owner)

    def interrupt(self) -> None:
        """End whatever is running, for good. Any thread may call this."""
        self._closed = True
        if process := self.process:
            process.kill()

    def close(self) -> None:
        self._closed = True
        self.discard()

    @property
    def pids(self) -> tuple[int, ...]:
        return (process.pid,) if (process := self.process) else ()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def back_off(self) -> None:
        """Wait until a restart is due."""
        due = 0.0 if self.health.given_up else self.health.back_off_until
        while not self._closed and (seconds := due - time.monotonic()) > 0:
            time.sleep(min(seconds, _POLL_INTERVAL))

    def ready(self) -> Process:
        """A process that is free to take a request: the present one, or a new one."""
        if self.process is not None and self.process.busy:
            self._ending = "A call was interrupted."
            self.discard()
        self.health.check()
        if self.process is None and not self._closed:
            self.process = self._start()
        if self._closed or self.process is None:
            raise InferenceError(f"The {self.label} worker is closed.")
        if (ending := self._ending) is not None:
            self._ending = None
            self.health.report("restart", ending)
        return self.process

    def _start(self) -> Process:
        title = (self.label, self._model or "")
        process = Process(Launch(title, self._python, self._packages, self._environment))
        process.finalizer = weakref.finalize(self._process_owner or self, process.stop)
        return process

    def discard(self, **patience: float) -> str:
        """End the present process, if there is one, and say how it ended."""
        process, self.process = self.process, None
        if process is None:
            return ""
        try:
            return process.stop(**patience)
        finally:
            process.finalizer.detach()

    def discard_dead(self) -> None:
        """Deal with a process that died between calls. No call failed, so it is not counted."""
        self._report_ending("crash", f"The {self.label} worker {self.discard()} while idle.")

    def fail(self, process: Process, cause: BaseException, doing: str, key: str) -> NoReturn:
        """Deal with an exchange that brought no reply. `key` is the limit that it was under."""
        error: InferenceError
        if isinstance(cause, LateError):
            # Some runtimes wait for ever for a thread that had no room to start.
            short = self.limits.pressing(process.pid)
            self.discard(patience=_PATIENCE_WHEN_LATE)
            limit = self.timeout if key == "timeout" else self.load_timeout
            error = InferenceTimeoutError(
                f"{self.label} was still {doing} at its {key} of {limit:g} s, so its worker was "
                "killed.",
                advice=self.limits.advice() if short else f"If it needs longer, raise `{key}`.",
                printed=process.printed(this_call=True),
                limit=key,
            )
        elif isinstance(cause, DiedError | UndeliveredError):
            error = BackendCrashError(
                f"The {self.label} worker {self.discard()} while {doing}.",
                advice=self.limits.advice() if process.signal != signal.SIGKILL else "",
                printed=process.printed(this_call=False),
                signal=process.signal,
                # SIGKILL comes from outside, as it does when memory is short.
                transient=process.signal == signal.SIGKILL,
            )
        elif is_own_shortage(cause):
            words = getattr(cause, "strerror", None) or "Out of memory"
            error = InferenceError(
                f"The app could not share tensors with its {self.label} worker for {doing}: "
                f"{words}.",
                transient=True,
            )
            self._ending = error.reason
            self.discard()
            raise error from None
        else:  # Ctrl-C, or an exception from a signal handler.
            self._ending = "A call was interrupted."
            self.discard()
            raise cause
        raise self._counted(error) from None

    def error_in(self, process: Process, reply: dict[str, Any], doing: str) -> InferenceEngineError:
        """The error that a reply reports. A process that has run out of something is ended."""
        error = channel.decode_error(reply, self.label, process.printed(this_call=True))
        if not (lacking := reply["short of"]):
            return error
        self.discard()
        kind = BackendCrashError if isinstance(error, InferenceError | InputError) else type(error)
        return self._counted(
            kind(
                f"The {self.label} worker ran out of {lacking} while {doing}, so it was ended "
                f"({reply['reason'].rstrip('.: ')}).",
                advice=self.limits.advice(),
                printed=error.printed,
                code=EXHAUSTED,
                transient=True,
            )
        )

    def _counted(self, error: InferenceEngineError) -> InferenceEngineError:
        self._report_ending("timeout" if error.limit else "crash", error.reason)
        if not self._closed:
            self.health.failed(error)
        return error

    def _report_ending(self, event: str, cause: str) -> None:
        self._ending = cause
        if not self._closed:  # `interrupt` ends a process on purpose.
            self.health.report(event, cause)
