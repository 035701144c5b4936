"""Checks of sizes that only a run can tell. OpenCV would clamp one that does not fit, and go on."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from inference_engine_opencv.onnx_node import Node, Operand
from inference_engine_opencv.onnx_shapes import Shape

_BROADCASTING = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Max", "Min", "Sum", "Mean", "Where", "PRelu"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Xor"),
    *("BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor"),
)
#: One less than OpenCV's tensors can have.
_MOST_AXES = 9


def _broadcasting(node: Node) -> None:
    names = list(dict.fromkeys(node.proto.input))
    # Shape inference does not look at a PRelu's slope.
    if node.kind == "PRelu" or not node.scope.foreseen.issuperset(names):
        _check_broadcast(node, names)
    if node.written:
        node.keep()


def _gemm(node: Node) -> None:
    if node.input(2) and _may_misfit(node.shape(node.output()), node.shape(node.input(2))):
        node.keep()
        _check_broadcast(node, [node.output(), node.input(2)])


def _reshape(node: Node) -> None:
    """OpenCV takes any shape [1, n] for [1, -1]. With a third axis it does count the values."""
    x, target = node.input(), node.input(1)
    known, shape, (length, *_) = node.constant(target), node.shape(x), node.shape(target) or [2]
    if not target or (isinstance(length, int) and length != 2):
        return
    if known is not None:
        count = math.prod(n if isinstance(n, int) else math.nan for n in shape or [None])
        if known.size != 2 or -1 in known or known[0] > 1 or known.prod() == count:
            return
    node.op("Reshape", x, node.op("Concat", target, [1], axis=0), **node.attributes)
    node.keep()


def _check_broadcast(node: Node, names: Sequence[str]) -> None:
    """Expand does check its sizes, and computes nothing if it starts from an empty tensor."""
    if any(_may_misfit(*map(node.shape, pair)) for pair in itertools.combinations(names, 2)):
        shapes = list(map(node.shape, names))
        rank = max(_MOST_AXES if shape is None else len(shape) for shape in shapes)
        empty: Operand = np.zeros([0] + [1] * rank, np.float32)
        for name in names:
            empty = node.op("Expand", empty, node.op("Shape", name))


def _may_misfit(a: Shape | None, b: Shape | None) -> bool:
    if a is None or b is None:
        return all(shape is None or set(shape) - {1} for shape in (a, b))
    pairs = zip(reversed(a), reversed(b), strict=False)
    return any(1 not in (x, y) and (x is None or x != y) for x, y in pairs)


RULES: dict[str, Callable[[Node], None]] = {
    **dict.fromkeys(_BROADCASTING, _broadcasting),
    "Gemm": _gemm,
    "Reshape": _reshape,
}
