"""The ONNX operators that OpenCV gets wrong for some values only, which a trial run may miss.

Each rule writes the same function in operators that OpenCV gets right, or raises UnsupportedError.
A rule that writes nothing leaves its node as it is.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from onnx import defs, helper

from inference_engine_opencv.assertions import CHANNELS, ZERO
from inference_engine_opencv.onnx_node import DOUBLE, INT64, Node, Operand
from inference_engine_opencv.onnx_recurrent import recurrent
from inference_engine_opencv.operators import UnsupportedError


def _softplus(node: Node) -> None:
    """OpenCV's is log(1 + exp(x)), which overflows above 88."""
    x = node.input()
    small = node.op("Softplus", node.op("Neg", node.op("Abs", x)))
    node.op("Add", node.op("Max", x, node.like(0, x)), small, out=node.output())


def _log_softmax(node: Node) -> None:
    """OpenCV's is the log of a softmax, which is 0 for a logit 104 below the largest."""
    x, old = node.input(), node.scope.opset < 13
    axis = node.attributes.get("axis", 1 if old else -1)
    rows, axes = (node.op("Flatten", x, axis=axis), [1]) if old else (x, [axis])
    top = node.op("Identity", node.with_axes("ReduceMax", rows, axes))
    shifted = node.op("Sub", rows, top)
    total = node.with_axes("ReduceSum", node.op("Exp", shifted), axes)
    result = node.op("Sub", shifted, node.op("Log", total), out="" if old else node.output())
    if old:
        node.op("Reshape", result, node.op("Shape", x), out=node.output())


def _normalization(node: Node) -> None:
    """OpenCV's variance is mean(x²) - mean(x)², which is noise where the mean is large."""
    x, shape = node.input(), node.shape(node.input())
    if node.kind == "LayerNormalization":
        axis = node.attributes.get("axis", -1)
        if axis >= 0 and not shape:
            raise UnsupportedError("is wrong for a large mean, unless the input's rank is known")
        axes = list(range(axis - len(shape or ()) if axis >= 0 else axis, 0))
        mean = node.op("Identity", node.with_axes("ReduceMean", x, axes))
        if len(node.proto.output) == 2:  # It writes the mean only along with the third output.
            node.proto.output.append(node.scope.new_name())
        rest = node.output(1) and node.scope.new_name()
        node.keep({0: node.op("Sub", x, mean)}, {1: rest})
        if rest:
            node.op("Add", rest, node.op("CastLike", mean, rest), out=node.output(1))
        return
    groups = node.op("Reshape", x, [0, node.attributes.get("num_groups", 0), -1])
    mean = node.op("Identity", node.with_axes("ReduceMean", groups, [2]))
    node.keep({0: node.op("Reshape", node.op("Sub", groups, mean), node.op("Shape", x))})


def _reduction(node: Node) -> None:
    """OpenCV fuses the operators from here on into its LayerNorm, LogSoftmax or LpNormalization.

    That would bring their faults into models that spell them out. An Identity hides the pattern.
    """
    x = node.input()
    if node.kind == "ReduceMean" and node.dtype(x).kind in "iu":  # It would round, not truncate.
        flags = {name: value for name, value in node.attributes.items() if name != "axes"}
        total = node.with_axes("ReduceSum", x, _axes(node), **flags)
        count = node.op("Div", node.op("Size", x), node.op("Max", node.op("Size", total), 1))
        node.op("Div", total, node.like(node.op("Max", count, 1), x), out=node.output())
    else:
        _unfused(node)


def _unfused(node: Node) -> None:
    """OpenCV's importer crashes as it fuses a GELU or CELU that is not spelt as PyTorch does."""
    result = node.scope.new_name()
    node.keep(outputs={0: result})
    node.op("Identity", result, out=node.output())


def _lp_normalization(node: Node) -> None:
    """OpenCV adds an epsilon to the norm, which swamps a small one."""
    x, attributes = node.input(), node.attributes
    norm = node.with_axes(f"ReduceL{attributes.get('p', 2)}", x, [attributes.get("axis", -1)])
    norm = node.op("Where", node.op("Equal", norm, node.like(0, x)), node.like(1, x), norm)
    node.op("Div", x, norm, out=node.output())


def _global_average(node: Node) -> None:
    """OpenCV adds the pixels up in float32, which loses 3% over four million of them."""
    shape = node.shape(node.input())
    if shape and math.prod(n if isinstance(n, int) else math.inf for n in shape[2:]) > 2**16:
        node.with_axes("ReduceMean", node.input(), list(range(2, len(shape))), out=node.output())


def _periodic(node: Node) -> None:
    """From about 1e8, OpenCV's sine leaves the range from -1 to 1."""
    x = node.input()
    angle = node.op("Mod", node.op("Cast", x, to=DOUBLE), 2 * math.pi, fmod=1)
    node.keep({0: node.like(angle, x)})


