"""Writes any part of a graph back as a model."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import numpy as np

from inference_engine.errors import InferenceEngineError, ModelError
from inference_engine.models.tflite import slots
from inference_engine.models.tflite.edit import VERSIONS, Editor, code_number, integers
from inference_engine.models.tflite.flatbuffer import Table
from inference_engine.models.tflite.graph import Graph
from inference_engine.models.tflite.objects import enum_names, pack
from inference_engine.models.tflite.read import read_signature
from inference_engine.runner import Model
from inference_engine.tensors import Array

_SUBGRAPH_FIELDS = ("SubgraphIndex", "SubgraphIndices", "subgraph", "calledComputations")
_UINT8 = 3


def write_part(
    graph: Graph,
    operations: Sequence[int],
    inputs: Sequence[int],
    outputs: Sequence[int],
    *,
    format: str | None = None,
    shapes: Mapping[int, tuple[int, ...]] = MappingProxyType({}),
    constants: Mapping[int, Array] = MappingProxyType({}),
) -> Model:
    """A model of these operations, with its own copy of each constant and subgraph they use.

    `shapes` give those that the file leaves out, and `constants` the values of operands that were
    computed beforehand. Another `format` than the graph's is refused unless the meaning is kept.
    """
    format = format or graph.model.format
    try:
        writer = _Writer(graph, shapes, constants)
        tree = writer.write(operations, inputs, outputs)
        if format != graph.model.format:
            _convert(tree, graph.model, format)
        data = pack(tree, format)
    except InferenceEngineError:
        raise
    except Exception as error:  # Options and subgraph numbers come unchecked from the file.
        raise ModelError(
            f"{graph.model.name} is damaged at {graph.describe(operations)} ({error!r}). "
            "Copy or export it again.",
            code="damaged",
        ) from error
    signature = read_signature(data)
    return Model(format=format, data=data, signature=signature, operator_numbers=tuple(operations))


def convert(model: Model, formats: Collection[str]) -> Model:
    """The whole model in one of these formats, or a ModelError where it has no such form."""
    format = min(VERSIONS.keys() & set(formats), default=None)
    if format is None or model.format not in VERSIONS:
        raise ModelError(f"a model in the {model.format} format cannot be converted")
    graph = Graph(model)
    everything = range(len(graph.operations))
    whole = write_part(graph, everything, graph.inputs, graph.outputs, format=format)
    return replace(whole, paths=model.paths)


def without_arg_max(model: Model) -> Model | None:
    """With the scores in place of each output that ARG_MAX makes of them, if it has any."""
    graph = Graph(model)
    scores = {op.outputs[0]: op.inputs[0] for op in graph.operations if op.type == "ARG_MAX"}
    if scores.keys().isdisjoint(graph.outputs):
        return None
    outputs = [scores.get(index, index) for index in graph.outputs]
    return write_part(graph, range(len(graph.operations)), graph.inputs, outputs)


class _Writer:
    def __init__(
        self, graph: Graph, shapes: Mapping[int, tuple[int, ...]], constants: Mapping[int, Array]
    ) -> None:
        self._graph, self._shapes, self._constants = graph, shapes, constants
        self._editor = Editor.new(graph.model.format)
        self._old, self._new = graph.tree, self._editor.tree
        self._new.version, self._new.description = self._old.version, self._old.description
        self._buffers: dict[int, int] = {}
        self._codes: dict[int, int] = {}
        self._subgraphs: dict[int, int] = {}

    def write(
        self, operations: Sequence[int], inputs: Sequence[int], outputs: Sequence[int]
    ) -> Any:
        old, main = self._old.subgraphs[0], self._editor.graph
        numbers: dict[int, int] = {}

        def renumber(indices: Any) -> list[int]:
            return [
                numbers.setdefault(i, len(numbers)) if i >= 0 else -1 for i in integers(indices)
            ]

        main.name = old.name or "main"
        main.inputs = renumber(inputs)
        main.operators = [self._operator(old.operators[index]) for index in operations]
        for operator in main.operators:
            operator.inputs = renumber(operator.inputs)
            operator.outputs = renumber(operator.outputs)
            operator.intermediates = renumber(operator.intermediates) or None
        main.outputs = renumber(outputs)
        given = set(inputs)
        main.tensors = [self._operand(index, index in given) for index in numbers]
        names: set[str] = set()
        for index, tensor in zip(numbers, main.tensors, strict=True):
            # Some runtimes bind tensors by name.
            tensor.name = self._graph.operands[index].name or f"tensor{index}"
            while tensor.name in names:
                tensor.name += f"_{index}"
            names.add(tensor.name)
        return self._new

    def _operand(self, index: int, given: bool) -> Any:
        operand, old = self._graph.operands[index], self._old.subgraphs[0].tensors[index]
        value = self._constants.get(index)
        filled = (operand.constant or operand.state) and not given
        tensor = self._tensor(old, filled)
        if value is not None and not given:
            tensor.buffer = self._editor.add_buffer(value)
        shape = self._shapes.get(index, operand.shape) if value is None else value.shape
        stored = integers(old.shape)
        if len(stored) != len(shape):
            stored = [1] * len(shape)
        tensor.shape = [old if new == -1 else new for old, new in zip(stored, shape, strict=True)]
        tensor.shapeSignature = list(shape) if -1 in shape else None
        return tensor

    def _tensor(self, old: Any, filled: bool = True) -> Any:
        tensor = copy.copy(old)
        tensor.buffer = 0
        if filled and self._old.buffers and self._old.buffers[old.buffer].data is not None:
            tensor.buffer = _adopt(old.buffer, self._buffers, self._old.buffers, self._new.buffers)
        return tensor

    def _operator(self, old: Any) -> Any:
        operator = copy.copy(old)
        operator.debugMetadataIndex = -1
        operator.opcodeIndex = _adopt(
            old.opcodeIndex, self._codes, self._old.operatorCodes, self._new.operatorCodes
        )
        if (start := old.largeCustomOptionsOffset) > 1:
            data = self._graph.model.contents[0][start : start + old.largeCustomOptionsSize]
            operator.customOptions = np.frombuffer(data, np.uint8)
            operator.largeCustomOptionsOffset = operator.largeCustomOptionsSize = 0
        for slot in ("builtinOptions", "builtinOptions2"):
            if (options := getattr(old, slot)) is None:
                continue
            for name, value in vars(options).items():
                if name.endswith(_SUBGRAPH_FIELDS) and value is not None:
                    options = copy.copy(options)
                    numbers = [self._subgraph(index) for index in integers(np.ravel(value))]
                    setattr(options, name, numbers if np.ndim(value) else numbers[0])
            setattr(operator, slot, options)
        return operator

    def _subgraph(self, index: int) -> int:
        if index <= 0:
            raise IndexError(f"it calls subgraph {index}")
        if index not in self._subgraphs:
            subgraph = copy.copy(self._old.subgraphs[index])
            self._subgraphs[index] = len(self._new.subgraphs)
            self._new.subgraphs.append(subgraph)
            subgraph.debugMetadataIndex = -1
            subgraph.tensors = [self._tensor(tensor) for tensor in subgraph.tensors or ()]
            subgraph.operators = [self._operator(each) for each in subgraph.operators or ()]
        return self._subgraphs[index]


def _adopt(index: int, numbers: dict[int, int], old: list[Any], new: list[Any]) -> int:
    """The position in `new` of `old[index]`, which is added at its first use."""
    if index not in numbers:
        numbers[index] = len(new)
        new.append(old[index])
    return numbers[index]


def _convert(tree: Any, model: Model, format: str) -> None:
    """Circle extends TFLite's schema, so a part that uses none of the extensions is both."""

    def check(enumeration: str, value: int) -> None:
        name = enum_names(model.format, enumeration).get(value)
        if name is None or name != enum_names(format, enumeration).get(value):
            refuse(f"it uses {name or f'{enumeration} {value}'}")

    def refuse(why: str) -> None:
        raise ModelError(f"This part of {model.name} has no {format} form: {why}.")

    for graph in Table.root(model.contents[0]).tables(slots.Model.SUBGRAPHS):
        if model.format == "circle" and graph.scalar(slots.SubGraph.CIRCLE_DATA_FORMAT, "b"):
            refuse("its tensors are channels-first")
    for code in tree.operatorCodes:
        check("BuiltinOperator", code_number(code))
    for graph in tree.subgraphs:
        for operator in graph.operators:
            check("BuiltinOptions", operator.builtinOptionsType)
            check("BuiltinOptions2", operator.builtinOptions2Type)
            weights = getattr(operator.builtinOptions, "weightsFormat", 0)
            check("FullyConnectedOptionsWeightsFormat", weights)
        for tensor in graph.tensors:
            check("TensorType", tensor.type)
            if getattr(tensor, "compressionType", 0):
                refuse("its weights are compressed")
            if (quantization := tensor.quantization) is not None:
                check("QuantizationDetails", quantization.detailsType)
                if tensor.type == _UINT8 and np.size(quantization.scale) > 1:
                    refuse("it has uint8 weights with a scale for each channel")
    tree.version = VERSIONS[format]
