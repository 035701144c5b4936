"""A .tflite graph being copied for OpenCV, with the layout that it will give each tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from inference_engine.models.schema import Editor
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
        self._editor = Editor.new()  # OpenCV crashes on a subgraph that has no name.
        self.schema, self._main = self._editor.schema, self._editor.graph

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
        # A constant for each use, because OpenCV reorders some of them in place.
        constant = self._editor.add_constant
        numbers = [x.number if isinstance(x, Value) else constant(x) for x in inputs]
        outputs = [self._tensor(shape, nchw) for shape in shapes]
        results = [value.number for value in outputs]
        self._editor.operators.append(self._editor.new_operator(kind, numbers, results, options))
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
        return self._editor.pack()

    def _tensor(self, shape: Sequence[int], nchw: bool) -> Value:
        # OpenCV joins operators by name, which a file may repeat or leave out. Ours are distinct.
        stored = [1 if size == -1 else size for size in shape]
        return Value(self._editor.add_tensor(stored, "FLOAT32"), tuple(shape), nchw)


def _same_in_both_layouts(shape: Sequence[int]) -> bool:
    return shape[3] == 1 or shape[1] == shape[2] == 1
