"""Finds the rows, columns and classes of an output that is a grid over the picture."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from inference_engine.tensors import Array
from inference_engine.vision import Facts, Output

_CLASSES_LAST, _CLASSES_FIRST = (0, 1, 2), (1, 2, 0)
_STRIDES = ((8, 16, 32), (8, 16, 32, 64))


class Map(NamedTuple):
    output: Output
    rows: int
    columns: int
    channels: int
    #: Which of its three stored axes those are.
    axes: tuple[int, int, int]

    def stored(self, outputs: Sequence[Array]) -> Array:
        """As [rows, columns, channels]."""
        array = self.output.stored(outputs)
        if self.axes == _CLASSES_LAST:
            return array.reshape(self.rows, self.columns, self.channels)
        return array.reshape(self.channels, self.rows, self.columns).transpose(self.axes)


def only_map(facts: Facts) -> Map | None:
    output = facts.only(lambda each: as_map(facts, each))
    return as_map(facts, output) if output else None


def as_map(facts: Facts, output: Output) -> Map | None:
    shape = (*output.sample, 1) if len(output.sample) == 2 else output.sample
    if len(shape) != 3 or not all(shape):
        return None
    width, height = facts.canvas

    def has_the_pictures_shape(map: Map) -> bool:
        # A stride divides both sides, each perhaps rounded up.
        is_alike = abs(map.rows * width - map.columns * height) < width + height
        return is_alike and min(map.rows, map.columns) > 1

    def evidence(map: Map) -> tuple[bool, bool, bool]:
        is_whole = (map.columns, map.rows) == facts.canvas
        is_like_the_input = (map.axes == _CLASSES_FIRST) == facts.channels_first
        return is_whole, facts.has_labels_for(map.channels), is_like_the_input

    maps = [
        Map(output, shape[axes[0]], shape[axes[1]], shape[axes[2]], axes)
        for axes in (_CLASSES_LAST, _CLASSES_FIRST)
    ]
    return max(filter(has_the_pictures_shape, maps), key=evidence, default=None)


def yolo_cells(facts: Facts, rows: float) -> Array | None:
    """The column, row and stride of each cell, if YOLO's grids have so many."""
    width, height = facts.canvas
    for strides in _STRIDES:
        grids = [(math.ceil(height / stride), math.ceil(width / stride)) for stride in strides]
        if sum(map(math.prod, grids)) == rows:
            parts = [
                np.stack([*np.indices(grid)[::-1], np.full(grid, stride)], -1).reshape(-1, 3)
                for grid, stride in zip(grids, strides, strict=True)
            ]
            return np.concatenate(parts)
    return None


def yolo_anchors(facts: Facts, rows: int) -> int:
    """How many of these rows each of YOLO's cells has: 1, 3, or 0 if they are no such grids."""
    return next((each for each in (1, 3) if yolo_cells(facts, rows / each) is not None), 0)
