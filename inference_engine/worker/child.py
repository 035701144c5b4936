"""The worker's side: holds runners, and answers one request at a time. Needs only NumPy."""

from __future__ import annotations

import contextlib
import os
from typing import Any

from inference_engine import errors
from inference_engine.runner import Runner, open_runner
from inference_engine.tensors import Array, Signature
from inference_engine.worker import channel


class _Hosted:
    """A runner, and where its tensors lie in the shared region."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.inputs: list[Array] = []
        self.inputs_end = 0
        self.outputs: list[Array] | None = None


class _Child:
    def __init__(self, mailbox: int, region: int) -> None:
        self._mailbox = mailbox
        self._region = channel.Region(region)
        self._hosted: dict[int, _Hosted] = {}

    def answer(self, request: bytes) -> bytes:
        number, length = channel.HEADER.unpack(request)
        try:
            if length:
                message, blobs = channel.collect(self._mailbox, length)
                if message["do"] != "run":
                    return channel.post(self._mailbox, 0, self._manage(number, message, blobs))
                hosted = self._hosted[number]
                hosted.inputs, hosted.inputs_end = self._region.views(message["layout"])
                hosted.outputs = None
            hosted = self._hosted[number]
            results = hosted.runner.run(hosted.inputs)
            views = hosted.outputs
            if views is not None and len(views) == len(results):
                position = 0
                for view in views:
                    result = results[position]
                    if result.shape != view.shape or result.dtype != view.dtype:
                        break
                    view[...] = result
                    position += 1  # noqa: SIM113
                else:
                    return channel.DONE
            return self._lay_out(hosted, results)
        except Exception as error:
            return channel.post(self._mailbox, 0, _report(error))

    def close(self) -> None:
        for hosted in reversed(self._hosted.values()):
            with contextlib.suppress(Exception):
                hosted.runner.close()

    def _lay_out(self, hosted: _Hosted, results: list[Array]) -> bytes:
        hosted.outputs = None
        layout = channel.layout_of(results)
        views, _ = self._region.views(layout, hosted.inputs_end)
        for view, result in zip(views, results, strict=True):
            view[...] = result
        reply = channel.post(self._mailbox, 0, {"layout": layout})
        hosted.outputs = views
        return reply

    def _manage(self, number: int, message: dict[str, Any], blobs: list[bytes]) -> dict[str, Any]:
        if message["do"] == "open":
            runner = open_runner(channel.decode_spec(message["spec"], blobs))
            self._hosted[number] = _Hosted(runner)
            signature = Signature(
                inputs=tuple(runner.inputs), outputs=tuple(runner.outputs), stateful=runner.stateful
            )
            return {"signature": signature.to_dict(), "info": dict(runner.info)}
        if message["do"] == "reset":
            self._hosted[number].runner.reset()
        else:
            self._hosted.pop(number).runner.close()
        return {}


def _report(error: Exception) -> dict[str, Any]:
    for kind in type(error).__mro__:
        if kind.__module__ == errors.__name__:
            return {"error": kind.__name__, "message": str(error)}
    return {"error": None, "message": f"{type(error).__name__}: {error}"}


def serve(requests: int, replies: int, mailbox: int, region: int) -> None:
    """Answer requests until the supervisor closes its end."""
    for descriptor in (requests, replies, mailbox, region):
        os.set_inheritable(descriptor, False)
    child = _Child(mailbox, region)
    answer, read, write, size = child.answer, os.read, os.write, channel.HEADER.size
    try:
        while request := read(requests, size):
            write(replies, answer(request))
    except SystemExit as exit:  # Leave at once: a runtime's threads could hold up a normal exit.
        if not isinstance(exit.code, int | None):
            os.write(2, f"{exit.code}\n".encode())
        os._exit(exit.code if isinstance(exit.code, int) else int(exit.code is not None))
    child.close()
    os._exit(0)
