"""The Runner that stands in, in the app, for one that a worker holds."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from inference_engine import errors
from inference_engine._util.log import warn
from inference_engine.errors import InferenceEngineError, InferenceError
from inference_engine.runner import Runner, RunnerSpec, deliver
from inference_engine.tensors import Array, Signature
from inference_engine.worker import channel
from inference_engine.worker.handoff import Handoff
from inference_engine.worker.process import NOT_STARTED, DiedIdleError, Process, is_own_shortage

if TYPE_CHECKING:
    from inference_engine.worker.supervisor import Worker

#: The `code` of the error that a worker ran out of memory, threads or descriptors.
EXHAUSTED = "exhausted"


class Opening(NamedTuple):
    """The request that loads a runner. `name` is what a message calls its model."""

    name: str
    message: dict[str, Any]
    blobs: Sequence[bytes] = ()
    spec: RunnerSpec | None = None


class WorkerRunner(Runner):
    """A runner in a worker. After a crash it loads again, from the same bytes, at the next call."""

    isolated = _takes_any_layout = True
    _handoff: Handoff

    def __init__(self, worker: Worker, number: int, opening: Opening, owner: bool) -> None:
        self.worker = worker
        self._number, self._opening, self._owner = number, opening, owner
        self._again = channel.HEADER.pack(number, 0)
        self._limit = worker.timeout + worker.grace
        self._recovery = worker.recovery
        self._entry: str | None = None
        self._repeating = False
        self._detach()
        reply = self._load()
        signature = Signature.from_dict(reply["signature"])
        self.inputs, self.outputs = signature.inputs, signature.outputs
        self.stateful, self.info = signature.stateful, reply["info"]
        if notes := reply["notes"]:
            warn(f"{opening.name}: {' '.join(notes)}")
            self.info = {**self.info, "notes": [*self.info.get("notes", ()), *notes]}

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
        request = None
        try:
            process.busy = worker.calling = True
            # One input of the last call's shape is spelled out: loops show in so short a call.
            if inputs and inputs[0].shape == self._only_shape:
                self._inputs[0][...] = inputs[0]
                request = self._again
            else:
                request = self._put(process, inputs)
            if (handoff := self._handoff).plain:
                handoff.plain -= 1
                reply = process.exchange(request, seconds)
            else:
                reply = handoff.exchange(request, seconds, request is self._again)
            error = None if reply == channel.DONE else self._take_news(process, reply)
            process.busy = self._fresh = False
        except BaseException as cause:
            if request is None and is_own_shortage(cause):  # Nothing was sent: the worker is sound.
                self._forget_inputs()
                process.busy = False
                raise worker.short(cause, f"running {self._opening.name}") from None
            self._detach()
            if isinstance(cause, DiedIdleError) and not self._repeating:
                worker.calling = False
                return self._repeat(inputs, out, deadline, limit)
            self._fresh = False
            worker.fail(process, cause, f"running {self._opening.name}", limit)
        finally:
            worker.calling = False
        if error is not None:
            raise worker.error_in(process, error, f"running {self._opening.name}")
        if self._recovery.failures and self._owner:
            self._recovery.succeeded()
        if out is not None:
            return deliver(self._outputs, out)
        views = self._outputs
        return [views[0].copy()] if len(views) == 1 else [view.copy() for view in views]

    def _repeat(
        self, inputs: Sequence[Array], out: Sequence[Array] | None, end: float | None, limit: str
    ) -> list[Array]:
        """Make a call that never reached its worker on a new one, and only once."""
        start = time.monotonic()
        self.worker.bury()
        self._loaded()
        try:
            self._repeating = True
            return self.run(inputs, out, end and end + time.monotonic() - start, limit)
        finally:
            self._repeating = False

    def run_entry(self, name: str, inputs: Sequence[Array]) -> list[Array]:
        try:
            self._entry = name
            self._forget_inputs()
            return self.run(inputs)
        finally:
            self._entry = None

    def run_until(
        self,
        deadline: float,
        inputs: Sequence[Array],
        out: Sequence[Array] | None = None,
        limit: str = "timeout",
    ) -> list[Array]:
        return self.run(inputs, out, deadline, limit)

    def ready(self) -> None:
        if self._process is not None and self._attached() and self._process.ended():
            self.worker.bury()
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
            self.worker.back_off()
            try:
                self._load()
            except (errors.BackendCrashError, errors.InferenceTimeoutError):
                raise  # Counted already.
            except InferenceEngineError as error:
                # A shortage that keeps any process from starting says nothing about the route.
                if error.code != EXHAUSTED and not (error.transient and error.code == NOT_STARTED):
                    self._recovery.failed(error)
                raise
        assert self._process is not None
        return self._process

    def reset(self) -> None:
        if self._attached() and self.stateful:
            self._ask({"do": "reset"}, "resetting")
        self._fresh = True

    def interrupt(self) -> None:
        self.worker.interrupt()

    def close(self) -> None:
        if self._owner:
            self.worker.close()
            self._detach()
        else:
            self.unload()

    def unload(self) -> None:
        """Close the runner in its worker, which stays."""
        if self._attached():
            with contextlib.suppress(InferenceEngineError):
                self._ask({"do": "close"}, "closing")
        self._detach()

    @property
    def pids(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.worker.pids

    @property
    def reporter(self) -> Callable[[str, str], object] | None:
        """The worker's own, so that a fault is reported once however many runners it holds."""
        return self._recovery.reporter

    @reporter.setter
    def reporter(self, reporter: Callable[[str, str], object] | None) -> None:
        self._recovery.reporter = reporter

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
        reply: dict[str, Any] = self._ask(self._opening.message, "loading")
        #: Fresh means that it has no state to lose.
        self._process, self._fresh = self.worker.process, True
        if self._process is not None:
            self._handoff = Handoff(self._process, self._owner and self.worker.hands_off)
        return reply

    def _ask(self, message: dict[str, Any], doing: str) -> Any:
        worker, doing = self.worker, f"{doing} {self._opening.name}"
        earlier = worker.process
        process = worker.ready() if message["do"] != "close" else earlier
        assert process is not None
        try:
            request = self._post(process, message)
        except (TypeError, OSError, MemoryError) as error:
            cause = str(error) or "memory ran out"
            raise errors.ModelError(
                f"{self._opening.name} cannot be sent: {cause}", code=NOT_STARTED
            ) from None
        try:
            reply = worker.read_reply(process, process.exchange(request, worker.load_timeout))
            process.busy = False
        except BaseException as failure:
            self._detach()
            if isinstance(failure, DiedIdleError) and process is earlier:
                worker.bury()  # That resets and closes as well as any request could.
                return self._load() if message is self._opening.message else None
            worker.fail(process, failure, doing, "load timeout")
        if "error" in reply:
            raise worker.error_in(process, reply, doing)
        return reply

    def _post(self, process: Process, message: dict[str, Any]) -> bytes:
        _, opening, blobs, spec = self._opening
        if message is not opening:
            return channel.post(process.mailbox, self._number, message)
        if spec is None:
            return channel.post(process.mailbox, self._number, message, blobs)
        with channel.encoded_spec(spec) as (fields, descriptors):
            request = channel.post(process.mailbox, self._number, {**message, "spec": fields})
            process.busy = True
            channel.send_descriptors(process.hatch, descriptors)
        return request

    def _put(self, process: Process, inputs: Sequence[Array]) -> bytes:
        """Copy the inputs into the region, and return the request that runs them."""
        request, shapes = self._again, [array.shape for array in inputs]
        if shapes != self._shapes:
            self._forget_inputs()
            inputs, strings = channel.pack_strings(inputs)
            layout = channel.layout_of(inputs)
            self._inputs, self._inputs_end = process.region.views(layout, channel.TENSORS)
            if not strings and self._entry is None:
                self._shapes, self._only_shape = shapes, shapes[0] if len(shapes) == 1 else None
            message = {"do": "run", "layout": layout, "strings": strings, "entry": self._entry}
            request = channel.post(process.mailbox, self._number, message)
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
        self._outputs = channel.unpack_strings(self._outputs, message["strings"])
        return None
