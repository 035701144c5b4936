"""Labels as JSON, a Python literal, YAML, CSV or a .pbtxt label map, each by a library's parser."""

from __future__ import annotations

import ast
import csv
import functools
import io
import itertools
import json
import os
import re
import tokenize
from collections.abc import Iterable, Sequence
from typing import Any

from inference_engine._util.libraries import needed_for
from inference_engine._util.text import listing
from inference_engine.errors import ModelError

#: In order of class, or by index.
Names = list[str] | dict[int, str]

# Keys and column titles, best first, in lower case and without separators.
_KEYS = (
    "names", "id2label", "labels", "classes", "classnames", "labelnames", "labelmap", "categories",
    "label2id", "classtoidx",
)  # fmt: skip
_NAMES = (
    "displayname", "classname", "labelname", "categoryname", "name", "label", "class", "category",
    "names", "labels", "classes",
)  # fmt: skip
_INDICES = (
    "index", "idx", "classindex", "classidx", "classid", "labelid", "id", "number", "no", "",
)  # fmt: skip
#: For the parsers that are written in Python, or that build a syntax tree.
_LARGEST_SLOW = 1 << 20
_DELIMITERS = ",;\t|"
#: How a list or a dict starts, unlike a label such as [PAD]. It may be assigned to a name.
_LITERAL = re.compile(r"""(\w+ *= *[\[({]|[\[{])\s*(["'{]|\d+\s*:)""")


def parse(text: str, name: str) -> Names | None:
    """None for a plain list of lines."""
    start = re.sub(r"(?m)^#.*", "", text[:100_000]).lstrip()
    if start.lower().startswith(("<?xml", "<!doctype", "<html")):
        raise ModelError(f"{name} is XML or a web page, not labels. Download it again.")
    if start.startswith("version https://git-lfs"):
        raise ModelError(f"{name} is a Git LFS pointer, not labels. Fetch it with: git lfs pull")
    extension = os.path.splitext(name)[1].lower()
    if extension in (".csv", ".tsv"):
        return _from_table(text, name)
    if extension == ".pbtxt" or re.match(r"item\s*:?\s*\{", start):
        return _from_pbtxt(_small(text, name), name)
    if extension in (".yaml", ".yml") or re.search(r"(?m)^names *: *([\[{]|$)", start):
        return _from_yaml(_small(text, name), name)
    if extension in (".json", ".py") or _LITERAL.match(start):
        unassigned = re.sub(r"(?m)^\w+ *= *(?=[\[({])", "", text, count=1)
        return _from_data(parse_literal(unassigned, name), name)
    return None


def labels_key(keys: Iterable[Any]) -> Any:
    """The one of a mapping's keys that holds labels, or None."""
    return _best(keys, _KEYS)


def is_header(line: str) -> bool:
    """Whether a line holds only the titles of columns, as in `id name`."""
    return all(_bare(word) in _NAMES + _INDICES for word in re.split(r"[\s,;|]+", line))


def unquote(label: str) -> str:
    """`"crane, bird"` as CSV or code would write it, and perhaps with a comma after it."""
    match = (
        re.fullmatch(r"""(["'])((?:(?!\1).|\1\1)*)\1[,;]?""", label) if len(label) < 1000 else None
    )
    return match[2].replace(match[1] * 2, match[1]).strip() if match else label


def split_row(line: str) -> list[str]:
    rows = (_rows(line, delimiter) for delimiter in _DELIMITERS)
    return max((list(filter(None, row[0])) for row in rows if row), key=len, default=[line])


def by_index(pairs: Iterable[tuple[int, str]], name: str) -> dict[int, str]:
    names: dict[int, str] = {}
    for index, label in pairs:
        if names.setdefault(index, label) != label:
            raise ModelError(
                f'{name} names class {index} twice: "{names[index]}" and "{label}". Remove one.'
            )
    return names


