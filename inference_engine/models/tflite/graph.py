"""A model's main graph: operands and operations, with their definitions and uses."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from inference_engine.errors import ModelError
from inference_engine.models.tflite.objects import operator_name, unpack
from inference_engine.models.tflite.read import DTYPES, Subgraph, Tensor, read_outline
from inference_engine.runner import Model
from inference_engine.tensors import Array

_RESOURCE = 13
_CALLERS = ("IF", "WHILE", "CALL", "CALL_ONCE")


@dataclass(slots=True)
class Operand:
    """A tensor. `dtype` is None where NumPy cannot hold it, so that it cannot leave a backend."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any] | None
    constant: bool
    #: It keeps its value between runs, or is a handle to something that does.
    state: bool
    definition: int | None = None
    uses: list[int] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Operation:
    """An operator. Optional operands that it leaves out are not listed."""

    type: str
    custom: bool
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    def calls(self) -> bool:
        """Whether it may run other subgraphs."""
        return self.type in _CALLERS or self.type.startswith("STABLEHLO_")


class Graph:
    """Operands and operations are known by their indices in the file."""

    def __init__(self, model: Model) -> None:
        self.model = model
        main, *others = read_outline(model.contents[0])
        self.inputs, self.outputs = main.inputs, main.outputs
        self.operands = [_operand(tensor) for tensor in main.tensors]
        self.operations = [
            Operation(
                operator_name(operator.code, operator.custom, model.format),
                bool(operator.custom),
                tuple(index for index in operator.inputs if index >= 0),
                tuple(index for index in operator.outputs if index >= 0),
            )
            for operator in main.operators
        ]
        self._link()
        self._spread_dynamic_sizes()
        #: The operations that read or change state, wherever it is kept.
        self.stateful = self._stateful(others)
        #: Runs of operations that must share a segment; most hold one. Each is in one, in order.
        self.units = self._units(main)

    @functools.cached_property
    def tree(self) -> Any:
        """The whole file as the schema's objects, which are shared and so never changed."""
        return unpack(self.model.contents[0], self.model.format)

    def value(self, index: int) -> Array | None:
        """What a constant holds, unless that is sparse, packed or of no NumPy type."""
        operand, tensor = self.operands[index], self.tree.subgraphs[0].tensors[index]
        if operand.dtype is None or tensor.sparsity is not None:
            return None
        data = self.tree.buffers[tensor.buffer].data if operand.constant else b""
        try:
            return np.frombuffer(bytes(data), operand.dtype).reshape(operand.shape).copy()
        except ValueError:
            return None

    def describe(self, operations: Iterable[int]) -> str:
        """`operator 3 (ADD)`, or `operators 0-2, 5` for several."""
        indices = sorted(operations)
        if len(indices) == 1:
            return f"operator {indices[0]} ({self.operations[indices[0]].type})"
        return f"operators {ranges(indices)}"

    def _link(self) -> None:
        given = set(self.inputs)
        for index in given:
            self.operands[index].constant = False
        for position, operation in enumerate(self.operations):
            for index in dict.fromkeys(operation.inputs):
                self.operands[index].uses.append(position)
            for index in operation.outputs:
                operand = self.operands[index]
                if operand.state and operand.dtype is not None:
                    operand.uses.append(position)
                elif operand.definition is not None or operand.uses or index in given:
                    raise ModelError(
                        f"{self.model.name} cannot be split: {self.describe([position])} writes "
                        f'"{operand.name}", which was read or written before. Export it again.'
                    )
                else:
                    operand.definition, operand.constant = position, False
        for index in self.outputs:
            operand = self.operands[index]
            if operand.state and operand.uses:
                operand.definition = operand.uses[-1]

    def _spread_dynamic_sizes(self) -> None:
        # Some exporters mark dynamic sizes on the inputs alone. The runtimes infer the rest, but at
        # a cut an inner tensor becomes an input, which has to say so itself.
        inner = (each for each in self.operands if each.definition is not None and each.uses)
        if not any(-1 in operand.shape for operand in inner):
            # A length or a height may end up on any axis.
            for operand in self._following(lambda shape: -1 in shape[1:]):
                operand.shape = tuple(-1 if size == 1 else size for size in operand.shape)
        for operand in self._following(lambda shape: shape[:1] == (-1,)):
            if operand.shape[:1] == (1,):
                operand.shape = (-1, *operand.shape[1:])

    def _following(self, dynamic: Callable[[tuple[int, ...]], bool]) -> list[Operand]:
        """The operands of a fixed shape that are computed from inputs whose shapes pass a test."""
        found = {index for index in self.inputs if dynamic(self.operands[index].shape)}
        for operation in self.operations if found else ():
            if not found.isdisjoint(operation.inputs):
                found.update(operation.outputs)
        return [self.operands[index] for index in found if -1 not in self.operands[index].shape]

    def _stateful(self, others: list[Subgraph]) -> frozenset[int]:
        hidden = any(_holds_state(tensor) for graph in others for tensor in graph.tensors)
        return frozenset(
            position
            for position, operation in enumerate(self.operations)
            if (hidden and operation.calls)
            or any(self.operands[i].state for i in operation.inputs + operation.outputs)
        )

    def _units(self, main: Subgraph) -> list[range]:
        def may_touch_resource(position: int) -> bool:
            operation = self.operations[position]
            types = (main.tensors[index].type for index in operation.inputs + operation.outputs)
            return operation.calls or _RESOURCE in types

        # Resources are found by name inside one interpreter, so all who may touch one go together.
        ties = [list(filter(may_touch_resource, self.stateful))]
        for operand in self.operands:
            if operand.state or (operand.dtype is None and not operand.constant):
                made = [] if operand.definition is None else [operand.definition]
                ties.append(made + operand.uses)
        # Whatever lies between tied operations joins them, so no path can leave a unit and return.
        reach = list(range(len(self.operations)))
        for tie in filter(None, ties):
            reach[min(tie)] = max(reach[min(tie)], *tie)
        furthest = itertools.accumulate(reach, max)
        ends = [position + 1 for position, last in enumerate(furthest) if last == position]
        return [range(start, end) for start, end in itertools.pairwise([0, *ends])]


def ranges(indices: Iterable[int]) -> str:
    """Ascending numbers, shortened: `0-2, 5`."""
    runs = itertools.groupby(enumerate(indices), key=lambda pair: pair[1] - pair[0])
    spans = ([index for _, index in run] for _, run in runs)
    return ", ".join(f"{s[0]}-{s[-1]}" if len(s) > 1 else str(s[0]) for s in spans)


def _operand(tensor: Tensor) -> Operand:
    return Operand(
        name=tensor.name,
        shape=tensor.shape if tensor.constant else tensor.dynamic_shape,
        dtype=np.dtype(DTYPES[tensor.type]) if tensor.type in DTYPES else None,
        constant=tensor.constant and not tensor.variable,
        state=_holds_state(tensor),
    )


def _holds_state(tensor: Tensor) -> bool:
    return tensor.variable or tensor.type == _RESOURCE
