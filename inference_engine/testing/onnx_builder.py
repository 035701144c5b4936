"""The part of GraphBuilder's interface that the conformance models need, for ONNX."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx


class OnnxBuilder:
    """Each operator has one output, shaped and typed like its first input."""

    def __init__(self) -> None:
        self._tensors: dict[str, tuple[Sequence[int], Any]] = {}
        self._inputs: list[str] = []
        self._constants: list[Any] = []
        self._nodes: list[Any] = []

    def input(self, name: str, shape: Sequence[int], dtype: Any, quantization: None) -> str:
        self._inputs.append(name)
        return self._add(name, shape, dtype)

    def constant(self, value: Any) -> str:
        name = self._add(None, value.shape, value.dtype)
        self._constants.append(onnx.numpy_helper.from_array(value, name))
        return name

    def op(self, type: str, inputs: Sequence[str], name: str | None = None) -> str:
        name = self._add(name, *self._tensors[inputs[0]])
        self._nodes.append(onnx.helper.make_node(type.title(), inputs, [name]))
        return name

    def save(self, path: str | os.PathLike[str], outputs: Sequence[str]) -> str:
        ends = ([self._describe(name) for name in names] for names in (self._inputs, outputs))
        graph = onnx.helper.make_graph(self._nodes, "main", *ends, self._constants)
        # Old versions, so that no runtime refuses the model for being newer than itself.
        opsets = [onnx.helper.make_opsetid("", 13)]
        onnx.save(onnx.helper.make_model(graph, ir_version=7, opset_imports=opsets), path)
        return os.fspath(path)

    def _add(self, name: str | None, shape: Sequence[int], dtype: Any) -> str:
        name = name or f"t{len(self._tensors)}"
        self._tensors[name] = shape, dtype
        return name

    def _describe(self, name: str) -> Any:
        shape, dtype = self._tensors[name]
        kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        sizes = ["batch" if size == -1 else size for size in shape]
        return onnx.helper.make_tensor_value_info(name, kind, sizes)
