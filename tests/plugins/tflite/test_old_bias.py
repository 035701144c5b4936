"""Older converters gave a bias the axis of its weights, which LiteRT now refuses."""

import numpy as np

import inference_engine as ie
from inference_engine.models.schema import pack, unpack
from inference_engine.testing import GraphBuilder


def test_a_bias_whose_scales_lie_on_an_axis_that_it_lacks_is_mended():
    graph, unit = GraphBuilder(), ie.Quantization(1.0, 0)
    scales = (1.0, 2.0), (0, 0)
    weights = graph.constant(np.int8([[[[1, 1]]]]), quantization=ie.Quantization(*scales, axis=3))
    bias = graph.constant(np.int32([10, 10]), quantization=ie.Quantization(*scales, axis=0))
    x = graph.input("x", (1, 1, 1, 2), "int8", unit)
    steps = {"strideH": 1, "strideW": 1, "depthMultiplier": 1, "quantization": unit}
    tree = unpack(
        graph.build([graph.op("DEPTHWISE_CONV_2D", [x, weights, bias], **steps)]), "tflite"
    )
    for tensor in tree.subgraphs[0].tensors:
        if len(tensor.shape) == 1:
            tensor.quantization.quantizedDimension = 3
    with ie.load(pack(tree, "tflite"), "tflite") as session:
        assert session.run(np.int8([[[[3, 4]]]]))[0].ravel().tolist() == [13, 28]


def test_so_is_that_of_a_dense_layer():
    graph, unit = GraphBuilder(), ie.Quantization(1.0, 0)
    by_row = ie.Quantization((1.0, 2.0), (0, 0), axis=0)
    weights = graph.constant(np.int8([[1, 0], [0, 1]]), quantization=by_row)
    bias = graph.constant(np.int32([10, 10]), quantization=by_row)
    graph.graph.tensors[bias].quantization.quantizedDimension = 3
    x = graph.input("x", (1, 2), "int8", unit)
    model = graph.build([graph.op("FULLY_CONNECTED", [x, weights, bias], quantization=unit)])
    with ie.load(model, "tflite") as session:
        assert session.run(np.int8([[3, 4]]))[0].tolist() == [[13, 28]]
