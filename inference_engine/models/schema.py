"""For plugins that look into a model, or rewrite a .tflite or .circle."""

from inference_engine.models.onnx.read import onnx_nodes
from inference_engine.models.tflite.edit import Editor, integers
from inference_engine.models.tflite.objects import operator_name, pack, schema, unpack
from inference_engine.models.tflite.quirks import mended
from inference_engine.models.tflite.read import read_outline

__all__ = [
    "Editor",
    "integers",
    "mended",
    "onnx_nodes",
    "operator_name",
    "pack",
    "read_outline",
    "schema",
    "unpack",
]
