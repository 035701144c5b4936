"""The worker's side: holds runners, and answers one request at a time. Needs only NumPy."""

from __future__ import annotations

import _socket
import contextlib
import errno
import json
import mmap
import os
import select

from inference_engine._util.contents import chunks
from inference_engine.isolation import channel
from inference_engine.isolation.channel import Callee, Message
from inference_engine.isolation.limits import Limits
from inference_engine.runner import Model, Runner, RunnerSpec, open_runner
from inference_engine.tensors import Signature


class _Child:
    def __init__(self, socket: int, region: int, run_bell: int, done_bell: int) -> None:
        self._run_bell, self._done_bell = run_bell, done_bell
        self._socket = _socket.socket(fileno=socket)
        #: Set while a request is in hand, so that the app knows whether a dead worker had taken it.
        self._in_hand = memoryview(mmap.mmap(region, 1))
        self._region = channel.Region(region)
        self._limits = Limits()
        self._runners: dict[int, tuple[Runner, Callee]] = {}

    def serve(self) -> None:
        socket, in_hand = self._socket, self._in_hand
        descriptors: list[int] = []
        requests = select.poll()
        requests.register(socket, select.POLLIN)
        requests.register(self._run_bell, select.POLLIN)
        rung = [(self._run_bell, select.POLLIN)]
        while True:
            again = requests.poll() == rung
            if not again and not (header := channel.receive_start(socket, descriptors)):
                return
            in_hand[0] = 1
            try:
                if again:
                    runner, tensors = self._runners[os.eventfd_read(self._run_bell) - 1]
                    reply = tensors.give(runner.run(tensors.inputs or ()))
                else:
                    reply = self._answer(header, descriptors)
            except Exception as error:
                reply = {"short of": self._limits.shortage(error)} | channel.encode_error(error)
            if descriptors:
                channel.close_all(descriptors)
            in_hand[0] = 0
            if reply:
                channel.send(socket, reply)
            else:
                os.eventfd_write(self._done_bell, 1)

    def close(self) -> None:
        for runner, _ in reversed(self._runners.values()):
            with contextlib.suppress(Exception):
                runner.close()

    def _answer(self, header: bytes, descriptors: list[int]) -> Message:
        message = channel.receive(self._socket, header)
        key, _ = channel.HEADER.unpack(header)
        if message["do"] in ("open", "host"):
            return self._open(key, message, descriptors)
        runner, tensors = self._runners[key]
        if message["do"] == "run":
            inputs, entry = tensors.take(message["layout"], message["strings"]), message["entry"]
            results = runner.run(inputs) if entry is None else runner.run_entry(entry, inputs)
            return tensors.give(results)
        if message["do"] == "reset":
            runner.reset()
        else:
            del self._runners[key]
            runner.close()
        return {}

    def _open(self, key: int, message: Message, descriptors: list[int]) -> Message:
        if len(descriptors) < message["descriptors"]:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        self._limits = Limits(**message["limits"])
        notes = self._limits.apply()
        if message["do"] == "open":
            runner = open_runner(_spec(message, descriptors))
        else:
            import pkgutil

            runner = pkgutil.resolve_name(message["factory"])(b"".join(chunks(descriptors[0])))
        self._runners[key] = runner, Callee(self._region)
        signature = Signature(
            inputs=tuple(runner.inputs), outputs=tuple(runner.outputs), stateful=runner.stateful
        )
        info = json.loads(channel.as_json(dict(runner.info)))  # It fails here if it cannot cross.
        return {"signature": signature.to_dict(), "info": info, "notes": notes}


def _spec(message: Message, descriptors: list[int]) -> RunnerSpec:
    options = message["options"]
    for key in message["paths"]:
        from pathlib import Path

        options[key] = Path(options[key])
    model = Model.from_shared(message["model"], descriptors)
    return RunnerSpec(
        runner=message["runner"], model=model, device=message["device"], options=options
    )


def serve(*descriptors: int) -> None:
    """Answer requests until the supervisor closes its end."""
    child = _Child(*descriptors)
    try:
        child.serve()
    except SystemExit as exit:  # Leave at once: a runtime's threads could hold up a normal exit.
        if not isinstance(exit.code, int | None):
            os.write(2, f"{exit.code}\n".encode())
        os._exit(exit.code if isinstance(exit.code, int) else int(exit.code is not None))
    child.close()
    os._exit(0)
