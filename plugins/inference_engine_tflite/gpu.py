"""Runs a .tflite model wholly on the GPU: on LiteRT's CompiledModel, or on a named delegate."""

from __future__ import annotations

import ctypes
import dataclasses
import importlib
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from inference_engine.errors import BackendUnavailableError, InferenceError, InputError, ModelError
from inference_engine.runner import Model, Runner, deliver
from inference_engine.tensors import Array
from inference_engine_tflite.gpu_log import GpuLog, capture
from inference_engine_tflite.interpreter import TFLiteRunner

_DTYPES = ("float32", "float16", "int64", "int32", "int8", "uint8", "bool")
#: How the Vulkan loader is told to use one driver and no other.
_DRIVER_VARIABLES = ("VK_DRIVER_FILES", "VK_ICD_FILENAMES")
_AT_HWCAP, _ATOMICS = 16, 1 << 8
_WAY_OUT = 'Ask for the CPU, or allow it with device="gpu,cpu".'


class GpuDelegateRunner(TFLiteRunner):
    """A vendor's GPU delegate, which must leave nothing to the CPU."""

    def _account_for(self, delegate: str, taken: int, total: int) -> None:
        if taken < total:
            raise ModelError(
                f"The delegate {delegate} took {taken} of the {total} operators of "
                f"{self._model.name}, so the rest would run on the CPU. {_WAY_OUT}"
            )
        super()._account_for(delegate, taken, total)
        note = "Its precision is the delegate's own, as `delegate options` set it."
        self.info = {**self.info, "notes": [*self.info["notes"], note]}


