"""Reads a tensor from text: a table of numbers such as CSV, or strings."""

from __future__ import annotations

import csv
import itertools
import math
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from inference_engine._util.text import decode
from inference_engine.errors import InputError
from inference_engine.tensors import STRING, Array, TensorSpec

#: No number is written with more characters than this, separators included.
_WIDEST = 100
_ROOM_FOR_TITLES = 1 << 16
#: How many lines are searched for a header that names the inputs.
_MOST_TITLES = 10
#: A float64 holds every integer below this.
_EXACT_BELOW = 2**53
#: A spreadsheet's #N/A or #DIV/0! starts no comment.
_COMMENT = re.compile(r"[ \t]*(#(?!N/A|[A-Z/0]+[!?])|//|sep=)")
_UNREADABLE = re.compile(
    r"(?i)#?n/?a|null|none|missing|\?|true|false|#[A-Z/0]+[!?]|0x[\da-f]+|\W{0,2}\d[\d., ]*(f|\W)?"
)
#: What pandas and R call the column of a table's row names.
_ROW_NAMES = ("", "Unnamed: 0")
_Row = tuple[int, list[str]]


def read_numbers(path: str, spec: TensorSpec) -> tuple[Array, str]:
    """The values in the input's shape, and how they were read."""
    size, count = os.path.getsize(path), math.prod(spec.smallest_shape)
    if not spec.dynamic and size > count * _WIDEST + _ROOM_FOR_TITLES:
        raise InputError(f"{path} has {size:,} bytes, far more than {_input(spec)} can take.")
    lines = ["" if _COMMENT.match(line) else line for line in _lines(path)]
    last = next((line for line in reversed(lines) if re.search(r"\d", line)), "")
    delimiter = next((each for each in ";\t|," if each in last), " ")
    header, first = _header(path, lines, delimiter)
    if not (opening := list(itertools.islice(_rows(path, lines, delimiter, first), 2))):
        raise InputError(f"{path} holds no numbers, which {_input(spec)} needs.")
    if spec.dynamic:
        _check_is_no_header(path, opening)
    # Columns go by position, so the header is shown for the user to check.
    how = "numbers as text" + (f' below "{", ".join(header)[:80]}"' if header else "")
    has_row_names = len(header) == len(opening[0][1]) and header[0] in _ROW_NAMES
    how += ", without the row names" if has_row_names else ""
    if (table := _clean_table(lines[first - 1 :], delimiter)) is not None:
        table = table[:, 1:] if has_row_names else table
    else:
        rows = list(_rows(path, lines, delimiter, first))
        if has_row_names:
            rows = [(line, cells[1:]) for line, cells in rows]
        margin = min(next((i for i, cell in enumerate(cells) if cell), 0) for _, cells in rows)
        rows = [(line, cells[margin:]) for line, cells in rows]
        _check_even(path, rows)
        if spec.dynamic:  # Else the number of values shows it.
            _check_gaps(path, lines, rows)
        how += ", with decimal commas" if _has_decimal_commas(path, rows) else ""
        table = _numbers(path, rows, spec)
    array = _shaped(path, table, spec)
    one_sample = len(header) > 1 and len(table) == 1
    if one_sample and spec.shape[:1] == (-1,) and array.ndim > 1 and len(array) > 1:
        raise InputError(f"{path} has {array.size} columns, too many for one of {_input(spec)}.")
    return array, how


def read_columns(
    path: str, specs: Sequence[TensorSpec], positions: Mapping[str, int]
) -> list[tuple[Array, str]] | None:
    """Each input from the column of its name. None unless a header names them all.

    `positions` has the input that each plain name stands for.
    """
    if any(math.prod(spec.smallest_shape[1:]) != 1 for spec in specs):
        return None
    most = max(math.inf if spec.dynamic else math.prod(spec.shape) for spec in specs)
    if os.path.getsize(path) > (most + 1) * _ROOM_FOR_TITLES:
        return None
    lines = _lines(path)
    for (number, line), delimiter in itertools.product(enumerate(lines[:_MOST_TITLES]), ",;\t|"):
        header = [cell for _, cells in _rows(path, [line], delimiter) for cell in cells]
        inputs = [positions.get(plain_name(title)) for title in header]
        if set(inputs) >= set(range(len(specs))) and any(_rows(path, lines, delimiter, number + 2)):
            columns = [inputs.index(position) for position in range(len(specs))]
            if twice := next((header[c] for c in columns if inputs.count(inputs[c]) > 1), None):
                raise InputError(f'{path} has two columns named "{twice}". Remove one.')
            tables = _columns(path, lines, delimiter, number + 2, len(header), columns, specs)
            return [
                (_shaped(path, table, spec), f'column "{header[column]}"')
                for table, spec, column in zip(tables, specs, columns, strict=True)
            ]
    return None


