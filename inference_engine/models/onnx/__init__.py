"""ONNX files: their signature, their metadata and their external data."""

from inference_engine.models.onnx.external import inlined, with_external_data
from inference_engine.models.onnx.read import operator_types, properties, read_signature, sniff
from inference_engine.models.onnx.zipmap import class_names, without_zipmap

__all__ = [
    "class_names",
    "inlined",
    "operator_types",
    "properties",
    "read_signature",
    "sniff",
    "with_external_data",
    "without_zipmap",
]
