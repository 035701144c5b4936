"""Merges the operations of each backend into as few segments as their dependencies allow."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from inference_engine.models.tflite.graph import Graph

#: How many schedules are carried forward at once. Two backends never give more than two, so there
#: the result is the least possible. With more the problem is NP-hard, and this bounds the search.
_BEAM = 16


class Segment(NamedTuple):
    backend: str
    operations: list[int]


class _Schedule(NamedTuple):
    #: A bit for each unit that has been placed.
    done: int
    ready: Mapping[str, tuple[int, ...]]
    last: tuple[str, list[int], _Schedule] | None


def partition(graph: Graph, units: Sequence[range], backends: Mapping[int, str]) -> list[Segment]:
    """Segments in an order in which they can run. `backends` has one for each operation."""
    labels = [backends[unit[0]] for unit in units]
    position = {index: number for number, unit in enumerate(units) for index in unit}
    before: list[set[int]] = [set() for _ in units]
    after: list[list[int]] = [[] for _ in units]
    for index, number in position.items():
        for operand in graph.operations[index].inputs:
            definition = graph.operands[operand].definition
            source = number if definition is None else position.get(definition, number)
            if source != number and source not in before[number]:
                before[number].add(source)
                after[source].append(number)
    # Latest first: that is the one most likely to be missing, which ends the test at once.
    waits = [sorted(sources, reverse=True) for sources in before]

    def advance(schedule: _Schedule, label: str) -> _Schedule:
        """Taking all that a backend can run now never costs a segment later."""
        done, taken = schedule.done, list(schedule.ready[label])
        woken: dict[str, list[int]] = {label: taken}
        for number in taken:
            done |= 1 << number
            for user in after[number]:
                if all(done >> source & 1 for source in waits[user]):
                    woken.setdefault(labels[user], []).append(user)
        ready = {other: waiting for other, waiting in schedule.ready.items() if other != label}
        for other in woken.keys() - {label}:
            ready[other] = (*ready.get(other, ()), *woken[other])
        return _Schedule(done, ready, (label, taken, schedule))

    first: dict[str, list[int]] = {}
    for number, sources in enumerate(before):
        if not sources:
            first.setdefault(labels[number], []).append(number)
    beam = [_Schedule(0, {label: tuple(numbers) for label, numbers in first.items()}, None)]
    while beam[0].ready:
        longer = (advance(schedule, label) for schedule in beam for label in sorted(schedule.ready))
        distinct = {schedule.done: schedule for schedule in longer}
        beam = sorted(distinct.values(), key=lambda schedule: -schedule.done.bit_count())[:_BEAM]

    segments = []
    schedule = beam[0]
    while schedule.last is not None:
        label, taken, schedule = schedule.last
        segments.append(Segment(label, [index for n in sorted(taken) for index in units[n]]))
    return segments[::-1]
