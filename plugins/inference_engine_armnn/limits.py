"""What PyArmNN accepts and then gets wrong or dies of, found before it sees the model.

An operator that it simply lacks is left for its parser to refuse, since releases differ in those.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from inference_engine.models.schema import Editor

#: Inputs that the parser copies out of the file without looking whether they are there.
_CONSTANTS = {
    "BATCH_TO_SPACE_ND": (1, 2), "CONV_2D": (1, 2), "DEPTHWISE_CONV_2D": (1, 2),
    "FULLY_CONNECTED": (1, 2), "MEAN": (1,), "PAD": (1,), "RESHAPE": (1,), "RESIZE_BILINEAR": (1,),
    "RESIZE_NEAREST_NEIGHBOR": (1,), "SLICE": (1, 2), "SPACE_TO_BATCH_ND": (1, 2), "SPLIT": (0,),
    "SPLIT_V": (1, 2), "STRIDED_SLICE": (1, 2, 3), "TRANSPOSE": (1,), "TRANSPOSE_CONV": (0, 1),
}  # fmt: skip


def objection(editor: Editor, numbers: Mapping[int, int]) -> str | None:
    """Why PyArmNN must not be given this graph, or None. `numbers` go by an operator's id."""
    for operator in editor.operators:
        kind = editor.kind(operator)
        reason = _any_operator(editor, operator)
        if reason is None and kind in _CHECKS:
            reason = _CHECKS[kind](editor, operator)
        if reason:
            return f"operator {numbers[id(operator)]} ({kind}) {reason}"
    used = {index for operator in editor.operators for index in operator.inputs}
    for position, index in enumerate(editor.graph.inputs):
        if index not in used and index not in editor.graph.outputs:
            return f"input {position} is never used"
    if len(set(editor.graph.outputs)) < len(editor.graph.outputs):
        return "one tensor is given as two outputs"
    return None


def _any_operator(editor: Editor, operator: Any) -> str | None:
    if editor.is_custom(operator):
        return "is a custom operator"
    for index in (i for i in operator.inputs + operator.outputs if i >= 0):
        if editor.is_type(index, "STRING"):
            return "has a string tensor, which Arm NN lacks"
        if editor.tensors[index].isVariable:
            return "keeps state between runs"
        if 0 in editor.shape(index):
            return "has an empty tensor"
        if editor.is_type(index, "INT8", "UINT8", "INT16") and not editor.scales(index):
            return "has an 8- or 16-bit tensor that is not quantised"
    for position in _CONSTANTS.get(editor.kind(operator), ()):
        if position < len(operator.inputs) and not editor.data(operator.inputs[position]):
            return f"needs its input {position} to be a constant"
    activations = editor.schema.ActivationFunctionType
    if activation := _option(operator, "fusedActivationFunction"):
        known = activation in (activations.RELU, activations.RELU6)
        if not known or editor.is_type(operator.outputs[0], "INT32"):
            return "has a fused activation that Arm NN computes differently"
    return None


def _option(operator: Any, name: str) -> Any:
    return getattr(operator.builtinOptions, name, 0)


def _convolution(editor: Editor, operator: Any) -> str | None:
    source, weights = map(editor.shape, operator.inputs[:2])
    return "has groups, which Arm NN ignores" if source[-1:] != weights[-1:] else None


def _transposed_convolution(editor: Editor, operator: Any) -> str | None:
    if _option(operator, "fusedActivationFunction"):
        return "has a fused activation, which Arm NN ignores"
    if _option(operator, "padding") != editor.schema.Padding.SAME:
        return None
    kernel, source, target = map(editor.shape, (*operator.inputs[1:3], operator.outputs[0]))
    for axis, stride in ((1, _option(operator, "strideH")), (2, _option(operator, "strideW"))):
        # The parser works the padding out from the input's size, and TFLite from the output's.
        sizes = source[axis], target[axis]
        if len({max(kernel[axis] - (size % stride or stride), 0) // 2 for size in sizes}) > 1:
            return "has SAME padding, which Arm NN misplaces at this size"
    return None


def _fully_connected(editor: Editor, operator: Any) -> str | None:
    if len(editor.scales(operator.inputs[1])) > 1:
        return "has a scale for each channel"
    return "has shuffled weights" if _option(operator, "weightsFormat") else None


def _bilinear(editor: Editor, operator: Any) -> str | None:
    if _option(operator, "halfPixelCenters"):
        return "has half-pixel centres, which Arm NN ignores"
    return None


def _nearest(editor: Editor, operator: Any) -> str | None:
    if _option(operator, "alignCorners"):
        return "aligns corners, which Arm NN ignores"
    sizes = zip(editor.shape(operator.inputs[0]), editor.shape(operator.outputs[0]), strict=False)
    # Enlarging by a whole factor picks the same pixels from either centre.
    return _bilinear(editor, operator) if any(new % old for old, new in sizes) else None


def _strided_slice(editor: Editor, operator: Any) -> str | None:
    if any(_option(operator, name) for name in ("ellipsisMask", "newAxisMask", "offset")):
        return "has an ellipsis, a new axis or an offset"
    return None


def _at_most_4d(editor: Editor, operator: Any) -> str | None:
    return "has more than 4 dimensions" if len(editor.shape(operator.inputs[0])) > 4 else None


def _only_4d(editor: Editor, operator: Any) -> str | None:
    return None if len(editor.shape(operator.inputs[0])) == 4 else "does not have 4 dimensions"


def _negation(editor: Editor, operator: Any) -> str | None:
    exact = editor.is_type(operator.inputs[0], "FLOAT32")
    return None if exact else "is on integers, which Arm NN negates as floats"


_CHECKS: dict[str, Callable[[Editor, Any], str | None]] = {
    "BATCH_TO_SPACE_ND": _only_4d,
    "CONV_2D": _convolution,
    "FULLY_CONNECTED": _fully_connected,
    "MEAN": _at_most_4d,
    "NEG": _negation,
    "PAD": _at_most_4d,
    "RESIZE_BILINEAR": _bilinear,
    "RESIZE_NEAREST_NEIGHBOR": _nearest,
    "SPACE_TO_BATCH_ND": _only_4d,
    "STRIDED_SLICE": _strided_slice,
    "TRANSPOSE_CONV": _transposed_convolution,
}