def parse_literal(text: str, name: str) -> Any:
    """JSON, or what Python prints for a list or a dict."""

    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if found.setdefault(key, value) is not value and found[key] != value:
                raise ModelError(f'{name} has the key "{key}" twice. Remove one.')
        return found

    try:
        return json.loads(text, object_pairs_hook=mapping, strict=False)
    except (ValueError, RecursionError) as error:
        try:
            source = _small(text, name).strip()
            data = ast.literal_eval(tree := ast.parse(source, mode="eval"))
            _check_commas(source, name)
            for node in (node for node in ast.walk(tree) if isinstance(node, ast.Dict)):
                pairs: Any = zip(node.keys, map(ast.dump, node.values), strict=True)
                mapping([(ast.literal_eval(key), value) for key, value in pairs])
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise ModelError(f"{name} is not valid JSON: {error}.") from None
        return data


def _check_commas(source: str, name: str) -> None:
    """Python joins neighbouring strings. Only pprint means that, and it breaks after a space."""
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    kept = (token for token in tokens if token.type not in (tokenize.NL, tokenize.COMMENT))
    for one, other in itertools.pairwise(kept):
        if one.type == other.type == tokenize.STRING and one.string[-2] != " ":
            raise ModelError(f"{name} lacks a comma after {one.string[:80]}. Add it.")


def _small(text: str, name: str) -> str:
    if len(text) > _LARGEST_SLOW:
        raise ModelError(f"{name} is over 1 MiB. Save the labels as lines, CSV or valid JSON.")
    return text


def _bare(key: object) -> str:
    return re.sub(r"[\W_]+", "", str(key).lower())


def _best(keys: Iterable[Any], wanted: Sequence[str]) -> Any:
    found = {_bare(key): key for key in reversed(list(keys))}
    return next((found[key] for key in wanted if key in found), None)


def _index(value: object) -> int | None:
    number = isinstance(value, str | int | float) and re.fullmatch(
        r"(\d{1,9})(\.0*)?", str(value).strip()
    )
    return int(number[1]) if number else None


def _from_data(data: Any, name: str) -> Names:
    heading = ""
    # A class may be called "labels" too, and is then mapped to its index.
    while isinstance(data, dict) and isinstance(data.get(key := labels_key(data)), dict | list):
        heading, data = _bare(key), data[key]
    if isinstance(data, list | tuple):
        if data and all(isinstance(item, dict) for item in data):
            if (names := _from_records(data, name)) is not None:
                return names
            data = {key: value for item in data for key, value in item.items()}
        else:
            return [_label(item, name) for item in data]
    if not isinstance(data, dict):
        raise _no_labels(name, data)
    if _has_ids_as_keys(data, heading, name):
        return by_index(((_index(k) or 0, _label(v, name)) for k, v in data.items()), name)
    if all(_index(value) is not None for value in data.values()):
        return by_index(((_index(v) or 0, str(k)) for k, v in data.items()), name)
    if all(re.fullmatch(r"n\d{8}", str(key)) for key in data):
        return [_label(data[key], name) for key in sorted(data)]
    raise _no_labels(name, data)


def _has_ids_as_keys(data: dict[Any, Any], heading: str, name: str) -> bool:
    """Where the classes' names are numbers too, only the heading can say which side is which."""
    pairs = {(_index(key), _index(value)) for key, value in data.items()}
    if any(key is None for key, _ in pairs):
        return False
    if heading in ("names", "id2label") or any(value is None for _, value in pairs):
        return True
    if heading in ("label2id", "classtoidx"):
        return False
    values_count = {value for _, value in pairs} == set(range(len(pairs)))
    if values_count and pairs != {(value, key) for key, value in pairs}:
        raise ModelError(
            f"{name} maps numbers to numbers, so either could be the ids. Put the mapping under "
            'the key "id2label" if its keys are the ids, or "label2id" if its values are.'
        )
    return True


def _label(item: Any, name: str) -> str:
    if isinstance(item, list | tuple) and len(item) == 2 and re.match(r"n\d", str(item[0])[:2]):
        item = item[1]  # Keras writes a synset and a name.
    elif isinstance(item, dict):
        item = item.get(_best(item, _NAMES), item)
    if not isinstance(item, str | int | float | None):
        raise ModelError(f"{name} has a {type(item).__name__} where a label should be.")
    return "" if item is None else str(item).strip()


