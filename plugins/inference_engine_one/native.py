"""One native onert session, compiled for one set of input shapes, with its buffers bound."""

from __future__ import annotations

import ctypes
import math
import os
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from inference_engine.errors import BackendUnavailableError, InferenceError, ModelError
from inference_engine.runner import Model
from inference_engine.tensors import Array, TensorSpec, describe
from inference_engine_one import nnfw

#: How far a buffer may grow for an output whose size only a run can tell.
_LARGEST_BUFFER = 2**31 - 1


class StatusError(Exception):
    """A call failed. onert has printed why."""


def load_library(path: str) -> ctypes.CDLL:
    try:
        api = ctypes.CDLL(path)
        for name, arguments in nnfw.FUNCTIONS.items():
            getattr(api, name).argtypes = arguments
    except (OSError, AttributeError) as error:
        raise BackendUnavailableError(
            f"{path} is not a usable onert library: {error}. Correct [ONE] library, or install it."
        ) from None
    return api


def _check(status: int) -> None:
    if status:
        raise StatusError


class NativeSession:
    def __init__(self, api: ctypes.CDLL) -> None:
        self._api, self._handle = api, nnfw.Session()
        _check(api.nnfw_create_session(self._handle))
        self._finalizer = weakref.finalize(self, _close, api, self._handle, os.getpid())
        # At exit another thread may still be in a run.
        self._finalizer.atexit = False
        # onert keeps the pointers, so these arrays must live as long as the session.
        self._inputs: list[Array] = []
        self._outputs: list[_Output] = []
        # Without argtypes: converting arguments would be a third of a small model's run.
        self._run = api["nnfw_run"]
        # This one is too short to be worth letting go of the GIL.
        self._describe = ctypes.PYFUNCTYPE(ctypes.c_int)(("nnfw_output_tensorinfo", api))

    def close(self) -> None:
        self._finalizer()

    def version(self) -> str:
        number = ctypes.c_uint32()
        _check(self._api.nnfw_query_info_u32(self._handle, nnfw.INFO_ID_VERSION, number))
        return f"{number.value >> 24}.{number.value >> 8 & 0xFFFF}.{number.value & 0xFF}"

    def compile(self, model: Model, backend: str, shapes: Sequence[tuple[int, ...]]) -> None:
        api, handle = self._api, self._handle
        inputs, outputs = _specs(model)
        with model.as_nnpackage() as package:  # Before 1.30, onert loads only a directory.
            _check(api.nnfw_load_model_from_file(handle, os.fsencode(package)))
        _check(api.nnfw_set_available_backends(handle, backend.encode()))
        infos = self._infos("input", inputs, model)
        for index, (info, shape) in enumerate(zip(infos, shapes, strict=True)):
            if _shape(info) != shape and info.rank == len(shape):
                info.dims[: len(shape)] = shape
                _check(api.nnfw_set_input_tensorinfo(handle, index, info))
        _check(api.nnfw_prepare(handle))
        for index, info in enumerate(self._infos("input", inputs, model)):
            # onert checks only for too few bytes, and never what shape they have.
            if _shape(info) != shapes[index]:
                raise _differs(model, inputs[index], info)
            buffer = np.zeros(shapes[index], inputs[index].dtype)
            self._inputs.append(buffer)
            _check(api.nnfw_set_input(handle, index, info.dtype, buffer.ctypes.data, buffer.nbytes))
        for index, info in enumerate(self._infos("output", outputs, model)):
            self._outputs.append(output := _Output(index, outputs[index], info))
            # By onert's own shape: it writes past a buffer that the file declares too small.
            self._bind(output, math.prod(max(size, 1) for size in _shape(info)))
            if -1 not in _shape(info) and not output.look():
                raise _differs(model, output.spec, info)

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        # Plain loops: at a few microseconds a call, zip() and comprehensions show in the total.
        position = 0
        for buffer in self._inputs:
            buffer[...] = inputs[position]
            position += 1  # noqa: SIM113
        handle = self._handle
        if status := self._run(handle):
            self._make_room(status)
        results = []
        for output in self._outputs:
            # A shape can follow the values of an input, even where the file calls it fixed.
            if self._describe(handle, output.index, output.pointer):
                raise StatusError
            if output.raw.raw != output.seen and not output.look():
                given = describe(output.spec.dtype, _shape(output.info))
                raise InferenceError(
                    f'onert gave {given} for the output "{output.spec.name}", which the model '
                    f"declares as {output.spec}."
                )
            results.append(output.view.copy())
        return results

    def _make_room(self, status: int) -> None:
        """Run again with larger buffers. onert does not say which is too small, or by how much."""
        while status == nnfw.STATUS_INSUFFICIENT_OUTPUT_SIZE:
            growing = [o for o in self._outputs if o.buffer.nbytes * 4 <= _LARGEST_BUFFER]
            if not growing:
                break
            for output in growing:
                self._bind(output, output.buffer.size * 4)
            status = self._run(self._handle)
        _check(status)

    def _bind(self, output: _Output, count: int) -> None:
        buffer = np.zeros(count, output.spec.dtype)
        address, kind = buffer.ctypes.data, output.info.dtype
        _check(self._api.nnfw_set_output(self._handle, output.index, kind, address, buffer.nbytes))
        output.buffer, output.seen = buffer, b""

    def _infos(self, side: str, specs: Sequence[TensorSpec], model: Model) -> list[nnfw.TensorInfo]:
        count = ctypes.c_uint32()
        _check(getattr(self._api, f"nnfw_{side}_size")(self._handle, count))
        if count.value != len(specs):
            raise ModelError(
                f"onert finds {count.value} {side}s in {model.name}, not {len(specs)}."
            )
        infos = [nnfw.TensorInfo() for _ in specs]
        for index, (spec, info) in enumerate(zip(specs, infos, strict=True)):
            _check(getattr(self._api, f"nnfw_{side}_tensorinfo")(self._handle, index, info))
            if nnfw.TYPES.get(info.dtype) != spec.dtype.name:
                raise _differs(model, spec, info)
        return infos


