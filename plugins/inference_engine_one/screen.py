"""Keeps from onert what it crashes on or gets wrong."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from inference_engine.errors import ModelError
from inference_engine.models.schema import Editor
from inference_engine.runner import Model
from inference_engine_one import nnfw
from inference_engine_one.rewrite import UnmendableError, drop_unused_graphs, mend

_ADVICE = "Use another backend, or give it those operators with [ONE] op fallback = TFLITE."

#: Kernels that index four dimensions, whatever the tensor has.
_AT_MOST_4D = {"MAXIMUM", "MINIMUM", "SLICE"}
_CONVOLUTIONS = {"CONV_2D", "DEPTHWISE_CONV_2D"}
_FLOAT32, _INT8 = 0, 9
_RELU_N1_TO_1 = 2
_LARGEST = 2**31 - 2**20


def screen(model: Model) -> Model:
    _check_signature(model)
    main = Editor.open(model.buffer, model.format)
    count, numbers = len(main.tree.subgraphs), drop_unused_graphs(main)
    mended, single = len(numbers) < count or _has_weights_outside(main, model), False
    for number, editor in zip(numbers, main.subgraphs(), strict=True):
        operators = []
        for position, operator in enumerate(editor.operators):
            kind = editor.kind(operator)
            try:
                if fault := _fault(editor, operator):
                    raise UnmendableError(fault)
                single |= kind in _CONVOLUTIONS and _is_hybrid(_inputs(editor, operator))
                operators += mend(editor, operator)
            except UnmendableError as error:
                place = f"operator {position} ({kind}) of subgraph {number}"
                if not number:
                    place = f"operator {model.operator_number(position)} ({kind})"
                raise ModelError(
                    f"onert cannot run {place} of {model.name}: {error}.", advice=_ADVICE
                ) from None
        mended |= len(operators) > len(editor.operators)
        editor.operators[:] = operators
    if single:
        model = _with_batch_of_one(model)
    if mended and len(model.buffer) >= _LARGEST:
        raise ModelError(
            f"onert crashes on weights that lie after the FlatBuffer, and {model.name} is too "
            "large to hold them inside one (2 GiB).",
            advice="Use another backend.",
        )
    return dataclasses.replace(model, data=main.pack()) if mended else model


def _has_weights_outside(editor: Editor, model: Model) -> bool:
    """onert crashes on weights that lie after the FlatBuffer. Packing moves them into it."""
    root = editor.schema.Model.GetRootAs(model.buffer, 0)
    return any(root.Buffers(index).Offset() > 1 for index in range(root.BuffersLength()))


def _check_signature(model: Model) -> None:
    for spec in (*model.signature.inputs, *model.signature.outputs) if model.signature else ():
        if spec.is_string:
            raise ModelError(
                f'onert has no string tensors, and "{spec.name}" of {model.name} is {spec}.',
                advice="Use the tflite backend.",
            )
        if spec.dtype.name not in nnfw.TYPES.values() or len(spec.shape) > nnfw.MAX_RANK:
            raise ModelError(
                f'onert cannot take or give "{spec.name}" of {model.name}, which is {spec}: its '
                f"tensors have up to {nnfw.MAX_RANK} dimensions and are one of "
                f"{', '.join(sorted(set(nnfw.TYPES.values())))}.",
                advice="Use another backend.",
            )


def _fault(editor: Editor, operator: Any) -> str | None:
    kind, inputs, options = (
        editor.kind(operator),
        _inputs(editor, operator),
        operator.builtinOptions,
    )
    if editor.is_custom(operator):
        return "it is a custom operator, and onert crashes on those"
    if any(editor.is_type(i, "STRING") for i in operator.inputs + operator.outputs if i >= 0):
        return "onert has no string tensors"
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
    if kind == "FULLY_CONNECTED" and _is_hybrid(inputs):
        if np.size(getattr(inputs[1].quantization, "scale", ())) > 1:
            return "onert gives wrong values for float data with per-channel quantised weights"
        if options and options.fusedActivationFunction == _RELU_N1_TO_1:
            return "onert exits on quantised weights with a fused RELU_N1_TO_1"
    return None


def _inputs(editor: Editor, operator: Any) -> list[Any]:
    return [editor.tensors[index] for index in operator.inputs if index >= 0]


def _is_hybrid(inputs: list[Any]) -> bool:
    """Float data with quantised weights, as dynamic-range quantisation leaves them."""
    return bool(inputs[0].type == _FLOAT32 and inputs[1].type != _FLOAT32)


def _with_batch_of_one(model: Model) -> Model:
    """Fix a dynamic batch at 1, so that the session refuses a larger one."""
    if model.signature is None:
        return model
    inputs = tuple(
        dataclasses.replace(spec, shape=spec.smallest_shape[:1] + spec.shape[1:])
        for spec in model.signature.inputs
    )
    return dataclasses.replace(model, signature=dataclasses.replace(model.signature, inputs=inputs))


def _shape(tensor: Any) -> list[int]:
    given = (s for s in (tensor.shapeSignature, tensor.shape) if s is not None and len(s))
    return list(map(int, next(given, ())))
