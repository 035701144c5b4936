"""Three faults of TFLite's own kernels, which every runtime that is built on them has.

- FULLY_CONNECTED reads an int8 input as uint8 when its output is int16.
- The detector's post-processing leaves whatever was in memory in the rows past its count.
- A bias whose one axis is not the one that it names as quantised, as older converters wrote it, is
  refused.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from inference_engine.errors import BackendUnavailableError, ModelError
from inference_engine.models.tflite import slots
from inference_engine.models.tflite.edit import Editor, integers
from inference_engine.models.tflite.flatbuffer import Table, TruncatedError
from inference_engine.models.tflite.read import operator_codes
from inference_engine.runner import Model

_DETECTOR = "TFLite_Detection_PostProcess"
_CONV_2D, _DEPTHWISE_CONV_2D, _FULLY_CONNECTED, _TRANSPOSE_CONV = 3, 4, 9, 67
#: By operator, the position of its bias among its inputs.
_BIASES = {_CONV_2D: 2, _DEPTHWISE_CONV_2D: 2, _FULLY_CONNECTED: 2, _TRANSPOSE_CONV: 3}
_INT16, _INT8 = 7, 9

#: The position of a count among a model's outputs, and those of the rows that it counts.
Counted = tuple[int, list[int]]


def mended(model: Model, *, zeroes_rows: bool = False) -> tuple[Model, list[Counted]]:
    """The model, rewritten only if it has to be, and the outputs that are left to the caller.

    A caller that `zeroes_rows` past each count itself spares the usual detector a rewrite.
    """
    try:
        counted = _left_to_caller(Table.root(model.buffer))
    except (TruncatedError, IndexError):  # The runtime will say what is wrong with the file.
        return model, []
    if counted is not None and (zeroes_rows or not counted):
        return model, counted
    try:
        main = Editor.open(model.buffer, model.format)
    except BackendUnavailableError as error:
        raise error.reworded(
            f"{model.name} has a FULLY_CONNECTED from int8 to int16, a bias from an older "
            f"converter or a {_DETECTOR} inside its graph, which TFLite computes wrongly. "
            f"{error.reason}"
        ) from None
    for editor in main.subgraphs():
        for tensor in editor.tensors:
            if tensor.quantization is not None and len(integers(tensor.shape)) == 1:
                tensor.quantization.quantizedDimension = 0
        editor.operators[:] = [new for old in editor.operators for new in _rewritten(editor, old)]
    return dataclasses.replace(model, data=main.pack()), []


def _left_to_caller(root: Table) -> list[Counted] | None:
    """None where only a rewrite helps. It reads far less of the file than `read_outline` would."""
    codes, counted = operator_codes(root), []
    for number, graph in enumerate(root.tables(slots.Model.SUBGRAPHS)):
        tensors = graph.tables(slots.SubGraph.TENSORS)
        for operator in graph.tables(slots.SubGraph.OPERATORS):
            code, custom = codes[operator.scalar(slots.Operator.OPCODE_INDEX, "I")]
            inputs = operator.vector(slots.Operator.INPUTS, "i")
            place = _BIASES.get(code, len(inputs))
            bias = inputs[place] if place < len(inputs) else -1
            if bias >= 0 and _quantized_axis(tensors[bias]):
                return None
            if code == _FULLY_CONNECTED:
                ends = tensors[inputs[0]], tensors[operator.vector(slots.Operator.OUTPUTS, "i")[0]]
                if [end.scalar(slots.Tensor.TYPE, "b") for end in ends] == [_INT8, _INT16]:
                    return None
            elif custom == _DETECTOR and operator.count(slots.Operator.OUTPUTS) == 4:
                if number > 0 or (found := _counted(graph, operator)) is None:
                    return None
                counted.append(found)
    return counted


def _quantized_axis(tensor: Table) -> int:
    table = tensor.table(slots.Tensor.QUANTIZATION)
    return table.scalar(slots.QuantizationParameters.QUANTIZED_DIMENSION, "i") if table else 0


def _counted(graph: Table, detector: Table) -> Counted | None:
    """None unless the count is an output, and no operator reads the rows."""
    outputs = graph.vector(slots.SubGraph.OUTPUTS, "i")
    *rows, count = detector.vector(slots.Operator.OUTPUTS, "i")
    operators = graph.tables(slots.SubGraph.OPERATORS)
    read = {index for each in operators for index in each.vector(slots.Operator.INPUTS, "i")}
    if count not in outputs or read.intersection(rows):
        return None
    return outputs.index(count), [place for place, index in enumerate(outputs) if index in rows]


def _rewritten(editor: Editor, operator: Any) -> list[Any]:
    kind = editor.kind(operator)
    if kind == _DETECTOR and len(operator.outputs) == 4:
        return [operator, *_masks(editor, operator)]
    if (
        kind == "FULLY_CONNECTED"
        and editor.is_type(operator.inputs[0], "INT8")
        and editor.is_type(operator.outputs[0], "INT16")
    ):
        return [*_widening(editor, operator), operator]
    return [operator]


def _widening(editor: Editor, dense: Any) -> list[Any]:
    """The same steps as int16 about zero, which is exact, and for which the kernel is right."""
    source = dense.inputs[0]
    wide = dense.inputs[0] = editor.add_tensor(editor.dynamic_shape(source), "INT16")
    quantization = editor.tensors[wide].quantization = editor.schema.QuantizationParametersT()
    quantization.scale, quantization.zeroPoint = editor.scales(source), [0]
    if any(integers(getattr(editor.tensors[dense.outputs[0]].quantization, "zeroPoint", None))):
        raise ModelError(
            "A FULLY_CONNECTED from int8 to int16 has an output whose zero point is not 0, which "
            "TFLite computes wrongly.",
            advice="Export the model with int8 or symmetric int16 activations.",
        )
    real = editor.add_tensor(editor.dynamic_shape(source), "FLOAT32")  # TFLite 2.14 needs the step.
    return [
        editor.new_operator("DEQUANTIZE", [source], [real]),
        editor.new_operator("QUANTIZE", [real], [wide]),
    ]


def _masks(editor: Editor, detector: Any) -> list[Any]:
    """Operators that keep row n only where n is at most the count, counting from 1."""
    operators = []

    def add(kind: str, type: str, *inputs: int, options: Any = None) -> int:
        output = editor.add_tensor([], type)
        operators.append(editor.new_operator(kind, inputs, [output], options))
        return output

    *rows, count = detector.outputs
    raw = [editor.add_tensor(editor.dynamic_shape(index), "FLOAT32") for index in rows]
    detector.outputs = [*raw, count]
    zero, one, axis, last = (
        editor.add_constant(np.asarray(value))
        for value in (np.float32(0), np.float32(1), np.int32(1), np.int32(2))
    )
    ones = add("ADD", "FLOAT32", add("ZEROS_LIKE", "FLOAT32", raw[2]), one)
    places = add("CUMSUM", "FLOAT32", ones, axis, options=editor.schema.CumsumOptionsT())
    kept = add("LESS_EQUAL", "BOOL", places, count)
    masks = add("EXPAND_DIMS", "BOOL", kept, last), kept, kept
    for mask, source, target in zip(masks, raw, rows, strict=True):
        operators.append(editor.new_operator("SELECT_V2", [mask, source, zero], [target]))
    return operators
