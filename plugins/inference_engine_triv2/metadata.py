"""Turns a .tvn file's metadata, as the shim copied it out, into a signature."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from inference_engine.errors import ModelError
from inference_engine.runner import Model
from inference_engine.tensors import Quantization, Signature, TensorSpec

_VERSION = 3
_DTYPES = {8: "uint8", 16: "int16"}
#: A tensor of this many bytes is taken for damage, not for a wish to allocate it.
_LARGEST = 1 << 32


def read(described: Any, model: Model) -> Signature:
    """Check a `struct ie_model`, and fill in the size of each of its tensors."""
    if described.version != _VERSION:
        raise ModelError(
            f"{model.name} is in version {described.version} of the .tvn format, and TRIV2 runs "
            f"version {_VERSION}. Compile it for TRIV2."
        )
    if described.size > len(model.buffer):
        raise ModelError(
            f"{model.name} is truncated: it has {len(model.buffer)} of {described.size} bytes. "
            "Copy or download it again."
        )
    inputs = tuple(_tensors(described.inputs, "tvn_input", model))
    outputs = tuple(_tensors(described.outputs, "tvn_out", model))
    if model.signature is not None:
        inputs = _named(inputs, model.signature.inputs, model)
        outputs = _named(outputs, model.signature.outputs, model)
    return Signature(inputs=inputs, outputs=outputs)


def _tensors(side: Any, prefix: str, model: Model) -> Iterator[TensorSpec]:
    if not side.count:
        raise ModelError(f"{model.name} is damaged: its count of tensors is impossible.")
    for index, tensor in enumerate(side.tensors[0 : side.count]):
        name = f"{prefix}{index}"
        if tensor.bits not in _DTYPES:
            raise ModelError(
                f"{name} of {model.name} is neither QASYMM8 nor QSYMM16, the types that TRIV2 has."
            )
        usable = 0 < tensor.scale < math.inf
        quantization = Quantization(tensor.scale, tensor.zero_point) if usable else None
        shape = tuple(tensor.shape[0 : tensor.rank])
        spec = TensorSpec(name, shape, np.dtype(_DTYPES[tensor.bits]), quantization)
        if not 0 < spec.nbytes < _LARGEST:
            raise ModelError(f"{model.name} is damaged: it gives {name} as {spec}.")
        tensor.bytes = spec.nbytes
        yield spec


def _named(
    found: tuple[TensorSpec, ...], declared: tuple[TensorSpec, ...], model: Model
) -> tuple[TensorSpec, ...]:
    """A descriptor may name the tensors, but not contradict the file."""
    if [(s.dtype, s.smallest_shape) for s in declared] != [(s.dtype, s.shape) for s in found]:
        raise ModelError(
            f"{model.name} has {', '.join(map(str, found))} where its descriptor says "
            f"{', '.join(map(str, declared)) or 'nothing'}. Correct the descriptor."
        )
    return tuple(replace(spec, name=d.name) for spec, d in zip(found, declared, strict=True))
