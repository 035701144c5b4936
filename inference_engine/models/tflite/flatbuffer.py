"""A read-only view of FlatBuffers tables that checks every offset.

Every load reads a signature. The generated schema packages follow offsets unchecked and take longer
to import than the whole dispatcher, so they are kept for rewriting a model (see schema.py).
"""

from __future__ import annotations

import struct
from typing import Any


class TruncatedError(Exception):
    """An offset or a length leads outside the file."""


class Table:
    """One table. A slot is a field's position in the schema, from 0."""

    __slots__ = ("_data", "_fields", "_position")

    def __init__(self, data: bytes, position: int) -> None:
        vtable = position - _unpack("<i", data, position)[0]
        count = max(_unpack("<H", data, vtable)[0] - 4, 0) // 2
        self._data = data
        self._position = position
        self._fields = _unpack(f"<{count}H", data, vtable + 4)

    @classmethod
    def root(cls, data: bytes) -> Table:
        return cls(data, _unpack("<I", data, 0)[0])

    def scalar(self, slot: int, code: str, default: int = 0) -> Any:
        """The number in a slot. `code` is its type in the struct module's letters."""
        position = self._locate(slot)
        return _unpack("<" + code, self._data, position)[0] if position else default

    def table(self, slot: int) -> Table | None:
        position = self._follow(slot)
        return Table(self._data, position) if position else None

    def tables(self, slot: int) -> list[Table]:
        start, count = self.span(slot, 4)
        offsets = _unpack(f"<{count}I", self._data, start)
        return [Table(self._data, start + 4 * i + offset) for i, offset in enumerate(offsets)]

    def vector(self, slot: int, code: str) -> tuple[Any, ...]:
        start, count = self.span(slot, struct.calcsize(code))
        return _unpack(f"<{count}{code}", self._data, start)

    def text(self, slot: int) -> str:
        start, count = self.span(slot, 1)
        return self._data[start : start + count].decode(errors="replace")

    def span(self, slot: int, itemsize: int) -> tuple[int, int]:
        """Where a vector's items start, and how many there are."""
        position = self._follow(slot)
        if not position:
            return 0, 0
        count = _unpack("<I", self._data, position)[0]
        if position + 4 + count * itemsize > len(self._data):
            raise TruncatedError
        return position + 4, count

    def _locate(self, slot: int) -> int:
        offset: int = self._fields[slot] if slot < len(self._fields) else 0
        return offset and self._position + offset

    def _follow(self, slot: int) -> int:
        position = self._locate(slot)
        return position and position + int(_unpack("<I", self._data, position)[0])


def _unpack(layout: str, data: bytes, position: int) -> tuple[Any, ...]:
    if position < 0:
        raise TruncatedError
    try:
        return struct.unpack_from(layout, data, position)
    except struct.error:
        raise TruncatedError from None
