"""The worker's side: holds runners, and answers one request at a time. Needs only NumPy."""

from __future__ import annotations

import contextlib
import mmap
import os
from typing import Any

from inference_engine.runner import Runner, open_runner
from inference_engine.tensors import Array, Signature
from inference_engine.worker import channel
from inference_engine.worker.limits import Limits


class _Hosted:
    """A runner, and where its tensors lie in the shared region."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.inputs: list[Array] = []
        self.inputs_end = 0
        self.outputs: list[Array] | None = None
        self.only_output: Array | None = None


class _Child:
    def __init__(self, mailbox: int, region: int, hatch: int) -> None:
        self._mailbox, self._hatch = mailbox, hatch
        self._in_hand = memoryview(mmap.mmap(region, 1))
        self._region = channel.Region(region)
        self._limits = Limits()
        #: By the request that means "run again".
        self._hosted: dict[bytes, _Hosted] = {}

    def serve(self, requests: int, replies: int) -> None:
        # The usual call is spelled out here: after a process switch, a frame costs a microsecond.
        read, write, size, done = os.read, os.write, channel.HEADER.size, channel.DONE
        usual, in_hand = self._hosted.get, self._in_hand
        while request := read(requests, size):
            in_hand[0] = 1
            try:
                hosted = usual(request)
                if hosted is None:
                    reply = self._answer(request)
                else:
                    results = hosted.runner.run(hosted.inputs)
                    view = hosted.only_output
                    if (
                        view is not None
                        and len(results) == 1
                        and results[0].shape == view.shape
                        and results[0].dtype == view.dtype
                    ):
                        view[...] = results[0]
                        reply = done
                    else:
                        reply = self._deliver(hosted, results)
                    del results  # Or two runs' outputs would be in memory at once.
            except Exception as error:
                report = {"short of": self._limits.shortage(error)} | channel.encode_error(error)
                reply = channel.post(self._mailbox, 0, report)
            in_hand[0] = 0
            write(replies, reply)

    def close(self) -> None:
        for hosted in reversed(self._hosted.values()):
            with contextlib.suppress(Exception):
                hosted.runner.close()

    def _answer(self, request: bytes) -> bytes:
        number, length = channel.HEADER.unpack(request)
        key = channel.HEADER.pack(number, 0)
        message, blobs = channel.collect(self._mailbox, length)
        if message["do"] != "run":
            return channel.post(self._mailbox, 0, self._manage(key, message, blobs))
        hosted = self._hosted[key]
        hosted.inputs, hosted.inputs_end = self._region.views(message["layout"], channel.TENSORS)
        hosted.outputs = hosted.only_output = None
        inputs = channel.unpack_strings(hosted.inputs, message["strings"])
        if message["entry"] is not None:
            return self._deliver(hosted, hosted.runner.run_entry(message["entry"], inputs))
        return self._deliver(hosted, hosted.runner.run(inputs))

    def _deliver(self, hosted: _Hosted, results: list[Array]) -> bytes:
        if channel.refill(hosted.outputs, results):
            return channel.DONE
        hosted.outputs = hosted.only_output = None
        results, strings = channel.pack_strings(results)
        layout = channel.layout_of(results)
        views, _ = self._region.views(layout, hosted.inputs_end)
        for view, result in zip(views, results, strict=True):
            view[...] = result
        reply = channel.post(self._mailbox, 0, {"layout": layout, "strings": strings})
        if not strings:
            hosted.outputs, hosted.only_output = views, views[0] if len(views) == 1 else None
        return reply

    def _manage(self, key: bytes, message: dict[str, Any], blobs: list[bytes]) -> dict[str, Any]:
        if message["do"] in ("open", "host"):
            # First, so that no failure can leave this model's files in the hatch for the next.
            spec = message.get("spec") and channel.decode_spec(message["spec"], self._hatch)
            self._limits = Limits(**message["limits"])
            notes = self._limits.apply()
            if spec:
                runner = open_runner(spec)
            else:
                import pkgutil

                runner = pkgutil.resolve_name(message["factory"])(*blobs)
            self._hosted[key] = _Hosted(runner)
            signature = Signature(
                inputs=tuple(runner.inputs), outputs=tuple(runner.outputs), stateful=runner.stateful
            )
            return {"signature": signature.to_dict(), "info": dict(runner.info), "notes": notes}
        if message["do"] == "reset":
            self._hosted[key].runner.reset()
        else:
            self._hosted.pop(key).runner.close()
        return {}


def serve(requests: int, replies: int, mailbox: int, region: int, hatch: int) -> None:
    """Answer requests until the supervisor closes its end."""
    child = _Child(mailbox, region, hatch)
    try:
        child.serve(requests, replies)
    except SystemExit as exit:  # Leave at once: a runtime's threads could hold up a normal exit.
        if not isinstance(exit.code, int | None):
            os.write(2, f"{exit.code}\n".encode())
        os._exit(exit.code if isinstance(exit.code, int) else int(exit.code is not None))
    child.close()
    os._exit(0)
