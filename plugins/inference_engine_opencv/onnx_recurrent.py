"""LSTM, GRU and RNN. OpenCV's LSTM ignores sequence_lens, and its GRU needs an initial state."""

from __future__ import annotations

from typing import Any

import numpy as np

from inference_engine_opencv.onnx_node import INT64, Node, Operand
from inference_engine_opencv.operators import UnsupportedError

_X, _W, _R, _B, _LENGTHS, _H, _C, _P = range(8)
#: Enough to drive a sigmoid to exactly 0 or 1, and within float16.
_SATURATING = 3e4


def recurrent(node: Node) -> None:
    attributes = node.attributes
    if node.kind == "LSTM" and ("clip" in attributes or attributes.get("input_forget")):
        raise UnsupportedError("is wrong with clip or input_forget")
    directions = {b"reverse": [True], b"bidirectional": [False, True]}
    backward = directions.get(attributes.get("direction", b""), [False])
    if not node.input(_LENGTHS):
        if node.kind == "GRU" and not node.input(_H):
            node.keep({_H: _zero_state(node, len(backward))})
        return
    if attributes.get("layout"):
        raise UnsupportedError("cannot take sequence_lens with these attributes")
    padding = _Padding(node)
    results = [_one_way(node, padding, i, len(backward), way) for i, way in enumerate(backward)]
    for position, parts in enumerate(zip(*results, strict=True)):
        if name := node.output(position):
            node.op("Concat", *parts, axis=0 if position else 1, out=name)


def _zero_state(node: Node, directions: int) -> Operand:
    x, units = node.input(_X), node.size(node.input(_R), 2)
    if node.attributes.get("layout"):
        shape = node.vector(node.size(x, 0), directions, units)
    else:
        shape = node.vector(directions, node.size(x, 1), units)
    return node.op("Expand", node.like([0.0], x), shape)


class _Padding:
    """Where each sequence of a batch ends. A row is one step of one sequence, in memory order."""

    def __init__(self, node: Node) -> None:
        op, x = node.op, node.input(_X)
        self._node, count, batch = node, node.size(x, 0), node.size(x, 1)
        lengths = op("Cast", node.input(_LENGTHS), to=INT64)
        node.fail_outside(lengths, 0, count)
        steps, columns = op("Reshape", op("Range", 0, count, 1), [-1, 1]), op("Range", 0, batch, 1)
        last, valid = op("Max", op("Sub", lengths, 1), 0), op("Less", steps, lengths)
        mirrored = op("Where", valid, op("Sub", last, steps), steps)
        #: The rows that reverse each sequence within its length, and the row that ends each.
        self.mirrored = op("Add", op("Mul", mirrored, batch), columns)
        self.last = op("Reshape", op("Add", op("Mul", last, batch), columns), [1, -1])
        self.valid = node.with_axes("Unsqueeze", valid, [2])
        self.started = op("Reshape", op("Greater", lengths, 0), [1, -1, 1])

    def rows(self, steps: str, rows: str) -> str:
        return self._node.op("Gather", self._node.op("Flatten", steps, axis=2), rows)

    def masked(self, values: str, mask: str) -> str:
        node = self._node
        return node.op("Where", mask, values, node.like(0.0, node.input(_X)))


def _one_way(node: Node, padding: _Padding, index: int, count: int, backward: bool) -> list[str]:
    """One direction's outputs, from a forward run over all the steps."""
    x = padding.masked(node.input(_X), padding.valid)
    x = padding.rows(x, padding.mirrored) if backward else x
    inputs: list[Operand] = [x, *(_part(node, i, index) for i in range(1, len(node.proto.input)))]
    inputs[_LENGTHS] = ""
    if node.kind == "GRU" and not node.input(_H):
        inputs[_H:] = [_zero_state(node, 1)]
    attributes: dict[str, Any] = {k: v for k, v in node.attributes.items() if k != "direction"}
    if count > 1 and attributes.keys() & {"activation_alpha", "activation_beta"}:
        raise UnsupportedError("cannot take sequence_lens with these attributes")
    if names := attributes.get("activations"):
        each = {"LSTM": 3, "GRU": 2, "RNN": 1}[node.kind]
        attributes["activations"] = names[index * each : (index + 1) * each]
    if wants_cell := bool(node.output(2)):
        _hold_cell(node, padding, inputs)
    while isinstance(inputs[-1], str) and not inputs[-1]:
        inputs.pop()
    outputs = [node.scope.new_name() for _ in range(3 if wants_cell else 1)]
    node.ops(node.kind, inputs, outputs, attributes)
    y = padding.masked(node.with_axes("Squeeze", outputs[0], [1]), padding.valid)
    hidden = padding.rows(y, padding.last)
    y = node.with_axes("Unsqueeze", padding.rows(y, padding.mirrored) if backward else y, [1])
    return [y, hidden, *(padding.masked(cell, padding.started) for cell in outputs[2:])]


def _part(node: Node, position: int, direction: int) -> Operand:
    """One direction's share of an input."""
    if not (name := node.input(position)) or position == _LENGTHS:
        return ""
    if (known := node.constant(name)) is not None:
        return known[direction : direction + 1]
    return node.op("Gather", name, [direction])


def _hold_cell(node: Node, padding: _Padding, inputs: list[Operand]) -> None:
    """One more feature, 1 in the padding, shuts the input gate there and opens the forget gate."""
    gate = node.attributes.get("activations", [b"Sigmoid"])[0]
    if "hidden_size" not in node.attributes or gate not in (b"Sigmoid", b"HardSigmoid"):
        raise UnsupportedError("cannot take sequence_lens with these attributes")
    gates = np.repeat([-_SATURATING, 0, _SATURATING, 0], node.attributes["hidden_size"])
    weights, column = inputs[_W], gates.reshape(1, -1, 1)
    if isinstance(weights, str):
        inputs[_W] = node.op("Concat", weights, node.like(column, node.input(_W)), axis=2)
    else:
        inputs[_W] = np.concatenate([weights, column.astype(weights.dtype)], axis=2)
    padded = node.like(node.op("Not", padding.valid), node.input(_X))
    inputs[_X] = node.op("Concat", inputs[_X], padded, axis=2)
