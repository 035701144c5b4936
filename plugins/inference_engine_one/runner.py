"""Runs a .tflite or .circle model on onert."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from inference_engine.errors import InferenceError, InputError, ModelError
from inference_engine.runner import Model, Runner, deliver
from inference_engine.tensors import Array
from inference_engine_one import nnfw
from inference_engine_one.locate import find_library


class OneRunner(Runner):
    def __init__(self, model: Model, device: str, options: Mapping[str, Any]) -> None:
        super().__init__(model, device, options)
        api = self._api = ctypes.CDLL(find_library(None)[0])
        for name, arguments in nnfw.FUNCTIONS.items():
            getattr(api, name).argtypes = arguments
        handle = self._handle = nnfw.Session()
        api.nnfw_create_session(handle)
        with model.as_files() as (path,):
            if api.nnfw_load_model_from_file(handle, os.fsencode(path)):
                raise ModelError(f"onert cannot load {model.name}.")
        api.nnfw_set_available_backends(handle, b"cpu" if device == "cpu" else b"acl_cl")
        for index, spec in enumerate(self.inputs):
            if spec.dynamic:
                info = nnfw.TensorInfo()
                api.nnfw_input_tensorinfo(handle, index, info)
                info.dims[: info.rank] = spec.smallest_shape
                api.nnfw_set_input_tensorinfo(handle, index, info)
        if api.nnfw_prepare(handle):
            raise ModelError(f"onert cannot prepare {model.name}.")
        version = ctypes.c_uint32()
        api.nnfw_query_info_u32(handle, nnfw.INFO_ID_VERSION, version)
        v = version.value
        self.info = {"version": f"onert {v >> 24}.{v >> 8 & 0xFFFF}.{v & 0xFF}"}
        self._inputs = [self._bind("input", i) for i in range(len(self.inputs))]
        self._outputs = [self._bind("output", i) for i in range(len(self.outputs))]

    def _bind(self, side: str, index: int) -> Array:
        info = nnfw.TensorInfo()
        getattr(self._api, f"nnfw_{side}_tensorinfo")(self._handle, index, info)
        array = np.zeros(info.dims[: info.rank], nnfw.TYPES[info.dtype])
        bind = getattr(self._api, f"nnfw_set_{side}")
        bind(self._handle, index, info.dtype, array.ctypes.data, array.nbytes)
        return array

    def run(self, inputs: Sequence[Array], out: Sequence[Array] | None = None) -> list[Array]:
        for buffer, array in zip(self._inputs, inputs, strict=True):
            if buffer.shape != array.shape:
                raise InputError(f"onert loaded this model for the shape {buffer.shape}.")
            buffer[...] = array
        if self._api.nnfw_run(self._handle):
            raise InferenceError("onert failed to run the model.")
        return deliver([buffer.copy() for buffer in self._outputs], out)

    def close(self) -> None:
        if self._handle:
            self._api.nnfw_close_session(self._handle)
            self._handle.value = None
