"""The cheap look at a model that decides whether the passes are needed. It imports no schema."""

from __future__ import annotations

from inference_engine.models.tflite.read import read_outline
from inference_engine.runner import Model

#: The formats whose graphs can be read and cut.
GRAPH_FORMATS = frozenset({"tflite", "circle"})


def irregularities(model: Model) -> list[str]:
    """What in this graph some runtimes cannot take, as phrases that follow "it has"."""
    if model.format not in GRAPH_FORMATS:
        return []
    graph = read_outline(model.contents[0])[0]
    stateful = model.signature is not None and model.signature.stateful
    inputs = set(graph.inputs)
    varying = inputs | {index for index, tensor in enumerate(graph.tensors) if tensor.variable}
    for operator in graph.operators:
        if stateful or not varying.isdisjoint(operator.inputs):
            varying.update(operator.outputs)
    needed = set(graph.outputs)
    idle = 0
    for operator in reversed(graph.operators):
        if stateful or not operator.outputs or not needed.isdisjoint(operator.outputs):
            needed.update(operator.inputs)
        else:
            idle += 1
    found = {
        "no inputs": not inputs,
        "no operators": not graph.operators,
        "a constant output": not varying.issuperset(graph.outputs),
        "an input that is passed straight out": not inputs.isdisjoint(graph.outputs),
        "an input that is listed twice": len(inputs) < len(graph.inputs),
        "an output that is listed twice": len(set(graph.outputs)) < len(graph.outputs),
        "an unused input": not needed.issuperset(inputs),
        "an operator whose result is unused": idle > 0,
    }
    return [phrase for phrase, holds in found.items() if holds]
