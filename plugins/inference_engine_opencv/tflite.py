"""Rewrites a .tflite model into one that OpenCV reads as it was meant."""

import dataclasses

from inference_engine.models.schema import pack, unpack
from inference_engine.runner import Model


def rewrite(model: Model) -> Model:
    tree = unpack(model.data, "tflite")
    graph = tree.subgraphs[0]
    graph.name = "main"
    for side, indices in ("input", graph.inputs), ("output", graph.outputs):
        for position, index in enumerate(indices):
            graph.tensors[index].name = f"{side}:{position}"
    return dataclasses.replace(model, data=pack(tree, "tflite"))
