"""Reads a tensor from text: a table of numbers such as CSV, or strings."""

from __future__ import annotations

import csv
import io
import itertools
import math
import os
import re
from collections.abc import Sequence

import numpy as np

from inference_engine._util.text import decode
from inference_engine.errors import InputError
from inference_engine.tensors import STRING, Array, TensorSpec

#: No number is written with more characters than this, separators included.
_WIDEST = 100
_ROOM_FOR_TITLES = 1 << 16
#: How many lines are searched for a header that names the inputs.
_MOST_TITLES = 10
_Row = tuple[int, list[str]]


def read_numbers(path: str, spec: TensorSpec) -> tuple[Array, str]:
    """The values in the input's shape, and how they were read."""
    size, count = os.path.getsize(path), math.prod(spec.smallest_shape)
    if not spec.dynamic and size > count * _WIDEST + _ROOM_FOR_TITLES:
        raise InputError(f"{path} has {size:,} bytes, far more than {_input(spec)} can take.")
    # A spreadsheet's #N/A or #DIV/0! starts no comment.
    text = re.sub(r"(?m)^[ \t]*(#(?!N/A|[A-Z/0]+[!?])|//|sep=).*", "", _text(path))
    last = next((line for line in reversed(text.split("\n")) if re.search(r"\d", line)), "")
    delimiter = next((each for each in ";\t|," if each in last), " ")
    rows = _rows(path, text, delimiter)
    titled = next((i for i, (_, cells) in enumerate(rows) if _is_sample(cells)), len(rows))
    if titled < len(rows) - 1 and _is_counted_header(rows[titled][1]):
        titled += 1
    header, rows = rows[titled - 1][1] if titled else None, rows[titled:]
    if not rows:
        raise InputError(f"{path} holds no numbers, which {_input(spec)} needs.")
    # Columns go by position, so the header is shown for the user to check.
    how = "numbers as text" + (f' below "{", ".join(header)[:80]}"' if header else "")
    if header and not header[0] and len(header) == len(rows[0][1]):  # As pandas and R save them.
        rows, how = [(line, cells[1:]) for line, cells in rows], f"{how}, without the row names"
    margin = min(next((i for i, cell in enumerate(cells) if cell), 0) for _, cells in rows)
    rows = [(line, cells[margin:]) for line, cells in rows]
    _check_plain(path, rows, spec)
    if spec.dynamic:  # Else the number of values shows it.
        _check_gaps(path, text, rows)
    comma = any("," in cell for _, cells in rows for cell in cells)
    if comma:
        _check_decimal_commas(path, rows)
    array = _shaped(path, _array(path, rows, spec), spec)
    one_sample = header and len(rows) == 1 and len(header) > 1
    if one_sample and spec.shape[:1] == (-1,) and array.ndim > 1 and len(array) > 1:
        raise InputError(f"{path} has {array.size} columns, too many for one of {_input(spec)}.")
    return array, how + ", with decimal commas" * comma


def read_columns(
    path: str, specs: Sequence[TensorSpec], names: Sequence[str]
) -> list[tuple[Array, str]] | None:
    """Each input from the column of its name. None unless a header names them all."""
    wanted = list(map(plain_name, names))
    one_a_row = all(math.prod(spec.smallest_shape[1:]) == 1 for spec in specs)
    if not one_a_row or not all(wanted) or len(set(wanted)) < len(wanted):
        return None
    most = max(math.inf if spec.dynamic else math.prod(spec.shape) for spec in specs)
    if os.path.getsize(path) > (most + 1) * _ROOM_FOR_TITLES:
        return None
    text = _text(path)
    lines = text.split("\n", _MOST_TITLES)[:_MOST_TITLES]
    for (number, line), delimiter in itertools.product(enumerate(lines), ",;\t|"):
        header = [plain_name(cell) for _, cells in _rows(path, line, delimiter) for cell in cells]
        if set(wanted) <= set(header):
            rows = [row for row in _rows(path, text, delimiter) if row[0] > number + 1]
            if rows:
                return [
                    _column(path, header, rows, *pair) for pair in zip(specs, names, strict=True)
                ]
    return None


