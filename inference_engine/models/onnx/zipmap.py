"""Gives a tensor of probabilities where a ZipMap would give a dict of them for each sample.

skl2onnx ends every classifier so by default.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from inference_engine.models.onnx.wire import Message, read_model
from inference_engine.runner import Model

#: A TypeProto: a tensor of floats, of any shape.
_FLOAT_TENSOR = b"\x0a\x02\x08\x01"


def zipped_outputs(graph: Message) -> dict[str, tuple[str, ...]]:
    """The classes of each output that a ZipMap makes, in the order of the tensor's columns."""
    if all(value.one("type").raw("tensor_type") for value in graph.each("output")):
        return {}
    nodes = (node for node in graph.each("node") if node.text("op_type") == "ZipMap")
    return {node.text("output"): _classes(node) for node in nodes}


def class_names(data: Any) -> tuple[str, ...]:
    return next(iter(zipped_outputs(read_model(data).one("graph")).values()), ())


def without_zipmap(model: Model) -> Model:
    root = read_model(model.buffer)
    graph = root.one("graph")
    if not (zipped := zipped_outputs(graph)):
        return model
    nodes = [
        node.replaced(op_type=[[b"Identity"]], domain=[], attribute=[])
        if node.text("op_type") == "ZipMap"
        else node.replaced()
        for node in graph.each("node")
    ]
    outputs = [
        value.replaced(type=[[_FLOAT_TENSOR]]) if value.text("name") in zipped else value.replaced()
        for value in graph.each("output")
    ]
    pieces = root.replaced(graph=[graph.replaced(node=nodes, output=outputs)])
    return replace(model, data=b"".join(pieces))


def _classes(node: Message) -> tuple[str, ...]:
    names: list[str] = []
    for attribute in node.each("attribute"):
        names += [str(name, "utf-8", "replace") for name in attribute.raw("strings")]
        names += map(str, attribute.integers("ints"))
    return tuple(names)
