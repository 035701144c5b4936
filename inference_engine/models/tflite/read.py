"""The outline of a .tflite or .circle file: tensors and operators, without weights or options.

Circle extends the TFLite schema and keeps its slots for everything read here.
"""

import contextlib
import math
from typing import NamedTuple

import numpy as np

from inference_engine.errors import ModelError
from inference_engine.models.tflite.flatbuffer import (
    MOST_TABLES,
    Bytes,
    RepeatedError,
    Table,
    TruncatedError,
)
from inference_engine.tensors import STRING, EntryPoint, Quantization, Signature, TensorSpec

#: The schema's TensorType numbers that NumPy can hold.
DTYPES = {
    0: "float32", 1: "float16", 2: "int32", 3: "uint8", 4: "int64", 6: "bool", 7: "int16",
    8: "complex64", 9: "int8", 10: "float64", 11: "complex128", 12: "uint64", 15: "uint32",
    16: "uint16",
}  # fmt: skip
_OTHER_TYPES = {13: "resource", 14: "variant", 17: "int4", 18: "bfloat16"}
_ITEM_SIZES = {code: np.dtype(name).itemsize for code, name in DTYPES.items()}
_STRING = 5
_CUSTOM, _ASSIGN_VARIABLE = 32, 144
#: NumPy's limit.
_MOST_AXES = 64


class Tensor(NamedTuple):
    table: Table
    type: int
    shape: tuple[int, ...]
    constant: bool
    variable: bool

    @property
    def name(self) -> str:
        return self.table.text(3)

    @property
    def has_rank(self) -> bool:
        """Whether the file says that an empty `shape` is a scalar's. Older ones never do."""
        return bool(self.table.scalar(8, "B"))

    @property
    def quantized(self) -> bool:
        quantization = self.table.table(4)
        return quantization is not None and any(quantization.vector(2, "f"))

    @property
    def nbytes(self) -> int:
        return math.prod(max(size, 1) for size in self.shape) * _ITEM_SIZES.get(self.type, 1)


