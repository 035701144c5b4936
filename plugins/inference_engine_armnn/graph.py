"""A model's main graph, opened for reading and editing operator by operator."""

from __future__ import annotations

from typing import Any

import numpy as np

from inference_engine.models.schema import operator_name, schema, unpack
from inference_engine.tensors import Array


class Graph:
    """`tensors` and `operators` hold the schema's own objects, with their vectors as lists."""

    def __init__(self, data: bytes) -> None:
        self.schema = schema("tflite")
        self.tree = unpack(data, "tflite")
        self.main = self.tree.subgraphs[0]
        self.tensors = self.main.tensors = list(self.main.tensors or ())
        self.operators = self.main.operators = list(self.main.operators or ())
        for holder in (self.main, *self.operators):
            holder.inputs, holder.outputs = integers(holder.inputs), integers(holder.outputs)
        for tensor in self.tensors:
            tensor.shape = integers(tensor.shape)
        for code in self.tree.operatorCodes or ():
            # Old files have only the narrow field, and old parsers read only that.
            code.builtinCode = max(code.builtinCode, code.deprecatedBuiltinCode)
            code.deprecatedBuiltinCode = min(code.builtinCode, 127)

    def kind(self, operator: Any) -> str:
        code = self.tree.operatorCodes[operator.opcodeIndex]
        custom = (code.customCode or b"").decode(errors="replace")
        return operator_name(code.builtinCode, custom, "tflite")

    def is_custom(self, operator: Any) -> bool:
        code = self.tree.operatorCodes[operator.opcodeIndex]
        return bool(code.builtinCode == self.schema.BuiltinOperator.CUSTOM)

    def is_type(self, index: int, *names: str) -> bool:
        return any(self.tensors[index].type == getattr(self.schema.TensorType, n) for n in names)

    def shape(self, index: int) -> list[int]:
        return list(self.tensors[index].shape)

    def scales(self, index: int) -> list[float]:
        scales = getattr(self.tensors[index].quantization, "scale", None)
        return [] if scales is None else [float(scale) for scale in scales if scale]

    def data(self, index: int) -> bytes:
        """A constant's bytes. Any other tensor has none."""
        number = self.tensors[index].buffer
        data = self.tree.buffers[number].data if self.tree.buffers else None
        return b"" if data is None else np.asarray(data, np.uint8).tobytes()

    def add_tensor(self, shape: list[int], type: str, value: Array | None = None) -> int:
        tensor = self.schema.TensorT()
        tensor.name, tensor.shape = f"added {len(self.tensors)}", list(shape)
        tensor.type = getattr(self.schema.TensorType, type)
        if value is not None:
            tensor.buffer = len(self.tree.buffers)
            self.tree.buffers.append(self.schema.BufferT())
            self.tree.buffers[-1].data = np.frombuffer(value.tobytes(), np.uint8)
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def new_operator(self, kind: str, source: int, target: int) -> Any:
        code, operator = self.schema.OperatorCodeT(), self.schema.OperatorT()
        code.builtinCode = code.deprecatedBuiltinCode = getattr(self.schema.BuiltinOperator, kind)
        self.tree.operatorCodes.append(code)
        operator.opcodeIndex = len(self.tree.operatorCodes) - 1
        operator.inputs, operator.outputs = [source], [target]
        return operator


def integers(vector: Any) -> list[int]:
    return [] if vector is None else [int(value) for value in vector]
