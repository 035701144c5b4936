"""Recognises an ONNX file, and reads its signature and metadata."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from inference_engine.errors import ModelError
from inference_engine.models.files import check_fits
from inference_engine.models.onnx.wire import Message, damaged, read_model
from inference_engine.models.onnx.zipmap import zipped_outputs
from inference_engine.tensors import Signature, TensorSpec

# The protobuf keys of the ModelProto fields that can follow ir_version.
_SECOND_FIELDS = (0x12, 0x1A, 0x22, 0x28, 0x32, 0x3A, 0x42)
#: NumPy's codes for TensorProto.DataType, from 1. It has none for the later ones.
_DTYPES = dict(enumerate("f4 u1 i1 u2 i2 i4 i8 O ? f2 f8 u4 u8 c8 c16".split(), 1))  # noqa: SIM905


def sniff(data: bytes) -> bool:
    """ONNX has no magic, but every writer starts with field 1, a small IR version."""
    return len(data) > 3 and data[0] == 0x08 and 0 < data[1] < 32 and data[2] in _SECOND_FIELDS


def read_signature(data: bytes) -> Signature:
    root = read_model(data)
    graph = root.one("graph")
    if not graph.raw("output"):
        raise damaged("it holds no graph")
    weights = {tensor.text("name") for tensor in graph.each("initializer")}
    weights |= {sparse.one("values").text("name") for sparse in graph.each("sparse_initializer")}
    inputs = tuple(_spec(v) for v in graph.each("input") if v.text("name") not in weights)
    # Before IR version 4 every weight had to be listed as an input, and none could be given.
    listed = graph.each("input") if root.integer("ir_version") >= 4 else ()
    optional = tuple(_spec(v) for v in listed if v.text("name") in weights and _dtype(v))
    zipped = zipped_outputs(graph)
    outputs = tuple(
        TensorSpec(name, (-1, len(zipped[name])), np.dtype(np.float32))
        if (name := value.text("name")) in zipped
        else _spec(value)
        for value in graph.each("output")
    )
    check_fits(sum(spec.nbytes for spec in inputs + outputs), "its inputs and outputs")
    if any(spec.dynamic for spec in inputs) and not all(spec.dynamic for spec in outputs):
        outputs = _brought_up_to_date(outputs, data, inputs)
    operators = len(graph.raw("node"))
    return Signature(inputs=inputs, outputs=outputs, optional=optional, operators=operators)


def onnx_nodes(data: Any) -> Iterator[Message]:
    """Those of the main graph."""
    return read_model(data).one("graph").each("node")


def operator_types(data: Any) -> list[str]:
    return [node.text("op_type") for node in onnx_nodes(data)]


def properties(data: Any) -> dict[str, str]:
    return read_model(data).pairs("metadata_props")


def _dtype(value: Message) -> str | None:
    return _DTYPES.get(value.one("type").one("tensor_type").integer("elem_type"))


def _spec(value: Message) -> TensorSpec:
    name, tensor = value.text("name"), value.one("type").one("tensor_type")
    if (code := _dtype(value)) is None:
        raise ModelError(
            f'has an input or output, "{name}", that is not a tensor of a type that NumPy has. '
            "Export the model with tensors of numbers, bools or strings there."
        )
    sizes = [size.integer("dim_value") for size in tensor.one("shape").each("dim")]
    shape = tuple(size if size > 0 else -1 for size in sizes)
    return TensorSpec(name, shape, np.dtype(code), unknown_rank=not tensor.raw("shape"))


def _brought_up_to_date(
    outputs: tuple[TensorSpec, ...], data: bytes, inputs: Sequence[TensorSpec]
) -> tuple[TensorSpec, ...]:
    """Opens the fixed sizes of outputs that ONNX's shape inference shows to follow the inputs.

    Making an input dynamic after export leaves the outputs as they were for one size.
    """
    if importlib.util.find_spec("onnx") is None:
        return outputs
    import onnx

    def without_weights(tensor: Message) -> list[Any]:
        large = sum(map(len, tensor.raw("raw_data"))) > 1024
        return tensor.replaced(raw_data=[]) if large else tensor.replaced()

    try:
        model = onnx.load_model_from_string(b"".join(read_model(data).packed(without_weights)))
        del model.graph.value_info[:]
        for value in model.graph.output:
            value.type.tensor_type.ClearField("shape")
        declared = {value.name: value.type.tensor_type.shape.dim for value in model.graph.input}
        for batch, extent in (2, 96), (3, 160):
            for spec in inputs:
                for axis in (axis for axis, size in enumerate(spec.shape) if size == -1):
                    declared[spec.name][axis].dim_value = extent if axis else batch
            inferred = onnx.shape_inference.infer_shapes(model, data_prop=True).graph.output
            shapes = (value.type.tensor_type.shape.dim for value in inferred)
            outputs = tuple(map(_opened, outputs, shapes))
    except Exception:  # Whether the model can run is for its runtime to say.
        pass
    return outputs


def _opened(spec: TensorSpec, inferred: Sequence[Any]) -> TensorSpec:
    if len(inferred) != len(spec.shape):
        return replace(spec, shape=(), unknown_rank=True) if inferred else spec
    pairs = zip(spec.shape, (size.dim_value for size in inferred), strict=True)
    # A size that inference could not work out is 0.
    return replace(spec, shape=tuple(old if new <= 0 or new == old else -1 for old, new in pairs))
