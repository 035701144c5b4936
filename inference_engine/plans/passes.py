"""What is settled about a graph before any backend sees it, so that none has to cope.

A segment's inputs are those that it reads, and its outputs are distinct and computed by it. So an
unused input, and an output that is a constant, an input or a repeat, never reach a backend: the
executor serves them. A constant is written into each segment that uses it.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from inference_engine.models.tflite.graph import Graph

_RANDOM = ("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL")


def live_units(graph: Graph) -> list[range]:
    """The units that an output or the model's state depends on."""
    needed = set(graph.outputs)
    live = []
    for unit in reversed(graph.units):
        operations = [graph.operations[index] for index in unit]
        if not graph.stateful.isdisjoint(unit) or any(
            not each.outputs or not needed.isdisjoint(each.outputs) for each in operations
        ):
            live.append(unit)
            needed.update(index for each in operations for index in each.inputs)
    return live[::-1]


def foldable(graph: Graph) -> set[int]:
    """The operations that give the same result at every run, such as unpacking float16 weights.

    A split plan runs them once, at load. Otherwise a cut would turn weights into an input, which
    few runtimes take.
    """
    found: set[int] = set()
    for unit in graph.units:
        operation = graph.operations[unit[0]]
        if (
            len(unit) == 1
            and unit[0] not in graph.stateful
            and not (operation.custom or operation.calls or operation.type in _RANDOM)
            and operation.outputs
            and all(
                graph.operands[index].constant or graph.operands[index].definition in found
                for index in operation.inputs
            )
        ):
            found.add(unit[0])
    return found


def working_units(graph: Graph) -> list[range]:
    """The units that count as a share of the work. Unpacking weights once at load does not."""
    live, folded = live_units(graph), foldable(graph)
    return [unit for unit in live if unit[0] not in folded] or live


def reads(graph: Graph, operations: Sequence[int], given: Collection[int]) -> list[int]:
    """The operands among `given` that these operations read."""
    used = (index for position in operations for index in graph.operations[position].inputs)
    return [index for index in dict.fromkeys(used) if index in given]


def frontier(
    graph: Graph, operations: Sequence[int], live: Collection[int], outputs: Collection[int]
) -> list[int]:
    """What these operations define that is one of `outputs`, or is used by other `live` ones."""
    inside = set(operations)
    leaving: dict[int, None] = {}
    for position in operations:
        operation = graph.operations[position]
        for index in operation.outputs + operation.inputs:  # State is written through an input.
            operand = graph.operands[index]
            if operand.definition == position and (
                index in outputs or any(use in live and use not in inside for use in operand.uses)
            ):
                leaving[index] = None
    return list(leaving)


def constants_to_feed(
    graph: Graph,
    operations: Sequence[int],
    inputs: Collection[int],
    outputs: Collection[int],
    folded: Collection[int],
) -> list[int]:
    """Constants to pass as inputs, so that every output of a segment depends on an input."""
    varying = set(inputs)
    for position in operations:
        if position in graph.stateful or not varying.isdisjoint(graph.operations[position].inputs):
            varying.update(graph.operations[position].outputs)
    inside = set(operations)
    fed: list[int] = []
    for index in outputs:
        while index not in varying:
            varying.add(index)
            operand = graph.operands[index]
            if operand.definition not in inside:
                if index in folded or (operand.constant and graph.value(index) is not None):
                    fed.append(index)
                break
            assert operand.definition is not None
            # The data, which has the result's type, and not an axis or a shape that precedes it.
            sources = graph.operations[operand.definition].inputs
            alike = [source for source in sources if graph.operands[source].dtype == operand.dtype]
            index = next(iter([*alike, *sources]), index)
    return fed
