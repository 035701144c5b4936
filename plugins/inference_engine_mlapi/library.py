"""The loaded ML API library: which ABI generation it is, its errors, and its INFO and DATA."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
from collections.abc import Iterator, Sequence
from ctypes import byref, c_void_p
from typing import Any

import numpy as np

from inference_engine.errors import BackendUnavailableError, InferenceEngineError
from inference_engine.runner import find_library
from inference_engine.tensors import Array, TensorSpec
from inference_engine_mlapi import capi
from inference_engine_mlapi.locate import LIBRARIES, NOT_INSTALLED

_DTYPES = {number: name for name, number in capi.TENSOR_TYPES.items()}
_OLD_RANK = 4


class CallError(InferenceEngineError):
    """The library failed, or said what cannot be used. `code` is its name for the error."""


class Library:
    """`extended` is the ABI from Tizen 8.0, in which a tensor keeps its rank."""

    def __init__(self, named: str | None) -> None:
        self.name, self.c = _load(named)
        for name, (result, *arguments) in (capi.FUNCTIONS | capi.LATER_FUNCTIONS).items():
            if function := getattr(self.c, name, None):
                function.restype, function.argtypes = result, arguments
            elif name in capi.FUNCTIONS:
                raise BackendUnavailableError(
                    f"{self.name} has no {name}, so it is not the ML API of Tizen 6.5 or later."
                )
        # Product branches carry newer releases, so the Tizen version does not tell.
        self.extended = hasattr(self.c, "ml_tensors_info_create_extended")
        self.max_rank, self.max_tensors = (16, 256) if self.extended else (_OLD_RANK, 16)

    def call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self.c, name)(*arguments):
            raise self.error(name, status)

    def error(self, name: str, status: int) -> CallError:
        code, text = capi.ERRORS.get(status, f"error {status}"), self._take_message()
        # By the time such an open returns, its clean-up has overwritten the cause.
        if text and (name, code) != ("ml_single_open_full", "STREAMS_PIPE"):
            return CallError(f"{name} gave {code} ({text})", code=code)
        return CallError(f"{name} gave {code}", code=code)

    def offers(self, nnfw: int, hardware: int) -> bool:
        """Whether the filter is installed and lists the hardware. No device is looked at."""
        available = ctypes.c_bool()
        self.call("ml_check_nnfw_availability", nnfw, hardware, byref(available))
        self._take_message()  # Or the reason for a no would be given for the next failure.
        return available.value

    @contextlib.contextmanager
    def owned(self, destroy: str, create: str, *arguments: Any) -> Iterator[c_void_p]:
        """An INFO or DATA, which is ours to destroy whichever call handed it out."""
        handle = c_void_p()
        self.call(create, *arguments, byref(handle))
        try:
            yield handle
        finally:
            getattr(self.c, destroy)(handle)

    @contextlib.contextmanager
    def info_for(self, specs: Sequence[TensorSpec]) -> Iterator[c_void_p]:
        # A plain INFO drops dimensions past the fourth, even in the extended ABI.
        create = "ml_tensors_info_create" + "_extended" * self.extended
        with self.owned("ml_tensors_info_destroy", create) as info:
            self.call("ml_tensors_info_set_count", info, len(specs))
            for index, spec in enumerate(specs):
                sizes = spec.smallest_shape[::-1] or (1,)
                if not self.extended:  # Only here: in the extended ABI, ones raise the rank.
                    sizes += (1,) * (_OLD_RANK - len(sizes))
                number = capi.TENSOR_TYPES[spec.dtype.name]
                self.call("ml_tensors_info_set_tensor_type", info, index, number)
                self.call(
                    "ml_tensors_info_set_tensor_dimension", info, index, capi.Dimension(*sizes)
                )
            yield info

    def read_info(self, info: c_void_p, noun: str) -> tuple[TensorSpec, ...]:
        """The tensors as the filter sees them. Their shapes may begin with ones too many."""
        count = ctypes.c_uint()
        self.call("ml_tensors_info_get_count", info, byref(count))
        return tuple(self._read_tensor(info, index, noun) for index in range(count.value))

    def views(self, data: c_void_p, specs: Sequence[TensorSpec]) -> list[Array]:
        """Arrays over a DATA's own memory, which are valid until it is destroyed."""
        arrays = []
        for index, spec in enumerate(specs):
            address, size = c_void_p(), ctypes.c_size_t()
            self.call("ml_tensors_data_get_tensor_data", data, index, byref(address), byref(size))
            if not address.value or size.value != spec.nbytes:
                raise CallError(f'it has {size.value} bytes for "{spec.name}", which is {spec}')
            memory = (ctypes.c_char * size.value).from_address(address.value)
            arrays.append(np.frombuffer(memoryview(memory), spec.dtype).reshape(spec.shape))
        return arrays

    def _read_tensor(self, info: c_void_p, index: int, noun: str) -> TensorSpec:
        number, dimension, text = ctypes.c_int(), capi.Dimension(), c_void_p()
        self.call("ml_tensors_info_get_tensor_type", info, index, byref(number))
        self.call("ml_tensors_info_get_tensor_dimension", info, index, dimension)
        self.call("ml_tensors_info_get_tensor_name", info, index, byref(text))
        name = ctypes.string_at(text).decode(errors="replace") if text else ""
        self.c.g_free(text)
        sizes = list(dimension)
        if 0 in sizes:
            del sizes[sizes.index(0) :]
        else:  # Release 1.8.3 fills all sixteen with ones.
            while len(sizes) > _OLD_RANK and sizes[-1] == 1:
                sizes.pop()
        if number.value not in _DTYPES:
            raise CallError(f"it has no type for {noun} {index}")
        # nnfw gives an unknown size as -1, from which a DATA of 16 GiB would be made.
        if math.prod(sizes) >= 1 << 31:
            raise CallError(f"it gives {noun} {index} the impossible shape {sizes[::-1]}")
        return TensorSpec(
            name or f"{noun}{index}", (*sizes[::-1],), np.dtype(_DTYPES[number.value])
        )

    def _take_message(self) -> str:
        """The process has one message, which can be read once. The text is not ours to free."""
        text = self.c.ml_error() if hasattr(self.c, "ml_error") else None
        return " ".join((text or b"").decode(errors="replace").split())


def _load(named: str | None) -> tuple[str, ctypes.CDLL]:
    for name in [named] if named else LIBRARIES:
        try:
            return os.path.basename(name), ctypes.CDLL(name)
        except OSError as error:
            if named or find_library(name):
                raise BackendUnavailableError(
                    f"The ML API library {name} cannot be loaded: {error}."
                ) from None
    raise BackendUnavailableError(NOT_INSTALLED)
