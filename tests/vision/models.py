"""Models whose outputs a test dictates."""

import numpy as np

import inference_engine as ie
from inference_engine.testing import GraphBuilder
from tests.support import require


def giving(*outputs, shape=(1, 64, 64, 3), dtype="uint8", names=None, **options):
    """A session that gives these arrays for any picture. One may be (array, quantisation)."""
    graph = GraphBuilder()
    graph.input("picture", shape, dtype)
    tensors = []
    for index, output in enumerate(outputs):
        array, quantization = output if isinstance(output, tuple) else (output, None)
        array = np.float32(array) if isinstance(array, list) else array
        tensors.append(graph.constant(array, names[index] if names else None, quantization))
    return ie.load(graph.build(tensors), "tflite", **options)


def exported(*arguments, **properties):
    return ie.load(onnx_giving(*arguments, **properties), "onnxruntime")


def onnx_giving(outputs, shape=(1, 3, 64, 64), inputs=(), **properties):
    """An ONNX file that gives these arrays, by name, and has an exporter's metadata.

    `inputs` are the name, type and shape of any that come before the picture.
    """
    require("onnxruntime")
    from onnx import helper, numpy_helper

    def described(name, dtype, shape):
        code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return helper.make_tensor_value_info(name, code, shape)

    is_ids = {name: getattr(array, "dtype", None) == np.int64 for name, array in outputs.items()}
    arrays = {name: a if is_ids[name] else np.float32(a) for name, a in outputs.items()}
    graph = helper.make_graph(
        [helper.make_node("Identity", [f"{name}_value"], [name]) for name in arrays],
        "main",
        [described(*each) for each in (*inputs, ("images", "float32", shape))],
        [described(name, array.dtype, ["?"] * array.ndim) for name, array in arrays.items()],
        [numpy_helper.from_array(array, f"{name}_value") for name, array in arrays.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, properties)
    return model.SerializeToString()


def mean_color(path, shape=(1, 4, 4, 3)):
    """Write a classifier whose scores are the picture's mean red, green and blue."""
    graph = GraphBuilder()
    axes = graph.constant(np.int32([1, 2]))
    return graph.save(path, [graph.op("MEAN", [graph.input("picture", shape), axes], [1, 3])])


def best_channel(path):
    """Write a segmenter whose three logits are the pixel's red, green and blue."""
    graph = GraphBuilder()
    return graph.save(path, [graph.op("RELU", [graph.input("picture", [1, 16, 16, 3])])])


def plain(color, width=64, height=48):
    return np.full((height, width, 3), color, np.uint8)
