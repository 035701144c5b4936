"""Reads the names of a model's classes from a file, and fits them to its scores."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from inference_engine._util.log import warn
from inference_engine.config.syntax import decode
from inference_engine.errors import ModelError
from inference_engine.models import label_forms as forms
from inference_engine.models.files import read_file
from inference_engine.tensors import TensorSpec

LARGEST_FILE = 8 << 20
_MOST_LINES = 500_000
_LARGEST_INDEX = 1_000_000
_NUMBERED = re.compile(r"(\d{1,9})(?:\.0)?(?:\s*[:,;=|]\s*|[.)]?\s+(?:-\s+)?)(\S.*)")
_NUMBER_LAST = re.compile(r"(.{0,500}[^\s:,;=])[\s:,;=]{1,40}(\d{1,9})")
#: WordNet's synsets and Freebase's ids, before a name.
_IDENTIFIED = re.compile(r"(?:n\d{8}|/[mgt]/\w+)[\s:,;]+(\S.*)")


class Labels(tuple[str, ...]):
    """Names by class. A class that has none has ""."""

    #: Every way to read the file, best first. The number of scores decides: see `fit_labels`.
    readings: Sequence[tuple[str, ...]] = ()
    #: Why the reading may be wrong, unless that number confirms it.
    doubt = ""
    #: Whether the file counts from 1, which leaves class 0 without a name.
    from_one = False
    _text = ""

    @property
    def released(self) -> tuple[str, ...]:
        """What release 0.1.0 made of the same file. Its results files hold a digest of that."""
        if not self._text:
            return tuple(self)
        lines = _lines(self._text)
        rows = [re.fullmatch(r"(\d{1,9})(?:\s*[:,]\s*|\s+)(\S.*)", line) for line in lines if line]
        names = {int(row[1]): row[2] for row in rows if row}
        numbered = len(names) == len(rows) and min(names) == 0 and max(names) < _LARGEST_INDEX
        return _spread(names) if numbered else tuple(lines)


def read_labels(path: str) -> Labels:
    _check_size(os.path.getsize(path) if os.path.isfile(path) else 0, path)
    return parse_labels(read_file(path), path)


def parse_labels(data: bytes, name: str) -> Labels:
    """The form is told by the content, and by the extension of `name` where that is not enough."""
    _check_size(len(data), name)
    text = decode(data).removeprefix("\ufeff").rstrip("\x1a")
    if "\0" in text:
        raise ModelError(f"{name} is binary data, not labels. Save it as text, CSV, JSON or YAML.")
    if max(text.count("\n"), text.count("\r")) > _MOST_LINES:
        raise ModelError(f"{name} has over {_MOST_LINES:,} lines, too many for labels.")
    plain = re.sub(r"\r+\n?", "\n", text.replace("\ufeff", ""))
    names = forms.parse(plain, name) if plain.strip() else []
    if names is None:
        labels = _from_lines(_lines(plain), name)
    else:
        labels = _indexed(names, name) if isinstance(names, dict) else _either(names)
    if not any(labels):
        raise ModelError(f"{name} holds no labels. Write one on each line.")
    labels._text = text
    return labels


def fit_labels(labels: Sequence[str], count: int | None) -> tuple[str, ...]:
    """The reading of a file that has `count` classes. Without a count, a doubt is a warning."""
    if not isinstance(labels, Labels):
        return tuple(labels)
    if count is None:
        if labels.doubt:
            warn(labels.doubt)
            labels.doubt = ""
        return labels
    fitting = (reading for reading in labels.readings if len(reading) == count)
    fitted = Labels(next(fitting, labels.readings[0]))
    vars(fitted).update(vars(labels), doubt="", from_one=labels.from_one and not fitted[0])
    return fitted


def class_count(outputs: Sequence[TensorSpec]) -> int | None:
    """The number of scores, where a model's one output is a row of them for each sample."""
    shape = outputs[0].shape if len(outputs) == 1 else ()
    if len(shape) > 1 and all(size == 1 for size in shape[2:]):  # As convolutions leave them.
        shape = shape[:2]
    is_row = shape and all(size == 1 for size in shape[1:-1]) and shape[-1] > 1
    return shape[-1] if is_row and outputs[0].dtype.name not in ("int32", "int64") else None


def label_mismatch(labels: Sequence[str], outputs: Sequence[TensorSpec]) -> str | None:
    """A warning, where these labels do not fit a classifier's scores."""
    count = class_count(outputs)
    return None if count is None else count_mismatch(len(labels), count)


def count_mismatch(labels: int, scores: int) -> str | None:
    if labels in (0, scores):
        return None
    hints = {
        1: ' Does the model have a "background" class first?',
        -1: ' Do the labels start with a "background" class or a title?',
    }
    hint = hints.get(scores - labels, "")
    return f"There are {labels} labels for {scores} scores, so they may be misplaced.{hint}"


def _check_size(size: int, name: str) -> None:
    if size > LARGEST_FILE:
        raise ModelError(f"{name} is over {LARGEST_FILE >> 20} MiB, too large for labels.")


def _lines(text: str) -> list[str]:
    return [line.strip() for line in re.split(r"\r\n|\r|\n", text.rstrip())]


