"""The transport to a supervised worker."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from inference_engine import errors
from inference_engine._util.contents import sealed_file
from inference_engine._util.log import warn
from inference_engine.errors import InferenceEngineError
from inference_engine.isolation.channel import Caller, Message
from inference_engine.isolation.handoff import Handoff
from inference_engine.isolation.process import NOT_STARTED, Process
from inference_engine.isolation.remote import RemoteRunner, UndeliveredError, is_own_shortage
from inference_engine.runner import RunnerSpec
from inference_engine.tensors import Signature

if TYPE_CHECKING:
    from inference_engine.isolation.supervisor import Worker

#: The `code` of the error that a worker ran out of memory, threads or descriptors.
EXHAUSTED = "exhausted"


class Hosting(NamedTuple):
    """A runner that one of our own import strings makes of some bytes."""

    name: str
    factory: str
    argument: bytes


class WorkerRunner(RemoteRunner[Process]):
    """The runner of this `number` in a worker. The worker ends with its `owner`."""

    _handoff: Handoff

    def __init__(
        self, worker: Worker, number: int, what: RunnerSpec | Hosting, owner: bool
    ) -> None:
        name = what.name if isinstance(what, Hosting) else what.model.name
        super().__init__(name, f"its {worker.label} worker", worker.health, judges_health=owner)
        self.worker, self._number, self._what, self._owner = worker, number, what, owner
        reply = self._load()
        signature = Signature.from_dict(reply["signature"])
        self.inputs, self.outputs = signature.inputs, signature.outputs
        self.stateful, self.info = signature.stateful, reply["info"]
        if notes := reply["notes"]:
            warn(f"{name}: {' '.join(notes)}")
            self.info = {**self.info, "notes": [*self.info.get("notes", ()), *notes]}

    def ready(self) -> None:
        if (process := self._live_link()) and process.ended():
            self.worker.discard_dead()
        super().ready()

    def interrupt(self) -> None:
        self.worker.interrupt()

    def close(self) -> None:
        if self._owner:
            self.worker.close()
            self._unlink()
        else:
            self.unload()

    def unload(self) -> None:
        """Close the runner in its worker, which stays."""
        if process := self._live_link():
            with contextlib.suppress(InferenceEngineError):
                self._manage(process, {"do": "close"}, "closing")
        self._unlink()

    @property
    def pids(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.worker.pids

    def _exchange(
        self, link: Process, request: Message | None, deadline: float | None
    ) -> Message | None:
        worker, handoff = self.worker, self._handoff
        seconds = worker.timeout + worker.grace
        if deadline is not None:
            seconds = max(deadline + worker.grace - time.monotonic(), 0.0)
        if request is not None and request["do"] != "run":
            return link.exchange(self._number, request, worker.load_timeout)
        if handoff.plain_calls_left:
            handoff.plain_calls_left -= 1
            return link.exchange(self._number, request, seconds)
        return handoff.exchange(self._number, request, seconds)

    def _load_again(self) -> Process:
        self.worker.back_off()
        try:
            self._load()
        except (errors.BackendCrashError, errors.InferenceTimeoutError):
            raise  # Counted already.
        except InferenceEngineError as error:
            # A shortage that keeps any process from starting says nothing about the route.
            if error.code != EXHAUSTED and not (error.transient and error.code == NOT_STARTED):
                self._health.failed(error)
            raise
        assert self._link is not None
        return self._link

    def _load(self) -> Message:
        worker, doing = self.worker, f"loading {self._name}"
        earlier, process = worker.process, worker.ready()
        try:
            with self._opening() as (message, descriptors):
                message |= {"limits": worker.limits._asdict(), "descriptors": len(descriptors)}
                reply = process.exchange(self._number, message, worker.load_timeout, descriptors)
            process.busy = False
        except BaseException as cause:
            if isinstance(cause, TypeError) or (is_own_shortage(cause) and not process.busy):
                words = str(cause) or "memory ran out"
                reason = f"{self._name} cannot be sent: {words}"
                raise errors.ModelError(reason, code=NOT_STARTED) from None
            if not isinstance(cause, UndeliveredError) or process is not earlier:
                worker.fail(process, cause, doing, "load timeout")
            worker.discard_dead()
            return self._load()
        assert reply is not None
        if "error" in reply:
            raise worker.error_in(process, reply, doing)
        self._handoff = Handoff(process, self._owner and worker.may_hand_off)
        self._attach(process, Caller(process.region))
        return reply

    @contextlib.contextmanager
    def _opening(self) -> Iterator[tuple[Message, list[int]]]:
        """The request that loads it, and its open files. A model is never copied."""
        what = self._what
        if isinstance(what, Hosting):
            with sealed_file([what.argument]) as argument:
                yield {"do": "host", "factory": what.factory}, [argument]
            return
        paths = [key for key, value in what.options.items() if isinstance(value, os.PathLike)]
        message: Message = {"do": "open", "runner": what.runner, "device": what.device}
        message |= {"options": dict(what.options), "paths": paths}
        with what.model.shared() as (model, descriptors):
            yield message | {"model": model}, descriptors

    def _drop_dead_link(self, link: Process) -> None:
        self.worker.discard_dead()

    def _fail(self, link: Process, cause: BaseException, doing: str, limit: str) -> NoReturn:
        self.worker.fail(link, cause, doing, limit)

    def _error_in(self, link: Process, reply: Message, doing: str) -> InferenceEngineError:
        return self.worker.error_in(link, reply, doing)
