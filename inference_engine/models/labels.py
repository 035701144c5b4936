"""Reads a label file: one label a line, in the order of the scores."""

from __future__ import annotations

import re

from inference_engine.config.syntax import decode
from inference_engine.errors import ModelError
from inference_engine.models.files import read_file

_LARGEST_INDEX = 1_000_000


def read_labels(path: str) -> tuple[str, ...]:
    """Where every line starts with its own index, as in `0 person`, those indices count."""
    text = decode(read_file(path)).removeprefix("\ufeff").rstrip("\x1a")
    if "\0" in text:
        raise ModelError(f"{path} is binary data, not a list of labels.")
    lines = [line.strip() for line in re.split(r"\r\n|\r|\n", text.rstrip())]
    if not any(lines):
        raise ModelError(f"{path} holds no labels. Write one on each line.")
    numbered = [re.fullmatch(r"(\d{1,9})(?:\s*[:,]\s*|\s+)(\S.*)", line) for line in lines if line]
    by_index = {int(match[1]): match[2] for match in numbered if match}
    if len(by_index) == len(numbered) and min(by_index) == 0 and max(by_index) < _LARGEST_INDEX:
        return tuple(by_index.get(index, "") for index in range(max(by_index) + 1))
    return tuple(lines)