def _hamming(node: Node) -> None:
    """OpenCV knows only the coefficients from before they became attributes."""
    attributes = dict(node.attributes)
    schema = defs.get_schema(node.kind, node.scope.opset).attributes
    if "alpha" not in schema:
        return
    alpha, beta = (attributes.pop(key, schema[key].default_value.f) for key in ("alpha", "beta"))
    hann = node.op("HannWindow", node.input(), **attributes)
    scaled = node.op("Mul", hann, node.like(2 * beta, hann))
    node.op("Add", scaled, node.like(alpha - beta, hann), out=node.output())


def _indexed(node: Node) -> None:
    """OpenCV reads stray memory or wraps round for an index that is negative or too large."""
    data, indices = node.input(0), node.op("Cast", node.input(1), to=INT64)
    if node.kind.endswith("ND"):
        axes = node.op("Range", 0, node.size(indices, -1), 1)
        axes = node.op("Add", axes, node.attributes.get("batch_dims", 0))
        sizes = node.op("Gather", node.op("Shape", data), axes)
    else:
        sizes = node.size(data, node.attributes.get("axis", 0))
    negative = node.op("Cast", node.op("Less", indices, 0), to=INT64)
    indices = node.op("Add", indices, node.op("Mul", negative, sizes))
    node.fail_outside(indices, 0, node.op("Sub", sizes, 1))
    node.keep({1: indices})


def _gather(node: Node) -> None:
    """OpenCV checks only an index's low 32 bits, so a hashed id could find a row."""
    indices = node.input(1)
    if node.dtype(indices) == np.int64 and node.constant(indices) is None:
        node.fail_outside(indices, -(2**31), 2**31 - 1)
        node.keep()


def _rotary_embedding(node: Node) -> None:
    if positions := node.input(3):
        node.fail_outside(positions, 0, node.op("Sub", node.size(node.input(1), 0), 1))
        node.keep()


def _one_hot(node: Node) -> None:
    """OpenCV rounds a float index or depth, where ONNX truncates."""
    floats = [position for position in (0, 1) if node.dtype(node.input(position)).kind == "f"]
    if floats:
        node.keep({i: node.op("Cast", node.input(i), to=INT64) for i in floats})


def _division(node: Node) -> None:
    """An integer division by zero would end the process."""
    divisor = node.input(1)
    known = node.constant(divisor) if node.dtype(divisor).kind in "iu" else np.ones(1)
    if known is None or not known.all():
        node.fail_if(node.op("Equal", divisor, node.like(0, divisor)), ZERO)
        node.keep()


def _power(node: Node) -> None:
    """OpenCV raises integers to a power in float32."""
    if node.dtype(node.input()).kind in "iu":
        result = node.scope.new_name()
        node.keep({i: node.op("Cast", node.input(i), to=DOUBLE) for i in (0, 1)}, {0: result})
        node.op("Identity", node.like(result, node.input()), out=node.output())


def _clip(node: Node) -> None:
    """OpenCV holds the limits as floats, which lack the last bits of a large integer."""
    if node.dtype(x := node.input()).kind in "iu" and node.scope.opset >= 11:
        for kind, limit in ("Max", node.input(1)), ("Min", node.input(2)):
            x = node.op(kind, x, limit) if limit else x
        node.op("Identity", x, out=node.output())


def _cast(node: Node) -> None:
    """From one integer type to a smaller, OpenCV saturates, where ONNX drops the high bits."""
    x, to = node.input(), node.attributes.get("to")
    target = np.dtype(helper.tensor_dtype_to_np_dtype(to)) if to else node.dtype(node.input(1))
    source = node.dtype(x)
    integers = source.kind in "iu" and target.kind in "iu"
    if integers and target.itemsize < 8 and not np.can_cast(source, target):
        low, span = int(np.iinfo(target).min), 256**target.itemsize
        offset = node.op("Sub", node.op("Mod", node.op("Cast", x, to=INT64), span), low)
        node.keep({0: node.op("Add", node.op("Mod", offset, span), low)})


def _pad(node: Node) -> None:
    """OpenCV wraps round before it crops."""
    if node.attributes.get("mode") == b"wrap":
        pads, cropped = node.input(1), node.scope.new_name()
        node.keep({1: node.op("Min", pads, 0)}, {0: cropped}, mode="constant")
        node.keep({0: cropped, 1: node.op("Max", pads, 0)})


def _resize(node: Node) -> None:
    """OpenCV knows no default mode, and passes over the scales of an image's first two axes."""
    x, mode = node.input(), node.attributes.get("mode", b"nearest")
    scales, sizes = node.input(1 if node.scope.opset < 11 else 2), node.input(3)
    if len(node.shape(x) or "NCHW") == 4:
        if (axes := [axis % 4 for axis in node.attributes.get("axes", range(4))]) != [0, 1, 2, 3]:
            if min(axes, default=2) < 2 and node.shape(x):
                raise UnsupportedError("cannot resize a batch or channel axis")
        elif sizes:
            batch_and_channels = node.op("Gather", node.op("Shape", x), [0, 1])
            node.fail_unless_equal(node.op("Gather", sizes, [0, 1]), batch_and_channels, CHANNELS)
        elif (known := node.constant(scales)) is None:
            node.fail_unless_equal(node.op("Gather", scales, [0, 1]), np.float32(1), CHANNELS)
        elif (known[:2] != 1).any():
            raise UnsupportedError("cannot resize a batch or channel axis")
    if node.written or "mode" not in node.attributes:
        node.keep(mode=mode)


