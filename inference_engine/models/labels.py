"""Reads the names of a model's classes from a file, and fits them to its scores."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence, Set

from inference_engine._util.text import decode
from inference_engine.errors import InputError, ModelError
from inference_engine.models import label_forms as forms
from inference_engine.models.files import read_file

LARGEST_FILE = 8 << 20
_MOST_LINES = 500_000
_LARGEST_ID = 1_000_000
_NUMBER_FIRST = re.compile(
    r"(?P<id>\d{1,9})(?:\.0)?(?:\s*[:,;=|]\s*|[.)]?\s+(?:-\s+)?)(?P<name>\S.*)"
)
_NUMBER_LAST = re.compile(r"(?P<name>.{0,500}[^\s:,;=])[\s:,;=]{1,40}(?P<id>\d{1,9})")
#: WordNet's synsets and Freebase's ids, before a name.
_SYNSET = re.compile(r"(?:n\d{8}|/[mgt]/\w+)[\s:,;]+(\S.*)")
_QUOTE_THEM = 'If the numbers are part of the names, save them as a JSON list: ["1 euro", ...].'


class Labels(tuple[str, ...]):
    """A file's names by class, with "" for a class that has none. `fit_labels` settles them."""

    #: What a message calls the file.
    origin = "The labels"
    #: Itself, and what else the file means for other numbers of classes. No two are equally long.
    readings: tuple[tuple[str, ...], ...] = ()
    #: Why it cannot be read without that number, if it cannot.
    doubt = ""
    #: Whether it has ids, of which the lowest is 1.
    from_one = False


def read_labels(path: str) -> Labels:
    _check_size(os.path.getsize(path) if os.path.isfile(path) else 0, path)
    return parse_labels(read_file(path), path)


def parse_labels(data: bytes, name: str) -> Labels:
    """The extension of `name` says which form the file has."""
    text = _text(data, name)
    names = forms.parse(text, name) if text.strip() else []
    if names is None:
        labels = _from_lines([line.strip() for line in text.rstrip().split("\n")], name)
    elif isinstance(names, dict):
        labels = from_ids(names, name)
    else:
        labels = _labels(name, names)
    if not any(labels):
        raise ModelError(f"{name} holds no labels. Write one on each line.")
    return labels


def given_labels(labels: object) -> tuple[str, ...]:
    """From a call's argument: a list, a dict by id or a file."""
    if isinstance(labels, str | os.PathLike):
        return read_labels(os.fspath(labels))
    if isinstance(labels, Mapping):
        by_id = json.dumps({str(key): str(value) for key, value in labels.items()})
        return parse_labels(by_id.encode(), "labels")
    if isinstance(labels, Set) or not isinstance(labels, Iterable):
        raise InputError(f"labels must be a list, a dict by id or a file, not {labels!r:.60}.")
    return labels if isinstance(labels, Labels) else tuple(map(str, labels))


def packed_lines(data: bytes, name: str) -> tuple[str, ...]:
    """A file in TFLite Metadata: line N names class N, and nothing in a line is interpreted."""
    text = _text(data, name).rstrip("\n")
    return tuple(text.split("\n")) if text else ()


def from_ids(names: Mapping[int, str], origin: str) -> Labels:
    if _too_sparse(names):
        raise ModelError(f"{origin} has the index {max(names)}, far beyond its number of labels.")
    labels = _labels(origin, *_by_id(names))
    labels.from_one = min(names, default=0) == 1
    return labels


def is_background(label: str) -> bool:
    return label.strip("_ ").lower() in ("background", "???")


def fits(labels: Sequence[str], count: int) -> bool:
    return any(len(reading) == count for reading in readings_of(labels))


def readings_of(labels: Sequence[str]) -> tuple[tuple[str, ...], ...]:
    return labels.readings if isinstance(labels, Labels) else (tuple(labels),)


def fit_labels(labels: Sequence[str], count: int | None) -> tuple[str, ...]:
    """The names of a model's `count` classes, or a ModelError. None is a count that is unknown."""
    if not labels or count is None:
        if isinstance(labels, Labels) and labels.doubt:
            raise ModelError(labels.doubt)
        return tuple(labels)
    for reading in readings_of(labels):
        if len(reading) == count:
            return reading
    hints = {
        1: 'If the model has a "background" class first, add that to the labels.',
        -1: 'If they start with a title, or a "background" class that the model lacks, remove it.',
    }
    origin = labels.origin if isinstance(labels, Labels) else Labels.origin
    raise ModelError(
        f"{origin}: there are {len(labels)} labels for {count} scores.",
        advice=hints.get(count - len(labels), "Give the model's own labels, up to its last class."),
    )


def _check_size(size: int, name: str) -> None:
    if size > LARGEST_FILE:
        raise ModelError(f"{name} is over {LARGEST_FILE >> 20} MiB, too large for labels.")


