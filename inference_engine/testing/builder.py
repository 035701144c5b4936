"""Builds .tflite and .circle models from Python, with no converter."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from inference_engine.models.tflite.edit import Editor
from inference_engine.models.tflite.objects import pack
from inference_engine.models.tflite.read import DTYPES
from inference_engine.tensors import Quantization, TensorSpec, type_name

# Operators whose options table is not simply their own name.
_OPTIONS = {
    "AVERAGE_POOL_2D": "Pool2D",
    "MAX_POOL_2D": "Pool2D",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2D",
    "CONV_2D": "Conv2D",
    "MAXIMUM": "MaximumMinimum",
    "MINIMUM": "MaximumMinimum",
    "MEAN": "Reducer",
    "SUM": "Reducer",
    "REDUCE_MAX": "Reducer",
}


class GraphBuilder:
    """One graph under construction. Tensors are the integers that the methods return.

    >>> graph = GraphBuilder()
    >>> x = graph.input("x", [1, 4])
    >>> y = graph.op("ADD", [x, graph.constant(np.full([1, 4], 2, "float32"))], name="y")
    >>> data = graph.build([y])
    """

    def __init__(self, format: str = "tflite", name: str | None = "main") -> None:
        self.format = format
        self._base = Editor.new(format, name)
        self.schema = self._base.schema
        #: The schema's own ModelT and SubGraphT, for whatever the methods do not cover.
        self.model, self.graph = self._base.tree, self._base.graph

    @property
    def _editor(self) -> Editor:
        """A caller may put another `model` or `graph` in place, to fill a subgraph."""
        editor = self._base
        editor.tree, editor.graph, editor.tensors = self.model, self.graph, self.graph.tensors
        return editor

    def tensor(
        self,
        name: str | None,
        shape: Sequence[int],
        dtype: Any = "float32",
        quantization: Quantization | None = None,
    ) -> int:
        """Add a tensor. A dimension of -1 is dynamic, and the dtype "string" is for text."""
        name = f"t{len(self.graph.tensors)}" if name is None else name
        kind = type_name(TensorSpec(name, (), dtype).dtype).upper()
        index = self._editor.add_tensor(shape, kind, name=name)
        tensor = self.graph.tensors[index]
        if quantization is not None:
            tensor.quantization = self.schema.QuantizationParametersT()
            tensor.quantization.scale = np.ravel(quantization.scale).tolist()
            tensor.quantization.zeroPoint = np.ravel(quantization.zero_point).tolist()
            tensor.quantization.quantizedDimension = quantization.axis or 0
        return index

    def input(
        self,
        name: str,
        shape: Sequence[int],
        dtype: Any = "float32",
        quantization: Quantization | None = None,
    ) -> int:
        index = self.tensor(name, shape, dtype, quantization)
        self.graph.inputs.append(index)
        return index

    def constant(
        self, value: Any, name: str | None = None, quantization: Quantization | None = None
    ) -> int:
        """Add a tensor that holds `value`, with that array's shape and dtype."""
        array = np.asarray(value)
        index = self.tensor(name, array.shape, array.dtype, quantization)
        self.graph.tensors[index].buffer = self._editor.add_buffer(array)
        return index

    def op(
        self,
        type: str,
        inputs: Sequence[int],
        shape: Sequence[int] | None = None,
        dtype: Any = None,
        *,
        name: str | None = None,
        quantization: Quantization | None = None,
        **options: Any,
    ) -> int:
        """Add an operator with one output, by default shaped and typed like its first input."""
        first = self.graph.tensors[inputs[0]]
        if shape is None:
            shape = first.shapeSignature or first.shape
        output = self.tensor(name, shape, dtype or DTYPES.get(first.type, "string"), quantization)
        self.operator(type, inputs, [output], **options)
        return output

    def operator(
        self, type: str, inputs: Sequence[int], outputs: Sequence[int], **options: Any
    ) -> None:
        """Add an operator between existing tensors.

        `type` is the schema's name, such as CONV_2D; any other makes a custom operator. `options`
        are fields of its options table in the schema's object API, such as `strideW=1`.
        """
        table = _OPTIONS.get(type, type.title().replace("_", "")) + "Options"
        known = hasattr(self.schema.BuiltinOptions, table)
        defaults = getattr(self.schema, f"{table}T")() if known else None
        operator = self._editor.new_operator(type, inputs, outputs, defaults)
        for key, value in options.items():
            if not hasattr(operator.builtinOptions, key):
                raise ValueError(f"{type} has no option {key}")
            setattr(operator.builtinOptions, key, value)
        self.graph.operators.append(operator)

    def subgraph(self, name: str) -> int:
        """Start another graph, which the methods fill from now on, and return its number."""
        self.graph = Editor.new(self.format, name).graph
        self.model.subgraphs.append(self.graph)
        return len(self.model.subgraphs) - 1

    def signature(self, name: str, inputs: Mapping[str, int], outputs: Mapping[str, int]) -> None:
        """Make the graph an entry point with these outputs, and these names for its tensors."""
        entry = self.schema.SignatureDefT()
        entry.signatureKey, entry.subgraphIndex = name, self.model.subgraphs.index(self.graph)
        entry.inputs, entry.outputs = [], []
        for maps, tensors in ((entry.inputs, inputs), (entry.outputs, outputs)):
            for key, index in sorted(tensors.items()):
                maps.append(self.schema.TensorMapT())
                maps[-1].name, maps[-1].tensorIndex = key, index
        self.graph.outputs = list(outputs.values())
        self.model.signatureDefs = [*(self.model.signatureDefs or ()), entry]

    def build(self, outputs: Sequence[int] | None = None) -> bytes:
        """The model. `outputs` are those of the latest graph, unless `signature` gave them."""
        if outputs is not None:
            self.graph.outputs = list(outputs)
        return pack(self.model, self.format)

    def save(self, path: str | os.PathLike[str], outputs: Sequence[int] | None = None) -> str:
        """Write the model, and return its path."""
        with open(path, "wb") as file:
            file.write(self.build(outputs))
        return os.fspath(path)
