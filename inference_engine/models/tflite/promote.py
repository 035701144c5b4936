"""Makes another graph of a .tflite or .circle model its main one, which is all most runtimes run.

A new root is put before the file and points into it. Unpacking and packing the model instead would
hold its weights four times, and could not write those of a model over 2 GiB.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from typing import Any

import flatbuffers

from inference_engine.models.tflite.flatbuffer import Bytes, Table

#: For each operator that calls graphs: the slot of its options, and their slots that hold a graph.
_CALLS = {31: (4, [0]), 118: (4, [0, 1]), 119: (4, [0, 1]), 129: (4, [0]), 206: (12, [1])}
_WEIGHT_ALIGNMENT = 64


def promote(data: Bytes, graph: int) -> bytes:
    """The model with `graph` first. Its metadata is left out, as it describes graphs by number."""
    root = Table.root(data)
    root.trust()
    graphs = root.tables(2)
    order = list(range(len(graphs)))
    if graph in _called(root, graphs):  # It must then keep its own number too.
        order = [graph, *order[1:], 0]
    else:
        order[0], order[graph] = graph, 0

    # A builder counts offsets back from its end, so what follows it has negative ones.
    builder = flatbuffers.Builder(1024)
    entries = []
    for entry in root.tables(7):
        builder.StartObject(5)
        for slot in (0, 1, 2):
            builder.PrependUOffsetTRelativeSlot(slot, -entry.follow(slot), 0)
        builder.PrependUint32Slot(4, order.index(entry.scalar(4, "I")), 0)
        entries.append(builder.EndObject())
    fields = {slot: -root.follow(slot) for slot in (1, 3, 4)}
    fields[2] = _vector(builder, [-graphs[index].position for index in order])
    fields[7] = _vector(builder, entries)
    builder.StartObject(8)
    builder.PrependUint32Slot(0, root.scalar(0, "I"), 0)
    for slot, offset in fields.items():
        builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
    model = builder.EndObject()
    builder.minalign = _WEIGHT_ALIGNMENT
    builder.Finish(model, file_identifier=bytes(data[4:8]))
    head = builder.Output()

    # Weights and options that lie after the FlatBuffer are found from the start of the file.
    holders = [(buffer, 1) for buffer in root.tables(4)]
    holders += [(operator, 9) for each in graphs for operator in each.tables(3)]
    offsets = {table.locate(slot): table.scalar(slot, "Q") for table, slot in holders}
    parts, done, view = [head], 0, memoryview(data)
    for position, offset in sorted(offsets.items()):
        if offset > 1 and position >= done:
            parts += [view[done:position], struct.pack("<Q", offset + len(head))]
            done = position + 8
    return b"".join([*parts, view[done:]])


def _called(root: Table, graphs: Sequence[Table]) -> Iterator[int]:
    codes = [max(code.scalar(0, "b"), code.scalar(3, "i")) for code in root.tables(1)]
    for operator in (operator for graph in graphs for operator in graph.tables(3)):
        holder, slots = _CALLS.get(codes[operator.scalar(0, "I")], (0, []))
        if slots and (options := operator.table(holder)):
            yield from (options.scalar(slot, "i") for slot in slots)


def _vector(builder: Any, offsets: Sequence[int]) -> int:
    builder.StartVector(4, len(offsets), 4)
    for offset in reversed(offsets):
        builder.PrependUOffsetTRelative(offset)
    return int(builder.EndVector())
