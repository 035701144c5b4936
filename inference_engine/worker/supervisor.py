"""A supervised worker, and the Runner that stands in for each runner it holds."""

from __future__ import annotations

import contextlib
import itertools
import math
import signal
import time
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, NoReturn, Self

from inference_engine import errors
from inference_engine.errors import (
    BackendCrashError,
    InferenceEngineError,
    InferenceError,
    InferenceTimeoutError,
    RouteGivenUpError,
)
from inference_engine.runner import Runner, RunnerSpec, deliver
from inference_engine.tensors import Array, Signature
from inference_engine.worker import channel
from inference_engine.worker.process import DiedError, LateError, Process

#: How long a call that has already timed out waits for its killed worker to be gone.
_PATIENCE_WHEN_LATE = 0.03


class _Opening(NamedTuple):
    """The request that loads a runner. `name` is what a message calls its model."""

    name: str
    message: dict[str, Any]
    blobs: Sequence[bytes]


class Worker:
    """Holds runners in a process of its own, and replaces that process when it dies or hangs.

    One thread at a time may use a worker and its runners, apart from `interrupt`. `packages` are
    import strings whose packages another `python` must be able to see. After `give_up_after`
    failures in a row no new process is started; None never gives up.
    """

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
    ) -> None:
        self.label = label
        self.timeout = timeout or math.inf
        self.load_timeout = load_timeout or math.inf
        self.grace = grace
        self.process: Process | None = None
        self.failures: list[str] = []
        self.calling = False
        self._python, self._packages = python, tuple(packages)
        self._give_up_after = give_up_after or math.inf
        self._numbers = itertools.count()
        self._closed = False

    def open(self, spec: RunnerSpec, *, owner: bool = False) -> WorkerRunner:
        """Load a runner in the worker. The worker ends with an `owner`, opened or not."""
        fields, blobs = channel.encode_spec(spec)
        return self._open(_Opening(spec.model.name, {"do": "open", "spec": fields}, blobs), owner)

    def host(self, name: str, factory: str, argument: bytes) -> WorkerRunner:
        """Call one of our own import strings in the worker, for a Runner that then owns it."""
        return self._open(_Opening(name, {"do": "host", "factory": factory}, [argument]), True)

    def _open(self, opening: _Opening, owner: bool) -> WorkerRunner:
        try:
            return WorkerRunner(self, next(self._numbers), opening, owner)
        except BaseException:
            if owner:
                self.close()
            raise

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

    def ready(self) -> Process:
        """A process that is free to take a request: the present one, or a new one."""
        if self.process is not None and self.process.busy:
            self.discard()
        if len(self.failures) >= self._give_up_after:
            history = (f"  {n}. {text.splitlines()[0]}" for n, text in enumerate(self.failures, 1))
            raise RouteGivenUpError(
                f"{self.label} was given up after {len(self.failures)} failures in a row. Load the "
                "model again to retry it, or declare a fallback.\n" + "\n".join(history)
            )
        if self.process is None and not self._closed:
            process = Process(self._python, self._packages)
            self._finalizer = weakref.finalize(self, process.stop)
            self.process = process
        if self._closed or self.process is None:
            raise InferenceError(f"The {self.label} worker is closed.")
        return self.process

    def discard(self, **patience: float) -> str:
        """End the present process, if there is one, and say how it ended."""
        process, self.process = self.process, None
        if process is None:
            return ""
        try:
            return process.stop(**patience)
        finally:
            self._finalizer.detach()

    def fail(self, process: Process, cause: BaseException, doing: str, key: str) -> NoReturn:
        """Deal with an exchange that brought no reply. `key` is the limit that it was under."""
        error: InferenceError
        if isinstance(cause, LateError):
            self.discard(patience=_PATIENCE_WHEN_LATE)
            limit = self.timeout if key == "timeout" else self.load_timeout
            error = InferenceTimeoutError(
                f"{self.label} was still {doing} at its {key} of {limit:g} s, so its worker was "
                "killed.",
                advice=f"If it needs longer, raise `{key}`.",
                printed=process.printed(this_call=True),
                limit=key,
            )
        elif isinstance(cause, DiedError):
            error = BackendCrashError(
                f"The {self.label} worker {self.discard()} while {doing}.",
                printed=process.printed(this_call=False),
                signal=process.signal,
                # SIGKILL comes from outside, as it does when memory is short.
                transient=process.signal == signal.SIGKILL,
            )
        else:  # Ctrl-C, or an exception from a signal handler.
            self.discard()
            raise cause
        self.failures = [*self.failures[-1023:], str(error)]
        raise error from None

    def read_reply(self, process: Process, reply: bytes) -> dict[str, Any]:
        """The message that a reply announces."""
        return channel.collect(process.mailbox, channel.HEADER.unpack(reply)[1])[0]

    def error_in(self, process: Process, message: dict[str, Any]) -> InferenceEngineError:
        return channel.decode_error(message, self.label, process.printed(this_call=True))


