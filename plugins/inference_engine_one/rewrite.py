"""Replaces operators that onert gets wrong with ones that it gets right.

Each mend changes one operator in place and returns the operators that take its place.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from inference_engine.models.schema import Editor

_SAME, _VALID = 0, 1


class UnmendableError(Exception):
    """Says what onert would do with the operator."""


def mend(editor: Editor, operator: Any) -> list[Any]:
    rewrite = _MENDS.get(editor.kind(operator))
    return rewrite(editor, operator) if rewrite else [operator]


def drop_unused_graphs(editor: Editor) -> list[int]:
    """onert compiles other signatures' graphs too. Returns the old numbers of those that stay."""
    graphs, kept = editor.tree.subgraphs, [0]
    for number in kept:  # It grows as calls are found.
        for operator in graphs[number].operators or ():
            fields = vars(operator.builtinOptions) if operator.builtinOptions else {}
            for name in [name for name in fields if name.endswith("SubgraphIndex")]:
                if fields[name] not in kept:
                    kept.append(fields[name])
                fields[name] = kept.index(fields[name])
    editor.tree.subgraphs, editor.tree.signatureDefs = [graphs[n] for n in kept], None
    return kept


def _convolution(editor: Editor, convolution: Any) -> list[Any]:
    """onert ignores groups and reads past the weights, so each group gets a convolution."""
    source, weights = convolution.inputs[:2]
    depth = editor.shape(weights)[-1]
    groups = editor.shape(source)[-1] // depth
    if groups < 2:
        return _pad_apart(editor, convolution)
    constants = [index for index in convolution.inputs[1:] if index >= 0]
    if not all(map(editor.data, constants)) or editor.tensors[weights].sparsity:
        raise UnmendableError("onert ignores groups, and only constant weights can be split")
    (target,) = convolution.outputs
    inputs, outputs = (
        [_like(editor, index, [*shape[:-1], shape[-1] // groups]) for _ in range(groups)]
        for index, shape in ((i, editor.dynamic_shape(i)) for i in (source, target))
    )
    operators = _split_channels(editor, source, inputs)
    pieces = [_split_constant(editor, index, groups) for index in constants]
    for image, result, *own in zip(inputs, outputs, *pieces, strict=True):
        operands = [image, *own, *convolution.inputs[1 + len(own) :]]
        part = editor.new_operator("CONV_2D", operands, [result], convolution.builtinOptions)
        operators += _pad_apart(editor, part)
    return [*operators, _operator(editor, "CONCATENATION", outputs, [target], axis=3)]


def _split_channels(editor: Editor, source: int, parts: list[int]) -> list[Any]:
    if not editor.is_type(source, "INT8"):
        axis = _integers(editor, 3)
        return [_operator(editor, "SPLIT", [axis, source], parts, numSplits=len(parts))]
    # onert has no operator that cuts int8, and by way of floats nothing is lost.
    whole, *cut = (editor.add_tensor(editor.dynamic_shape(i), "FLOAT32") for i in (source, *parts))
    return [
        editor.new_operator("DEQUANTIZE", [source], [whole]),
        *_split_channels(editor, whole, cut),
        *(editor.new_operator("QUANTIZE", [a], [b]) for a, b in zip(cut, parts, strict=True)),
    ]


def _split_constant(editor: Editor, index: int, count: int) -> list[int]:
    """Equal parts along the first axis, each with its own channels' scales."""
    first, *rest = editor.shape(index)
    parts = []
    for number, data in enumerate(np.frombuffer(editor.data(index), np.uint8).reshape(count, -1)):
        parts.append(_like(editor, index, [first // count, *rest]))
        tensor = editor.tensors[parts[-1]]
        tensor.buffer = editor.add_buffer(data)
        if len(editor.scales(index)) > 1:
            own = tensor.quantization = copy.copy(tensor.quantization)
            own.scale, own.zeroPoint = (
                np.reshape(values, (count, -1))[number] for values in (own.scale, own.zeroPoint)
            )
    return parts


def _pad_apart(editor: Editor, convolution: Any) -> list[Any]:
    """onert computes one position only, if the kernel covers the image and no padding leads.

    A dynamic image may come in that size.
    """
    (source, weights), options = convolution.inputs[:2], convolution.builtinOptions
    shape, kernel = editor.dynamic_shape(source), editor.shape(weights)[1:3]
    strides = options.strideH, options.strideW
    if (
        not editor.is_type(source, "FLOAT32")
        or options.padding != _SAME
        or (options.dilationHFactor, options.dilationWFactor) != (1, 1)
        or any(size not in (-1, extent) for size, extent in zip(shape[1:3], kernel, strict=True))
        or max((k - 1) // s * s for k, s in zip(kernel, strides, strict=True)) != 1
    ):
        return [convolution]
    if strides != (1, 1):  # No one PAD suits every size.
        raise UnmendableError(
            "onert gives wrong values where a padded kernel can have exactly the image's size"
        )
    margins = [0, *(extent - 1 for extent in kernel), 0]
    sizes = [-1 if size == -1 else size + more for size, more in zip(shape, margins, strict=True)]
    padded = _like(editor, source, sizes, np.add(editor.shape(source), margins).tolist())
    convolution.inputs[0], options.padding = padded, _VALID
    after = _integers(editor, [[0, margin] for margin in margins])
    return [editor.new_operator("PAD", [source, after], [padded]), convolution]


def _fully_connected(editor: Editor, dense: Any) -> list[Any]:
    """onert ignores keep_num_dims, so give its matrix a tensor of its own and reshape that."""
    (target,) = dense.outputs
    shape, stored = editor.dynamic_shape(target), editor.shape(target)
    if len(shape) == 2:
        return [dense]
    if not shape or shape.count(-1) > 1:
        raise UnmendableError(f"onert cannot keep the shape {shape}")
    matrix = [int(np.prod(stored[:-1])), shape[-1]]
    dense.outputs = [_like(editor, target, [-1, shape[-1]] if -1 in shape else matrix, matrix)]
    sizes = _integers(editor, shape)
    return [dense, editor.new_operator("RESHAPE", [dense.outputs[0], sizes], [target])]


def _gather(editor: Editor, gather: Any) -> list[Any]:
    """onert reads wherever an index points."""
    (table, indices), options = gather.inputs, gather.builtinOptions
    axis, batch = (options.axis, options.batchDims) if options else (0, 0)
    sizes, shape = editor.dynamic_shape(table), editor.dynamic_shape(indices)
    if any(size != 1 for size in shape[:batch]):
        raise UnmendableError("onert ignores batch_dims")
    if not editor.is_type(indices, "INT32", "INT64"):
        return [gather]  # onert refuses it.
    kind = "int32" if editor.is_type(indices, "INT32") else "int64"
    if sizes[axis] != -1 and (data := editor.data(indices)):
        if ((values := np.frombuffer(data, kind)) < 0).any() or (values >= sizes[axis]).any():
            raise UnmendableError(f"an index lies outside its table of {sizes[axis]}")
        return [gather]
    steps = _Steps(editor, shape)
    zero, limit = (editor.add_constant(np.array(n, kind)) for n in (0, sizes[axis]))
    if sizes[axis] == -1:
        int32 = editor.schema.TensorType.INT32
        all_sizes = steps.add("SHAPE", [table], "INT32", [len(sizes)], outType=int32)
        limit = steps.add("GATHER", [all_sizes, _integers(editor, axis % len(sizes))], "INT32", [])
        limit = steps.add("CAST", [limit], kind.upper(), [])
    below, above = steps.add("LESS", [indices, zero]), steps.add("GREATER_EQUAL", [indices, limit])
    outside = steps.add("LOGICAL_OR", [below, above])
    steps.fail_where(outside)
    # onert picks its own order, so the GATHER may come before the failure.
    inside = steps.add("LOGICAL_NOT", [outside])
    factors = [steps.add("CAST", [each], "INT32") for each in (indices, inside)]
    gather.inputs[1] = steps.add("MUL", factors, "INT32")
    return [*steps.operators, gather]


def _division(editor: Editor, division: Any) -> list[Any]:
    """Given an integer divisor of zero, onert makes up a number or dies."""
    divisor = division.inputs[1]
    if not editor.is_type(divisor, "INT32", "INT64"):
        return [division]
    kind = "int32" if editor.is_type(divisor, "INT32") else "int64"
    if data := editor.data(divisor):
        if not np.frombuffer(data, kind).all():
            raise UnmendableError("it divides by zero")
        return [division]
    steps = _Steps(editor, editor.dynamic_shape(divisor))
    zero = steps.add("EQUAL", [divisor, editor.add_constant(np.zeros((), kind))])
    steps.fail_where(zero)
    one_there = steps.add("CAST", [zero], kind.upper())
    division.inputs[1] = steps.add("ADD", [divisor, one_there], kind.upper())
    return [*steps.operators, division]


class _Steps:
    """New operators, whose outputs are by default booleans of one shape."""

    def __init__(self, editor: Editor, shape: Sequence[int]) -> None:
        if len(shape) > 4:
            raise UnmendableError("onert does not check its operand, which has over 4 dimensions")
        self._editor, self._shape = editor, shape
        self.operators: list[Any] = []

    def add(
        self,
        kind: str,
        inputs: Sequence[int],
        type: str = "BOOL",
        shape: Sequence[int] | None = None,
        **options: int,
    ) -> int:
        output = self._editor.add_tensor(self._shape if shape is None else shape, type)
        self.operators.append(_operator(self._editor, kind, inputs, [output], **options))
        return output

    def fail_where(self, flags: int) -> None:
        """Make the run fail if any flag is set, by the one thing that onert checks: a SLICE's end.

        Being in the graph, it also holds under the platform's nnfw filter.
        """
        editor = self._editor
        count = -1 if -1 in self._shape else int(np.prod(self._shape))
        flat = self.add("RESHAPE", [flags, _integers(editor, [count])], shape=[count])
        found = self.add("REDUCE_ANY", [flat, _integers(editor, [0])], shape=[1], keepDims=True)
        begin = self.add("CAST", [found], "INT32", [1])
        only = editor.add_constant(np.zeros(1, np.float32))
        self.add("SLICE", [only, begin, _integers(editor, [1])], "FLOAT32", [1])


def _operator(
    editor: Editor, kind: str, inputs: Sequence[int], outputs: Sequence[int], **options: int
) -> Any:
    name = "Reducer" if kind == "REDUCE_ANY" else kind.title().replace("_", "")
    table = getattr(editor.schema, f"{name}OptionsT")()
    vars(table).update(options)
    return editor.new_operator(kind, inputs, outputs, table)


def _like(editor: Editor, index: int, shape: list[int], stored: list[int] | None = None) -> int:
    """A new tensor with that one's type and quantisation. -1 is stored as that one has it."""
    tensor = copy.copy(editor.tensors[index])
    tensor.name, tensor.buffer = f"added {len(editor.tensors)}", 0
    tensor.shape = stored or [
        old if new == -1 else new for old, new in zip(tensor.shape, shape, strict=True)
    ]
    tensor.shapeSignature = shape if -1 in shape else None
    editor.tensors.append(tensor)
    return len(editor.tensors) - 1


def _integers(editor: Editor, values: Any) -> int:
    return editor.add_constant(np.array(values, np.int32))


_MENDS: dict[str, Callable[[Editor, Any], list[Any]]] = {
    "CONV_2D": _convolution,
    "FLOOR_DIV": _division,
    "FLOOR_MOD": _division,
    "FULLY_CONNECTED": _fully_connected,
    "GATHER": _gather,
}
