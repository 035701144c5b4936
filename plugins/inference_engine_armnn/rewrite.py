"""Puts a .tflite model in the form that PyArmNN's parser reads correctly, or refuses it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from inference_engine.errors import ModelError
from inference_engine.models.schema import pack
from inference_engine.runner import Model
from inference_engine_armnn.graph import Graph, integers
from inference_engine_armnn.limits import objection

#: For operators that take axes as a tensor: the position of that input, and of the data.
_AXES = {"MEAN": (1, 0), "SPLIT": (0, 1), "TRANSPOSE": (1, 0)}


def for_parser(model: Model) -> Model:
    graph = Graph(model.data)
    _widen_half_weights(graph)
    for operator in graph.operators:
        while operator.inputs[-1:] == [-1]:  # A bias that is left out.
            operator.inputs.pop()
    if reason := objection(graph):
        raise ModelError(
            f"PyArmNN cannot run {model.name} correctly: {reason}. Ask for another backend, or set "
            "[ARMNN] op fallback = TFLITE."
        )
    for operator in graph.operators:
        _count_axes_from_the_front(graph, operator)
    graph.operators[:] = [new for old in graph.operators for new in _mend_pad(graph, old)]
    for tensor in graph.tensors:
        tensor.shape = tensor.shape or [1]  # It has no scalars.
        if len(tensor.shape) == 1 and tensor.quantization is not None:
            tensor.quantization.quantizedDimension = 0  # Old files give a bias its filter's axis.
    # It binds by name, and a file's names may be empty or repeated.
    for role, indices in (("input", graph.main.inputs), ("output", graph.main.outputs)):
        for position, index in enumerate(indices):
            graph.tensors[index].name = f"{role} {position}"
    # It would merge every subgraph into one network, and has no operator that calls one.
    graph.tree.subgraphs, graph.tree.signatureDefs = [graph.main], None
    return replace(model, data=pack(graph.tree, "tflite"))


def _widen_half_weights(graph: Graph) -> None:
    """It has no float16 tensors, so store what each DEQUANTIZE of such a constant would give."""
    widened = {}
    for operator in list(graph.operators):
        if graph.kind(operator) != "DEQUANTIZE" or operator.outputs[0] in graph.main.outputs:
            continue
        source = operator.inputs[0]
        if graph.is_type(source, "FLOAT16") and (data := graph.data(source)):
            value = np.frombuffer(data, "<f2").astype("<f4")
            widened[operator.outputs[0]] = graph.add_tensor(graph.shape(source), "FLOAT32", value)
            graph.operators.remove(operator)
    for operator in graph.operators:
        operator.inputs = [widened.get(index, index) for index in operator.inputs]


def _count_axes_from_the_front(graph: Graph, operator: Any) -> None:
    """It reads axes as unsigned, and divides twice for an axis that a MEAN names twice."""
    kind, options = graph.kind(operator), operator.builtinOptions

    def rank(index: int) -> int:
        return len(graph.shape(index)) or 1

    if kind in _AXES and graph.is_type(operator.inputs[_AXES[kind][0]], "INT32"):
        position, data = _AXES[kind]
        axes = np.frombuffer(graph.data(operator.inputs[position]), "<i4")
        axes = axes % rank(operator.inputs[data])
        axes = np.unique(axes) if kind == "MEAN" else axes
        operator.inputs[position] = graph.add_tensor([axes.size], "INT32", axes.astype("<i4"))
    elif kind in ("PACK", "UNPACK") and options is not None:
        options.axis %= rank(operator.outputs[0] if kind == "PACK" else operator.inputs[0])
    elif kind == "SQUEEZE" and options is not None:
        options.squeezeDims = [a % rank(operator.inputs[0]) for a in integers(options.squeezeDims)]


def _mend_pad(graph: Graph, operator: Any) -> list[Any]:
    if graph.kind(operator) != "PAD":
        return [operator]
    if graph.is_type(operator.inputs[0], "INT8", "UINT8"):
        return _pad_as_floats(graph, operator)
    return _keep_apart(graph, operator) if _is_misfolded(graph, operator) else [operator]


def _is_misfolded(graph: Graph, pad: Any) -> bool:
    """Its optimiser makes any PAD the next convolution's margins, in place of that one's own."""
    before, after = graph.shape(pad.inputs[0]), graph.shape(pad.outputs[0])
    spatial = before[::3] == after[::3]
    return any(
        not spatial or getattr(operator.builtinOptions, "padding", 0) == graph.schema.Padding.SAME
        for operator in graph.operators
        if pad.outputs[0] in operator.inputs and graph.kind(operator) == "CONV_2D"
    )


def _keep_apart(graph: Graph, pad: Any) -> list[Any]:
    target = pad.outputs[0]
    shape = graph.shape(target)
    pad.outputs[0] = graph.add_tensor(shape, "FLOAT32")
    reshape = graph.new_operator("RESHAPE", pad.outputs[0], target)
    reshape.inputs.append(graph.add_tensor([len(shape)], "INT32", np.array(shape, "<i4")))
    return [pad, reshape]


def _pad_as_floats(graph: Graph, operator: Any) -> list[Any]:
    """It pads a quantised tensor with the stored value 0, not the real one."""
    source, target = operator.inputs[0], operator.outputs[0]
    operator.inputs[0] = graph.add_tensor(graph.shape(source), "FLOAT32")
    operator.outputs[0] = graph.add_tensor(graph.shape(target), "FLOAT32")
    return [
        graph.new_operator("DEQUANTIZE", source, operator.inputs[0]),
        operator,
        graph.new_operator("QUANTIZE", operator.outputs[0], target),
    ]
