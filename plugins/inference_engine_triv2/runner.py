"""Runs a .tvn model on the TRIV2 devices: a sample by one blocking call, a batch across them."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from inference_engine.errors import InputError
from inference_engine.runner import Model, Runner, deliver
from inference_engine.tensors import Array
from inference_engine_triv2.batch import BatchPool
from inference_engine_triv2.context import DeviceContext


class Triv2Runner(Runner):
    """The library, the devices and their permissions are checked before the model is looked at."""

    def __init__(self, model: Model, device: str, options: Mapping[str, Any]) -> None:
        self._cleanup = contextlib.ExitStack()
        with contextlib.ExitStack() as cleanup:
            context = self._context = DeviceContext(options, cleanup)
            signature = context.register(model)
            self._pool = BatchPool(context, cleanup)
            self._cleanup = cleanup.pop_all()
        self.inputs, self.outputs = signature.inputs, signature.outputs
        self._batches = all(spec.shape[0] == 1 for spec in self.inputs + self.outputs)
        if self._batches:
            self.inputs = tuple(replace(s, shape=(-1, *s.shape[1:])) for s in self.inputs)
            self.outputs = tuple(replace(s, shape=(-1, *s.shape[1:])) for s in self.outputs)
        devices = f"{len(context)} TRIV2 device{'s' * (len(context) > 1)}"
        self.info = {"notes": [f"It is registered on {devices}, at {context.priority} priority."]}

    def run(self, inputs: Sequence[Array], out: Sequence[Array] | None = None) -> list[Array]:
        samples, shapes = 1, [spec.shape for spec in self.outputs]
        if self._batches:
            samples = len(inputs[0])
            if any(len(array) != samples for array in inputs):
                sizes = ", ".join(str(len(array)) for array in inputs)
                raise InputError(f"All inputs must hold the same number of samples, got {sizes}.")
            shapes = [(samples, *shape[1:]) for shape in shapes]
        if out is not None and [array.shape for array in out] == shapes:
            results, out = list(out), None
        else:
            results = [
                np.empty(n, spec.dtype) for n, spec in zip(shapes, self.outputs, strict=True)
            ]
        pointer = self._context.ffi.from_buffer
        sources, targets = list(map(pointer, inputs)), list(map(pointer, results))
        if samples == 1:
            self._context.run(0, sources, targets, 0)
        else:
            self._pool.run(sources, targets, samples)
        return deliver(results, out)

    def close(self) -> None:
        self._cleanup.close()

    def __del__(self) -> None:
        self.close()
