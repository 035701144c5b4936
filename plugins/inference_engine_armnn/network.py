"""Runs a .tflite model on PyArmNN."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import logging
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from inference_engine.errors import BackendUnavailableError, InferenceError, ModelError
from inference_engine.runner import Model, Runner, deliver
from inference_engine.tensors import Array, TensorSpec
from inference_engine_armnn.locate import APT_CPU, APT_GPU, APT_PARSER, release

#: The libraries that Arm NN looks for.
_OPENCL = ("libOpenCL.so", "libGLES_mali.so", "libmali.so")


class NetworkRunner(Runner):
    """Loads the model on the first of `backends` that this Arm NN has, and on no other."""

    def __init__(self, model: Model, backends: Sequence[str], fp16: bool) -> None:
        super().__init__(model, "", {})
        self._network: int | None = None
        ann, self._runtime = _start()
        self.info = {"version": release(ann.GetVersion())}
        self.backend = _choose(self._runtime, backends)
        if self.backend == "GpuAcc":
            _require_opencl()
        try:
            self._load(ann, model, fp16)
        except (RuntimeError, ValueError) as error:
            raise ModelError(
                f"{self.info['version']} cannot load {model.name}: {_plain(error)}.",
                advice="Ask for another backend, or set [ARMNN] op fallback = TFLITE.",
            ) from None

    def run(self, inputs: Sequence[Array], out: Sequence[Array] | None = None) -> list[Array]:
        for buffer, array in zip(self._input_buffers, inputs, strict=True):
            buffer[...] = array
        try:
            self._runtime.EnqueueWorkload(self._network, self._input_tensors, self._output_tensors)
        except RuntimeError as error:
            raise InferenceError(f"Arm NN failed on {self.backend}: {_plain(error)}.") from None
        if out is None:
            return [buffer.copy() for buffer in self._output_buffers]
        return deliver(self._output_buffers, out)

    def close(self) -> None:
        if self._network is not None:
            network, self._network = self._network, None
            self._runtime.UnloadNetwork(network)

    def _load(self, ann: Any, model: Model, fp16: bool) -> None:
        parser = ann.ITfLiteParser()
        with model.as_files(copy=False) as (path,):
            network = parser.CreateNetworkFromBinaryFile(path)
        inputs = [
            parser.GetNetworkInputBindingInfo(0, name)
            for name in parser.GetSubgraphInputTensorNames(0)
        ]
        outputs = [
            parser.GetNetworkOutputBindingInfo(0, name)
            for name in parser.GetSubgraphOutputTensorNames(0)
        ]
        self.inputs = tuple(map(_as_loaded, self.inputs, inputs))
        self.outputs = tuple(map(_as_loaded, self.outputs, outputs))
        self._input_buffers = [np.zeros(spec.shape, spec.dtype) for spec in self.inputs]
        # Views, because PyArmNN makes the array that it is given read-only.
        views = [buffer.reshape(-1) for buffer in self._input_buffers]
        self._input_tensors = ann.make_input_tensors(inputs, views)
        self._output_tensors = ann.make_output_tensors(outputs)
        self._output_buffers = [
            tensor.get_memory_area().reshape(spec.shape)
            for (_, tensor), spec in zip(self._output_tensors, self.outputs, strict=True)
        ]
        settings = ann.OptimizerOptions()
        settings.m_ReduceFp32ToFp16 = fp16
        try:
            optimized, _ = ann.Optimize(
                network, [ann.BackendId(self.backend)], self._runtime.GetDeviceSpec(), settings
            )
        except RuntimeError as error:
            if self.backend != "GpuAcc":
                raise
            raise ModelError(
                f"GpuAcc cannot run all of {model.name}: {_plain(error)}.",
                advice="Let the CPU take the rest with [ARMNN] op fallback = TFLITE, or ask for "
                "the CPU.",
            ) from None
        self._network, _ = self._runtime.LoadNetwork(optimized)


@functools.cache
def _start() -> tuple[Any, Any]:
    """PyArmNN and the process's one runtime: ending any unloads the backends of all the others."""
    # At import it warns of each parser that it was built without.
    logging.getLogger("pyarmnn").setLevel(logging.ERROR)
    ann = importlib.import_module("pyarmnn")
    try:
        ann.ITfLiteParser()
    except RuntimeError:
        raise BackendUnavailableError(
            f"PyArmNN has no TFLite parser. Run: sudo apt install {APT_PARSER}"
        ) from None
    return ann, ann.IRuntime(ann.CreationOptions())


def _choose(runtime: Any, wanted: Sequence[str]) -> str:
    present = sorted(map(str, runtime.GetDeviceSpec().GetSupportedBackends()))
    for backend in wanted:
        if backend in present:
            return backend
    way_out = (
        f"GpuAcc needs a Mali GPU with its OpenCL driver, and: sudo apt install {APT_GPU}. "
        'Install them, or allow the CPU with device="gpu,cpu".'
        if "GpuAcc" in wanted
        else f"Run: sudo apt install {APT_CPU}"
    )
    raise BackendUnavailableError(
        f"This Arm NN has no {' or '.join(wanted)} backend (it has "
        f"{', '.join(present) or 'none'}). {way_out}"
    )


def _require_opencl() -> None:
    """Arm NN lists GpuAcc without a driver, and then aborts or blames the model."""
    fault = f"none of {', '.join(_OPENCL)} can be loaded"
    for name in _OPENCL:
        with contextlib.suppress(OSError, AttributeError):
            platforms = ctypes.c_uint()
            ctypes.CDLL(name).clGetPlatformIDs(0, None, ctypes.byref(platforms))
            if platforms.value:
                return
            fault = f"{name} finds no OpenCL platform"
            break
    raise BackendUnavailableError(
        f"Arm NN's GpuAcc has no OpenCL driver: {fault}.",
        advice='Install the Mali GPU\'s OpenCL driver, or allow the CPU with device="gpu,cpu".',
    )


def _as_loaded(spec: TensorSpec, binding: tuple[int, Any]) -> TensorSpec:
    """The tensor with its open dimensions as Arm NN fixed them. A scalar is [1] only in there."""
    shape = tuple(binding[1].GetShape())
    if not spec.shape and math.prod(shape) == 1:
        return spec
    return replace(spec, shape=shape)


def _plain(error: Exception) -> str:
    """Arm NN's message without the places in its own source."""
    if lacking := re.search(r"Operator not supported.*? / (\w+)", str(error), re.DOTALL):
        return f"it has no {lacking[1]} operator"
    if re.search(r"Operator code .* is out of range", str(error), re.DOTALL):
        return "the model has an operator that is newer than this release"
    text = re.sub(r"\s*(?:at function \S+ )?\[?\S+\.[ch]pp:\d+\]?", "", str(error))
    return " ".join(dict.fromkeys(text.splitlines())).strip().rstrip(".")[:600]