def _no_labels(name: str, data: Any) -> ModelError:
    keys = [f'"{key}"' for key in itertools.islice(data, 8)] if isinstance(data, dict) else []
    return ModelError(
        f"{name} holds no labels{f', only the keys {listing(keys)}' if keys else ''}. Give a list "
        'of names, or names by index, alone or under the key "names" or "id2label".'
    )


def _from_records(records: Sequence[dict[Any, Any]], name: str) -> Names | None:
    """Rows or objects. None where no column is known to hold the names."""
    titles = dict.fromkeys(title for record in records for title in record)
    known = [title for title in titles if _bare(title) in _NAMES + _INDICES][:50]
    numbers = [t for t in known if all(_index(record.get(t)) is not None for record in records)]
    column = _best((title for title in known if title not in numbers), _NAMES)
    column = _best(known, _NAMES) if column is None else column
    if column is None:
        return None
    if column in numbers and "name" not in _bare(column):
        _check_no_other_names(records, titles, column, name)
    labels = [_label(record.get(column), name) for record in records]
    numbers = [title for title in numbers if title != column]
    index = _best(filter(_bare, numbers), _INDICES + _NAMES)
    if index is None:
        others = (title for title in itertools.islice(titles, 50) if title not in known)
        index = _numbering(records, others, name) or _best(numbers, _INDICES)
    if index is not None:
        return by_index(zip((_index(r[index]) or 0 for r in records), labels, strict=True), name)
    # Ids such as /m/01 are no indices, but a column of numbers with a gap is a slip.
    index = _best(known, _INDICES)
    odd = [record for record in records if _index(record.get(index)) is None]
    if len(odd) < len(records):
        shown = ", ".join(str(value)[:40] for value in odd[0].values() if value)
        raise ModelError(f'{name} has no whole number as the "{index}" of: {shown}')
    return labels


def _check_no_other_names(
    records: Sequence[dict[Any, Any]], titles: Iterable[Any], column: Any, name: str
) -> None:
    """Numbers under a title such as "label" may be the ids of names in another column."""
    for title in titles:
        cell = records[0].get(title)
        if isinstance(cell, str) and re.search(r"[^\W\d]", cell):
            raise ModelError(
                f'{name} has numbers under "{column}", and words under "{title}". '
                'Call the column that holds the labels "name".'
            )


def _numbering(records: Sequence[dict[Any, Any]], titles: Iterable[Any], name: str) -> Any:
    """The column that numbers the classes under a title of its own, such as "category_id"."""
    found: dict[tuple[int, ...], Any] = {}
    for title in titles:
        values = [_index(record.get(title)) for record in records]
        numbers = tuple(value for value in values if value is not None)
        if len(set(numbers)) == len(records):
            counts = min(numbers) <= 1 and max(numbers) - min(numbers) == len(records) - 1
            is_id = bool(re.search(r"(\b|_)(?i:id|idx|index)$|[a-z]Id$", str(title)))
            is_id = is_id or (counts and _bare(title) == "target")  # As scikit-learn calls it.
            if is_id or counts:
                found.setdefault(numbers, title)
            if counts and not is_id and list(numbers) != sorted(numbers):
                raise ModelError(
                    f'{name} has numbers under "{title}" that may be ids, in another order than '
                    'its rows. If they are, call that column "index". If not, remove it.'
                )
    if len(found) > 1:
        shown = listing(f'"{title}"' for title in found.values())
        raise ModelError(f'{name} numbers its classes by {shown}. Call the right one "index".')
    return next(iter(found.values()), None)


