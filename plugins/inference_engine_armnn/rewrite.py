"""Puts a .tflite model in the form that PyArmNN's parser reads correctly."""

from __future__ import annotations

from dataclasses import replace

from inference_engine.models.schema import pack, unpack
from inference_engine.runner import Model


def for_parser(model: Model) -> Model:
    tree = unpack(model.data, "tflite")
    graph = tree.subgraphs[0]
    for index, tensor in enumerate(graph.tensors):
        tensor.name = f"t{index}"
        if tensor.shape is None or not len(tensor.shape):
            tensor.shape = [1]
    return replace(model, data=pack(tree, "tflite"))
