"""Reads an ONNX file's protobuf where it lies, stepping over the weights.

The `onnx` package would copy every weight to tell a name, and importing it takes several times as
long as a hand-written ONNX Runtime script needs for its first result.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any

from inference_engine.errors import ModelError

#: The fields of onnx.proto that we read. A pair is a number and the kind of message that it holds.
SCHEMA: dict[str, dict[str, Any]] = {
    "model": {
        "ir_version": 1,
        "graph": (7, "graph"),
        "metadata_props": (14, "pair"),
        "functions": (25, "function"),
    },
    "graph": {
        "node": (1, "node"),
        "initializer": (5, "tensor"),
        "input": (11, "value"),
        "output": (12, "value"),
        "sparse_initializer": (15, "sparse"),
    },
    "function": {"node": (7, "node"), "attribute_proto": (11, "attribute")},
    "node": {"input": 1, "output": 2, "op_type": 4, "domain": 7, "attribute": (5, "attribute")},
    "attribute": {
        "name": 1,
        "i": 3,
        "s": 4,
        "t": (5, "tensor"),
        "ints": 8,
        "strings": 9,
        "g": (6, "graph"),
        "tensors": (10, "tensor"),
        "graphs": (11, "graph"),
        "sparse_tensor": (22, "sparse"),
        "sparse_tensors": (23, "sparse"),
    },
    "sparse": {"values": (1, "tensor"), "indices": (2, "tensor")},
    "tensor": {
        "data_type": 2,
        "name": 8,
        "raw_data": 9,
        "external_data": (13, "pair"),
        "data_location": 14,
    },
    "pair": {"key": 1, "value": 2},
    "value": {"name": 1, "type": (2, "type")},
    "type": {"tensor_type": (1, "tensor_type")},
    "tensor_type": {"elem_type": 1, "shape": (2, "shape")},
    "shape": {"dim": (1, "dim")},
    "dim": {"dim_value": 1},
}
_HOLD_TENSORS = ("graph", "function", "node", "attribute", "sparse", "tensor")
#: Many times what the largest published graphs need. The depth is protobuf's own limit.
_MOST_FIELDS, _DEEPEST = 500_000, 100
#: Protobuf's wire types.
_VARINT, _LENGTH_DELIMITED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}


def damaged(cause: str) -> ModelError:
    return ModelError(f"is truncated or damaged: {cause}. Copy or download it again.")


class Message:
    """One message, split into its fields. As in protobuf, several `parts` make one message."""

    def __init__(self, kind: str, parts: list[memoryview], parent: Message | None = None) -> None:
        self._schema = SCHEMA[kind]
        self._root: Message = parent._root if parent else self
        self._depth: int = parent._depth + 1 if parent else 0
        self._count = 0
        if self._depth > _DEEPEST:
            raise damaged(f"its graphs are nested over {_DEEPEST} messages deep")
        self._fields: dict[int, list[Any]] = {}
        for part in parts:
            for key, value in self._split(part):
                self._fields.setdefault(key, []).append(value)

    def raw(self, name: str) -> list[memoryview]:
        return self._fields.get(self._key(name, _LENGTH_DELIMITED), [])

    def integer(self, name: str) -> int:
        return _signed(self._fields.get(self._key(name, _VARINT), [0])[-1])

    def integers(self, name: str) -> list[int]:
        """A repeated field, packed or not."""
        values = list(self._fields.get(self._key(name, _VARINT), []))
        for packed in self.raw(name):
            at = 0
            while at < len(packed):
                value, at = _read_varint(packed, at)
                values.append(value)
        return list(map(_signed, values))

    def text(self, name: str) -> str:
        values = self.raw(name)
        return str(values[-1], "utf-8", "replace") if values else ""

    def one(self, name: str) -> Message:
        return Message(self._schema[name][1], self.raw(name), self)

    def each(self, name: str) -> Iterator[Message]:
        return (Message(self._schema[name][1], [part], self) for part in self.raw(name))

    def pairs(self, name: str) -> dict[str, str]:
        return {pair.text("key"): pair.text("value") for pair in self.each(name)}

    def tensors(self) -> Iterator[Message]:
        """The tensors at any depth, but for those of nodes that name no external file."""
        for _, kind, parts in self._nested():
            for part in parts:
                if kind == "tensor":
                    yield Message(kind, [part], self)
                elif not _is_plain_node(kind, part):
                    yield from Message(kind, [part], self).tensors()

    def packed(self, change: Callable[[Message], list[Any]]) -> list[Any]:
        """The message as pieces to join, with each of its `tensors` as `change` packs it."""

        def pack(kind: str, part: memoryview) -> list[Any]:
            if _is_plain_node(kind, part):
                return [part]
            message = Message(kind, [part], self)
            return change(message) if kind == "tensor" else message.packed(change)

        return self.replaced(
            **{name: [pack(kind, part) for part in parts] for name, kind, parts in self._nested()}
        )

    def replaced(self, **fields: list[list[Any]]) -> list[Any]:
        """The message as pieces to join. Each of `fields` gets new values, themselves in pieces."""
        new: dict[int, list[Any]] = {
            self._key(name, _LENGTH_DELIMITED): values for name, values in fields.items()
        }
        numbers = {key >> 3 for key in new}
        kept = {key: values for key, values in self._fields.items() if key >> 3 not in numbers}
        pieces: list[Any] = []
        for key, values in sorted((kept | new).items()):
            for value in values:
                if key & 7 == _VARINT:
                    pieces.append(_varint(key) + _varint(value))
                    continue
                body = value if key in new else [value]
                length = _varint(sum(map(len, body))) if key & 7 == _LENGTH_DELIMITED else b""
                pieces += [_varint(key) + length, *body]
        return pieces

    def _key(self, name: str, wire_type: int) -> int:
        """As in protobuf, the field's number above three bits for its wire type."""
        field = self._schema[name]
        return (field if isinstance(field, int) else int(field[0])) << 3 | wire_type

    def _nested(self) -> Iterator[tuple[str, str, list[memoryview]]]:
        for name, field in self._schema.items():
            if isinstance(field, tuple) and field[1] in _HOLD_TENSORS:
                yield name, field[1], self.raw(name)

    def _split(self, data: memoryview) -> Iterator[tuple[int, Any]]:
        at, end, root = 0, len(data), self._root
        while at < end:
            root._count += 1
            if root._count > _MOST_FIELDS:
                raise ModelError(
                    f"is damaged or too intricate: its graph has over {_MOST_FIELDS:,} parts."
                )
            key, value, start, at = read_field(data, at)
            if at > end:
                raise damaged("it ends in the middle of a field")
            yield key, data[start:at] if value is None else value