def lone_titles(path: str) -> Iterator[str]:
    """What may be the header of a table of one column: the first line, or that above numbers."""
    with open(path, "rb") as file:
        start = decode(file.read(_WIDEST * _MOST_TITLES), "replace")
    filled = [line for line in start.splitlines() if line.strip()]
    lines = [line for line in filled if not _COMMENT.match(line)]
    if not path.lower().endswith(".txt"):  # There the first line may be a string to be read.
        yield from lines[:1]
        yield from filled[:1]  # NumPy writes a header as a comment.
    header, first = _header(path, lines, ",")
    if first <= len(lines):
        yield ",".join(header)


def read_table(path: str) -> list[_Row]:
    """The cells of each row that has any, with its line."""
    if not os.path.isfile(path):
        raise InputError(f"{path} is not a file.")
    lines = ["" if line.startswith(("#", "sep=")) else line for line in _lines(path)]
    filled = [line for line in lines if line.strip()]
    usual = (each for each in ";\t|," if 2 * sum(each in line for line in filled) >= len(filled))
    return list(_rows(path, lines, next(usual, " ")))


def plain_name(name: str) -> str:
    """For matching a file or a column to an input. Exporters turn `width (cm)` to `width__cm_`."""
    composed = unicodedata.normalize("NFC", name)  # macOS stores an accent apart from its letter.
    return re.sub(r"[\W_]+", "", composed.lower())


def read_strings(path: str, spec: TensorSpec) -> tuple[Array, str]:
    """The cells of a .csv or .tsv, else the lines of a file, or all of it for one string."""
    text, extension = "\n".join(_lines(path)).rstrip("\n"), os.path.splitext(path)[1].lower()
    if extension in (".csv", ".tsv"):
        delimiter = "," if extension == ".csv" else "\t"
        rows = list(_rows(path, text.split("\n"), delimiter, strict=True))
        _check_even(path, rows)
        cells, how = [cells for _, cells in rows], "a string a cell"
    elif not spec.dynamic and math.prod(spec.shape) == 1:
        cells, how = [[text]], "as one string"
    else:
        cells, how = [[line] for line in text.split("\n")], "a string a line"
    return _shaped(path, np.array(cells, STRING, ndmin=2), spec), how


def _columns(
    path: str,
    lines: list[str],
    delimiter: str,
    first: int,
    width: int,
    columns: Sequence[int],
    specs: Sequence[TensorSpec],
) -> Iterator[Array]:
    """A table of one column for each input, from the line `first` on."""
    has_strings = any(spec.is_string for spec in specs)
    if not has_strings:  # A row of units may follow the names.
        first = max(first, _header(path, lines, delimiter)[1])
        if not any(_rows(path, lines, delimiter, first)):
            raise InputError(f"{path} holds no numbers below its header.")
    table = None if has_strings else _clean_table(lines[first - 1 :], delimiter)
    if table is not None and table.shape[1] == width:
        yield from (table[:, [column]] for column in columns)
        return
    rows = list(_rows(path, lines, delimiter, first))
    # Cells of several lines may come from a quote that was never closed.
    if any("\n" in cell for _, cells in rows for cell in cells):
        rows = list(_rows(path, lines, delimiter, first, strict=True))
    _check_gaps(path, lines, rows)
    if long := next((line for line, cells in rows if len(cells) > width), None):
        raise InputError(f"{path}:{long} has more values than titles. Quote those with a comma.")
    for column, spec in zip(columns, specs, strict=True):
        own = [(line, cells[column : column + 1] or [""]) for line, cells in rows]
        if spec.is_string:
            yield np.array([cells for _, cells in own], STRING)
        else:
            _has_decimal_commas(path, own)
            yield _numbers(path, own, spec, first_column=column + 1)


def _input(spec: TensorSpec) -> str:
    return f'input "{spec.name}" {spec}'


def _lines(path: str) -> list[str]:
    try:
        with open(path, "rb") as file:
            text = decode(file.read(), "strict")
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(
            f"{path} is not UTF-8 text. Save it as UTF-8, or name it .raw if it holds raw values."
        )
    return re.split(r"\r*\n|\r", text) if "\r" in text else text.split("\n")