def read_table(path: str) -> list[_Row]:
    """The cells of each row that has any, with its line."""
    if not os.path.isfile(path):
        raise InputError(f"{path} is not a file.")
    text = re.sub(r"(?m)^(#|sep=).*", "", _text(path))
    lines = [line for line in text.split("\n") if line.strip()]
    usual = (each for each in ";\t|," if 2 * sum(each in line for line in lines) >= len(lines))
    return _rows(path, text, next(usual, " "))


def plain_name(name: str) -> str:
    """For matching a file or a column to an input. Exporters turn `width (cm)` to `width__cm_`."""
    return re.sub(r"[\W_]+", "", name.lower())


def _column(
    path: str, header: list[str], rows: list[_Row], spec: TensorSpec, name: str
) -> tuple[Array, str]:
    if header.count(plain_name(name)) > 1:
        raise InputError(f'{path} has two columns named "{name}". Remove one.')
    if long := next((line for line, cells in rows if len(cells) > len(header)), None):
        raise InputError(f"{path}:{long} has more values than titles. Quote those with a comma.")
    position = header.index(plain_name(name))
    column = [(line, cells[position : position + 1] or [""]) for line, cells in rows]
    if spec.is_string:
        table = np.array([cells for _, cells in column], STRING)
    else:
        if any("," in cell for _, (cell,) in column):
            _check_decimal_commas(path, column)
        table = _array(path, column, spec, first_column=position + 1)
    return _shaped(path, table, spec), f'column "{name}"'


def read_strings(path: str, spec: TensorSpec) -> tuple[Array, str]:
    """The cells of a .csv or .tsv, else the lines of a file, or all of it for one string."""
    text, extension = _text(path).rstrip("\n"), os.path.splitext(path)[1].lower()
    if extension in (".csv", ".tsv"):
        rows = _rows(path, text, "," if extension == ".csv" else "\t", strings=True)
        _check_even(path, rows)
        cells, how = [cells for _, cells in rows], "a string a cell"
    elif not spec.dynamic and math.prod(spec.shape) == 1:
        cells, how = [[text]], "as one string"
    else:
        cells, how = [[line] for line in text.split("\n")], "a string a line"
    return _shaped(path, np.array(cells, STRING, ndmin=2), spec), how


def _input(spec: TensorSpec) -> str:
    return f'input "{spec.name}" {spec}'


def _text(path: str) -> str:
    try:
        with open(path, "rb") as file:
            text = re.sub(r"\r+\n|\r", "\n", decode(file.read(), "strict"))
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(
            f"{path} is not UTF-8 text. Save it as UTF-8, or name it .raw if it holds raw values."
        )
    return text


def _rows(path: str, text: str, delimiter: str, *, strings: bool = False) -> list[_Row]:
    """Each row that is not empty, with its line and without empty cells at its end."""
    lines = text.split("\n")
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strings
    )
    rows = []
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells or (strings and lines[reader.line_num - 1] == '""'):
                rows.append((reader.line_num, cells or [""]))
    except csv.Error as error:
        raise InputError(f"{path}:{reader.line_num}: {error}.") from None
    return rows


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"(?i)[-+\u2212]?([.,]?\d[\d.,]*(e[-+]?\d+)?|nan|inf(inity)?)", cell))


def _is_sample(cells: list[str]) -> bool:
    """Values that cannot be read, such as 10% or N/A, are no titles to be passed over."""
    value = r"(?i)#?n/?a|null|true|false|#[A-Z/0]+[!?]|\W{0,2}\d[\d., ]*(f|\W)?"
    return any(map(_is_number, cells)) or all(re.fullmatch(value, cell) for cell in cells)


