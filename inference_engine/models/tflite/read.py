"""The outline of a .tflite or .circle file: tensors and operators, without weights or options."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from inference_engine.errors import ModelError
from inference_engine.models.files import check_fits
from inference_engine.models.tflite import slots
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
_Ports = tuple[tuple[TensorSpec, ...], tuple[TensorSpec, ...]]


class Tensor(NamedTuple):
    table: Table
    type: int
    shape: tuple[int, ...]
    #: Where its values lie in the file, or 0. Tensors that share them have the same.
    address: int
    variable: bool

    @property
    def name(self) -> str:
        return self.table.text(slots.Tensor.NAME)

    @property
    def constant(self) -> bool:
        return self.address > 0

    @property
    def dynamic_shape(self) -> tuple[int, ...]:
        """With -1 for each dynamic size."""
        return self.table.vector(slots.Tensor.SHAPE_SIGNATURE, "i") or self.shape

    @property
    def has_rank(self) -> bool:
        """Whether the file says that an empty `shape` is a scalar's. Older ones never do."""
        return bool(self.table.scalar(slots.Tensor.HAS_RANK, "B"))

    @property
    def quantized(self) -> bool:
        return self.quantization is not None

    @property
    def quantization(self) -> Quantization | None:
        table, fields = self.table.table(slots.Tensor.QUANTIZATION), slots.QuantizationParameters
        if table is None or not any(scales := table.vector(fields.SCALE, "f")):
            return None
        zero_points = table.vector(fields.ZERO_POINT, "q") or (0,)
        if len(scales) == 1:
            return Quantization(scales[0], zero_points[0])
        if len(zero_points) != len(scales):
            zero_points = zero_points[:1] * len(scales)
        return Quantization(scales, zero_points, table.scalar(fields.QUANTIZED_DIMENSION, "i"))

    @property
    def nbytes(self) -> int:
        return math.prod(max(size, 1) for size in self.shape) * _ITEM_SIZES.get(self.type, 1)


class Operator(NamedTuple):
    code: int
    custom: str
    #: Tensor indices; -1 is an optional input that is left out.
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    table: Table

    @property
    def custom_options(self) -> bytes:
        return self.table.raw(slots.Operator.CUSTOM_OPTIONS)