def _rows(
    path: str, lines: list[str], delimiter: str, first: int = 1, *, strict: bool = False
) -> Iterator[_Row]:
    """Each row from the line `first` on that is not empty, without empty cells at its end.

    `strict` is for cells that may hold any text, where a stray quote would swallow rows unnoticed.
    """
    ended = (f"{line}\n" for line in lines[first - 1 :])
    reader = csv.reader(ended, delimiter=delimiter, skipinitialspace=True, strict=strict)
    try:
        for row in reader:
            line, cells = first - 1 + reader.line_num, [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells or (strict and lines[line - 1] == '""'):
                yield line, cells or [""]
    except csv.Error as error:
        where = f"{path}:{first - 1 + reader.line_num}"
        raise InputError(f"{where}: {error}.", advice="Check its quotes up to there.") from None


def _header(path: str, lines: list[str], delimiter: str) -> tuple[list[str], int]:
    """The last row of titles, if there is one, and the line after it."""
    header: list[str] = []
    last = 0
    for line, cells in _rows(path, lines, delimiter):
        # As pandas saves a table whose columns have no names.
        is_counted = len(cells) > 1 and cells == ["", *map(str, range(len(cells) - 1))]
        if _is_sample(cells) and not is_counted:
            break
        header, last = cells, line
    return header, last + 1


def _clean_table(lines: list[str], delimiter: str) -> Array | None:
    """NumPy reads even rows of plain numbers twenty times as fast. None for any others."""
    try:
        table = np.loadtxt(lines, delimiter=delimiter, comments=None, ndmin=2)
    except ValueError:
        return None
    return None if (abs(table) >= _EXACT_BELOW).any() else table


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"(?i)[-+\u2212]?([.,]?\d[\d.,]*(e[-+]?\d+)?|nan|inf(inity)?)", cell))


def _is_sample(cells: list[str]) -> bool:
    """Values that cannot be read, such as 10% or N/A, are no titles to be passed over."""
    return any(map(_is_number, cells)) or all(map(_UNREADABLE.fullmatch, cells))


def _check_even(path: str, rows: list[_Row]) -> None:
    for line, cells in rows:
        if len(cells) != len(rows[0][1]):
            raise InputError(
                f"{path}:{line} has {len(cells)} values, and line {rows[0][0]} has "
                f"{len(rows[0][1])}. Give every row the same number."
            )


def _check_is_no_header(path: str, opening: list[_Row]) -> None:
    line, first = opening[0]
    counts = len(first) > 1 and first == list(map(str, range(len(first))))
    if counts and any("." in cell for _, cells in opening[1:] for cell in cells):
        raise InputError(
            f"{path}:{line} counts from 0, so it could be a header or a sample. "
            "Remove it, or write its numbers with a decimal point."
        )


def _check_gaps(path: str, lines: list[str], rows: list[_Row]) -> None:
    """Empty cells between samples are missing values. Leaving them out would shift the rest."""
    for line in sorted({*range(rows[0][0], rows[-1][0])} - {line for line, _ in rows}):
        if re.fullmatch(r'[\s,;"]*[,;"]\s*', lines[line - 1][:1000]):
            raise InputError(f"{path}:{line} has only empty cells. Fill them, or remove the row.")


def _has_decimal_commas(path: str, rows: list[_Row]) -> bool:
    """1,234 may be a thousand, and is refused unless another number shows what a comma is."""
    if not any("," in cell for _, cells in rows for cell in cells):
        return False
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
    return True


def _numbers(path: str, rows: list[_Row], spec: TensorSpec, first_column: int = 1) -> Array:
    values: list[int | float] = []
    whole = spec.dtype.kind in "iu"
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
    return np.array(values).reshape(len(rows), -1)


def _shaped(path: str, table: Array, spec: TensorSpec) -> Array:
    """One row or column is taken in order. A wider table's rows must be whole trailing axes."""
    height, width = table.shape
    if spec.dtype.kind == "b" and np.isin(table, (0, 1)).all():
        table = table.astype(bool)
    elif spec.dtype.kind in "iu" and table.dtype.kind == "f":
        is_whole = (table == table.round()) & (abs(table) < _EXACT_BELOW)
        table = table.astype(np.int64) if is_whole.all() else table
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
