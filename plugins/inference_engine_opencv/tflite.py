"""Rewrites a .tflite model into one that OpenCV computes as it was meant, or refuses it."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from inference_engine.errors import ModelError
from inference_engine.models.schema import Editor
from inference_engine.runner import Model
from inference_engine.tensors import Array
from inference_engine_opencv.graph import Graph, Operand, Value
from inference_engine_opencv.operators import Call, UnsupportedError, translate

_ADVICE = "Use another backend, or give it those operators with [OPENCV] op fallback = TFLITE."


def rewrite(model: Model) -> Model:
    editor = Editor.open(model.buffer)
    main, graph, tensors = editor.graph, Graph(), _Tensors(editor)
    for index in main.inputs:
        tensors.known[index] = graph.input(tensors.shape(index))
    for position, operator in enumerate(editor.operators):
        kind = editor.kind(operator)
        try:
            if editor.is_custom(operator):
                raise UnsupportedError("is not known to compute this custom operator correctly")
            _copy(graph, tensors, kind, operator)
        except UnsupportedError as error:
            place = f"operator {model.operator_number(position)} ({kind}) of {model.name}"
            raise ModelError(
                f"OpenCV cannot run {place}: OpenCV {error}.", advice=_ADVICE
            ) from None
    outputs = [tensors.known.get(index) for index in main.outputs]
    computed = [x for x in outputs if isinstance(x, Value) and x.number >= len(main.inputs)]
    if len({x.number for x in computed}) < len(outputs):
        raise ModelError(
            f"OpenCV cannot run {model.name}: an output is a constant, an input or a repeat of "
            "another.",
            advice="Use another backend.",
        )
    return dataclasses.replace(model, data=graph.finish(computed))


def _copy(graph: Graph, tensors: _Tensors, kind: str, operator: Any) -> None:
    indices, outputs = list(operator.inputs), operator.outputs
    while indices and indices[-1] == -1:  # An optional bias that is left out.
        indices.pop()
    for index in outputs:
        tensors.require_float32(index)
    widens = kind == "DEQUANTIZE" and tensors.type(indices[0]) == "float16"
    if widens and (weights := tensors.stored(indices[0])) is not None:
        tensors.known[outputs[0]] = weights.astype(np.float32)
        return
    inputs = [tensors.operand(index) for index in indices]
    call = Call(graph, kind, operator.builtinOptions, inputs, list(map(tensors.shape, outputs)))
    tensors.known.update(zip(outputs, translate(call), strict=True))


class _Tensors:
    """The file's tensors. `known` has what each input and each result became in the copy."""

    def __init__(self, editor: Editor) -> None:
        self._editor, self._tensors = editor, editor.tensors
        types = vars(editor.schema.TensorType)
        self._types: dict[int, str] = {
            code: name.lower() for name, code in types.items() if name.isupper()
        }
        self.known: dict[int, Operand] = {}

    def type(self, index: int) -> str:
        return self._types.get(self._tensors[index].type, "an unknown type")

    def shape(self, index: int) -> tuple[int, ...]:
        return tuple(self._editor.dynamic_shape(index))

    def require_float32(self, index: int) -> None:
        if (name := self.type(index)) != "float32":
            raise UnsupportedError(f"computes a .tflite in float32 only, and this has {name}")

    def stored(self, index: int) -> Array | None:
        tensor = self._tensors[index]
        data = self._editor.data(index) if tensor.buffer else b""
        if not data or tensor.sparsity is not None:
            return None
        return np.frombuffer(data, self.type(index)).reshape(tensor.shape)

    def operand(self, index: int) -> Operand:
        is_size = index not in self.known and self.type(index) == "int32"
        if not is_size:
            self.require_float32(index)
        operand = self.known[index] if index in self.known else self.stored(index)
        if operand is None or index < 0:
            raise UnsupportedError("has no state, sparse weights or inputs that are left out")
        return operand
