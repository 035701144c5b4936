"""How much of a .tflite model XNNPACK packs, and whether its weight cache is safe for it."""

from __future__ import annotations

from typing import Any

from inference_engine.models.schema import read_outline

_CONV_2D, _DEPTHWISE_CONV_2D, _DEQUANTIZE, _FULLY_CONNECTED = 3, 4, 6, 9
_TRANSPOSE_CONV, _BATCH_MATMUL = 67, 126
#: Which input is the bias, for each operator with weights. The weights are always its second.
_BIASES = {
    _CONV_2D: 2, _DEPTHWISE_CONV_2D: 2, _FULLY_CONNECTED: 2, _TRANSPOSE_CONV: 3, _BATCH_MATMUL: 2,
    "Convolution2DTransposeBias": 2,
}  # fmt: skip


def packed_size(data: Any) -> int | None:
    """About how many bytes the packed weights take. None where they must not be cached.

    The cache knows an entry only by the buffers of its weights and bias, though scales and zero
    points are packed in too. So operators that share both would get the first one's answers. And
    it aborts the process over weights that it cannot trace to a buffer.
    """
    packings: dict[tuple[int, ...], Any] = {}
    total = 0
    for graph in read_outline(data):
        tensors = graph.tensors
        stored = {index: tensor for index, tensor in enumerate(tensors) if tensor.constant}
        derived: set[int] = set()
        for operator in graph.operators:
            inputs = [index for index in operator.inputs if index >= 0]
            bias = _BIASES.get(operator.custom or operator.code)
            if bias is not None and len(inputs) > 1 and operator.outputs:
                packed = [operator.inputs[1], *operator.inputs[bias : bias + 1]]
                if derived.intersection(packed):
                    return None
                if packed[0] in stored:
                    weights = tensors[packed[0]]
                    sources = [stored[index] for index in packed if index in stored]
                    involved = tensors[inputs[0]], weights, tensors[operator.outputs[0]], *sources
                    numbers = [(tensor.type, tensor.quantization) for tensor in involved]
                    packing = operator.code, weights.shape, numbers
                    entry = tuple(source.address for source in sources)
                    if entry not in packings:
                        total += weights.nbytes
                    # A convolution's packing also depends on its options.
                    elif operator.code != _FULLY_CONNECTED or packings[entry] != packing:
                        return None
                    packings[entry] = packing
            if inputs and all(index in stored or index in derived for index in inputs):
                if operator.code == _DEQUANTIZE and tensors[inputs[0]].constant:
                    stored.update(dict.fromkeys(operator.outputs, tensors[inputs[0]]))
                else:
                    derived.update(operator.outputs)
    return total