class WorkerRunner(Runner):
    """A runner in a worker. After a crash it loads again, from the same bytes, at the next call."""

    isolated = True

    def __init__(self, worker: Worker, number: int, opening: _Opening, owner: bool) -> None:
        self.worker = worker
        self._number, self._opening, self._owner = number, opening, owner
        self._again = channel.HEADER.pack(number, 0)
        self._limit = worker.timeout + worker.grace
        self._detach()
        reply = self._load()
        signature = Signature.from_dict(reply["signature"])
        self.inputs, self.outputs = signature.inputs, signature.outputs
        self.stateful, self.info = signature.stateful, reply["info"]

    def run(
        self,
        inputs: Sequence[Array],
        out: Sequence[Array] | None = None,
        deadline: float | None = None,
        limit: str = "timeout",
    ) -> list[Array]:
        worker, process = self.worker, self._process
        if process is None or process is not worker.process or process.busy:
            process = self._loaded()
        seconds = self._limit
        if deadline is not None:
            seconds = max(deadline + worker.grace - time.monotonic(), 0.0)
        try:
            process.busy = worker.calling = True
            # One input of the last call's shape is spelled out: loops show in so short a call.
            if inputs and inputs[0].shape == self._only_shape:
                self._inputs[0][...] = inputs[0]
                reply = process.exchange(self._again, seconds)
            else:
                reply = process.exchange(self._put(process, inputs), seconds)
            error = None if reply == channel.DONE else self._take_news(process, reply)
            process.busy = False
        except BaseException as cause:
            self._detach()
            worker.fail(process, cause, f"running {self._opening.name}", limit)
        finally:
            worker.calling = False
        if error is not None:
            raise worker.error_in(process, error)
        if worker.failures:
            worker.failures = []
        if out is not None:
            return deliver(self._outputs, out)
        views = self._outputs
        return [views[0].copy()] if len(views) == 1 else [view.copy() for view in views]

    def run_until(
        self,
        deadline: float,
        inputs: Sequence[Array],
        out: Sequence[Array] | None = None,
        limit: str = "timeout",
    ) -> list[Array]:
        return self.run(inputs, out, deadline, limit)

    def ready(self) -> None:
        self._loaded()

    def _loaded(self) -> Process:
        """Load again if the worker was replaced. That comes under `load timeout`, not `timeout`."""
        if self.worker.calling:
            raise InferenceError("A signal handler cannot use the session that it interrupted.")
        if not self._attached():
            self._detach()
            if self.stateful and not self._fresh:
                raise InferenceError(
                    f"{self._opening.name} lost its state when its {self.worker.label} worker "
                    "ended. Call reset(), and start the sequence again."
                )
            try:
                self._load()
            except (errors.ModelError, errors.BackendUnavailableError) as error:
                self.worker.failures.append(str(error))
                raise
        assert self._process is not None
        return self._process

    def reset(self) -> None:
        if not self._attached():
            self._fresh = True
        elif self.stateful:
            self._ask({"do": "reset"}, "resetting")

    def interrupt(self) -> None:
        self.worker.interrupt()

    def close(self) -> None:
        if self._owner:
            self.worker.close()
        elif self._attached():
            with contextlib.suppress(InferenceEngineError):
                self._ask({"do": "close"}, "closing")
        self._detach()

    @property
    def pids(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.worker.pids

    def _attached(self) -> bool:
        process = self._process
        return process is not None and process is self.worker.process and not process.busy

    def _detach(self) -> None:
        self._process: Process | None = None
        self._outputs: list[Array] = []
        self._forget_inputs()

    def _forget_inputs(self) -> None:
        self._inputs: list[Array] = []
        self._shapes: list[tuple[int, ...]] | None = None
        self._only_shape: tuple[int, ...] | None = None

    def _load(self) -> dict[str, Any]:
        reply: dict[str, Any] = self._ask(self._opening.message, "loading", self._opening.blobs)
        self._process, self._fresh = self.worker.process, False
        return reply

    def _ask(self, message: dict[str, Any], doing: str, blobs: Sequence[bytes] = ()) -> Any:
        worker = self.worker
        process = worker.ready()
        try:
            request = channel.post(process.mailbox, self._number, message, blobs)
        except (TypeError, OSError) as error:
            raise errors.ModelError(f"{self._opening.name} cannot be sent: {error}") from None
        try:
            reply = worker.read_reply(process, process.exchange(request, worker.load_timeout))
            process.busy = False
        except BaseException as cause:
            self._detach()
            worker.fail(process, cause, f"{doing} {self._opening.name}", "load timeout")
        if "error" in reply:
            raise worker.error_in(process, reply)
        return reply

    def _put(self, process: Process, inputs: Sequence[Array]) -> bytes:
        """Copy the inputs into the region, and return the request that runs them."""
        request, shapes = self._again, [array.shape for array in inputs]
        if shapes != self._shapes:
            layout = channel.layout_of(inputs)
            self._inputs, self._inputs_end = process.region.views(layout)
            self._shapes, self._only_shape = shapes, shapes[0] if len(shapes) == 1 else None
            request = channel.post(process.mailbox, self._number, {"do": "run", "layout": layout})
        # No local holds a view, or a traceback would keep the shared memory mapped.
        for position, array in enumerate(inputs):
            self._inputs[position][...] = array
        return request

    def _take_news(self, process: Process, reply: bytes) -> dict[str, Any] | None:
        """Follow outputs that have moved, or return the report of an error."""
        message = self.worker.read_reply(process, reply)
        if "error" in message:
            self._forget_inputs()  # The child may have failed before it took the layout.
            return message
        self._outputs, _ = process.region.views(message["layout"], self._inputs_end)
        return None
