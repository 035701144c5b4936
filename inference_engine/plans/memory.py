"""Places the tensors between segments in one arena, from their lifetimes."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from inference_engine.tensors import Array

#: A cache line, and enough for any vector instruction.
ALIGNMENT = 64
#: Placing by size compares every pair that is live together, so it is left out beyond this many
#: pairs a tensor.
_PAIRS_A_TENSOR = 64


class Lifetime(NamedTuple):
    """A tensor of `size` bytes, written by step `first` and last read by step `last`."""

    size: int
    first: int
    last: int


class Arena(NamedTuple):
    """Where each tensor starts. No arena can be smaller than `peak`, the most live at once."""

    offsets: list[int]
    size: int
    peak: int

    def allocate(self) -> Array:
        block = np.empty(self.size + ALIGNMENT, np.uint8)
        start = -block.ctypes.data % ALIGNMENT
        return block[start : start + self.size]


def plan_arena(tensors: Sequence[Lifetime]) -> Arena:
    """The smaller of two placements: in order of time, and from the largest tensor down."""
    sizes = [-(-tensor.size // ALIGNMENT) * ALIGNMENT for tensor in tensors]
    events = list(_events(tensors))
    placements = [_first_fit(sizes, events)]
    counts = itertools.accumulate(1 if claim else -1 for claim, _ in events)
    if sum(counts) <= 2 * _PAIRS_A_TENSOR * len(tensors):
        placements.append(_largest_first(sizes, events))
    ends = [max(map(sum, zip(each, sizes, strict=True)), default=0) for each in placements]
    changes = (tensors[index].size * (1 if claim else -1) for claim, index in events)
    peak = max(itertools.accumulate(changes), default=0)
    return Arena(placements[ends.index(min(ends))], min(ends), peak)


def _events(tensors: Sequence[Lifetime]) -> Iterator[tuple[bool, int]]:
    """One claim and one release for each tensor. A step's claims come before its releases."""
    claims = [(tensor.first, 0, index) for index, tensor in enumerate(tensors)]
    releases = [(tensor.last, 1, index) for index, tensor in enumerate(tensors)]
    for _, release, index in sorted(claims + releases):
        if tensors[index].size:
            yield not release, index


def _first_fit(sizes: list[int], events: list[tuple[bool, int]]) -> list[int]:
    offsets = [0] * len(sizes)
    gaps = [(0, sum(sizes) + 1)]
    for claim, index in events:
        if claim:
            at = next(n for n, (start, end) in enumerate(gaps) if end - start >= sizes[index])
            offsets[index], end = gaps[at]
            start = offsets[index] + sizes[index]
            gaps[at : at + 1] = [(start, end)] if start < end else []
        else:
            start, end = offsets[index], offsets[index] + sizes[index]
            at = bisect.bisect(gaps, (start, end))
            if gaps[at][0] == end:
                end = gaps.pop(at)[1]
            if at and gaps[at - 1][1] == start:
                at -= 1
                start = gaps.pop(at)[0]
            gaps.insert(at, (start, end))
    return offsets


def _largest_first(sizes: list[int], events: list[tuple[bool, int]]) -> list[int]:
    rivals: list[list[int]] = [[] for _ in sizes]
    live: set[int] = set()
    for claim, index in events:
        if claim:
            rivals[index] += live
            for other in live:
                rivals[other].append(index)
        live ^= {index}
    placed: dict[int, int] = {}
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        offset = 0
        for start, size in sorted((placed[r], sizes[r]) for r in rivals[index] if r in placed):
            if start - offset >= sizes[index]:
                break
            offset = max(offset, start + size)
        placed[index] = offset
    return [placed[index] for index in range(len(sizes))]
