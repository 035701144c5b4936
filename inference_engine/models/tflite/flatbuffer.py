"""A read-only view of FlatBuffers tables that checks every offset.

Every load reads a signature. The generated schema packages follow offsets unchecked and take longer
to import than the whole dispatcher, so they are kept for rewriting a model (see schema.py).
"""

from __future__ import annotations

import math
import mmap
import struct
from typing import Any

Bytes = bytes | memoryview | mmap.mmap

#: As in FlatBuffers' own verifier.
MOST_TABLES = 1_000_000
_MOST_SLOTS = 16
_VTABLE_LAYOUTS = [f"<{count}H" for count in range(_MOST_SLOTS + 1)]
_ABSENT = (0,) * _MOST_SLOTS


class TruncatedError(Exception):
    """An offset or a length leads outside the file."""


class RepeatedError(Exception):
    """The file lists the same parts so often that reading them is out of proportion to its size."""


class _File:
    """The bytes, and how many more bytes and tables may be listed in them."""

    def __init__(self, data: Bytes) -> None:
        self.data = data
        # Some writers store equal shapes and names once, and some parts are looked at twice.
        self.bytes_left: float = 8 * len(data) + 65536
        self.tables_left: float = min(len(data) // 2, MOST_TABLES)


class Table:
    """One table. A slot is a field's position in the schema, from 0: see slots.py."""

    def __init__(self, file: _File, position: int) -> None:
        self._file, self.position = file, position
        self._data = data = file.data
        vtable = position - _unpack("<i", data, position)[0]
        count = min(max(_unpack("<H", data, vtable)[0] - 4, 0) // 2, _MOST_SLOTS)
        # Padded, so that any slot can be looked up without a check. Every load does thousands.
        self._fields = _unpack(_VTABLE_LAYOUTS[count], data, vtable + 4) + _ABSENT

    @classmethod
    def root(cls, data: Bytes) -> Table:
        return cls(_File(data), _unpack("<I", data, 0)[0])

    def trust(self) -> None:
        """Stop counting what is read from this file, now that all of it has been gone through."""
        self._file.bytes_left = self._file.tables_left = math.inf

    def scalar(self, slot: int, code: str, default: int = 0) -> Any:
        """The number in a slot. `code` is its type in the struct module's letters."""
        offset = self._fields[slot]
        return _unpack("<" + code, self._data, self.position + offset)[0] if offset else default

    def table(self, slot: int) -> Table | None:
        position = self.follow(slot)
        return Table(self._file, position) if position else None

    def tables(self, slot: int) -> list[Table]:
        start, count = self.span(slot, 4)
        self._file.tables_left -= count
        if self._file.tables_left < 0:
            raise RepeatedError
        offsets = _unpack(f"<{count}I", self._data, start)
        return [Table(self._file, start + 4 * i + offset) for i, offset in enumerate(offsets)]

    def vector(self, slot: int, code: str) -> tuple[Any, ...]:
        start, count = self.span(slot, struct.calcsize(code))
        return _unpack(f"<{count}{code}", self._data, start)

    def raw(self, slot: int) -> bytes:
        start, count = self.span(slot, 1)
        return bytes(self._data[start : start + count])

    def text(self, slot: int) -> str:
        return self.raw(slot).decode(errors="replace")

    def count(self, slot: int) -> int:
        """How many items a vector claims to have."""
        position = self.follow(slot)
        return int(_unpack("<I", self._data, position)[0]) if position else 0

    def span(self, slot: int, itemsize: int) -> tuple[int, int]:
        """Where a vector's items start, and how many there are."""
        if not (position := self.follow(slot)):
            return 0, 0
        count = _unpack("<I", self._data, position)[0]
        if position + 4 + count * itemsize > len(self._data):
            raise TruncatedError
        self._file.bytes_left -= count * itemsize
        if self._file.bytes_left < 0:
            raise RepeatedError
        return position + 4, count

    def locate(self, slot: int) -> int:
        """Where a field lies in the file, or 0 if it is left out."""
        offset: int = self._fields[slot]
        return self.position + offset if offset else 0

    def follow(self, slot: int) -> int:
        """Where the table, vector or text of a field lies, or 0."""
        if not (offset := self._fields[slot]):
            return 0
        position: int = self.position + offset
        return position + int(_unpack("<I", self._data, position)[0])


def _unpack(layout: str, data: Bytes, position: int) -> tuple[Any, ...]:
    if position < 0:
        raise TruncatedError
    try:
        try:
            return struct.unpack_from(layout, data, position)
        except TypeError:  # A file that peek.py reads has slices, but no buffer.
            return struct.unpack(layout, data[position : position + struct.calcsize(layout)])
    except struct.error:
        raise TruncatedError from None
