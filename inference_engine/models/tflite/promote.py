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
from inference_engine.models.tflite.read import Operator, read_outline
from inference_engine.models.tflite.slots import Buffer, Model, SignatureDef
from inference_engine.models.tflite.slots import Operator as OperatorSlots

_CALL, _IF, _WHILE, _CALL_ONCE, _COMPOSITE = 31, 118, 119, 129, 206
#: For each operator that calls graphs, the slots of its options that hold a graph's number.
_CALLS = {_CALL: [0], _IF: [0, 1], _WHILE: [0, 1], _CALL_ONCE: [0], _COMPOSITE: [1]}
_WEIGHT_ALIGNMENT = 64


def promote(data: Bytes, graph: int) -> bytes:
    """The model with `graph` first. Its metadata is left out, as it describes graphs by number."""
    outline, root = read_outline(data), Table.root(data)
    root.trust()
    operators = [operator for each in outline for operator in each.operators]
    order = list(range(len(outline)))
    if graph in _called(operators):  # It must then keep its own number too.
        order = [graph, *order[1:], 0]
    else:
        order[0], order[graph] = graph, 0
    head = _new_root(root, order, bytes(data[4:8]))

    # Weights and options that lie after the FlatBuffer are found from the start of the file.
    holders = [(buffer, Buffer.OFFSET) for buffer in root.tables(Model.BUFFERS)]
    holders += [(each.table, OperatorSlots.LARGE_CUSTOM_OPTIONS_OFFSET) for each in operators]
    offsets = {table.locate(slot): table.scalar(slot, "Q") for table, slot in holders}
    parts, done, view = [head], 0, memoryview(data)
    for position, offset in sorted(offsets.items()):
        if offset > 1 and position >= done:
            parts += [view[done:position], struct.pack("<Q", offset + len(head))]
            done = position + 8
    return b"".join([*parts, view[done:]])


def _new_root(root: Table, order: list[int], identifier: bytes) -> Any:
    # A builder counts offsets back from its end, so what follows it has negative ones.
    builder, entries = flatbuffers.Builder(1024), []
    for entry in root.tables(Model.SIGNATURE_DEFS):
        builder.StartObject(SignatureDef.SUBGRAPH_INDEX + 1)
        for slot in (SignatureDef.INPUTS, SignatureDef.OUTPUTS, SignatureDef.SIGNATURE_KEY):
            builder.PrependUOffsetTRelativeSlot(slot, -entry.follow(slot), 0)
        number = order.index(entry.scalar(SignatureDef.SUBGRAPH_INDEX, "I"))
        builder.PrependUint32Slot(SignatureDef.SUBGRAPH_INDEX, number, 0)
        entries.append(builder.EndObject())
    graphs = root.tables(Model.SUBGRAPHS)
    kept = Model.OPERATOR_CODES, Model.DESCRIPTION, Model.BUFFERS
    fields = {slot: -root.follow(slot) for slot in kept}
    fields[Model.SUBGRAPHS] = _vector(builder, [-graphs[index].position for index in order])
    fields[Model.SIGNATURE_DEFS] = _vector(builder, entries)
    builder.StartObject(Model.SIGNATURE_DEFS + 1)
    builder.PrependUint32Slot(Model.VERSION, root.scalar(Model.VERSION, "I"), 0)
    for slot, offset in fields.items():
        builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
    model = builder.EndObject()
    builder.minalign = _WEIGHT_ALIGNMENT
    builder.Finish(model, file_identifier=identifier)
    return builder.Output()


def _called(operators: Sequence[Operator]) -> Iterator[int]:
    for operator in operators:
        is_newer = operator.code == _COMPOSITE
        holder = OperatorSlots.BUILTIN_OPTIONS_2 if is_newer else OperatorSlots.BUILTIN_OPTIONS
        if operator.code in _CALLS and (options := operator.table.table(holder)):
            yield from (options.scalar(slot, "i") for slot in _CALLS[operator.code])


def _vector(builder: Any, offsets: Sequence[int]) -> int:
    builder.StartVector(4, len(offsets), 4)
    for offset in reversed(offsets):
        builder.PrependUOffsetTRelative(offset)
    return int(builder.EndVector())
