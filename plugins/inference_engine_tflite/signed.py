"""Fast math: a uint8 model rewritten as int8, for which XNNPACK's kernels are twice as fast.

An activation keeps its real values, as its zero point moves by 128 too. Signed weights have no
zero point, so a channel that does not fit in ±127 without it is rounded to a larger scale.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from inference_engine.errors import ModelError
from inference_engine.models.schema import Editor, integers, read_outline
from inference_engine.runner import Model, cached_weights
from inference_engine.tensors import Array

#: Names the result in the cache, so it changes whenever the rewrite does.
_VARIANT = "signed1"
_UINT8, _WEIGHTED_CODES = 3, (3, 4, 9)
#: The operators that gain, each with the axis of its weights that counts the output's channels.
_WEIGHTED = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": 0}
#: These compute the same on either type. They move where that spares a conversion.
_FOLLOWERS = {
    "ADD", "ARG_MAX", "AVERAGE_POOL_2D", "BATCH_TO_SPACE_ND", "CONCATENATION", "DEPTH_TO_SPACE",
    "DEQUANTIZE", "HARD_SWISH", "LEAKY_RELU", "LOGISTIC", "MAX_POOL_2D", "MEAN", "MUL", "PAD",
    "QUANTIZE", "RELU", "RELU6", "RESHAPE", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "SLICE",
    "SOFTMAX", "SPACE_TO_BATCH_ND", "SPACE_TO_DEPTH", "SPLIT", "SQUEEZE", "STRIDED_SLICE", "SUB",
    "TANH", "TRANSPOSE",
}  # fmt: skip
#: It takes no int8, but it does take its scores, the second input, as floats.
_DETECTOR = "TFLite_Detection_PostProcess"
_NO_GAIN = "it has no uint8 convolution or dense layer to move to the signed kernels."


def signed(model: Model, options: Mapping[str, Any]) -> Model:
    """The model with the same inputs and outputs, or a ModelError where that would gain nothing."""
    if options.get("delegate"):
        raise ModelError("a delegate computes in XNNPACK's place.")
    main = read_outline(model.contents[0])[0]
    weighted = (each for each in main.operators if each.code in _WEIGHTED_CODES and each.inputs)
    if not any(main.tensors[each.inputs[0]].type == _UINT8 for each in weighted):
        raise ModelError(_NO_GAIN)
    rewrite = functools.cache(lambda: _Rewrite(Editor.open(model.buffer)).result())

    def write(descriptor: int) -> None:
        with open(descriptor, "wb", closefd=False) as file:
            file.write(rewrite())

    cached = cached_weights(model, _VARIANT, len(model.buffer), write, options.get("cache"))
    return dataclasses.replace(model, contents=(cached or rewrite(),))


class _Rewrite:
    """Every uint8 tensor stays, and gains a signed twin where an operator that moves needs one."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._operators: list[Any] = []
        self._twins: dict[int, int] = {}
        #: The tensors of which only the twin has been computed so far.
        self._unwritten: set[int] = set()

    def result(self) -> bytes:
        editor = self._editor
        for operator in editor.operators:
            if self._moves(operator):
                self._move(operator)
            else:
                if editor.kind(operator) == _DETECTOR and operator.inputs[1] in self._unwritten:
                    operator.inputs[1] = self._real(self._twins[operator.inputs[1]])
                self._restore(operator.inputs)
            self._operators.append(operator)
        if not self._twins:
            raise ModelError(_NO_GAIN)
        self._restore(editor.graph.outputs)
        editor.operators[:] = self._operators
        _drop_unused_weights(editor)
        return editor.pack()

    def _moves(self, operator: Any) -> bool:
        editor, kind = self._editor, self._editor.kind(operator)
        ends = [index for index in operator.inputs + operator.outputs if index >= 0]
        unsigned = [index for index in ends if editor.is_type(index, "UINT8")]
        if editor.is_custom(operator) or not all(map(self._is_plain, unsigned)):
            return False
        if kind not in _WEIGHTED:
            return kind in _FOLLOWERS and not self._unwritten.isdisjoint(operator.inputs)
        source, weights, *bias = (index for index in operator.inputs if index >= 0)
        is_shuffled = getattr(operator.builtinOptions, "weightsFormat", 0)
        is_stored = all(map(editor.data, [weights, *bias])) and not is_shuffled
        return is_stored and {source, weights, *operator.outputs} <= set(unsigned)

    def _is_plain(self, index: int) -> bool:
        tensor = self._editor.tensors[index]
        return len(self._editor.scales(index)) == 1 and not (tensor.isVariable or tensor.sparsity)

    def _move(self, operator: Any) -> None:
        editor, kind = self._editor, self._editor.kind(operator)
        if kind in _WEIGHTED:
            parameters = self._per_channel(operator, _WEIGHTED[kind])
            operator.inputs = [self._signed(operator.inputs[0]), *parameters]
        else:
            operator.inputs = list(map(self._signed, operator.inputs))
        for place, index in enumerate(operator.outputs):
            if editor.is_type(index, "UINT8"):
                operator.outputs[place] = self._twins[index] = self._twin_of(index)
                self._unwritten.add(index)
        if kind == "CONCATENATION":
            operator.inputs = [self._rescaled(i, operator.outputs[0]) for i in operator.inputs]

    def _signed(self, index: int) -> int:
        editor = self._editor
        if index < 0 or not editor.is_type(index, "UINT8"):
            return index
        if index not in self._twins:
            twin = self._twins[index] = self._twin_of(index)
            if data := editor.data(index):
                editor.tensors[twin].buffer = editor.add_buffer(np.frombuffer(data, np.uint8) ^ 128)
            else:
                self._convert(index, twin)
        return self._twins[index]

    def _restore(self, needed: list[int]) -> None:
        for index in sorted(self._unwritten.intersection(needed)):
            self._convert(self._twins[index], index)
            self._unwritten.remove(index)

    def _rescaled(self, index: int, like: int) -> int:
        """Unlike the unsigned one, a signed CONCATENATION takes only its output's scale."""
        if self._quantization(index) == self._quantization(like):
            return index
        scale, zero_point = self._quantization(like)
        rescaled = self._add(index, "INT8", [scale], zero_point)
        self._operators.append(self._editor.new_operator("QUANTIZE", [index], [rescaled]))
        return rescaled

    def _per_channel(self, operator: Any, axis: int) -> list[int]:
        """The weights and any bias, signed and with a scale for each channel."""
        editor = self._editor
        source, weights, *bias = operator.inputs
        scale, zero_point = self._quantization(weights)
        stored = np.frombuffer(editor.data(weights), np.uint8).reshape(editor.shape(weights))
        values = stored.astype(np.float32) - zero_point
        others = tuple(n for n in range(values.ndim) if n != axis)
        growth = np.maximum(np.abs(values).max(others, keepdims=True) / 127, 1)
        scales = scale * growth.ravel()
        rounded = np.rint(values / growth).astype(np.int8)
        signed_weights = self._add(weights, "INT8", scales, 0, rounded, axis)
        if bias in ([], [-1]):
            return [signed_weights, *bias]
        offsets = np.rint(np.frombuffer(editor.data(bias[0]), np.int32) / growth.ravel())
        scales = scales * self._quantization(source)[0]
        return [signed_weights, self._add(bias[0], "INT32", scales, 0, offsets.astype(np.int32))]

    def _twin_of(self, index: int) -> int:
        scale, zero_point = self._quantization(index)
        return self._add(index, "INT8", [scale], zero_point - 128)

    def _add(
        self,
        like: int,
        type: str,
        scales: Any,
        zero_point: int,
        value: Array | None = None,
        axis: int = 0,
    ) -> int:
        index = self._add_like(like, type, value)
        quantization = self._editor.schema.QuantizationParametersT()
        quantization.scale = np.asarray(scales, np.float32)
        quantization.zeroPoint = np.full(len(scales), zero_point, np.int64)
        quantization.quantizedDimension = axis
        self._editor.tensors[index].quantization = quantization
        return index

    def _add_like(self, like: int, type: str, value: Array | None = None) -> int:
        editor = self._editor
        index = editor.add_tensor(editor.dynamic_shape(like), type, value)
        editor.tensors[index].shape = editor.shape(like)
        return index

    def _quantization(self, index: int) -> tuple[float, int]:
        zero_points = integers(self._editor.tensors[index].quantization.zeroPoint) or [0]
        return self._editor.scales(index)[0], zero_points[0]

    def _convert(self, source: int, target: int) -> None:
        """By way of floats, since XNNPACK leaves a direct change of sign to a far slower kernel."""
        real = self._real(source)
        self._operators.append(self._editor.new_operator("QUANTIZE", [real], [target]))

    def _real(self, index: int) -> int:
        real = self._add_like(index, "FLOAT32")
        self._operators.append(self._editor.new_operator("DEQUANTIZE", [index], [real]))
        return real


def _drop_unused_weights(main: Editor) -> None:
    used, stored = set(), set()
    for editor in main.subgraphs():
        read = [*editor.graph.outputs, *(i for each in editor.operators for i in each.inputs)]
        used |= {editor.tensors[index].buffer for index in read if index >= 0}
        stored |= {tensor.buffer for tensor in editor.tensors}
    for buffer in stored - used:
        main.tree.buffers[buffer].data = None