def _rows(text: str, delimiter: str, most: int | None = None) -> list[list[str]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [[cell.strip() for cell in row] for row in itertools.islice(reader, most)]
    except csv.Error:
        return []
    return [row for row in rows if any(row)]


def _from_table(text: str, name: str) -> Names | None:
    """Titles and notes may come before the header."""
    text = re.sub(r"(?m)^#(?![,;\t|]).*\n?", "", text)
    headers = [
        (sum(_bare(cell) in _NAMES + _INDICES for cell in row if cell), len(row), -position, each)
        for each in _DELIMITERS
        for position, row in enumerate(_rows(text, each, 10))
        if _best(row, _NAMES) and not any(_index(cell) is not None for cell in row)
    ]
    known, _, position, delimiter = max(headers, default=(0, 0, 0, ","))
    if not known:
        return _headless(text, name)
    header, *rows = _rows(text, delimiter)[-position:] or [[]]
    rows = [row for row in rows if row != header and not (row[0][:1] == "#" and len(row) > 1)]
    if len(header) == 1 or not rows:
        return [f"{delimiter} ".join(row) for row in rows]
    if long := next((row for row in rows if any(row[len(header) :])), None):
        raise ModelError(
            f"{name} has more cells than titles in the row: {delimiter.join(long)[:80]}. "
            f'Put a label that holds "{delimiter}" in double quotes.'
        )
    titles = {title: header.index(title) for title in header[:100]}
    records = [{title: row[i] for title, i in titles.items() if i < len(row)} for row in rows]
    return _from_records(records, name)


def _headless(text: str, name: str) -> Names | None:
    """A column of indices and one of names can be read as lines. A wider table cannot."""
    for delimiter in _DELIMITERS:
        rows = _rows(text, delimiter)
        widths = {sum(map(bool, row)) for row in rows}
        if len(rows) > 1 and len(widths) == 1 and min(widths) > 2:
            raise ModelError(
                f"{name} does not say which column holds the labels. Start it with a header that "
                'calls that one "name", and any column of class numbers "index".'
            )
    return None


def _from_yaml(text: str, name: str) -> Names:
    from inference_engine.models import yaml_nodes

    def plain(value: yaml_nodes.Value) -> Any:
        if value.is_list:
            return list(map(plain, value.items()))
        if not value.is_mapping:
            return value.text()
        pairs = [(key.text(), item) for key, item in value.pairs()]
        if len(dict(pairs)) < len(pairs):
            raise value.error("has a key twice. Remove one.")
        key = labels_key(dict(pairs))
        if key is not None and (item := dict(pairs)[key]) and (item.is_list or item.is_mapping):
            return {key: plain(item)}
        return {key: plain(item) for key, item in pairs}

    return _from_data(plain(yaml_nodes.parse(text.encode(), name)), name)


@functools.cache
def _label_map() -> Any:
    """The message class. An older protobuf can make it only once."""
    from google.protobuf import descriptor_pb2, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="inference_engine.proto", package="labels")
    item, kinds = file.message_type.add(name="Item"), descriptor_pb2.FieldDescriptorProto
    fields = {"name": kinds.TYPE_STRING, "id": kinds.TYPE_UINT32, "display_name": kinds.TYPE_STRING}
    for number, (field, kind) in enumerate(fields.items(), 1):
        item.field.add(name=field, number=number, type=kind)
    file.message_type.add(name="Map").field.add(
        name="item", number=1, type_name="Item", label=kinds.LABEL_REPEATED
    )
    return message_factory.GetMessages([file])["labels.Map"]


def _from_pbtxt(text: str, name: str) -> Names:
    """The label map of TensorFlow's Object Detection API."""
    with needed_for(name):
        from google.protobuf import text_format

    labels = _label_map()()
    try:
        text_format.Parse(text, labels, allow_unknown_field=True)
    except (text_format.ParseError, ValueError, RecursionError) as error:
        raise ModelError(f"{name} is not a valid label map: {str(error)[:200]}") from None
    for position, each in enumerate(labels.item, 1):
        if not each.HasField("id") or not (each.display_name or each.name):
            raise ModelError(f"Item {position} of {name} needs an id, and a name or display_name.")
    return by_index(((each.id, each.display_name or each.name) for each in labels.item), name)
