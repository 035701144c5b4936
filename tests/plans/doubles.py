"""Backends that compute with LiteRT, and misbehave on the types of operator that the INI names.

None of them takes an irregular graph.
"""

import errno
import os
import signal
import time
from dataclasses import replace

from inference_engine.errors import ModelError
from inference_engine.models.schema import operator_name
from inference_engine.models.tflite.read import read_outline
from inference_engine.plugin import Backend, Option, hookimpl
from inference_engine.runner import Runner, RunnerSpec, deliver, open_runner

NAMES = ("alpha", "beta", "gamma")
_OPTIONS = [
    Option(name="refuses", default=""),
    Option(name="refuses_alone", default=""),
    Option(name="crashes", default=""),
    Option(name="starves", default="", help="it runs out of memory while `trigger` exists"),
    Option(name="fails", default="", help="an errno or signal at any run while `trigger` exists"),
    Option(name="hangs", default=""),
    Option(name="miscomputes", default=""),
    Option(name="miscomputes_together", default="", help="only where all are in one model"),
    Option(name="hangs_together", default=""),
    Option(name="complaint", default="no such kernel"),
    Option(name="delay", type=float, default=0.0),
    Option(name="fixed", type=bool, default=False, help="it cannot resize"),
    Option(name="trigger", path=True, help="it crashes or hangs only while this file exists"),
    Option(name="log", path=True, help="gets a line for each model opened"),
    Option(name="version_file", path=True, help="`2 without ADD` makes it refuse ADD too"),
]


@hookimpl
def inference_engine_backends():
    runner = f"{__name__}:Double"
    return [
        Backend(
            name=name, runner=runner, formats={"tflite"}, devices={"cpu", "gpu"}, options=_OPTIONS
        )
        for name in NAMES
    ]


class Double(Runner):
    def __init__(self, model, device, options):
        super().__init__(model, device, options)
        self._options = options
        graph = read_outline(model.data)[0]
        self._types = [operator_name(op.code, op.custom, "tflite") for op in graph.operators]
        if options["log"]:
            with open(options["log"], "a") as log:
                print(*self._types, file=log)
        if options["version_file"]:
            with open(options["version_file"]) as file:
                self.info = {"version": file.read()}
            if self.info["version"].partition(" without ")[2] in self._types:
                raise ModelError(options["complaint"])
        read = {index for operator in graph.operators for index in operator.inputs}
        written = {index for operator in graph.operators for index in operator.outputs}
        if not (
            graph.inputs
            and read.issuperset(graph.inputs)
            and written.issuperset(graph.outputs)
            and len(set(graph.outputs)) == len(graph.outputs)
        ):
            raise ModelError("this graph is irregular")
        if self._has("refuses") or (self._has("refuses_alone") and len(self._types) == 1):
            raise ModelError(options["complaint"].format(last=model.operator_number(-1)))
        if self._has("starves") and os.path.exists(options["trigger"]):
            raise MemoryError
        spec = RunnerSpec(runner="inference_engine_tflite.runner:TFLiteRunner", model=model)
        self._real = open_runner(spec)
        self.outputs = self._real.outputs
        if options["fixed"]:
            self.inputs = tuple(replace(spec, shape=spec.smallest_shape) for spec in self.inputs)

    def run(self, inputs, out=None):
        assert all(array.flags.c_contiguous and array.flags.aligned for array in inputs)
        if not self._options["trigger"] or os.path.exists(self._options["trigger"]):
            if (fault := self._options["fails"]).startswith("SIG"):
                os.kill(os.getpid(), getattr(signal, fault))
            elif fault:
                raise OSError(getattr(errno, fault), self._options["complaint"])
            if self._has("crashes"):
                os.kill(os.getpid(), signal.SIGSEGV)
            if self._has("hangs") or self._has_all("hangs_together"):
                time.sleep(3600)
        time.sleep(self._options["delay"])
        results = self._real.run(inputs)
        if self._has("miscomputes") or self._has_all("miscomputes_together"):
            results = [result + 1 + abs(result) for result in results]
        return deliver(results, out)

    def reset(self):
        self._real.reset()

    def _has_all(self, key):
        return set() < set(self._options[key].split()) <= set(self._types)

    def _has(self, key):
        return any(type in self._types for type in self._options[key].split())
