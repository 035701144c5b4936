"""Recognises an ONNX file, and reads its signature with the `onnx` package."""

from __future__ import annotations

import importlib.util
from typing import Any

from inference_engine.errors import ModelError
from inference_engine.models.files import check_fits
from inference_engine.tensors import Signature, TensorSpec

# The protobuf keys of the ModelProto fields that can follow ir_version.
_SECOND_FIELDS = (0x12, 0x1A, 0x22, 0x28, 0x32, 0x3A, 0x42)


def sniff(data: bytes) -> bool:
    """ONNX has no magic, but every writer starts with field 1, a small IR version."""
    return len(data) > 3 and data[0] == 0x08 and 0 < data[1] < 32 and data[2] in _SECOND_FIELDS


def read_signature(data: bytes) -> Signature | None:
    """None without the `onnx` package, which leaves the signature to the runner."""
    if importlib.util.find_spec("onnx") is None:
        return None
    import onnx

    try:
        graph = onnx.load_model_from_string(data).graph
    except Exception as error:  # protobuf's DecodeError, from a package that we do not import.
        raise ModelError(f"is truncated or damaged ({error}). Copy or download it again.") from None
    if not graph.output:
        raise ModelError("is truncated or damaged: it holds no graph. Copy or download it again.")
    tensors = [*graph.initializer, *(a.t for node in graph.node for a in node.attribute)]
    if any(tensor.data_location == onnx.TensorProto.EXTERNAL for tensor in tensors):
        raise ModelError(
            "keeps its weights in other files. Save it as one file: "
            "onnx.save(onnx.load(path), new_path)"
        )
    weights = {tensor.name for tensor in graph.initializer}
    inputs = tuple(_spec(value) for value in graph.input if value.name not in weights)
    outputs = tuple(map(_spec, graph.output))
    check_fits(sum(spec.nbytes for spec in inputs + outputs), "its inputs and outputs")
    return Signature(inputs=inputs, outputs=outputs, operators=len(graph.node))


def operator_types(data: bytes) -> list[str]:
    import onnx

    return [node.op_type for node in onnx.load_model_from_string(data).graph.node]


def _spec(value: Any) -> TensorSpec:
    import onnx

    kind = value.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type) if kind.elem_type else None
    if dtype is None or dtype.kind not in "biufc" or dtype.isbuiltin != 1:
        raise ModelError(
            f'has an input or output, "{value.name}", that is not a tensor of NumPy numbers. '
            "Export the model with numeric or bool inputs and outputs."
        )
    shape = tuple(size.dim_value if size.dim_value > 0 else -1 for size in kind.shape.dim)
    return TensorSpec(value.name, shape, dtype)
