"""LiteRT behind a runner that has the fault that it is imported as."""

import functools
import importlib
import os
import threading
from dataclasses import replace

import numpy as np

from inference_engine.errors import ModelError
from inference_engine.runner import Runner, deliver
from inference_engine_tflite.runner import TFLiteRunner

_opened = []


def __getattr__(fault):
    if fault.startswith("_"):
        raise AttributeError(fault)
    return functools.partial(Faulty, fault)


class Faulty(Runner):
    def __init__(self, fault, model, device, options):
        super().__init__(model, device, options)
        self.fault, self.thread, self.kept, self.inner = fault, threading.get_ident(), None, None
        self.closed = False
        try:
            self.inner = TFLiteRunner(model, device, options)
        except ModelError:
            if fault == "dies_on_damage":
                os._exit(139)
            if fault != "runs_damage":
                raise
        match fault:
            case "imports_app_side":
                importlib.import_module("inference_engine.plugin")
            case "renames":
                self.inputs = tuple(replace(s, name=s.name.upper()) for s in self.inputs)
            case "drops_quantisation":
                self.outputs = tuple(replace(s, quantization=None) for s in self.outputs)
            case "global_runtime":
                _opened.append(self)
            case "reads_path":
                os.stat(model.paths[0])
            case "chatters":
                os.write(1, b"Welcome!\n")
            case "live_info":
                self.info = {"handle": self.inner}

    def run(self, inputs, out=None):
        if self.inner is None:
            return [np.zeros(spec.shape, spec.dtype) for spec in self.outputs]
        results = self.inner.run(inputs)
        match self.fault:
            case "sorts_outputs":
                results.reverse()
            case "nchw" if results[0].ndim == 4:
                results = [r.transpose(0, 3, 1, 2).reshape(r.shape) for r in results]
            case "widens":
                results = [result.astype(np.float64) for result in results]
            case "wrong_instead_of_refusing" if self.stateful:
                results[0] += 1
            case "reuses_outputs":
                self.kept = results = deliver(results, self.kept)
            case "passes_input_through":
                results = [inputs[-1] if np.array_equal(r, inputs[-1]) else r for r in results]
            case "scribbles":
                inputs[0][...] = 0
            case "ignores_out":
                return results
            case "keeps_out":
                self.kept = out = out or self.kept
            case "needs_writable":
                np.ctypeslib.as_ctypes(inputs[0])
            case "first_row_only":
                results[0][1:] = 0
            case "forgets":
                self.inner.reset()
            case "one_thread" if threading.get_ident() != self.thread:
                raise RuntimeError("the context belongs to another thread")
        return deliver(results, out)

    def reset(self):
        if self.fault != "never_resets":
            self.inner.reset()

    def close(self):
        if self.closed and self.fault == "double_free":
            raise RuntimeError("freed twice")
        self.closed = True
        while self.fault == "global_runtime" and _opened:
            _opened.pop().inner.close()
