"""Keeps from onert what it crashes on or gets wrong, and mends what can be mended."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

import numpy as np

from inference_engine.errors import ModelError
from inference_engine.models.schema import Editor
from inference_engine.runner import Model
from inference_engine_one import nnfw

_ADVICE = "Use another backend, or give it those operators with [ONE] op fallback = TFLITE."

#: Kernels that index four dimensions, whatever the tensor has.
_AT_MOST_4D = {"MAXIMUM", "MINIMUM", "SLICE"}
_CONVOLUTIONS = {"CONV_2D", "DEPTHWISE_CONV_2D"}
_FLOAT32, _INT8 = 0, 9
_RELU_N1_TO_1 = 2
_SAME, _VALID = 0, 1


def screen(model: Model) -> Model:
    _check_signature(model)
    main = Editor.open(model.data, model.format)
    mended = single = False
    for number, editor in enumerate(main.subgraphs()):
        operators = []
        for position, operator in enumerate(editor.operators):
            kind, graph = editor.kind(operator), editor.graph
            if kind == "CONV_2D" and (pad := _pad_apart(editor, operator)):
                operators.append(pad)
                mended = True
            if fault := _fault(kind, editor.is_custom(operator), graph, operator):
                place = f"operator {position} ({kind}) of subgraph {number}"
                if not number:
                    place = f"operator {model.operator_number(position)} ({kind})"
                raise ModelError(
                    f"onert cannot run {place} of {model.name}: {fault}.", advice=_ADVICE
                )
            operators.append(operator)
            single |= kind in _CONVOLUTIONS and _is_hybrid(_inputs(graph, operator))
            if kind == "FULLY_CONNECTED" and len(editor.dynamic_shape(operator.outputs[0])) != 2:
                operators.append(_restore_shape(editor, operator))
                mended = True
        editor.operators[:] = operators
    if single:
        model = _with_batch_of_one(model)
    return dataclasses.replace(model, data=main.pack()) if mended else model


def _check_signature(model: Model) -> None:
    for spec in (*model.signature.inputs, *model.signature.outputs) if model.signature else ():
        if spec.dtype.name not in nnfw.TYPES.values() or len(spec.shape) > nnfw.MAX_RANK:
            raise ModelError(
                f'onert cannot take or give "{spec.name}" of {model.name}, which is {spec}: its '
                f"tensors have up to {nnfw.MAX_RANK} dimensions and are one of "
                f"{', '.join(sorted(set(nnfw.TYPES.values())))}.",
                advice="Use another backend.",
            )


def _fault(kind: str, custom: bool, graph: Any, operator: Any) -> str | None:
    inputs, options = _inputs(graph, operator), operator.builtinOptions
    if custom:
        return "it is a custom operator, and onert crashes on those"
    if any(tensor.isVariable for tensor in inputs):
        return "it keeps state in a variable tensor, and onert crashes on those"
    if kind in _AT_MOST_4D and any(len(_shape(tensor)) > 4 for tensor in inputs):
        return "onert gives wrong values for it above four dimensions"
    if (
        kind == "RESIZE_BILINEAR"
        and inputs[0].type == _INT8
        and options
        and options.halfPixelCenters
    ):
        return "onert gives wrong values for int8 with half-pixel centres"
    if kind in _CONVOLUTIONS and _is_hybrid(inputs) and _shape(inputs[0])[0] > 1:
        return "onert crashes on a batch of float data with quantised weights"
    if kind == "CONV_2D" and _mistaken_for_dense(inputs, options):
        return "onert gives wrong values where a padded kernel can have exactly the image's size"
    if kind == "FULLY_CONNECTED" and _is_hybrid(inputs):
        if np.size(getattr(inputs[1].quantization, "scale", ())) > 1:
            return "onert gives wrong values for float data with per-channel quantised weights"
        if options and options.fusedActivationFunction == _RELU_N1_TO_1:
            return "onert exits on quantised weights with a fused RELU_N1_TO_1"
    return None


def _inputs(graph: Any, operator: Any) -> list[Any]:
    indices = () if operator.inputs is None else operator.inputs
    return [graph.tensors[index] for index in indices if index >= 0]


def _is_hybrid(inputs: list[Any]) -> bool:
    """Float data with quantised weights, as dynamic-range quantisation leaves them."""
    return bool(inputs[0].type == _FLOAT32 and inputs[1].type != _FLOAT32)


def _mistaken_for_dense(inputs: list[Any], options: Any) -> bool:
    """onert computes one position only, if the kernel covers the image and no padding leads.

    A dynamic image may come in that size.
    """
    if inputs[0].type != _FLOAT32 or options.padding != _SAME:
        return False
    if (options.dilationHFactor, options.dilationWFactor) != (1, 1):
        return False
    image, kernel = _shape(inputs[0])[1:3], _shape(inputs[1])[1:3]
    if any(size not in (-1, extent) for size, extent in zip(image, kernel, strict=True)):
        return False
    strides = options.strideH, options.strideW
    return bool(max((k - 1) // s * s for k, s in zip(kernel, strides, strict=True)) == 1)


def _pad_apart(editor: Editor, convolution: Any) -> Any:
    """A PAD to go before a convolution that onert would mistake, where one suits every size."""
    graph = editor.graph
    inputs, options = _inputs(graph, convolution), convolution.builtinOptions
    if not _mistaken_for_dense(inputs, options) or (options.strideH, options.strideW) != (1, 1):
        return None
    margins = [0, *(extent - 1 for extent in _shape(inputs[1])[1:3]), 0]
    padded = copy.copy(inputs[0])
    padded.name, padded.buffer = (padded.name or b"") + b"/padded", 0
    padded.shape = np.add(padded.shape, margins).tolist()
    sizes = zip(_shape(inputs[0]), padded.shape, strict=True)
    padded.shapeSignature = [-1 if old == -1 else new for old, new in sizes]
    source, target = convolution.inputs[0], len(graph.tensors)
    graph.tensors.append(padded)
    convolution.inputs, options.padding = [target, *convolution.inputs[1:]], _VALID
    sizes_after = editor.add_constant(np.array([[0, m] for m in margins], np.int32))
    return editor.new_operator("PAD", [source, sizes_after], [target])


def _with_batch_of_one(model: Model) -> Model:
    """Fix a dynamic batch at 1, so that the session refuses a larger one."""
    if model.signature is None:
        return model
    inputs = tuple(
        dataclasses.replace(spec, shape=spec.smallest_shape[:1] + spec.shape[1:])
        for spec in model.signature.inputs
    )
    return dataclasses.replace(model, signature=dataclasses.replace(model.signature, inputs=inputs))


def _restore_shape(editor: Editor, dense: Any) -> Any:
    """onert ignores keep_num_dims, so give its matrix a tensor of its own and reshape that."""
    graph = editor.graph
    result = graph.tensors[dense.outputs[0]]
    shape = _shape(result)
    if not shape or shape.count(-1) > 1:
        raise ModelError(f"onert cannot keep the shape {shape} in FULLY_CONNECTED.", advice=_ADVICE)
    matrix = copy.copy(result)
    matrix.name = (result.name or b"") + b"/matrix"
    matrix.shape = [int(np.prod(result.shape[:-1])), shape[-1]]
    matrix.shapeSignature = [-1, shape[-1]] if -1 in shape else None
    target, dense.outputs = dense.outputs[0], [len(graph.tensors)]
    graph.tensors.append(matrix)
    sizes = editor.add_constant(np.array(shape, np.int32))
    return editor.new_operator("RESHAPE", [dense.outputs[0], sizes], [target])


def _shape(tensor: Any) -> list[int]:
    given = (s for s in (tensor.shapeSignature, tensor.shape) if s is not None and len(s))
    return list(map(int, next(given, ())))
