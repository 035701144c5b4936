"""Computes as LiteRT does, unless the first value of the first input is one of these codes."""

import ctypes
import os
import sys
import threading
import time

import numpy as np

from inference_engine.errors import InferenceTimeoutError
from inference_engine.runner import deliver
from inference_engine_tflite.runner import TFLiteRunner

CODES = {
    "segfault": -1001,
    "abort": -1002,
    "exit": -1003,
    "sys.exit": -1004,
    "hang": -1005,
    "hang with the GIL": -1006,
    "flood": -1007,
    "flood for ever": -1008,
    "raise": -1009,
    "slow": -1010,
    "own deadline": -1011,
    "leak": -1012,
    "no thread": -1013,
    "exit 0": -1014,
}
_LEAKED = []
_NAMES = {code: name for name, code in CODES.items()}

#: Wrong kernels, as changes to the right output.
PLANTS = {
    "off by a thousandth": lambda y: y * np.float32(1.001),
    "off by four steps": lambda y: np.minimum(y, np.iinfo(y.dtype).max - 4) + y.dtype.type(4),
    "shifted": lambda y: np.roll(y, 1),
    "constant": np.zeros_like,
    "nan": lambda y: y * np.float32("nan"),
    "flattened": np.ravel,
    "widened": lambda y: y.astype(np.float64),
    "crash": lambda y: misbehave("segfault"),
    "error": lambda y: misbehave("raise"),
    "hang": lambda y: misbehave("hang"),
}


def trigger(name, shape=(1, 4)):
    return np.full(shape, CODES[name], np.float32)


def misbehave(name, timeout=None):
    os.write(2, f"driver: about to {name}\n".encode())
    if name == "segfault":
        ctypes.string_at(0)
    elif name == "abort":
        os.abort()
    elif name == "exit":
        os._exit(3)
    elif name == "sys.exit":
        sys.exit(4)
    elif name == "hang":
        time.sleep(3600)
    elif name == "hang with the GIL":
        ctypes.PyDLL(None).sleep(3600)
    elif name == "flood":
        for descriptor in (1, 2):
            os.write(descriptor, b"chatter chatter\n" * 20_000)  # Five times what a pipe holds.
    elif name == "flood for ever":
        while True:
            os.write(2, b"chatter chatter\n" * 4096)
    elif name == "raise":
        raise RuntimeError("status 1")
    elif name == "exit 0":
        os._exit(0)
    elif name == "leak":
        while True:
            _LEAKED.append(np.empty(1 << 20, np.uint8))
    elif name == "no thread":
        threading.stack_size(1 << 30)
        threading.Thread(target=print).start()
    elif name == "slow":
        time.sleep(1)
    elif name == "own deadline":
        time.sleep(timeout)
        raise InferenceTimeoutError("the driver's own deadline passed")


class FaultyRunner(TFLiteRunner):
    def __init__(self, model, device, options):
        self._settings = options
        self._note("open")
        if options["at_load"]:
            with model.as_files():
                misbehave(options["at_load"])
        super().__init__(model, device, options)
        self._opened = True

    def run(self, inputs, out=None):
        self._note("run")
        if inputs and inputs[0].size and (name := _NAMES.get(inputs[0].flat[0].item())):
            misbehave(name, self._settings["timeout"])
        results = super().run(inputs)
        if plant := self._settings["plant"]:
            results[-1] = PLANTS[plant](results[-1])
        return deliver(results, out)

    def close(self):
        if getattr(self, "_opened", False):
            self._note("close")
        super().close()

    def _note(self, event):
        if self._settings["log"]:
            with open(self._settings["log"], "a") as log:
                log.write(f"{event} {os.getpid()}\n")
