"""How much of a .tflite model XNNPACK packs, and whether its weight cache is safe for it."""

from __future__ import annotations

from typing import Any

from inference_engine.models.tflite.flatbuffer import Bytes, Table
from inference_engine.models.tflite.read import Tensor, read_outline

_DEQUANTIZE, _FULLY_CONNECTED = 6, 9
#: Where each operator with weights has its bias. The weights are always its second input.
_BIASES = {3: 2, 4: 2, _FULLY_CONNECTED: 2, 67: 3, 126: 2, "Convolution2DTransposeBias": 2}


def packed_size(data: Bytes) -> int | None:
    """About how many bytes the packed weights take. None where they must not be cached.

    The cache knows an entry only by the buffers of its weights and bias, though scales and zero
    points are packed in too. So operators that share both would get the first one's answers. And
    it aborts the process over weights that it cannot trace to a buffer.
    """
    graphs = read_outline(data)
    places = [buffer.scalar(1, "Q") or buffer.follow(0) for buffer in Table.root(data).tables(4)]
    seen: dict[tuple[int | None, ...], Any] = {}
    total = 0
    for graph in graphs:
        tensors = graph.tensors
        stored = {i: t for i, t in enumerate(tensors) if t.constant}
        derived: set[int] = set()
        for operator in graph.operators:
            inputs = [index for index in operator.inputs if index >= 0]
            bias = _BIASES.get(operator.custom or operator.code)
            if bias is not None and len(inputs) > 1 and operator.outputs:
                packed = (*operator.inputs[1:2], *operator.inputs[bias : bias + 1], -1)[:2]
                if derived.intersection(packed):
                    return None
                if packed[0] in stored:
                    sources = [stored.get(index) for index in packed]
                    key = tuple(t and places[t.table.scalar(2, "I")] for t in sources)
                    around = tensors[inputs[0]], tensors[inputs[1]], tensors[operator.outputs[0]]
                    use = operator.code, around[1].shape, [t for t in (*around, *sources) if t]
                    if key not in seen:
                        total += tensors[packed[0]].nbytes
                    elif not _alike(seen[key], use):
                        return None
                    seen[key] = use
            if inputs and all(index in stored or index in derived for index in inputs):
                if operator.code == _DEQUANTIZE and tensors[inputs[0]].constant:
                    stored.update(dict.fromkeys(operator.outputs, tensors[inputs[0]]))
                else:
                    derived.update(operator.outputs)
    return total


def _alike(one: Any, other: Any) -> bool:
    """Only dense layers, since a convolution's packing also depends on its options."""
    return bool(
        one[:2] == other[:2] == (_FULLY_CONNECTED, one[1])
        and list(map(_numbers, one[2])) == list(map(_numbers, other[2]))
    )


def _numbers(tensor: Tensor) -> Any:
    table = tensor.table.table(4)
    return tensor.type, table.vector(2, "f") if table else (), table.vector(3, "q") if table else ()
