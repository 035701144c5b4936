"""The .tflite operators that OpenCV computes correctly, each in the form that it needs.

OpenCV holds a 4-D input, and what is computed from it, as NCHW, and its importer allows for that in
some operators only. It also passes over options that it does not know. Both give wrong numbers with
no error, so an operator is refused unless a rule here vouches for it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from inference_engine.tensors import Array
from inference_engine_opencv.graph import Graph, Operand, Value

_SAME = 0
_NONE, _RELU, _RELU6 = 0, 1, 3


class UnsupportedError(Exception):
    """The message completes "OpenCV ...", and says what is wrong with one operator."""


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise UnsupportedError(otherwise)


@dataclass
class Call:
    """One operator of the file. `shapes` are those of its outputs."""

    graph: Graph
    kind: str
    options: Any
    inputs: list[Operand]
    shapes: list[tuple[int, ...]]

    def data(self, position: int = 0) -> Value:
        """The one input that is computed, where all others are constants."""
        value = self.inputs[position]
        if not isinstance(value, Value) or sum(isinstance(x, Value) for x in self.inputs) > 1:
            raise UnsupportedError("needs its data computed, and its weights and sizes constant")
        return value

    def image(self, position: int = 0) -> Value:
        value = self.data(position)
        _require(value.nchw, "takes its input for NCHW, which it is not after a change of shape")
        return value

    def constant(self, position: int) -> Array:
        array = self.inputs[position]
        if isinstance(array, Value):
            raise UnsupportedError(f"needs its input {position} constant")
        return array

    def option(self, name: str, default: Any = 0) -> Any:
        return getattr(self.options, name, default)

    def nchw(self) -> bool:
        """The layout of the computed inputs, which must agree."""
        layouts = {x.nchw for x in self.inputs if isinstance(x, Value)}
        _require(layouts, "needs at least one of its inputs computed")
        _require(len(layouts) == 1, "would mix a tensor that it holds as NCHW with a plain one")
        return layouts.pop()

    def emit(self, *inputs: Operand, shape: Sequence[int] | None = None) -> list[Value]:
        """Copy the operator, with other inputs or another output shape where those are given."""
        operands = inputs or self.inputs
        nchw = any(isinstance(x, Value) and x.nchw for x in operands)
        shapes = self.shapes if shape is None else [shape]
        return self.graph.add(self.kind, self.options, operands, shapes, nchw)

    def reshaped(self, value: Value) -> list[Value]:
        """`value` in the shape of this operator's output."""
        shape = self.shapes[0]
        if shape.count(-1) > 1:  # Only the first dimension ever varies here.
            shape = (shape[0], *map(abs, shape[1:]))
        _require(shape, "cannot give a scalar from it")
        return [value if value.shape == shape else self.graph.reshape(value, shape)]


def translate(call: Call) -> list[Value]:
    """Add the operator to the graph, or raise UnsupportedError."""
    _require(call.kind in _RULES, "lacks it, or is not known to compute it correctly")
    _require(
        call.option("fusedActivationFunction") in (_NONE, _RELU, _RELU6),
        "has no fused activation but RELU and RELU6",
    )
    return _RULES[call.kind](call)


def _plain(call: Call) -> list[Value]:
    call.data()
    return call.emit()


def _on_image(call: Call) -> list[Value]:
    call.image()
    return call.emit()


def _pad(call: Call) -> list[Value]:
    return _on_image(call) if len(call.data().shape) == 4 else call.emit()


def _binary(call: Call) -> list[Value]:
    if not call.nchw():
        return call.emit()
    return call.emit(*(x if isinstance(x, Value) else _as_nchw(x) for x in call.inputs))


def _as_nchw(array: Array) -> Array:
    _require(array.ndim <= 4, "would broadcast it in the wrong layout")
    return array.reshape((1,) * (4 - array.ndim) + array.shape).transpose(0, 3, 1, 2)


def _prelu(call: Call) -> list[Value]:
    value, alpha = call.data(), call.constant(1)
    _require(
        (value.nchw or len(value.shape) <= 2) and set(alpha.shape[:-1]) <= {1},
        "is wrong unless it has one slope for each channel of an image or a matrix",
    )
    return call.emit(value, alpha.ravel())


def _convolution(call: Call) -> list[Value]:
    dilation = call.option("dilationHFactor", 1), call.option("dilationWFactor", 1)
    _require(
        dilation == (1, 1) or call.option("padding") != _SAME,
        "gives wrong values where dilation meets SAME padding",
    )
    if call.kind == "DEPTHWISE_CONV_2D" and call.constant(1).shape[1:3] == (3, 3):
        sizes = call.image().shape[1:3]
        _require(min(sizes) > 1, "reads past an image of one row or column with a 3x3 kernel")
    return _on_image(call)


def _transposed_convolution(call: Call) -> list[Value]:
    call.image(2)
    _require(not call.option("fusedActivationFunction"), "leaves out its fused activation")
    return call.emit()


def _average_pool(call: Call) -> list[Value]:
    sizes = call.image().shape[1:3]
    windows = call.option("filterHeight"), call.option("filterWidth")
    strides = call.option("strideH"), call.option("strideW")
    padded = call.option("padding") == _SAME and any(
        (abs(size) - 1) % stride + 1 < window
        for size, window, stride in zip(sizes, windows, strides, strict=True)
    )
    _require(not padded, "counts SAME padding into the average")
    return call.emit()


