"""For code that rewrites or builds a .tflite or .circle model."""

from inference_engine.models.tflite.edit import Editor, integers
from inference_engine.models.tflite.objects import operator_name, pack, schema, unpack

__all__ = ["Editor", "integers", "operator_name", "pack", "schema", "unpack"]