def _text(data: bytes, name: str) -> str:
    _check_size(len(data), name)
    try:
        text = decode(data, "strict")
    except UnicodeError as error:
        raise ModelError(f"{name} is not UTF-8: {error}.", advice="Save it as UTF-8.") from None
    if "\0" in text:
        raise ModelError(f"{name} is binary data, not labels.", advice="Save it as UTF-8 text.")
    if max(text.count("\n"), text.count("\r")) > _MOST_LINES:
        raise ModelError(f"{name} has over {_MOST_LINES:,} lines, too many for labels.")
    return re.sub(r"\r+\n|\r", "\n", text.replace("\ufeff", "").rstrip("\x1a"))


def _labels(origin: str, *readings: Sequence[str]) -> Labels:
    """Of two readings with one length, the first counts."""
    by_length = {len(reading): _without_synsets(reading) for reading in reversed(readings)}
    labels = Labels(by_length.pop(len(readings[0])))
    labels.origin, labels.readings = origin, (tuple(labels), *by_length.values())
    return labels


def _without_synsets(names: Sequence[str]) -> tuple[str, ...]:
    matches = [_SYNSET.fullmatch(name) for name in names]
    if all(match or not name for match, name in zip(matches, names, strict=True)):
        names = [forms.unquote(match[1]) if match else "" for match in matches]
    return tuple(name.replace("\xa0", " ") for name in names)


def _too_sparse(names: Mapping[int, str]) -> bool:
    return max(names, default=0) >= min(_LARGEST_ID, 1000 * len(names) + 30_000)


def _by_id(names: Mapping[int, str]) -> list[list[str]]:
    """With ids that start at 0, and unless one is 0, at 1."""
    from_zero = [names.get(index, "") for index in range(max(names, default=-1) + 1)]
    return [from_zero] if 0 in names else [from_zero, from_zero[1:]]


def _from_lines(lines: list[str], name: str) -> Labels:
    lines = _without_comments(lines)
    if len(lines) > 2 and all(line.endswith((",", ";")) for line in lines[:-1] if line):
        lines = [line.rstrip(",; ") for line in lines]  # A spreadsheet's empty columns.
    if sum(map(bool, lines)) == 1 and len(cells := forms.split_row(max(lines))) > 1:
        return _labels(name, cells, [forms.unquote(max(lines))])
    lines = list(map(forms.unquote, lines))
    filled = list(filter(None, lines))
    if (numbered := _from_numbered(filled, name)) is not None:
        return numbered
    labels = _labels(name, filled, lines)
    if len(filled) < len(lines):
        labels.doubt = (
            f"{name} has blank lines, and the model does not show whether they stand for classes. "
            'Remove them, or number the lines: "0 person".'
        )
    return labels


def _without_comments(lines: list[str]) -> list[str]:
    """A blank line beside a comment goes with it. A lone # with no other comment is a label."""
    comments = [line.startswith(("#", "//", "```")) for line in lines]
    if sum(comments) == 1 and "#" in lines:
        return lines
    kept = []
    for index, line in enumerate(lines):
        beside_comment = any(comments[max(index - 1, 0) : index + 2])
        if not comments[index] and (line or not beside_comment):
            kept.append(re.split(r"\s#\s", line, maxsplit=1)[0].rstrip())
    return kept


def _from_numbered(lines: list[str], name: str) -> Labels | None:
    """Lines such as `0 person` or `person,0`. None where they are not all so."""
    pairs = _numbered(lines)
    if not pairs and len(lines) > 2 and (below := _numbered(lines[1:])):
        has_title = min(below)[0] == 0 or forms.is_header(lines[0])
        pairs, lines = (below, lines[1:]) if has_title else ([], lines)
    if not pairs:
        return None
    ids = [number for number, _ in pairs]
    # Then the numbers are likelier to be part of the names: 0 degrees, 90 degrees.
    names_repeat = len({label for _, label in pairs}) <= 0.8 * len(pairs)
    if len(set(ids)) < len(ids) and (names_repeat or min(ids) > 0):
        return None
    names = forms.by_index(pairs, name)
    if _too_sparse(names):
        return None
    if names_repeat:
        return _labels(name, lines, *_by_id(names))
    if ids != sorted(ids) and lines == sorted(lines) and len(lines) > max(ids) - min(ids):
        raise ModelError(
            f'{name} has numbered lines that are sorted as text, with "10" before "2", as folders '
            "are. So a class could go by its number or by its line.",
            advice=f"If by its number, sort the lines by it. {_QUOTE_THEM}",
        )
    labels = _labels(name, *_by_id(names), lines)
    labels.from_one = min(ids) == 1
    if min(ids) > 1:
        labels.doubt = (
            f'{name} has lines such as "{lines[0]}", and the model does not show whether those are '
            f'class numbers. If they are, add a line such as "0 background". {_QUOTE_THEM}'
        )
    return labels


def _numbered(lines: Sequence[str]) -> list[tuple[int, str]]:
    """The id and the name in each line, or nothing unless every line has both."""
    for pattern in (_NUMBER_FIRST, _NUMBER_LAST):
        if lines and all(map(pattern.fullmatch, lines)):
            matches = filter(None, map(pattern.fullmatch, lines))
            pairs = [(int(match["id"]), forms.unquote(match["name"])) for match in matches]
            if pattern is _NUMBER_FIRST or min(pairs)[0] <= 1:  # Not Boeing 737, Airbus 320.
                return pairs
    return []