class Operator(NamedTuple):
    code: int
    custom: str
    #: Tensor indices; -1 is an optional input that is left out.
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class Subgraph(NamedTuple):
    name: str
    tensors: list[Tensor]
    operators: list[Operator]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def read_outline(data: Bytes) -> list[Subgraph]:
    """Every subgraph, the main one first. A file that does not hold together is a ModelError."""
    try:
        root = Table.root(data)
        codes = [
            (builtin_code(table.scalar(0, "b"), table.scalar(3, "i")), table.text(1))
            for table in root.tables(1)
        ]
        filled = [_has_data(table, len(data)) for table in root.tables(4)]
        root.text(3)
        for metadata in root.tables(6):
            metadata.text(0)
        graphs = root.tables(2)
        listed = sum(graph.count(slot) for graph in graphs for slot in (0, 3))
        if listed > min(len(data) // 2, MOST_TABLES):
            raise RepeatedError
        subgraphs = [_subgraph(table, codes, filled, data[4:8] == b"TFL3") for table in graphs]
        root.trust()
    except TruncatedError:
        raise _truncated(data) from None
    except RepeatedError:
        raise _repeated(data) from None
    if not subgraphs:
        raise _damaged("it holds no graph")
    return subgraphs


def read_signature(data: Bytes) -> Signature:
    """The main graph's tensors. Refuses a model whose tensors could never be allocated."""
    from inference_engine.models.files import check_fits

    subgraphs = read_outline(data)
    main = subgraphs[0]
    for graph in subgraphs:
        if largest := max(graph.tensors, key=lambda tensor: tensor.nbytes, default=None):
            check_fits(largest.nbytes, f'its tensor "{largest.name}"')
    check_fits(_peak_bytes(main), "its tensors together")
    try:
        inputs, outputs = _ports(main)
        entry_points = _entry_points(data, subgraphs, {0: (inputs, outputs)})
    except TruncatedError:
        raise _truncated(data) from None
    except RepeatedError:
        raise _repeated(data) from None
    stateful = any(
        any(tensor.variable for tensor in graph.tensors)
        or any(operator.code == _ASSIGN_VARIABLE for operator in graph.operators)
        for graph in subgraphs
    )
    return Signature(
        inputs=inputs,
        outputs=outputs,
        stateful=stateful,
        operators=len(main.operators),
        entry_points=entry_points,
        entry=next((entry.name for entry in entry_points if entry.graph == 0), None),
    )


def builtin_code(narrow: int, wide: int) -> int:
    """Codes outgrew the original byte, which now holds at most 127. Circle's are negative."""
    return int(min(narrow, wide) if min(narrow, wide) < 0 else max(narrow, wide))


def _has_data(buffer: Table, file_size: int) -> bool:
    # In a model over 2 GiB, weights lie after the FlatBuffer, at an offset above 1.
    offset, size = buffer.scalar(1, "Q"), buffer.scalar(2, "Q")
    if offset > 1 and offset + size > file_size:
        raise TruncatedError
    return bool(buffer.span(0, 1)[1] or (offset > 1 and size))


def _check_tensor(tensor: Table) -> None:
    """Count what the schema's own classes would unpack, since they check nothing."""
    if tensor.count(0) > _MOST_AXES or tensor.count(7) > _MOST_AXES:
        raise _damaged(f"a tensor has more than {_MOST_AXES} axes")
    tensor.span(7, 4)
    tensor.span(3, 1)
    if quantization := tensor.table(4):
        for slot, itemsize in ((0, 4), (1, 4), (2, 4), (3, 8)):
            quantization.span(slot, itemsize)
    if sparsity := tensor.table(6):
        sparsity.tables(2)
    if tensor.locate(9):
        tensor.tables(9)


def _subgraph(
    table: Table, codes: list[tuple[int, str]], filled: list[bool], tflite: bool
) -> Subgraph:
    tensors = []
    for entry in table.tables(0):
        buffer = entry.scalar(2, "I")
        if buffer and buffer >= len(filled):
            raise _damaged(f"a tensor names buffer {buffer} of {len(filled)}")
        if tflite and entry.scalar(10, "I"):  # Circle has another field in this slot.
            raise ModelError(
                f'keeps the weights of "{entry.text(3)}" in another file (external_buffer), which '
                "is not supported. Export the model with its weights inside it."
            )
        _check_tensor(entry)
        constant = buffer < len(filled) and filled[buffer]
        variable = bool(entry.scalar(5, "B"))
        tensors.append(
            Tensor(entry, entry.scalar(1, "b"), entry.vector(0, "i"), constant, variable)
        )

    def indices(source: Table, slot: int, lowest: int) -> tuple[int, ...]:
        values = source.vector(slot, "i")
        if values and not lowest <= min(values) <= max(values) < len(tensors):
            raise _damaged(f"it uses tensors {list(values)[:8]} but holds {len(tensors)}")
        return values

    operators = []
    for entry in table.tables(3):
        index = entry.scalar(0, "I")
        if index >= len(codes):
            raise _damaged(f"an operator has type {index} of {len(codes)}")
        entry.table(4)
        entry.span(5, 1)
        entry.span(8, 4)
        code, custom = codes[index]
        operators.append(Operator(code, custom, indices(entry, 1, -1), indices(entry, 2, -1)))
    return Subgraph(table.text(4), tensors, operators, indices(table, 1, 0), indices(table, 2, 0))


def _peak_bytes(graph: Subgraph) -> int:
    """The most that must be allocated at once, if the operators run in order."""
    end = len(graph.operators)
    first = dict.fromkeys(graph.inputs, 0)
    last = dict(first)
    for step, operator in enumerate(graph.operators):
        for index in operator.inputs + operator.outputs:
            first.setdefault(index, step)
            last[index] = step
    last.update(dict.fromkeys(graph.outputs, end))
    change = [0] * (end + 2)
    for index, step in first.items():
        if index >= 0 and not graph.tensors[index].constant:
            size = graph.tensors[index].nbytes
            change[step] += size
            change[last[index] + 1] -= size
    live = peak = 0
    for size in change:
        live += size
        peak = max(peak, live)
    return peak


_Ports = tuple[tuple[TensorSpec, ...], tuple[TensorSpec, ...]]


def _ports(graph: Subgraph) -> _Ports:
    """An empty shape is a scalar's, unless a custom operator sets it or the file marks ranks."""
    ports = {*graph.inputs, *graph.outputs}
    unranked = {i for i in ports if not (graph.tensors[i].shape or graph.tensors[i].has_rank)}
    if unranked and not any(tensor.has_rank for tensor in graph.tensors):
        unranked &= {i for op in graph.operators if op.code == _CUSTOM for i in op.outputs}
    specs = {index: _spec(graph.tensors[index], index in unranked) for index in sorted(ports)}
    return tuple(specs[i] for i in graph.inputs), tuple(specs[i] for i in graph.outputs)


def _entry_points(
    data: Bytes, graphs: list[Subgraph], ports: dict[int, _Ports]
) -> tuple[EntryPoint, ...]:
    entries, allowance = {}, MOST_TABLES // 10
    for table in Table.root(data).tables(7):
        name, number = table.text(2), table.scalar(4, "I")
        if number >= len(graphs):
            raise _damaged(f'the signature "{name}" is graph {number} of {len(graphs)}')
        graph = graphs[number]
        if (allowance := allowance - len(graph.inputs) - len(graph.outputs)) < 0:
            raise RepeatedError
        # One that NumPy cannot call is left out, so that the others can be used.
        with contextlib.suppress(ModelError):
            if number not in ports:
                ports[number] = _ports(graph)
            entries[name] = EntryPoint(
                name=name,
                inputs=_named(table.tables(0), graph.inputs, ports[number][0]),
                outputs=_named(table.tables(1), graph.outputs, ports[number][1]),
                graph=number,
            )
    return tuple(entries.values())


def _named(
    maps: list[Table], indices: tuple[int, ...], specs: tuple[TensorSpec, ...]
) -> dict[str, TensorSpec]:
    """In the graph's order. A tensor that the signature does not name goes by its own name."""
    names: dict[int, list[str]] = {}
    for entry in reversed(maps):
        names.setdefault(entry.scalar(1, "I"), []).append(entry.text(0))
    named: dict[str, TensorSpec] = {}
    for position, (index, spec) in enumerate(zip(indices, specs, strict=True)):
        name = names[index].pop() if names.get(index) else spec.name
        while name in named:
            name += f"#{position}"
        named[name] = spec
    return named


def _spec(tensor: Tensor, unknown_rank: bool) -> TensorSpec:
    if tensor.type not in DTYPES and tensor.type != _STRING:
        kind = _OTHER_TYPES.get(tensor.type, f"number {tensor.type}")
        raise ModelError(
            f'has an input or output, "{tensor.name}", of type {kind}, which NumPy cannot hold. '
            "Export the model with numeric, bool or string inputs and outputs."
        )
    shape = tensor.table.vector(7, "i") or tensor.shape
    if min(shape, default=0) < -1:
        raise _damaged(f'tensor "{tensor.name}" has the shape {list(shape)}')
    dtype = np.dtype(DTYPES.get(tensor.type, STRING))
    quantization = _quantization(tensor.table.table(4)) if dtype.kind in "iu" else None
    return TensorSpec(tensor.name, shape, dtype, quantization, unknown_rank)


def _quantization(table: Table | None) -> Quantization | None:
    scales = table.vector(2, "f") if table else ()
    if table is None or not any(scales):
        return None
    zero_points = table.vector(3, "q") or (0,)
    if len(scales) == 1:
        return Quantization(scales[0], zero_points[0])
    if len(zero_points) != len(scales):
        zero_points = zero_points[:1] * len(scales)
    return Quantization(scales, zero_points, table.scalar(6, "i"))


def _repeated(data: Bytes) -> ModelError:
    return _damaged(f"it lists more parts than {len(data):,} bytes can hold, or over a million")


def _truncated(data: Bytes) -> ModelError:
    return ModelError(
        f"is truncated or damaged: it refers to data outside its {len(data):,} bytes. "
        "Copy or download it again."
    )


def _damaged(what: str) -> ModelError:
    return ModelError(f"is damaged: {what}. Copy or export it again.")