class Subgraph(NamedTuple):
    tensors: list[Tensor]
    operators: list[Operator]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def read_outline(data: Bytes) -> list[Subgraph]:
    """Every subgraph, the main one first. A file that does not hold together is a ModelError.

    It also visits the parts that it has no use for, since the schema's own classes check nothing.
    """
    with _checked(data) as root:
        codes = operator_codes(root)
        addresses = [buffer_span(each, len(data))[0] for each in root.tables(slots.Model.BUFFERS)]
        root.text(slots.Model.DESCRIPTION)
        for metadata in root.tables(slots.Model.METADATA):
            metadata.text(slots.Metadata.NAME)
        graphs = root.tables(slots.Model.SUBGRAPHS)
        parts = slots.SubGraph.TENSORS, slots.SubGraph.OPERATORS
        listed = sum(graph.count(slot) for graph in graphs for slot in parts)
        if listed > min(len(data) // 2, MOST_TABLES):
            raise RepeatedError
        subgraphs = [_subgraph(graph, codes, addresses, data[4:8] == b"TFL3") for graph in graphs]
        root.trust()
    if not subgraphs:
        raise _damaged("it holds no graph")
    return subgraphs


def read_signature(data: Bytes) -> Signature:
    """The main graph's tensors. Refuses a model whose tensors could never be allocated."""
    subgraphs = read_outline(data)
    main = subgraphs[0]
    tensors = [tensor for graph in subgraphs for tensor in graph.tensors]
    if largest := max(tensors, key=lambda tensor: tensor.nbytes, default=None):
        check_fits(largest.nbytes, f'its tensor "{largest.name}"')
    check_fits(_peak_bytes(main), "its tensors together")
    with _checked(data) as root:
        inputs, outputs = _ports(main)
        entry_points = _entry_points(root, subgraphs, {0: (inputs, outputs)})
    codes = {operator.code for graph in subgraphs for operator in graph.operators}
    return Signature(
        inputs=inputs,
        outputs=outputs,
        stateful=_ASSIGN_VARIABLE in codes or any(tensor.variable for tensor in tensors),
        operators=len(main.operators),
        entry_points=entry_points,
        entry=next((entry.name for entry in entry_points if entry.graph == 0), None),
    )


def builtin_code(narrow: int, wide: int) -> int:
    """Codes outgrew the original byte, which now holds at most 127. Circle's are negative."""
    return int(min(narrow, wide) if min(narrow, wide) < 0 else max(narrow, wide))


def operator_codes(root: Table) -> list[tuple[int, str]]:
    """Each kind of operator in the model: its BuiltinOperator, and its name if it is custom."""
    codes = []
    for table in root.tables(slots.Model.OPERATOR_CODES):
        narrow = table.scalar(slots.OperatorCode.DEPRECATED_BUILTIN_CODE, "b")
        wide = table.scalar(slots.OperatorCode.BUILTIN_CODE, "i")
        codes.append((builtin_code(narrow, wide), table.text(slots.OperatorCode.CUSTOM_CODE)))
    return codes


def buffer_span(buffer: Table, file_size: int) -> tuple[int, int]:
    """Where a buffer's bytes start in the file, and how many they are. Both are 0 for none."""
    start, size = buffer.span(slots.Buffer.DATA, 1)
    # In a model over 2 GiB, weights lie after the FlatBuffer, at an offset above 1.
    if (offset := buffer.scalar(slots.Buffer.OFFSET, "Q")) > 1:
        start, size = offset, buffer.scalar(slots.Buffer.SIZE, "Q")
    if start + size > file_size:
        raise TruncatedError
    return (start, size) if size else (0, 0)


@contextlib.contextmanager
def _checked(data: Bytes) -> Iterator[Table]:
    size = f"{len(data):,} bytes"
    try:
        yield Table.root(data)
    except TruncatedError:
        raise ModelError(
            f"is truncated or damaged: it refers to data outside its {size}. "
            "Copy or download it again."
        ) from None
    except RepeatedError:
        raise _damaged(f"it lists more parts than {size} can hold, or over a million") from None


def _damaged(what: str) -> ModelError:
    return ModelError(f"is damaged: {what}. Copy or export it again.")


def _tensor(table: Table, addresses: list[int], is_tflite: bool) -> Tensor:
    fields = slots.Tensor
    buffer, name = table.scalar(fields.BUFFER, "I"), table.text(fields.NAME)
    if buffer and buffer >= len(addresses):
        raise _damaged(f"a tensor names buffer {buffer} of {len(addresses)}")
    if is_tflite and table.scalar(fields.EXTERNAL_BUFFER, "I"):  # Circle has another field there.
        raise ModelError(
            f'keeps the weights of "{name}" in another file (external_buffer), which '
            "is not supported. Export the model with its weights inside it."
        )
    if max(table.count(fields.SHAPE), table.count(fields.SHAPE_SIGNATURE)) > _MOST_AXES:
        raise _damaged(f"a tensor has more than {_MOST_AXES} axes")
    table.span(fields.SHAPE_SIGNATURE, 4)
    if quantization := table.table(fields.QUANTIZATION):
        numbers = slots.QuantizationParameters
        for floats in (numbers.MIN, numbers.MAX, numbers.SCALE):
            quantization.span(floats, 4)
        quantization.span(numbers.ZERO_POINT, 8)
    if sparsity := table.table(fields.SPARSITY):
        sparsity.tables(slots.SparsityParameters.DIM_METADATA)
    if table.locate(fields.VARIANT_TENSORS):
        table.tables(fields.VARIANT_TENSORS)
    type, shape = table.scalar(fields.TYPE, "b"), table.vector(fields.SHAPE, "i")
    variable = bool(table.scalar(fields.IS_VARIABLE, "B"))
    return Tensor(table, type, shape, addresses[buffer] if addresses else 0, variable)


def _subgraph(
    graph: Table, codes: list[tuple[int, str]], addresses: list[int], is_tflite: bool
) -> Subgraph:
    graph.text(slots.SubGraph.NAME)
    tensors = [_tensor(each, addresses, is_tflite) for each in graph.tables(slots.SubGraph.TENSORS)]

    def indices(table: Table, slot: int, lowest: int = 0) -> tuple[int, ...]:
        values = table.vector(slot, "i")
        if values and not lowest <= min(values) <= max(values) < len(tensors):
            raise _damaged(f"it uses tensors {list(values)[:8]} but holds {len(tensors)}")
        return values

    operators, fields = [], slots.Operator
    for table in graph.tables(slots.SubGraph.OPERATORS):
        if (index := table.scalar(fields.OPCODE_INDEX, "I")) >= len(codes):
            raise _damaged(f"an operator has type {index} of {len(codes)}")
        table.table(fields.BUILTIN_OPTIONS)
        table.span(fields.CUSTOM_OPTIONS, 1)
        table.span(fields.INTERMEDIATES, 4)
        inputs, outputs = indices(table, fields.INPUTS, -1), indices(table, fields.OUTPUTS, -1)
        code, custom = codes[index]
        operators.append(Operator(code, custom, inputs, outputs, table))
    inputs, outputs = indices(graph, slots.SubGraph.INPUTS), indices(graph, slots.SubGraph.OUTPUTS)
    return Subgraph(tensors, operators, inputs, outputs)


def _peak_bytes(graph: Subgraph) -> int:
    """The most that must be allocated at once, if the operators run in order."""
    end = len(graph.operators)
    first_use = dict.fromkeys(graph.inputs, 0)
    last_use = dict(first_use)
    for step, operator in enumerate(graph.operators):
        for index in operator.inputs + operator.outputs:
            first_use.setdefault(index, step)
            last_use[index] = step
    last_use.update(dict.fromkeys(graph.outputs, end))
    growth = [0] * (end + 2)
    for index, step in first_use.items():
        if index >= 0 and not graph.tensors[index].constant:
            size = graph.tensors[index].nbytes
            growth[step] += size
            growth[last_use[index] + 1] -= size
    return max(itertools.accumulate(growth))


def _ports(graph: Subgraph) -> _Ports:
    """An empty shape is a scalar's, unless a custom operator sets it or the file marks ranks."""
    ports = {*graph.inputs, *graph.outputs}
    unranked = {i for i in ports if not (graph.tensors[i].shape or graph.tensors[i].has_rank)}
    if unranked and not any(tensor.has_rank for tensor in graph.tensors):
        unranked &= {i for op in graph.operators if op.code == _CUSTOM for i in op.outputs}
    specs = {index: _spec(graph.tensors[index], index in unranked) for index in sorted(ports)}
    return tuple(specs[i] for i in graph.inputs), tuple(specs[i] for i in graph.outputs)


def _entry_points(
    root: Table, graphs: list[Subgraph], ports: dict[int, _Ports]
) -> tuple[EntryPoint, ...]:
    entries, allowance, fields = {}, MOST_TABLES // 10, slots.SignatureDef
    for table in root.tables(slots.Model.SIGNATURE_DEFS):
        name, number = table.text(fields.SIGNATURE_KEY), table.scalar(fields.SUBGRAPH_INDEX, "I")
        if number >= len(graphs):
            raise _damaged(f'the signature "{name}" is graph {number} of {len(graphs)}')
        graph = graphs[number]
        allowance -= len(graph.inputs) + len(graph.outputs)
        if allowance < 0:
            raise RepeatedError
        # One that NumPy cannot call is left out, so that the others can be used.
        with contextlib.suppress(ModelError):
            input_specs, output_specs = ports[number] = ports.get(number) or _ports(graph)
            inputs = _named(table.tables(fields.INPUTS), graph.inputs, input_specs)
            outputs = _named(table.tables(fields.OUTPUTS), graph.outputs, output_specs)
            entries[name] = EntryPoint(name=name, inputs=inputs, outputs=outputs, graph=number)
    return tuple(entries.values())


def _named(
    maps: list[Table], indices: tuple[int, ...], specs: tuple[TensorSpec, ...]
) -> dict[str, TensorSpec]:
    """In the graph's order. A tensor that the signature does not name goes by its own name."""
    names: dict[int, list[str]] = {}
    for entry in reversed(maps):
        index = entry.scalar(slots.TensorMap.TENSOR_INDEX, "I")
        names.setdefault(index, []).append(entry.text(slots.TensorMap.NAME))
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
    if min(shape := tensor.dynamic_shape, default=0) < -1:
        raise _damaged(f'tensor "{tensor.name}" has the shape {list(shape)}')
    dtype = np.dtype(DTYPES.get(tensor.type, STRING))
    quantization = tensor.quantization if dtype.kind in "iu" else None
    return TensorSpec(tensor.name, shape, dtype, quantization, unknown_rank)
