"""The backends `mimic` and `rival`, for the tools that try every route.

They run a .tflite on LiteRT, and a .blob as y = x + 2, and then misbehave as the INI says.
"""

import os
import time

import numpy as np

from inference_engine.errors import BackendUnavailableError, ModelError
from inference_engine.plugin import Backend, Format, Option, hookimpl
from inference_engine.runner import Runner, RunnerSpec, deliver, open_runner
from inference_engine.tensors import TensorSpec

FAULTS = ("wrong", "reversed", "crash", "crash later", "hang", "refuse", "absent")


class Mimic(Runner):
    def __init__(self, model, device, options):
        self._fault, self._sleep, self._runs = options["fault"], options["sleep"], 0
        if self._fault == "absent":
            raise BackendUnavailableError("its device is unplugged")
        if self._fault == "refuse" or not model.data:
            raise ModelError("it will not take this model")
        self.info = {"version": "mimic 1.0"}
        self._real = None
        self.inputs = self.outputs = (TensorSpec("x", (1, 4), np.float32),)
        if model.format == "tflite":
            spec = RunnerSpec(runner="inference_engine_tflite.runner:open_tflite", model=model)
            self._real = real = open_runner(spec)
            self.inputs, self.outputs, self.stateful = real.inputs, real.outputs, real.stateful
        self._now = self._cost = 0.0
        if costs := options["costs"]:
            # This process's clock moves only as runs are made, so timings are exact.
            self._cost = costs[min(options["threads"] or 1, len(costs)) - 1]
            time.perf_counter = lambda: self._now

    def run(self, inputs, out=None):
        self._runs += 1
        self._now += self._cost
        if self._fault == "crash" or (self._fault == "crash later" and self._runs > 20):
            os.abort()
        if self._sleep or self._fault == "hang":
            time.sleep(self._sleep or 3600)
        results = self._real.run(inputs) if self._real else [inputs[0] + 2]
        if self._fault == "wrong":
            results[0] = results[0] * 2 + 1
        if self._fault == "reversed" and inputs[0].max() > 100:
            results[0] = results[0][..., ::-1].copy()
        return deliver(results, out)

    def reset(self):
        if self._real:
            self._real.reset()


@hookimpl
def inference_engine_backends():
    options = [
        Option(name="fault", choices=FAULTS),
        Option(name="sleep", type=float, help="real seconds for a run"),
        Option(
            name="costs",
            type=lambda text: [float(ms) / 1000 for ms in text.split()],
            help="pretended milliseconds for a run on 1 thread, on 2, and so on",
        ),
    ]
    blob = Format(name="blob", extensions=[".blob"])
    common = {"runner": f"{__name__}:Mimic", "options": options, "install": "pip install mimic"}
    return [
        Backend(name="mimic", formats=["tflite", blob], wants_verify=True, **common),
        Backend(name="rival", formats=[blob], **common),
    ]