def _suppression(node: Node) -> None:
    """To OpenCV, all boxes with no area overlap. So each becomes a distant unit square."""
    boxes, centred = node.input(), node.attributes.get("center_point_box")
    sides = node.op("Gather", boxes, [2, 3], axis=2)
    if not centred:
        sides = node.op("Sub", sides, node.op("Gather", boxes, [0, 1], axis=2))
    empty = node.op("Equal", node.with_axes("ReduceProd", sides, [2]), np.float32(0))
    places = node.op("Range", 2**22, node.op("Add", node.size(boxes, 1), 2**22), 1)
    places = node.op("Mul", node.op("Reshape", places, [-1, 1]), [2, 0, 0 if centred else 2, 0])
    squares = node.like(node.op("Add", places, [0, 0, 1, 1]), boxes)
    selected = node.scope.new_name()
    node.keep({0: node.op("Where", empty, squares, boxes), **_positive_scores(node)}, {0: selected})
    # It also takes a count of 0 for no limit.
    wanted = node.op("Greater", node.op("Reshape", node.input(2) or [0], [1]), 0)
    end = node.op("Mul", node.op("Cast", wanted, to=INT64), node.size(selected, 0))
    node.op("Slice", selected, [0], end, out=node.output())


def _positive_scores(node: Node) -> dict[int, Operand]:
    """OpenCV's NonMaxSuppression keeps no score of 0 or less. Ranks have exactly the same order."""
    scores, threshold = node.input(1), node.input(4)
    if (known := node.constant(threshold)) is not None and (known >= 0).all():
        return {}
    count, names = node.size(scores, 2), [node.scope.new_name() for _ in range(2)]
    _, order = node.ops("TopK", [scores, node.vector(count)], names, {})
    ranks = node.like(node.op("Range", count, 0, -1), scores)
    ranks = node.op("Expand", ranks, node.op("Shape", scores))
    ranks = node.op("ScatterElements", scores, order, ranks, axis=2)
    if not threshold:
        return {1: ranks}
    kept = node.op("Greater", scores, threshold)
    return {1: node.op("Where", kept, ranks, np.float32(0)), 4: np.zeros(1, np.float32)}


def _roi_align(node: Node) -> None:
    """A region with no area has no samples, and so gives zeros. OpenCV takes one sample."""
    default = b"half_pixel" if node.scope.opset >= 16 else b""
    centred = node.attributes.get("coordinate_transformation_mode", default) == b"half_pixel"
    if centred and not node.attributes.get("sampling_ratio"):
        regions, pooled = node.input(1), node.scope.new_name()
        node.keep(outputs={0: pooled})
        x1, y1, x2, y2 = (node.op("Gather", regions, i, axis=1) for i in range(4))
        filled = node.op("And", node.op("Less", x1, x2), node.op("Less", y1, y2))
        filled = node.with_axes("Unsqueeze", filled, [1, 2, 3])
        node.op("Where", filled, pooled, node.like(0, node.input()), out=node.output())


def _dropout(node: Node) -> None:
    training, ratio = node.input(2), node.constant(node.input(1))
    known = node.constant(training) if training else np.False_
    if (known is None or known.any()) and (ratio is None or ratio.any()):
        raise UnsupportedError("ignores training_mode")


def _axes(node: Node) -> Operand | None:
    return node.input(1) or node.attributes.get("axes")


def _for(kinds: str, rule: Callable[[Node], None]) -> dict[str, Callable[[Node], None]]:
    return dict.fromkeys(kinds.split(), rule)


RULES = {
    **_for("LayerNormalization InstanceNormalization GroupNormalization", _normalization),
    **_for("ReduceMean ReduceMax ReduceL2", _reduction),
    **_for("GatherElements GatherND Scatter ScatterElements ScatterND", _indexed),
    **_for("LSTM GRU RNN", recurrent),
    **_for("Erf Tanh Elu", _unfused),
    **_for("Sin Cos Tan", _periodic),
    **_for("Div Mod", _division),
    **_for("Cast CastLike", _cast),
    "Clip": _clip,
    "Dropout": _dropout,
    "Gather": _gather,
    "GlobalAveragePool": _global_average,
    "HammingWindow": _hamming,
    "LogSoftmax": _log_softmax,
    "LpNormalization": _lp_normalization,
    "NonMaxSuppression": _suppression,
    "OneHot": _one_hot,
    "Pad": _pad,
    "Pow": _power,
    "Resize": _resize,
    "RoiAlign": _roi_align,
    "RotaryEmbedding": _rotary_embedding,
    "Softplus": _softplus,
}
