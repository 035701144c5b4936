"""ONNX's own shape inference, on a copy of a model without its weights."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import onnx

#: A constant with more numbers than this is a weight, on which no shape depends.
_LARGEST_SHAPE_CONSTANT = 64


#: A size is a number or, where it is not known, a name that equal sizes share, or None.
Shape = tuple[int | str | None, ...]


class Inferred(NamedTuple):
    """A tensor's element type, or 0, and its shape, if its rank is known."""

    type: int = 0
    shape: Shape | None = None


def graphs(graph: Any) -> Iterator[Any]:
    """A graph, after the branches and bodies within it."""
    for attribute in (a for node in graph.node for a in node.attribute if a.HasField("g")):
        yield from graphs(attribute.g)
    yield graph


class Outline:
    def __init__(self, model: Any) -> None:
        self._model = onnx.ModelProto(ir_version=onnx.IR_VERSION, opset_import=model.opset_import)
        self.graph = graph = self._model.graph
        weights = {tensor.name for tensor in model.graph.initializer}
        graph.input.extend(value for value in model.graph.input if value.name not in weights)
        self.inputs = {value.name: _declared(value) for value in graph.input}
        graph.node.extend(model.graph.node)
        graph.output.extend(model.graph.output)
        for tensor in model.graph.initializer:
            if tensor.external_data or math.prod(tensor.dims) > _LARGEST_SHAPE_CONSTANT:
                describe = onnx.helper.make_tensor_value_info
                graph.input.append(describe(tensor.name, tensor.data_type, tensor.dims))
            else:
                graph.initializer.append(tensor)
        for each in graphs(graph):  # Exporters leave sizes here that hold for one input only.
            del each.value_info[:]
            for value in each.output:
                if value.type.HasField("tensor_type"):
                    value.type.tensor_type.ClearField("shape")
        for opset in self._model.opset_import:
            if not opset.domain and 11 <= opset.version < 14:
                _raise_to_opset_14(graph)
                opset.version = 14

    def infer(
        self, shapes: Mapping[str, Sequence[int | str | None] | None], *, strict: bool = False
    ) -> dict[str, Inferred]:
        """Every tensor, given the inputs' shapes. If `strict`, a misfit raises InferenceError."""
        for value in self.graph.input[: len(self.inputs)]:
            kind = value.type.tensor_type.elem_type
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, shapes[value.name]))
        model = onnx.shape_inference.infer_shapes(self._model, strict_mode=strict, data_prop=True)
        found: dict[str, Inferred] = {}
        for graph in graphs(model.graph):
            values = {
                v.name: _inferred(v) for v in (*graph.output, *graph.value_info, *graph.input)
            }
            values |= {t.name: Inferred(t.data_type, tuple(t.dims)) for t in graph.initializer}
            for name, value in values.items():  # Two branches may use one name.
                found[name] = value if found.get(name, value) == value else Inferred()
        return found

    def is_inferable(self) -> bool:
        """Where the model itself is beyond strict inference, a misfit says nothing of inputs."""
        try:
            self.infer(self.inputs, strict=True)
        except onnx.shape_inference.InferenceError:
            return False
        return True


def _raise_to_opset_14(main: Any) -> None:
    """Only from there on does inference follow computed sizes into a Reshape."""
    for graph in graphs(main):
        for node in graph.node:
            moved = node.op_type in ("Squeeze", "Unsqueeze", "Split", "ReduceSum")
            for sizes in (a for a in node.attribute if moved and a.name in ("axes", "split")):
                name, kind = f"{node.output[0]}:{sizes.name}", onnx.TensorProto.INT64
                graph.initializer.add(
                    name=name, data_type=kind, dims=[len(sizes.ints)], int64_data=sizes.ints
                )
                node.input.append(name)


def _declared(value: Any) -> Shape | None:
    """Each dynamic size gets its own name, since an app may break the file's promise of equal ones.

    Exporters also write 0 and -1 for a dynamic size.
    """
    shape = _inferred(value).shape
    return shape and tuple(
        size if isinstance(size, int) and size > 0 else f"{value.name}:{axis}"
        for axis, size in enumerate(shape)
    )


def _inferred(value: Any) -> Inferred:
    tensor = value.type.tensor_type
    sizes = tuple(
        d.dim_value if d.HasField("dim_value") else d.dim_param or None for d in tensor.shape.dim
    )
    return Inferred(tensor.elem_type, sizes if tensor.HasField("shape") else None)