def _resize_nearest(call: Call) -> list[Value]:
    pairs = zip(call.image().shape[1:3], call.constant(1).tolist(), strict=True)
    _require(
        call.option("alignCorners") or not any(old % new and new % old for old, new in pairs),
        "can pick the neighbouring pixel unless one size is a multiple of the other",
    )
    return call.emit()


def _fully_connected(call: Call) -> list[Value]:
    value = call.data()
    _require(not call.option("weightsFormat"), "does not read shuffled weights")
    units, depth = call.constant(1).shape
    if value.shape[1:] != (depth,):
        value = call.graph.reshape(value, (-1, depth))
    rows = call.shapes[0] if len(call.shapes[0]) == 2 else (-1, units)
    return call.reshaped(call.emit(value, *call.inputs[1:], shape=rows)[0])


def _softmax(call: Call) -> list[Value]:
    value = call.data()
    _require(call.option("beta") == 1, "ignores its beta")
    if not value.nchw:
        return call.emit()
    rows = call.graph.reshape(value, (-1, abs(value.shape[3])))
    return call.reshaped(call.emit(rows, shape=rows.shape)[0])


def _reshape(call: Call) -> list[Value]:
    value = call.data()
    asked = call.constant(1) if len(call.inputs) > 1 else np.array(call.option("newShape", ()))
    _require(asked.ndim == 1 and asked.size and asked.all(), "cannot give a scalar or no numbers")
    return [call.graph.reshape(value, asked.tolist())._replace(shape=call.shapes[0])]


def _transpose(call: Call) -> list[Value]:
    value, order = call.data(), call.constant(1).tolist()
    _require(
        min(order) >= 0 and (len(order) != 4 or (value.nchw and order == [0, 1, 3, 2])),
        "mixes up the axes for this order",
    )
    return call.emit()


def _reduce(call: Call) -> list[Value]:
    value = call.data()
    axes = np.unique(call.constant(1) % max(len(value.shape), 1))
    _require(0 < len(axes) < len(value.shape), "can crash where it reduces every axis or none")
    # OpenCV drops the axes in its own order, so keep them and leave that to a reshape.
    call.options = call.graph.schema.ReducerOptionsT()
    call.options.keepDims = True
    kept = [1 if axis in axes else size for axis, size in enumerate(value.shape)]
    return call.reshaped(call.emit(value, axes, shape=kept)[0])


def _concatenation(call: Call) -> list[Value]:
    call.nchw()
    return call.emit()


def _split(call: Call) -> list[Value]:
    """As slices, because OpenCV's own SPLIT ignores the axis."""
    value = call.data(1)
    axis = call.constant(0).item() % len(value.shape)
    _require(value.shape[axis] != -1, "cannot split a dynamic axis")
    step = value.shape[axis] // len(call.shapes)
    along = np.arange(len(value.shape), dtype=np.int32) == axis
    sizes = np.where(along, step, -1).astype(np.int32)
    return [
        call.graph.add(
            "SLICE", None, [value, along * np.int32(part * step), sizes], [shape], value.nchw
        )[0]
        for part, shape in enumerate(call.shapes)
    ]


def _strided_slice(call: Call) -> list[Value]:
    value = call.data()
    begin, end, strides = map(call.constant, (1, 2, 3))
    masks = ("ellipsisMask", "newAxisMask", "shrinkAxisMask", "offset")
    _require(
        not any(map(call.option, masks)) and len(begin) == len(value.shape) and strides.min() > 0,
        "is known to be right only for forward steps that keep every axis",
    )
    from_start = call.option("beginMask") >> np.arange(len(begin)) & 1  # OpenCV ignores this mask.
    return call.emit(value, np.where(from_start, 0, begin).astype(np.int32), end, strides)


def _pack(call: Call) -> list[Value]:
    _require(
        all(isinstance(x, Value) and 1 <= len(x.shape) <= 2 for x in call.inputs),
        "is right only for computed vectors and matrices",
    )
    return call.emit()


def _for(kinds: str, rule: Callable[[Call], list[Value]]) -> dict[str, Any]:
    return dict.fromkeys(kinds.split(), rule)


_RULES: dict[str, Callable[[Call], list[Value]]] = {
    **_for("RELU LEAKY_RELU LOGISTIC HARD_SWISH NEG SIGN SQRT RSQRT CAST SLICE", _plain),
    **_for("PAD PADV2", _pad),
    **_for("ADD SUB MUL DIV MAXIMUM MINIMUM SQUARED_DIFFERENCE", _binary),
    **_for("MAX_POOL_2D RESIZE_BILINEAR", _on_image),
    **_for("CONV_2D DEPTHWISE_CONV_2D", _convolution),
    **_for("MEAN SUM REDUCE_MAX", _reduce),
    "AVERAGE_POOL_2D": _average_pool,
    "CONCATENATION": _concatenation,
    "FULLY_CONNECTED": _fully_connected,
    "PACK": _pack,
    "PRELU": _prelu,
    "RESHAPE": _reshape,
    "RESIZE_NEAREST_NEIGHBOR": _resize_nearest,
    "SOFTMAX": _softmax,
    "SPLIT": _split,
    "STRIDED_SLICE": _strided_slice,
    "TRANSPOSE": _transpose,
    "TRANSPOSE_CONV": _transposed_convolution,
}