class CompiledRunner(Runner):
    """Expects a model from the plugin's `prepare`: no SignatureDefs, and no name used twice."""

    _input_shapes: list[tuple[int, ...]] | None
    _output_shapes: list[tuple[int, ...]]
    _proven: bool

    def __init__(self, model: Model, device: str, options: Mapping[str, Any]) -> None:
        super().__init__(model, device, options)
        self._api = _import_api()
        self._model, self._fp16 = model, bool(options.get("allow_fp16"))
        self._compiled: Any = None
        self._input_buffers: list[Any] = []
        self._output_buffers: list[Any] = []
        self._check_signature()
        try:
            notes = self._describe(self._compile())
            self._warm_up()
        except BaseException:
            self.close()
            raise
        self.outputs = tuple(
            spec if spec.shape else dataclasses.replace(spec, shape=shape)
            for spec, shape in zip(self.outputs, self._output_shapes, strict=True)
        )
        version = importlib.import_module("ai_edge_litert").__version__
        self.info = {"version": f"LiteRT {version}", "notes": notes}

    def run(self, inputs: Sequence[Array], out: Sequence[Array] | None = None) -> list[Array]:
        shapes = [array.shape for array in inputs]
        if shapes != self._input_shapes:
            self._resize(shapes)
        if self._proven:
            return deliver(self._compute(inputs), out)
        # WebGPU checks its limits when work is submitted, so one clean run vouches for a shape.
        with capture() as log:
            results = self._compute(inputs)
        if log.webgpu_error:
            raise InferenceError(
                f"The GPU did not compute {self._model.name}: {log.webgpu_error}. {_WAY_OUT}"
            )
        self._proven = True
        return deliver(results, out)

    def close(self) -> None:
        with capture():
            self._input_buffers, self._output_buffers = [], []
            self._compiled = self._input_shapes = None

    def _warm_up(self) -> None:
        """The driver compiles shaders at the first run, which `timeout` is not meant to cover."""
        pairs = zip(self._input_shapes or (), self.inputs, strict=True)
        try:
            self.run([np.zeros(shape, spec.dtype) for shape, spec in pairs])
        except InferenceError as error:
            raise ModelError(str(error)) from None

    def _check_signature(self) -> None:
        if self.stateful:
            raise ModelError(
                f"{self._model.name} keeps state between runs, which LiteRT's GPU path cannot do. "
                + _WAY_OUT
            )
        for spec in self.inputs + self.outputs:
            # An empty tensor kills the process with SIGFPE.
            if spec.dtype.name not in _DTYPES or 0 in spec.shape:
                raise ModelError(
                    f'LiteRT\'s GPU path cannot take the tensor "{spec.name}" of '
                    f"{self._model.name}, which is {spec}. {_WAY_OUT}"
                )

    def _compile(self, shapes: Sequence[tuple[int, ...]] = ()) -> GpuLog:
        """Make the model ready for inputs of `shapes`, or of its file's own."""
        api, failure = self._api, None
        self._input_shapes, self._proven = None, False
        with capture() as log:
            try:
                if self._compiled is None:
                    # Without CPU in the set, LiteRT refuses a graph that it cannot place whole.
                    precision = api.GpuOptions(enforce_f32=not self._fp16)
                    options = api.Options(api.HardwareAccelerator.GPU, gpu_options=precision)
                    self._compiled = (
                        api.CompiledModel.from_file(path, options=options)
                        if (path := self._model.mapped_path)
                        else api.CompiledModel.from_buffer(self._model.data, options=options)
                    )
                for position, shape in enumerate(shapes):
                    if self.inputs[position].dynamic:
                        self._compiled.resize_input_tensor(position, shape)
                self._allocate()
                if not self._compiled.is_fully_accelerated():
                    failure = "some of its operators would run on the CPU"
            except (RuntimeError, ValueError) as error:
                failure = str(error).rpartition("└")[2].strip()
        if failure is not None or log.refused or log.webgpu_error:
            self.close()
            raise self._refusal(log, failure)
        return log

    def _allocate(self) -> None:
        # LiteRT binds a buffer to a tensor by name, and the last one wins. So a tensor that is
        # given out twice, or is both an input and an output, must have one buffer for all.
        names = self._compiled.get_signature_by_index(0)
        inputs = self._compiled.create_input_buffers(0)
        outputs = self._compiled.create_output_buffers(0)
        buffers = dict(zip(names["outputs"] + names["inputs"], outputs + inputs, strict=True))
        self._input_buffers = [buffers[name] for name in names["inputs"]]
        self._output_buffers = [buffers[name] for name in names["outputs"]]
        self._input_shapes = _shapes(self._input_buffers)
        self._output_shapes = _shapes(self._output_buffers)

    def _resize(self, shapes: list[tuple[int, ...]]) -> None:
        start = f"{self._model.name} cannot take inputs of the shapes {shapes} on the GPU"
        if any(0 in shape for shape in shapes):
            raise InputError(f"{start}: LiteRT cannot compute on an empty tensor there.")
        try:
            self._compile(shapes)
        except ModelError as error:
            raise InputError(f"{start}. {error}") from None

    def _compute(self, inputs: Sequence[Array]) -> list[Array]:
        for buffer, array in zip(self._input_buffers, inputs, strict=True):
            buffer.write(array)
        self._compiled.run_by_index(0, self._input_buffers, self._output_buffers)
        outputs = zip(self._output_buffers, self._output_shapes, self.outputs, strict=True)
        return [
            buffer.read(math.prod(shape), spec.dtype).reshape(shape)
            for buffer, shape, spec in outputs
        ]

    def _describe(self, log: GpuLog) -> list[str]:
        adapter = log.adapter
        precision = "fp16 where the GPU has it" if self._fp16 else "fp32"
        name = adapter.name if adapter else "a GPU that it did not name"
        notes = [f"LiteRT computes on {name}, in {precision}."]
        if adapter and adapter.software:
            variable = next(filter(os.environ.get, _DRIVER_VARIABLES), None)
            if variable is None:
                raise BackendUnavailableError(
                    f"LiteRT found no GPU, only {name}, which imitates one on the CPU. Install the "
                    "GPU's Vulkan driver. To test on the imitation, name its driver's .json file "
                    "in $VK_ICD_FILENAMES."
                )
            notes.append(
                "That is a software GPU, which really computes on the CPU. It is accepted because "
                f"${variable} names its driver."
            )
        return notes

    def _refusal(self, log: GpuLog, failure: str | None) -> Exception:
        if log.found_no_gpu:
            return BackendUnavailableError(
                "LiteRT found no GPU that it can use. Install the Vulkan loader (libvulkan1) and "
                "the GPU's Vulkan driver, and check them with vulkaninfo; or name a vendor's GPU "
                "delegate with [TFLITE] delegate."
            )
        if log.refused:
            return ModelError(
                f"Some operators of {self._model.name} would run on the CPU, because LiteRT's GPU "
                f"path refuses them ({'; '.join(log.refused)}). {_WAY_OUT}"
            )
        reason = log.webgpu_error or log.first_error or failure
        return ModelError(
            f"LiteRT cannot compile {self._model.name} for the GPU: {reason}. {_WAY_OUT}"
        )


def _import_api() -> Any:
    if os.uname().machine == "aarch64" and not ctypes.CDLL(None).getauxval(_AT_HWCAP) & _ATOMICS:
        raise BackendUnavailableError(
            "LiteRT's GPU library needs ARMv8.1 atomics, which this CPU lacks, as the Cortex-A53 "
            "and A72 do.",
            advice="Name a vendor's GPU delegate with [TFLITE] delegate, or use the backend armnn.",
        )
    try:
        return importlib.import_module("ai_edge_litert.compiled_model")
    except (ImportError, OSError) as error:
        raise BackendUnavailableError(
            f"The GPU needs LiteRT's CompiledModel, which tflite_runtime does not have ({error}). "
            "Run: pip install ai-edge-litert; or name a vendor's GPU delegate with "
            "[TFLITE] delegate."
        ) from None


def _shapes(buffers: Sequence[Any]) -> list[tuple[int, ...]]:
    return [tuple(buffer.get_tensor_details()["shape"]) for buffer in buffers]
