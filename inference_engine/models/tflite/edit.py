"""Reads and changes one graph of a .tflite or .circle model, operator by operator."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from inference_engine.models.tflite.flatbuffer import Bytes
from inference_engine.models.tflite.objects import operator_name, pack, schema, unpack
from inference_engine.models.tflite.read import builtin_code
from inference_engine.tensors import Array, type_name

VERSIONS = {"tflite": 3, "circle": 0}


class Editor:
    """`tree`, `graph`, `tensors` and `operators` are the schema's own objects, vectors as lists.

    A tensor is named by its index. Give it a ModelT, or use `open` or `new`.
    """

    def __init__(self, tree: Any, format: str, subgraph: int = 0) -> None:
        self.tree, self.format, self.schema = tree, format, schema(format)
        tree.buffers = tree.buffers or [self.schema.BufferT()]
        tree.operatorCodes = tree.operatorCodes or []
        self.graph = graph = tree.subgraphs[subgraph]
        self.tensors = graph.tensors = graph.tensors or []
        self.operators = graph.operators = graph.operators or []
        for holder in (graph, *self.operators):
            holder.inputs, holder.outputs = integers(holder.inputs), integers(holder.outputs)
        for tensor in self.tensors:
            tensor.shape = integers(tensor.shape)

    @classmethod
    def open(cls, data: Bytes, format: str = "tflite") -> Editor:
        """The main graph of a model."""
        return cls(unpack(data, format), format)

    @classmethod
    def new(cls, format: str = "tflite", name: str | None = "main") -> Editor:
        tree, graph = schema(format).ModelT(), schema(format).SubGraphT()
        tree.version, tree.subgraphs, graph.name = VERSIONS[format], [graph], name
        return cls(tree, format)

    def subgraphs(self) -> list[Editor]:
        """An editor for each graph of the same model, the main one first."""
        return [Editor(self.tree, self.format, n) for n in range(len(self.tree.subgraphs))]

    def pack(self) -> bytes:
        return pack(self.tree, self.format)

    def kind(self, operator: Any) -> str:
        """CONV_2D for a built-in operator, and its own name for a custom one."""
        code = self.tree.operatorCodes[operator.opcodeIndex]
        return operator_name(code_number(code), _custom_name(code), self.format)

    def is_custom(self, operator: Any) -> bool:
        code = self.tree.operatorCodes[operator.opcodeIndex]
        return bool(code_number(code) == self.schema.BuiltinOperator.CUSTOM)

    def is_type(self, index: int, *names: str) -> bool:
        """`names` are the schema's, such as FLOAT32."""
        return any(self.tensors[index].type == getattr(self.schema.TensorType, n) for n in names)

    def shape(self, index: int) -> list[int]:
        """As stored, where a dynamic size is a number like any other."""
        return list(self.tensors[index].shape)

    def dynamic_shape(self, index: int) -> list[int]:
        """With -1 for each dynamic size."""
        return integers(self.tensors[index].shapeSignature) or self.shape(index)

    def scales(self, index: int) -> list[float]:
        scales = getattr(self.tensors[index].quantization, "scale", None)
        return [] if scales is None else [float(scale) for scale in scales if scale]

    def data(self, index: int) -> bytes:
        """A constant's bytes. Any other tensor has none."""
        data = self.tree.buffers[self.tensors[index].buffer].data
        return b"" if data is None else np.asarray(data, np.uint8).tobytes()

    def add_buffer(self, value: Array) -> int:
        buffer = self.schema.BufferT()
        data = _strings(value) if value.dtype.kind in "OSUT" else value.tobytes()
        buffer.data = np.frombuffer(data, np.uint8)
        self.tree.buffers.append(buffer)
        return len(self.tree.buffers) - 1

    def add_tensor(
        self, shape: Sequence[int], type: str, value: Array | None = None, name: str | None = None
    ) -> int:
        """`type` is the schema's name, and a size of -1 is dynamic. A `value` makes a constant."""
        tensor = self.schema.TensorT()
        tensor.name = f"added {len(self.tensors)}" if name is None else name
        tensor.type = getattr(self.schema.TensorType, type)
        tensor.shape = [1 if size == -1 else int(size) for size in shape]
        tensor.shapeSignature = list(shape) if -1 in shape else None
        tensor.buffer = 0 if value is None else self.add_buffer(value)
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def add_constant(self, value: Array, name: str | None = None) -> int:
        return self.add_tensor(value.shape, type_name(value.dtype).upper(), value, name)

    def new_operator(
        self, kind: str, inputs: Sequence[int], outputs: Sequence[int], options: Any = None
    ) -> Any:
        """An operator for the caller to put into `operators`. An unknown `kind` is a custom one."""
        operator = self.schema.OperatorT()
        operator.opcodeIndex = self._code(kind)
        operator.inputs, operator.outputs = list(inputs), list(outputs)
        if options is not None:
            table = type(options).__name__.removesuffix("T")
            operator.builtinOptionsType = getattr(self.schema.BuiltinOptions, table)
            operator.builtinOptions = copy.copy(options)
        return operator

    def _code(self, kind: str) -> int:
        builtins, codes = self.schema.BuiltinOperator, self.tree.operatorCodes
        number = getattr(builtins, kind, builtins.CUSTOM)
        custom = "" if hasattr(builtins, kind) else kind
        for index, code in enumerate(codes):
            if (code_number(code), _custom_name(code)) == (number, custom):
                return index
        code = self.schema.OperatorCodeT()
        code.builtinCode, code.deprecatedBuiltinCode = number, min(number, 127)
        code.customCode = custom or None
        codes.append(code)
        return len(codes) - 1


def code_number(code: Any) -> int:
    """The BuiltinOperator that an OperatorCodeT stands for."""
    return builtin_code(code.deprecatedBuiltinCode, code.builtinCode)


def integers(vector: Any) -> list[int]:
    """One of the schema's vectors, which may be an array or missing, as a list."""
    return [] if vector is None else [int(value) for value in vector]


def _strings(value: Array) -> bytes:
    """A string tensor as it is stored: the count, where each item starts and the end, the items."""
    items = [item.encode() if isinstance(item, str) else item for item in value.ravel().tolist()]
    offsets = np.cumsum([4 * (len(items) + 2), *map(len, items)])
    return np.array([len(items), *offsets], "<i4").tobytes() + b"".join(items)


def _custom_name(code: Any) -> str:
    name = code.customCode or ""
    return name.decode(errors="replace") if isinstance(name, bytes) else name
