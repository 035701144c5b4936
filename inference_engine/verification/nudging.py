"""A model with each float weight moved by a rounding error."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from inference_engine.models.tflite import slots
from inference_engine.models.tflite.read import DTYPES, Tensor, read_outline
from inference_engine.runner import Model
from inference_engine.verification.tolerance import QUANTIZED

#: A constant of fewer bytes may be a setting, such as an exponent or a resize's scales.
_SMALLEST = 64
#: An ONNX tensor's `data_type = FLOAT`, as protobuf writes it.
_FLOAT_TYPE = b"\x10\x01"


def has_float_weights(model: Model) -> bool:
    return model.format == "onnx" or (model.format == "tflite" and bool(_tflite_weights(model)))


def nudged(model: Model, random: np.random.Generator) -> Model:
    from inference_engine.models.onnx.wire import Message, read_model

    def moved(data: Any, dtype: str) -> bytes:
        weights = np.frombuffer(data, dtype)
        factors = 1 + random.integers(-1, 2, len(weights), np.int8) * np.float32(QUANTIZED.jitter)
        with np.errstate(all="ignore"):
            return bytes((weights * factors).astype(dtype))

    def nudge(tensor: Message) -> list[Any]:
        raw = b"".join(tensor.raw("raw_data"))
        if len(raw) < _SMALLEST or len(raw) % 4 or _FLOAT_TYPE not in tensor.replaced(raw_data=[]):
            return tensor.replaced()
        return tensor.replaced(raw_data=[[moved(raw, "float32")]])

    if model.format == "onnx":
        return replace(model, data=b"".join(read_model(model.buffer).packed(nudge)))
    data = bytearray(model.buffer)
    for tensor in _tflite_weights(model):
        span = slice(tensor.address, tensor.address + tensor.nbytes)
        data[span] = moved(model.buffer[span], DTYPES[tensor.type])
    return replace(model, data=bytes(data))


def _tflite_weights(model: Model) -> list[Tensor]:
    tensors = (tensor for graph in read_outline(model.contents[0]) for tensor in graph.tensors)
    floats = (tensor for tensor in tensors if DTYPES.get(tensor.type) in ("float32", "float16"))
    dense = (tensor for tensor in floats if tensor.table.table(slots.Tensor.SPARSITY) is None)
    return [tensor for tensor in dense if tensor.constant and tensor.nbytes >= _SMALLEST]
