"""Rewrites an .onnx model so that OpenCV's answers hold for all values, or refuses it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
import onnx.inliner

from inference_engine.errors import ModelError
from inference_engine.runner import Model
from inference_engine_opencv import onnx_checks, onnx_operators
from inference_engine_opencv.onnx_node import HELPER, Node, Scope
from inference_engine_opencv.onnx_shapes import Outline, graphs
from inference_engine_opencv.operators import UnsupportedError

_ADVICE = "Use the onnxruntime backend."
_DOMAINS = ("", "ai.onnx")
#: OpenCV's time to load grows with the square of this, and is many minutes here.
_MOST_NODES = 50_000
#: Protobuf's limit on one message.
_LARGEST_FILE = 2**31 - 1


def rewrite(model: Model) -> Model:
    proto = onnx.ModelProto.FromString(model.buffer)
    opset = max((each.version for each in proto.opset_import if each.domain in _DOMAINS), default=1)
    scope = Scope(opset, model.external)
    try:
        if changed := bool(proto.functions):
            proto = _inlined(proto)
        changed |= _densify(proto, scope, _LARGEST_FILE - len(model.buffer))
        changed |= _name_outputs(proto, scope)
        scope.constants = _constants(proto)
        outline = Outline(proto)
        scope.tensors = outline.infer(outline.inputs)
        mended = _apply(onnx_operators.RULES, proto, scope)
        # On the graph as mended, because that is what the runner infers shapes in.
        scope.foreseen = _foreseen(Outline(proto) if mended else outline)
        changed |= mended | _apply(onnx_checks.RULES, proto, scope)
    except UnsupportedError as error:
        raise ModelError(f"OpenCV cannot run {model.name}: {error}.", advice=_ADVICE) from None
    return dataclasses.replace(model, data=proto.SerializeToString()) if changed else model


def _apply(rules: Mapping[str, Callable[[Node], None]], model: Any, scope: Scope) -> bool:
    """Replace each node for which its rule writes anything. Returns whether there was one."""
    changed = False
    for graph in graphs(model.graph):
        nodes, here = [], False
        for proto in graph.node:
            if proto.domain in _DOMAINS and proto.op_type in rules and proto.doc_string != HELPER:
                node = Node(proto, scope)
                try:
                    rules[proto.op_type](node)
                except UnsupportedError as error:
                    raise UnsupportedError(f"OpenCV's {proto.op_type} {error}") from None
                if node.written:
                    nodes += node.written
                    here = True
                    continue
            nodes.append(proto)
        if here:
            old = len(graph.node)
            graph.node.extend(nodes)
            del graph.node[:old]
            changed = True
    return changed


def _inlined(model: Any) -> Any:
    """Functions that each call the next twice make a small file a huge graph, so count first."""
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    pending, count = [model.graph], 0
    while pending:
        for node in (node for graph in graphs(pending.pop()) for node in graph.node):
            if function := functions.get((node.domain, node.op_type, node.overload)):
                pending.append(function)
            if (count := count + 1) > _MOST_NODES:
                raise UnsupportedError(f"its functions expand to over {_MOST_NODES:,} operators")
    return onnx.inliner.inline_local_functions(model)


def _constants(model: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for graph in graphs(model.graph):
        tensors = {tensor.name: tensor for tensor in graph.initializer}
        for node in graph.node:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                tensors[node.output[0]] = node.attribute[0].t
        names = {
            *tensors,
            *(v.name for v in graph.input),
            *(y for n in graph.node for y in n.output),
        }
        # Two branches may use one name.
        found |= {name: None if name in found else tensors.get(name) for name in names}
    return found


def _foreseen(outline: Outline) -> frozenset[str]:
    """The tensors whose shapes follow from those of the inputs, as a trial with some size shows."""
    if None in outline.inputs.values() or not outline.is_inferable():
        return frozenset()
    shapes = {
        name: [n if isinstance(n, int) else 96 if axis else 2 for axis, n in enumerate(shape or ())]
        for name, shape in outline.inputs.items()
    }
    return frozenset(
        name
        for name, (_, shape) in outline.infer(shapes).items()
        if shape is not None and all(isinstance(size, int) for size in shape)
    )


def _name_outputs(model: Any, scope: Scope) -> bool:
    """OpenCV stores an output that is left out as "", where the inputs left out then find it."""
    changed = False
    for node in (node for graph in graphs(model.graph) for node in graph.node):
        if changed_here := "" in node.output:
            while node.output and not node.output[-1]:
                node.output.pop()
            node.output[:] = [name or scope.new_name() for name in node.output]
        changed |= changed_here
    return changed


def _densify(model: Any, scope: Scope, room: int) -> bool:
    """OpenCV has no sparse weights."""
    changed = False
    for graph in graphs(model.graph):
        for sparse in graph.sparse_initializer:
            values, indices = scope.array(sparse.values), scope.array(sparse.indices)
            if (room := room - math.prod(sparse.dims) * values.itemsize) < 0:
                raise UnsupportedError("its sparse weights would take over 2 GB as dense ones")
            dense = np.zeros(sparse.dims, values.dtype)
            if indices.ndim == 1:
                dense.flat[indices] = values
            else:
                dense[tuple(indices.T)] = values
            graph.initializer.append(onnx.numpy_helper.from_array(dense, sparse.values.name))
            changed = True
        del graph.sparse_initializer[:]
    return changed
