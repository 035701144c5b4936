"""Puts a .tflite model in the form that PyArmNN's parser reads correctly, or refuses it."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

import numpy as np

from inference_engine.errors import ModelError
from inference_engine.models.schema import Editor, integers
from inference_engine.runner import Model
from inference_engine_armnn.limits import objection

#: For operators that take axes as a tensor: the position of that input, and of the data.
_AXES = {"MEAN": (1, 0), "SPLIT": (0, 1), "TRANSPOSE": (1, 0)}

#: Operators that it gets wrong on these quantised types.
_AS_FLOATS = {
    # It pads with the stored value 0, not the real one.
    "PAD": ("INT8", "UINT8"),
    # CpuAcc puts every negative mean one step too high, which a dense layer then adds up.
    "AVERAGE_POOL_2D": ("INT8",),
}


def for_parser(model: Model) -> Model:
    editor = Editor.open(model.buffer)
    numbers = {id(each): model.operator_number(n) for n, each in enumerate(editor.operators)}
    for code in editor.tree.operatorCodes:
        # Old files have only the narrow field, and old parsers read only that.
        code.builtinCode = max(code.builtinCode, code.deprecatedBuiltinCode)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
    _widen_half_weights(editor)
    for operator in editor.operators:
        while operator.inputs[-1:] == [-1]:  # A bias that is left out.
            operator.inputs.pop()
    if reason := objection(editor, numbers):
        raise ModelError(
            f"PyArmNN cannot run {model.name} correctly: {reason}.",
            advice="Ask for another backend, or set [ARMNN] op fallback = TFLITE.",
        )
    for operator in editor.operators:
        _count_axes_from_the_front(editor, operator)
    editor.operators[:] = [new for old in editor.operators for new in _mend(editor, old)]
    for tensor in editor.tensors:
        tensor.shape = tensor.shape or [1]  # It has no scalars.
        if len(tensor.shape) == 1 and tensor.quantization is not None:
            tensor.quantization.quantizedDimension = 0  # Old files give a bias its filter's axis.
    # It binds by name, and a file's names may be empty or repeated.
    for role, indices in (("input", editor.graph.inputs), ("output", editor.graph.outputs)):
        for position, index in enumerate(indices):
            editor.tensors[index].name = f"{role} {position}"
    # It would merge every subgraph into one network, and has no operator that calls one.
    editor.tree.subgraphs, editor.tree.signatureDefs = [editor.graph], None
    return replace(model, data=editor.pack())


def _widen_half_weights(editor: Editor) -> None:
    """It has no float16 tensors, so store what each DEQUANTIZE of such a constant would give."""
    widened = {}
    for operator in list(editor.operators):
        if editor.kind(operator) != "DEQUANTIZE" or operator.outputs[0] in editor.graph.outputs:
            continue
        source = operator.inputs[0]
        if editor.is_type(source, "FLOAT16") and (data := editor.data(source)):
            value = np.frombuffer(data, "<f2").astype("<f4")
            widened[operator.outputs[0]] = editor.add_tensor(editor.shape(source), "FLOAT32", value)
            editor.operators.remove(operator)
    for operator in editor.operators:
        operator.inputs = [widened.get(index, index) for index in operator.inputs]


def _count_axes_from_the_front(editor: Editor, operator: Any) -> None:
    """It reads axes as unsigned, and divides twice for an axis that a MEAN names twice."""
    kind, options = editor.kind(operator), operator.builtinOptions

    def rank(index: int) -> int:
        return len(editor.shape(index)) or 1

    if kind in _AXES and editor.is_type(operator.inputs[_AXES[kind][0]], "INT32"):
        position, data = _AXES[kind]
        axes = np.frombuffer(editor.data(operator.inputs[position]), "<i4")
        axes = axes % rank(operator.inputs[data])
        axes = np.unique(axes) if kind == "MEAN" else axes
        operator.inputs[position] = editor.add_tensor([axes.size], "INT32", axes.astype("<i4"))
    elif kind in ("PACK", "UNPACK") and options is not None:
        options.axis %= rank(operator.outputs[0] if kind == "PACK" else operator.inputs[0])
    elif kind == "SQUEEZE" and options is not None:
        options.squeezeDims = [a % rank(operator.inputs[0]) for a in integers(options.squeezeDims)]


def _mend(editor: Editor, operator: Any) -> list[Any]:
    kind = editor.kind(operator)
    if kind in _AS_FLOATS and editor.is_type(operator.inputs[0], *_AS_FLOATS[kind]):
        return _as_floats(editor, operator)
    if kind == "PAD" and _is_misfolded(editor, operator):
        return [operator, _keep_apart(editor, operator, 0)]
    if kind in ("SPLIT", "SPLIT_V"):  # CpuAcc gives wrong values for a part that is joined again.
        joins = [each for each in editor.operators if editor.kind(each) == "CONCATENATION"]
        joined = {index for join in joins for index in join.inputs}
        positions = [n for n, index in enumerate(operator.outputs) if index in joined]
        return [operator, *(_keep_apart(editor, operator, n) for n in positions)]
    return [operator]


def _is_misfolded(editor: Editor, pad: Any) -> bool:
    """Its optimiser makes any PAD the next convolution's margins, in place of that one's own."""
    before, after = editor.shape(pad.inputs[0]), editor.shape(pad.outputs[0])
    spatial = before[::3] == after[::3]
    return any(
        not spatial or getattr(operator.builtinOptions, "padding", 0) == editor.schema.Padding.SAME
        for operator in editor.operators
        if pad.outputs[0] in operator.inputs and editor.kind(operator) == "CONV_2D"
    )


def _keep_apart(editor: Editor, operator: Any, position: int) -> Any:
    """A RESHAPE that changes nothing, to go between this output and its readers."""
    target, operator.outputs[position] = operator.outputs[position], len(editor.tensors)
    editor.tensors.append(copy.copy(editor.tensors[target]))
    editor.tensors[-1].name = f"added {len(editor.tensors)}"
    sizes = editor.add_constant(np.array(editor.shape(target), "<i4"))
    return editor.new_operator("RESHAPE", [operator.outputs[position], sizes], [target])


def _as_floats(editor: Editor, operator: Any) -> list[Any]:
    source, target = operator.inputs[0], operator.outputs[0]
    operator.inputs[0] = editor.add_tensor(editor.shape(source), "FLOAT32")
    operator.outputs[0] = editor.add_tensor(editor.shape(target), "FLOAT32")
    return [
        editor.new_operator("DEQUANTIZE", [source], operator.inputs[:1]),
        operator,
        editor.new_operator("QUANTIZE", operator.outputs, [target]),
    ]
