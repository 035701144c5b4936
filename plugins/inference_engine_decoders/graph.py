"""What a model's own operators say of its outputs."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from inference_engine.models import schema
from inference_engine.plugin import needed_for
from inference_engine.vision import Facts

_FLATBUFFERS = ("tflite", "circle")
#: Its code in the TFLite schema.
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
    main = schema.read_outline(facts.model.buffer)[0]
    for operator in main.operators:
        if operator.custom == "TFLite_Detection_PostProcess":
            with needed_for("Decoding this detector"):
                from flatbuffers import flexbuffers

            classes = None
            with contextlib.suppress(Exception):  # It is the runtime that judges the options.
                options = flexbuffers.GetRoot(operator.custom_options)
                classes = int(options.AsMap["num_classes"].AsInt)
            return PostProcess(tuple(main.tensors[i].name for i in operator.outputs), classes)
    return None


def ends_in_softmax(facts: Facts) -> bool:
    if facts.model is None:
        return False
    if facts.model.format in _FLATBUFFERS:
        last = schema.read_outline(facts.model.buffer)[0].operators[-_LAST_FEW:]
        return any(operator.code == _SOFTMAX for operator in last)
    nodes = list(schema.onnx_nodes(facts.model.buffer)) if facts.model.format == "onnx" else []
    return any(node.text("op_type") == "Softmax" for node in nodes[-_LAST_FEW:])
