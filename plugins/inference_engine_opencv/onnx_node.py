"""One node of an ONNX graph, and the means to write others in its place."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from inference_engine.tensors import Array
from inference_engine_opencv import assertions
from inference_engine_opencv.onnx_shapes import Inferred, Shape

#: A tensor's name, or numbers for a constant. Python's integers become int64.
Operand = Any
INT64, DOUBLE = onnx.TensorProto.INT64, onnx.TensorProto.DOUBLE
#: The doc_string of a node that a rule has added, and which needs no rule itself.
HELPER = "inference_engine"


@dataclass
class Scope:
    """What is known of a model while it is rewritten."""

    opset: int
    external: Mapping[str, Any]
    constants: dict[str, Any] = field(default_factory=dict)
    tensors: Mapping[str, Inferred] = field(default_factory=dict)
    #: The tensors whose shapes the runner can infer from those of the inputs.
    foreseen: frozenset[str] = frozenset()
    counter: itertools.count[int] = field(default_factory=itertools.count)

    def new_name(self) -> str:
        return f"inference_engine:{next(self.counter)}"

    def array(self, tensor: Any) -> Array:
        if tensor.data_location == tensor.EXTERNAL:
            keys = {entry.key: entry.value for entry in tensor.external_data}
            dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
            file, count = self.external[keys["location"]], int(np.prod(tensor.dims))
            return np.frombuffer(file, dtype, count, int(keys.get("offset", 0))).reshape(
                tensor.dims
            )
        return np.asarray(numpy_helper.to_array(tensor))


class Node:
    """A rule reads the node here, and adds those that replace it to `written`."""

    def __init__(self, proto: Any, scope: Scope) -> None:
        self.proto, self.kind, self.scope = proto, proto.op_type, scope
        self.attributes = {a.name: helper.get_attribute_value(a) for a in proto.attribute}
        self.written: list[Any] = []

    def input(self, position: int = 0) -> str:
        """The name, or "" for an optional input that is left out."""
        return str(self.proto.input[position]) if position < len(self.proto.input) else ""

    def output(self, position: int = 0) -> str:
        return str(self.proto.output[position]) if position < len(self.proto.output) else ""

    def constant(self, name: str) -> Array | None:
        tensor = self.scope.constants.get(name)
        return None if tensor is None else self.scope.array(tensor)

    def shape(self, name: str) -> Shape | None:
        return self.scope.tensors.get(name, Inferred()).shape

    def dtype(self, name: str) -> np.dtype[Any]:
        """A tensor's type, which is `void` where it is not known."""
        code = self.scope.tensors.get(name, Inferred()).type
        return np.dtype(helper.tensor_dtype_to_np_dtype(code) if code else "V")

    def op(self, kind: str, *inputs: Operand, out: str = "", **attributes: Any) -> str:
        """Write an operator with one output, and return the name of that."""
        return self.ops(kind, inputs, [out or self.scope.new_name()], attributes)[0]

    def ops(
        self,
        kind: str,
        inputs: Sequence[Operand],
        outputs: Sequence[str],
        attributes: Mapping[str, Any],
    ) -> Sequence[str]:
        names = [
            x
            if isinstance(x, str)
            else self.op("Constant", value=numpy_helper.from_array(np.asarray(x)))
            for x in inputs
        ]
        self.written.append(helper.make_node(kind, names, outputs, **attributes))
        self.written[-1].doc_string = HELPER
        return outputs

    def keep(
        self, inputs: Mapping[int, Operand] = {}, outputs: Mapping[int, str] = {}, **more: Any
    ) -> None:
        """Write the node itself, with these inputs and outputs in place of its own."""
        count = max([len(self.proto.input), *(position + 1 for position in inputs)])
        operands = [inputs.get(position, self.input(position)) for position in range(count)]
        results = [outputs.get(position, name) for position, name in enumerate(self.proto.output)]
        self.ops(self.kind, operands, results, more)
        self.written[-1].ClearField("doc_string")
        self.written[-1].attribute.extend(a for a in self.proto.attribute if a.name not in more)

    def like(self, numbers: Operand, tensor: str) -> Operand:
        """Numbers in the type of a tensor."""
        if (dtype := self.dtype(tensor)).kind == "V":
            return self.op("CastLike", numbers, tensor)
        if isinstance(numbers, str):
            return self.op("Cast", numbers, to=helper.np_dtype_to_tensor_dtype(dtype))
        return np.asarray(numbers, dtype)

    def with_axes(self, kind: str, x: str, axes: Operand | None, **attributes: Any) -> str:
        """A reduction, Squeeze or Unsqueeze, whose axes moved from an attribute to an input."""
        if axes is None:
            return self.op(kind, x, **attributes)
        since = 18 if kind.startswith("Reduce") and kind != "ReduceSum" else 13
        if self.scope.opset >= since or isinstance(axes, str):
            return self.op(kind, x, axes, **attributes)
        return self.op(kind, x, axes=list(axes), **attributes)

    def size(self, tensor: str, axis: int) -> str:
        """One size of a tensor, as a scalar."""
        return self.op("Gather", self.op("Shape", tensor), axis)

    def vector(self, *scalars: Operand) -> str:
        return self.op("Concat", *(self.op("Reshape", x, [1]) for x in scalars), axis=0)

    def fail_if(self, wrong: str, cause: str) -> None:
        """End the run here if any of these bools is true."""
        flags = self.op("Reshape", self.op("Cast", wrong, to=INT64), [-1])
        failed = self.op("ReduceMax", self.op("Concat", flags, [0], axis=0))
        code = assertions.code(self.kind, cause)
        self.op("Reshape", [0], self.op("Add", self.op("Mul", failed, [code - 1]), [1]))

    def fail_unless_equal(self, a: Operand, b: Operand, cause: str) -> None:
        self.fail_if(self.op("Not", self.op("Equal", a, b)), cause)

    def fail_outside(self, numbers: str, low: Operand, high: Operand) -> None:
        """End the run unless these int64 lie from `low` to `high`."""
        outside = self.op("Or", self.op("Less", numbers, low), self.op("Greater", numbers, high))
        self.fail_if(outside, assertions.RANGE)