def _is_counted_header(cells: list[str]) -> bool:
    return len(cells) > 1 and cells == ["", *map(str, range(len(cells) - 1))]


def _check_even(path: str, rows: list[_Row]) -> None:
    for line, cells in rows:
        if len(cells) != len(rows[0][1]):
            raise InputError(
                f"{path}:{line} has {len(cells)} values, and line {rows[0][0]} has "
                f"{len(rows[0][1])}. Give every row the same number."
            )


def _check_plain(path: str, rows: list[_Row], spec: TensorSpec) -> None:
    _check_even(path, rows)
    line, first = rows[0]
    counts = len(first) > 1 and first == list(map(str, range(len(first))))
    if spec.dynamic and counts and any("." in cell for _, cells in rows[1:2] for cell in cells):
        raise InputError(
            f"{path}:{line} counts from 0, so it could be a header or a sample. "
            "Remove it, or write its numbers with a decimal point."
        )


def _check_gaps(path: str, text: str, rows: list[_Row]) -> None:
    """Empty cells between samples are missing values. Leaving them out would shift the rest."""
    lines = text.split("\n")
    for line in sorted({*range(rows[0][0], rows[-1][0])} - {line for line, _ in rows}):
        if re.fullmatch(r'[\s,;"]*[,;"]\s*', lines[line - 1][:1000]):
            raise InputError(f"{path}:{line} has only empty cells. Fill them, or remove the row.")


def _check_decimal_commas(path: str, rows: list[_Row]) -> None:
    """1,234 may be a thousand, unless another number shows that a comma is the decimal mark."""
    marked = [(line, cell) for line, cells in rows for cell in cells if {".", ","} & {*cell}]
    unclear = [(line, cell) for line, cell in marked if "." in cell]
    if all(re.fullmatch(r"\D?[1-9]\d{0,2}(,\d{3})+", cell) for _, cell in marked):
        unclear = marked
    if unclear:
        line, cell = unclear[0]
        raise InputError(
            f'{path}:{line}: "{cell[:40]}" is ambiguous in a file with commas in its numbers. '
            "Write decimal points, and no separator of thousands."
        )


def _array(path: str, rows: list[_Row], spec: TensorSpec, first_column: int = 1) -> Array:
    values: list[int | float] = []
    whole = spec.dtype.kind in "biu"
    for line, cells in rows:
        for column, cell in enumerate(cells, first_column):
            typed = cell.replace(",", ".").replace("\u2212", "-")
            try:
                value = float(typed)
                if whole and value.is_integer():  # A float would round a large id.
                    value = int(typed) if typed.lstrip("+-").isdigit() else int(value)
            except ValueError:
                problem = f'"{cell[:40]}", which is not a number' if cell else "empty"
                raise InputError(f"{path}:{line}: column {column} is {problem}.") from None
            values.append(value)
    table = np.array(values).reshape(len(rows), -1)
    return table.astype(bool) if spec.dtype.kind == "b" and {*values} <= {0, 1} else table


def _shaped(path: str, table: Array, spec: TensorSpec) -> Array:
    """One row or column is taken in order. A wider table's rows must be whole trailing axes."""
    height, width = table.shape
    if spec.accepts(table.shape):
        return table
    if spec.accepts(padded := (1,) * (len(spec.shape) - 2) + table.shape):
        return table.reshape(padded)
    # Only the last dynamic size grows: the others are a batch.
    shape = list(spec.smallest_shape)
    if -1 in spec.shape and (least := math.prod(shape)):
        shape[len(shape) - 1 - spec.shape[::-1].index(-1)] = table.size // least
    in_rows = any(math.prod(shape[axis:]) == width for axis in range(len(shape)))
    if math.prod(shape) != table.size or not (in_rows or 1 in table.shape):
        raise InputError(
            f"{path} holds {height} row(s) of {width} value(s), which do not fit {_input(spec)}."
        )
    return table.reshape(shape)
