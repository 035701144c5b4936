"""Models of the kinds for which there is no small published one."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.vision_by_hand import CELLS
from inference_engine.testing import GraphBuilder
from tests.models import handmade

_DECODING = """
    offsets, logarithms, objectness, classes = Split <axis = 2, split = [2, 2, 1, 80]> (output)
    places = Add (offsets, cells)
    centres = Mul (places, strides)
    spans = Exp (logarithms)
    sizes = Mul (spans, strides)
    boxes = Concat <axis = 2> (centres, sizes)
    scores = Mul (classes, objectness)
"""
_ENDINGS = {
    "yolov5": {"head": "head = Concat <axis = 2> (boxes, objectness, classes)"},
    "yolov8": {
        "head": "table = Concat <axis = 2> (boxes, scores)\n"
        "head = Transpose <perm = [0, 2, 1]> (table)"
    },
    "boxes": {"boxes": "", "scores": ""},
    "rows": {
        "rows": "best = ReduceMax <axes = [2]> (scores)\n ids = ArgMax <axis = 2> (scores)\n"
        "reals = Cast <to = 1> (ids)\n rows = Concat <axis = 2> (boxes, best, reals)"
    },
}
#: The centre and size of an anchor in each of 12x12 cells.
PRIORS = np.float32([((x + 0.5) / 12, (y + 0.5) / 12, 0.3, 0.3) for y, x in np.ndindex(12, 12)])


def from_yolox(source: str, kind: str, folder: str) -> str:
    """The published YOLOX, with operators after it that give its boxes in another layout."""
    import onnx

    model, ending = onnx.load(source), _ENDINGS[kind]
    graph = onnx.parser.parse_graph(f"g () => () {{ {_DECODING} {' '.join(ending.values())} }}")
    model.graph.node.extend(graph.node)
    for name, value in (("cells", CELLS[:, :2]), ("strides", CELLS[:, 2:])):
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    del model.graph.output[:]
    model.graph.output.extend(onnx.helper.make_tensor_value_info(n, 1, None) for n in ending)
    onnx.save(onnx.shape_inference.infer_shapes(model), path := f"{folder}/{kind}.onnx")
    return path


def _grid(graph: GraphBuilder, *channels: int) -> list[int]:
    """Maps of 12x12 cells, from a small network with random weights. FOMO's is of this size."""
    random = np.random.default_rng(0)

    def convolved(tensor: int, side: int, given: int, wanted: int, stride: int) -> int:
        weights = np.float32(random.normal(0, 0.5 / given**0.5, (wanted, 3, 3, given)))
        operands = [tensor, graph.constant(weights), graph.constant(np.zeros(wanted, np.float32))]
        return graph.op(
            "CONV_2D", operands, [1, side, side, wanted], strideW=stride, strideH=stride
        )

    tensor = graph.input("picture", [1, 96, 96, 3])
    for layer in ((48, 3, 16, 2), (48, 16, 32, 1), (24, 32, 48, 2), (12, 48, 96, 2)):
        tensor = convolved(tensor, *layer)
    return [convolved(tensor, 12, 96, wanted, 1) for wanted in channels]


def _with_few_found(graph: GraphBuilder, logits: int, classes: int) -> int:
    """Chances that are all the first class's, but in three cells."""
    bias = np.tile(np.float32([50] + [0] * (classes - 1)), (1, 12, 12, 1))
    bias[0, (2, 6, 9), (3, 8, 2), 1] = 100
    return graph.op("SOFTMAX", [graph.op("ADD", [logits, graph.constant(bias)])], beta=1)


def fomo(folder: str) -> str:
    graph = GraphBuilder()
    return graph.save(f"{folder}/fomo.tflite", [_with_few_found(graph, *_grid(graph, 2), 2)])


def anchors(folder: str) -> str:
    graph = GraphBuilder()
    offsets, logits = _grid(graph, 4, 2)
    objects = graph.op(
        "MUL", [_with_few_found(graph, logits, 2), graph.constant(np.float32([0, 1]))]
    )
    small = graph.op("MUL", [offsets, graph.constant(np.float32([0.01]))])
    outputs = [
        graph.op("RESHAPE", [tensor, graph.constant(np.int32([1, 144, width]))], [1, 144, width])
        for tensor, width in ((small, 4), (objects, 2))
    ]
    listed: list[Any] = [dict(enumerate(prior)) for prior in PRIORS.tolist()]
    options = {1: {0: {0: listed}}, 2: {6: 1.0, 7: 1.0, 8: 1.0, 9: 1.0, 10: 1}}
    data = np.frombuffer(handmade.flatbuffer(options, b"V001"), np.uint8)
    metadata = handmade.flatbuffer({3: [{9: [{0: "DETECTOR_METADATA", 1: data}]}]}, b"M001")
    Path(path := f"{folder}/anchors.tflite").write_bytes(
        handmade.with_metadata(graph, outputs, metadata, {})
    )
    return path
