"""The published TFLite and Circle schemas: a model as objects, and back.

They are slow to import, so nothing on the common path of `load` calls this.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import types
from typing import Any

import numpy as np

from inference_engine._util.libraries import needed_for
from inference_engine.errors import ModelError
from inference_engine.models.tflite.flatbuffer import Bytes

IDENTIFIERS = {"tflite": b"TFL3", "circle": b"CIR0"}
#: Weights of this size go after the tables, since the builder would hold them several times over.
_COPIED_ONCE_FROM = 1 << 20


@functools.cache
@needed_for("Listing or changing a model's operators")
def schema(format: str) -> Any:
    """The generated classes for `tflite` or `circle`: ModelT, BuiltinOperator and so on."""
    package = importlib.util.find_spec("ai_edge_litert") if format == "tflite" else None
    if package is not None and package.origin is not None:
        # By path, because importing LiteRT's package would load its runtime into this process.
        path = os.path.join(os.path.dirname(package.origin), "schema_py_generated.py")
        spec = importlib.util.spec_from_file_location("_inference_engine_tflite_schema", path)
        if spec is not None and spec.loader is not None and os.path.exists(path):
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            return module
    # Circle extends TFLite's schema, so it also serves a board that has no LiteRT.
    # That package has a module for each table; gather their classes as LiteRT's one module does.
    modules = vars(importlib.import_module("circle_schema.v0_10.circle"))
    members = {
        member: getattr(module, member)
        for name, module in modules.items()
        for member in (name, f"{name}T")
        if isinstance(module, types.ModuleType) and hasattr(module, member)
    }
    return types.SimpleNamespace(**members)


def unpack(data: Bytes, format: str) -> Any:
    """The model as a tree of editable objects (the schema's ModelT)."""
    classes = schema(format)
    try:
        tree = classes.ModelT.InitFromPackedBuf(data, 0)
    except Exception as error:  # The generated code checks nothing, so it can fail in any way.
        raise ModelError(f"The model is damaged ({error}). Copy or export it again.") from error
    for buffer in tree.buffers or ():
        if buffer.offset > 1:  # Stored after the FlatBuffer, where `pack` would lose it.
            buffer.data = np.frombuffer(data, np.uint8, buffer.size, buffer.offset)
            buffer.offset = buffer.size = 0
    return tree


@needed_for("Listing or changing a model's operators")
def pack(tree: Any, format: str) -> bytes:
    """The bytes of a ModelT, with its weights aligned as the runtimes' kernels expect."""
    import flatbuffers

    tail: list[Any] = []

    class AligningBuilder(flatbuffers.Builder):  # type: ignore[misc]
        def CreateNumpyVector(self, array: Any) -> Any:
            if array.itemsize == 1 and array.size >= _COPIED_ONCE_FROM:
                # A builder counts offsets back from its end, so what follows it has negative ones.
                start = sum(map(len, tail)) + 12
                size = bytes(12) + array.size.to_bytes(4, "little")
                tail.extend([size, np.ascontiguousarray(array).data, bytes(-array.size % 16)])
                self.Prep(16, 0)  # So that the tables end on that boundary too.
                return -start
            if array.itemsize == 1:  # The generated code ignores the schema's `force_align: 16`.
                self.Prep(16, array.size)
            return super().CreateNumpyVector(array)

    builder = AligningBuilder(1024)
    builder.Finish(tree.Pack(builder), file_identifier=IDENTIFIERS[format])
    return b"".join([builder.Output(), *tail])


def operator_name(code: int, custom: str, format: str) -> str:
    """CONV_2D for a built-in operator, and its own name for a custom one."""
    name = enum_names(format, "BuiltinOperator").get(code, f"OPERATOR_{code}")
    return custom if name == "CUSTOM" and custom else name


@functools.cache
def enum_names(format: str, enumeration: str) -> dict[int, str]:
    members = vars(getattr(schema(format), enumeration))
    return {value: name for name, value in members.items() if not name.startswith("_")}