def read_model(data: Any) -> Message:
    return Message("model", [memoryview(data)])


def _is_plain_node(kind: str, data: memoryview) -> bool:
    return kind == "node" and not re.search(b"location", data)


def read_field(data: memoryview, at: int) -> tuple[int, int | None, int, int]:
    """A field's key, its value if that is a varint, and where its bytes start and end."""
    key, at = _read_varint(data, at)
    wire_type = key & 7
    if wire_type in _FIXED_SIZES:
        return key, None, at, at + _FIXED_SIZES[wire_type]
    if wire_type not in (_VARINT, _LENGTH_DELIMITED):
        raise damaged("it is not valid protobuf")
    value, at = _read_varint(data, at)
    return (key, value, at, at) if wire_type == _VARINT else (key, None, at, at + value)


def _read_varint(data: memoryview, at: int) -> tuple[int, int]:
    if at < len(data) and data[at] < 0x80:  # As nearly all are.
        return data[at], at + 1
    value = shift = 0
    while at < len(data) and shift < 70:
        byte = data[at]
        value, shift, at = value | (byte & 0x7F) << shift, shift + 7, at + 1
        if byte < 0x80:
            return value, at
    raise damaged("it ends in the middle of a number")


def _varint(value: int) -> bytes:
    shifts = range(0, value.bit_length() or 1, 7)
    return bytes(value >> shift & 0x7F | (0x80 if value >> shift > 0x7F else 0) for shift in shifts)


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63
