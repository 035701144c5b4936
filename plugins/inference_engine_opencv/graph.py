"""A .tflite graph being copied for OpenCV, with the layout that it will give each tensor."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from inference_engine.models.schema import pack, schema
from inference_engine.tensors import Array
from inference_engine_opencv import names


class Value(NamedTuple):
    """A tensor of the copy. Its shape is the file's, whatever the layout; -1 is dynamic."""

    number: int
    shape: tuple[int, ...]
    nchw: bool


#: An operator's input. An array is a constant.
Operand = Value | Array


class Graph:
    def __init__(self) -> None:
        self.schema = schema("tflite")
        self._main = self.schema.SubGraphT()
        self._main.name = "main"  # OpenCV crashes on a subgraph that has no name.
        self._main.tensors, self._main.operators, self._main.inputs = [], [], []
        self._model = self.schema.ModelT()
        self._model.version, self._model.subgraphs = 3, [self._main]
        self._model.buffers, self._model.operatorCodes = [self.schema.BufferT()], []

    def input(self, shape: Sequence[int]) -> Value:
        value = self._tensor(shape, nchw=len(shape) == 4)
        self._main.tensors[value.number].name = names.input_name(len(self._main.inputs))
        self._main.inputs.append(value.number)
        return value

    def add(
        self,
        kind: str,
        options: Any,
        inputs: Sequence[Operand],
        shapes: Sequence[Sequence[int]],
        nchw: bool,
    ) -> list[Value]:
        """Append an operator, and return its outputs."""
        code = self.schema.OperatorCodeT()
        code.builtinCode = getattr(self.schema.BuiltinOperator, kind)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        operator = self.schema.OperatorT()
        operator.opcodeIndex = len(self._model.operatorCodes)
        self._model.operatorCodes.append(code)
        if options is not None:
            table = type(options).__name__.removesuffix("T")
            operator.builtinOptionsType = getattr(self.schema.BuiltinOptions, table)
            operator.builtinOptions = copy.copy(options)
        operator.inputs = [x.number if isinstance(x, Value) else self._constant(x) for x in inputs]
        outputs = [self._tensor(shape, nchw) for shape in shapes]
        operator.outputs = [value.number for value in outputs]
        self._main.operators.append(operator)
        return outputs

    def reshape(self, value: Value, shape: Sequence[int]) -> Value:
        """The same numbers in the file's order. `shape` may hold one -1."""
        nchw = value.nchw and len(shape) == 4
        if nchw and not (_same_in_both_layouts(value.shape) and _same_in_both_layouts(shape)):
            # OpenCV puts the numbers back in order only when it leaves four dimensions.
            value, nchw = self.reshape(value, [-1]), False
        return self.add("RESHAPE", None, [value, np.array(shape, np.int32)], [shape], nchw)[0]

    def finish(self, outputs: Sequence[Value]) -> bytes:
        for position, value in enumerate(outputs):
            self._main.tensors[value.number].name = names.output_name(position, value.nchw)
        self._main.outputs = [value.number for value in outputs]
        return pack(self._model, "tflite")

    def _tensor(self, shape: Sequence[int], nchw: bool) -> Value:
        tensor = self.schema.TensorT()
        # OpenCV joins operators by these names, which a file may repeat or leave out.
        tensor.name = f"tensor:{len(self._main.tensors)}"
        tensor.shape = [1 if size == -1 else size for size in shape]
        self._main.tensors.append(tensor)
        return Value(len(self._main.tensors) - 1, tuple(shape), nchw)

    def _constant(self, array: Array) -> int:
        # One for each use, because OpenCV reorders some constants in place.
        index = self._tensor(array.shape, nchw=False).number
        buffer = self.schema.BufferT()
        buffer.data = np.frombuffer(array.tobytes(), np.uint8)
        self._main.tensors[index].type = getattr(self.schema.TensorType, array.dtype.name.upper())
        self._main.tensors[index].buffer = len(self._model.buffers)
        self._model.buffers.append(buffer)
        return index


def _same_in_both_layouts(shape: Sequence[int]) -> bool:
    return shape[3] == 1 or shape[1] == shape[2] == 1