def _either(*readings: Sequence[str]) -> Labels:
    """The first reading, with the others in reserve. Ids that come before every name go."""
    named = []
    for reading in filter(None, readings):
        matches = [_IDENTIFIED.fullmatch(label) for label in reading]
        if all(match or not label for match, label in zip(matches, reading, strict=True)):
            reading = [forms.unquote(match[1]) if match else "" for match in matches]
        named.append(tuple(label.replace("\xa0", " ") for label in reading))
    labels = Labels(named[0] if named else ())
    labels.readings = named
    return labels


def _spread(names: Mapping[int, str]) -> tuple[str, ...]:
    return tuple(names.get(index, "") for index in range(max(names, default=-1) + 1))


def _indexed(names: Mapping[int, str], name: str, *others: Sequence[str]) -> Labels:
    if max(names, default=0) >= min(_LARGEST_INDEX, 1000 * len(names) + 30_000):
        raise ModelError(f"{name} has the index {max(names)}, far beyond its number of labels.")
    spread, from_one = _spread(names), min(names, default=0) == 1
    # Trainers also close the gaps, as between COCO's 80 classes that are numbered up to 90.
    packed = [names[index] for index in sorted(names)]
    labels = _either(spread, spread[1:] if from_one else (), *others, packed)
    labels.from_one = from_one
    return labels


def _from_lines(lines: list[str], name: str) -> Labels:
    kept = _without_comments(lines)
    if len(kept) > 2 and all(line.endswith((",", ";")) for line in kept[:-1] if line):
        kept = [line.rstrip(",; ") for line in kept]  # A spreadsheet's empty columns.
    filled = [forms.unquote(line) for line in kept if line]
    for rows in (filled, filled[1:] if len(filled) > 2 else []):  # The first may be a header.
        if names := _numbered(rows, name):
            return _indexed(names, name, *([rows] if min(names) else []))
    if len(filled) == 1 and len(cells := forms.split_row(max(kept))) > 1:
        return _either(cells, filled)
    if not filled:
        return Labels()
    headless = filled[1:] if forms.is_heading(filled[0]) else []
    spaced = [forms.unquote(line) for line in kept]
    literal = [line for line in lines if not line.startswith(("# ", "// "))]
    sparse = _sparse(filled)
    labels = _either(filled, spaced, literal, headless, sparse)
    if headless:
        labels.doubt = f'{name} starts with "{filled[0]}", which is class 0. Remove it if a title.'
    if sparse:
        labels.doubt = (
            f'{name} has lines such as "{filled[0]}", which are taken as whole labels. If those '
            'are class numbers, add a line for class 0, such as "0 background".'
        )
    if len(spaced) > len(filled) and not (len(filled) > 2 and spaced[::2] == filled):
        # A blank line between labels is how some files leave out a class.
        readings, first = labels.readings, next(i for i, line in enumerate(spaced) if line)
        labels = _either(spaced[first:])
        labels.readings = [*readings, tuple(labels)]
        labels.doubt = (
            f"{name} has blank lines. Those between labels count as classes without a name, and "
            'those before the first do not. Remove them, or number the lines: "0 person".'
        )
    return labels


def _sparse(lines: Sequence[str]) -> tuple[str, ...]:
    """Lines such as `3 car` and `8 truck` as a few of the classes, if they could be that."""
    rows: list[Any] = list(takewhile(bool, map(_NUMBERED.fullmatch, lines)))
    names = {int(row[1]): row[2] for row in rows}
    return (
        _spread(names) if 1 < len({*names.values()}) == len(lines) and max(names) < 30_000 else ()
    )


def _without_comments(lines: list[str]) -> list[str]:
    """A blank line beside a comment goes with it. Labels may themselves be # or hashtags."""
    comments = [line.startswith(("#", "//", "```")) for line in lines]
    marked = [line for line, comment in zip(lines, comments, strict=True) if comment]
    if marked == ["#"] or len(marked) == sum(map(bool, lines)):
        comments = [
            comment and line.startswith("# ") for line, comment in zip(lines, comments, strict=True)
        ]
    return [
        re.split(r"\s#\s", line, maxsplit=1)[0].rstrip()
        for i, line in enumerate(lines)
        if not (comments[i] if line else any(comments[max(i - 1, 0) : i + 2]))
    ]


def _numbered(lines: Sequence[str], name: str) -> dict[int, str] | None:
    """Lines such as `0 person` or `person,0`, as opposed to `20 km/h` or `class 1`."""
    for pattern, index, label in ((_NUMBERED, 1, 2), (_NUMBER_LAST, 2, 1)):
        rows: list[Any] = list(takewhile(bool, (pattern.fullmatch(line) for line in lines)))
        if not rows or len(rows) < len(lines):
            continue
        pairs = [(int(row[index]), forms.unquote(row[label])) for row in rows]
        names = dict(pairs)
        first, dense = min(names), max(names) <= 1.25 * len(names)
        distinct = len(set(names.values())) > 0.8 * len(names)
        units = len(names) > 1 and len(set(names.values())) == 1  # 0 degrees, 90 degrees
        if (first <= 1 and dense and distinct) or (
            first == 0 and pattern is _NUMBERED and len(names) == len(pairs) and not units
        ):
            return forms.by_index(pairs, name)
    return None
