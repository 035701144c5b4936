"""Reads a label file: one label a line, in the order of the scores."""

from __future__ import annotations

import re
from collections.abc import Sequence

from inference_engine.config.syntax import decode
from inference_engine.errors import ModelError
from inference_engine.models.files import read_file
from inference_engine.tensors import TensorSpec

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


LARGEST_FILE = 8 << 20
LABEL_KEYS = ("names", "id2label", "labels", "classes", "class_names")


def parse_labels(data: bytes, title: str, packed: bool = False) -> tuple[str, ...]:
    return tuple(line.strip() for line in data.decode(errors="replace").rstrip().splitlines())


def parse_mapping(data: bytes, title: str) -> dict[object, object]:
    return {}


def parse_property(text: str, title: str) -> tuple[str, ...]:
    return ()


def label_mismatch(labels: Sequence[str], outputs: Sequence[TensorSpec]) -> str | None:
    """A warning, where a model's one output is a row of scores that these labels do not fit."""
    shape = outputs[0].shape if len(outputs) == 1 else ()
    count = shape[-1] if shape and all(abs(size) == 1 for size in shape[:-1]) else 0
    return count_mismatch(len(labels), count) if count > 1 else None


def count_mismatch(labels: int, scores: int) -> str | None:
    if labels in (0, scores):
        return None
    hint = ' Does the model have a "background" class first?' * (scores == labels + 1)
    return f"There are {labels} labels for {scores} scores, so they may be misplaced.{hint}"
