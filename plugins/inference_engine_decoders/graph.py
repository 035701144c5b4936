"""What a model's own operators say of its outputs."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from inference_engine.models import schema
from inference_engine.vision import Facts, Table, operator_types

_FLATBUFFERS = ("tflite", "circle")
# Slots and codes of the TFLite schema.
_MODEL_SUBGRAPHS, _SUBGRAPH_OPERATORS, _OPERATOR_CUSTOM_OPTIONS = 2, 3, 5
_SOFTMAX = 25
#: A conversion or a change of shape may follow the operator that really ends a graph.
_LAST_FEW = 3


class PostProcess(NamedTuple):
    """The operator that ends an SSD."""

    #: The names of its boxes, classes, scores and count.
    outputs: tuple[str, ...]
    classes: int | None


def post_process(facts: Facts) -> PostProcess | None:
    if facts.model is None or facts.model.format not in _FLATBUFFERS:
        return None
    from flatbuffers import flexbuffers

    data = facts.model.buffer
    main = schema.read_outline(data)[0]
    for index, operator in enumerate(main.operators):
        if operator.custom == "TFLite_Detection_PostProcess":
            subgraph = Table.root(data).tables(_MODEL_SUBGRAPHS)[0]
            stored = subgraph.tables(_SUBGRAPH_OPERATORS)[index]
            start, size = stored.span(_OPERATOR_CUSTOM_OPTIONS, 1)
            classes = None
            with contextlib.suppress(Exception):  # It is the runtime that judges the options.
                options = flexbuffers.GetRoot(bytes(data[start : start + size]))
                classes = int(options.AsMap["num_classes"].AsInt)
            return PostProcess(tuple(main.tensors[i].name for i in operator.outputs), classes)
    return None


def ends_in_softmax(facts: Facts) -> bool:
    if facts.model is None:
        return False
    if facts.model.format in _FLATBUFFERS:
        last = schema.read_outline(facts.model.buffer)[0].operators[-_LAST_FEW:]
        return any(operator.code == _SOFTMAX for operator in last)
    is_onnx = facts.model.format == "onnx"
    return is_onnx and "Softmax" in operator_types(facts.model.buffer)[-_LAST_FEW:]