class _Output:
    """An output's buffer, and the view of it for the shape that onert last reported."""

    buffer: Array
    view: Array
    seen: bytes

    def __init__(self, index: int, spec: TensorSpec, info: nnfw.TensorInfo) -> None:
        self.index, self.spec, self.info = index, spec, info
        self.pointer = ctypes.byref(info)
        self.raw: Any = (ctypes.c_char * ctypes.sizeof(info)).from_buffer(info)

    def look(self) -> bool:
        """Follow `info`, unless that shape fits neither the model nor the buffer."""
        shape = _shape(self.info)
        size = math.prod(shape)
        if not self.spec.accepts(shape) or min(shape, default=0) < 0 or size > self.buffer.size:
            return False
        self.view, self.seen = self.buffer[:size].reshape(shape), self.raw.raw
        return True


def _close(api: ctypes.CDLL, handle: nnfw.Session, owner: int) -> None:
    if os.getpid() == owner:  # In a fork, the destructor would wait for threads that are gone.
        api.nnfw_close_session(handle)
    handle.value = None


def _specs(model: Model) -> tuple[Sequence[TensorSpec], Sequence[TensorSpec]]:
    if model.signature is None:
        raise ModelError(f"onert tells no names or scales, so {model.name} needs its signature.")
    return model.signature.inputs, model.signature.outputs


def _shape(info: nnfw.TensorInfo) -> tuple[int, ...]:
    return tuple(info.dims[: info.rank])


def _differs(model: Model, spec: TensorSpec, info: nnfw.TensorInfo) -> ModelError:
    found = f"{nnfw.TYPES.get(info.dtype, 'unknown')}{list(_shape(info))}".replace(" ", "")
    return ModelError(
        f'onert takes "{spec.name}" for {found}, but {model.name} declares {spec}.',
        advice="Use another backend.",
    )
