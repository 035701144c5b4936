"""Reads untrusted YAML as nodes, so that nothing is constructed and each value keeps its line.

Scalars stay text until a caller says what they are: the labels `no`, `on` and `010` are not a bool
and an octal number.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping

from inference_engine._util.libraries import needed_for
from inference_engine._util.text import (
    UNDECODED,
    decode,
    did_you_mean,
    listing,
    normal_key,
    unquote,
)
from inference_engine.errors import ModelError

with needed_for("A descriptor, or any other YAML file,"):
    import yaml

MAX_BYTES = 1 << 20
_MAX_NODES = 200_000
_MAX_DEPTH = 16
_STANDARD = "tag:yaml.org,2002:"


class Value:
    """One node, with the file and key that an error should name."""

    def __init__(self, node: yaml.Node, path: str, key: str = "") -> None:
        self._node, self._path, self._key = node, path, key

    def error(self, problem: str, code: str | None = None) -> ModelError:
        key = f"{self._key} " if self._key else "the descriptor "
        return ModelError(
            f"{self._path}:{self._node.start_mark.line + 1}: {key}{problem}", code=code
        )

    @property
    def is_list(self) -> bool:
        return isinstance(self._node, yaml.SequenceNode)

    @property
    def is_mapping(self) -> bool:
        return isinstance(self._node, yaml.MappingNode)

    def text(self) -> str:
        if self.is_mapping and [(k.value, v.value) for k, v in self._node.value] == [("", "")]:
            return "?"  # To YAML, a bare question mark starts a mapping.
        if not isinstance(self._node, yaml.ScalarNode):
            raise self.error("must be a single value, not a list or a mapping.")
        if not self._node.value.strip():
            raise self.error("has no value. Give it one, or remove it.")
        if UNDECODED in self._node.value:
            raise self.error("is not UTF-8. Save the file as UTF-8.")
        return unquote(self._node.value) if self._node.style is None else str(self._node.value)

    def items(self) -> list[Value]:
        """A list's items. Anything else counts as a list of one."""
        if not self.is_list:
            return [self]
        return [Value(n, self._path, f"{self._key}[{i}]") for i, n in enumerate(self._node.value)]

    def pairs(self) -> Iterator[tuple[Value, Value]]:
        """A mapping's keys and values, as typed."""
        for key, value in self._node.value:
            name = Value(key, self._path, self._key).text()
            full = f"{self._key}.{name}" if self._key else name
            yield Value(key, self._path, full), Value(value, self._path, full)

    def fields(self, names: Iterable[str], aliases: Mapping[str, str]) -> dict[str, Value]:
        """A mapping with only these keys, in any letter case and under any of their aliases."""
        names = list(names)
        if not self.is_mapping:
            raise self.error(
                f'must be "key: value" lines, with a space after each colon: {listing(names)}.'
            )
        merged: dict[str, Value] = {}
        found: dict[str, Value] = {}
        for key, value in self.pairs():
            name = normal_key(key.text())
            name = aliases.get(name, name)
            if name == "<<":
                for base in reversed(value.items()):
                    merged |= base.fields(names, aliases)
            elif name not in names:
                hint = did_you_mean(name, names)
                raise key.error(f"is not a known key.{hint} The keys here are {listing(names)}.")
            elif name in found:
                raise key.error("is given twice. Remove one.")
            else:
                found[name] = value
        return merged | found

    def numbers(self) -> tuple[float, ...]:
        """From 2, [1, 2], `1, 2`, `(1, 2)`, 1x2 or 1/255."""
        words = []
        for item in self.items():
            text = item.text()
            if not self.is_list and re.fullmatch(r"-?\d+,\d+", text):
                raise item.error(f'= "{text}" is ambiguous. Write a decimal point, or a list.')
            words += re.split(r"[\s,;x×*]+", text.strip("()[] ").lower().replace(" / ", "/"))
        try:
            fractions = (word.partition("/") for word in words)
            numbers = tuple(float(top) / float(bottom or 1) for top, _, bottom in fractions)
        except (ValueError, ZeroDivisionError):
            numbers = ()
        if not numbers or not all(map(math.isfinite, numbers)):
            raise self.error(f'= "{" ".join(words)[:60]}" is not a number or a list of numbers.')
        return numbers

    def integers(self, lowest: int) -> tuple[int, ...]:
        numbers = self.numbers()
        if not all(number.is_integer() and lowest <= number < 2**31 for number in numbers):
            raise self.error(f"must hold whole numbers of at least {lowest}.")
        return tuple(map(int, numbers))


def parse(data: bytes, path: str) -> Value:
    if len(data) > MAX_BYTES:
        raise ModelError(f"{path} is over 1 MiB, too large for a descriptor.")
    text = re.sub("[\ufeff\x1a]", "", decode(data, "replace")).replace("\xa0", " ").expandtabs(8)
    try:
        node = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = " ".join(filter(None, (error.context, error.problem)))
        raise ModelError(f"{path}:{mark.line + 1 if mark else 1}: bad YAML: {problem}.") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # The last two from \U escapes.
        raise ModelError(f"{path} is not YAML text: {str(error).splitlines()[0]}.") from None
    except RecursionError:
        raise ModelError(f"{path} is nested too deeply for a descriptor.") from None
    if node is None:
        raise ModelError(f'{path} is empty. A descriptor needs at least a "model: FILE" line.')
    _check_tame(node, path)
    return Value(node, path)


def _check_tame(root: yaml.Node, path: str) -> None:
    """Walks the document as its aliases expand it, and gives up early on a bomb or a loop."""
    pending, budget = [(root, 0)], _MAX_NODES
    while pending:
        node, depth = pending.pop()
        children = [] if isinstance(node, yaml.ScalarNode) else node.value
        if isinstance(node, yaml.MappingNode):
            children = [child for pair in children for child in pair]
        budget -= len(children) if children else len(node.value) // 100
        if budget < 0 or depth > _MAX_DEPTH:
            raise Value(node, path).error("is too large or too deep once its aliases are expanded.")
        if not node.tag.startswith(_STANDARD) or "python" in node.tag:
            raise Value(node, path).error(
                f"uses the tag {node.tag}. Only plain values are allowed."
            )
        pending += [(child, depth + 1) for child in children]
