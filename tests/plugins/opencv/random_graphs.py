"""Seeded float graphs of many operators, to compare a runtime with LiteRT.

Sizes are few and small, so that they often coincide and a mixed-up layout keeps its shape.
"""

import math
import random

import numpy as np

from inference_engine.testing import GraphBuilder

SAME, VALID = 0, 1
UNARY = ["RELU", "RELU6", "TANH", "LOGISTIC", "HARD_SWISH", "NEG", "SIGN", "CAST", "SQRT", "RSQRT"]
BINARY = ["ADD", "SUB", "MUL", "DIV", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE"]


class RandomGraph:
    """`steps` says what was built. Each `_step` method takes a tensor and its shape."""

    def __init__(self, seed, length, kinds=None):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.graph, self.inputs, self.steps = GraphBuilder(), [], []
        self.pick = self.random.choice
        live, outputs = [self.input(self.any_shape())], []
        kinds = kinds or [name for name in dir(self) if name.startswith("_step")]
        for _ in range(length * 30):
            x = live[-1] if self.random.random() < 0.8 else self.pick(live)
            self.live = live
            if len(self.steps) < length and (
                y := getattr(self, self.pick(kinds))(x, self.shape(x))
            ):
                live.append(y)
        used = {index for op in self.graph.graph.operators for index in op.inputs}
        made = [index for op in self.graph.graph.operators for index in op.outputs]
        outputs = [index for index in made if index not in used or self.random.random() < 0.15]
        self.random.shuffle(outputs)
        self.data = self.graph.build(outputs)

    def any_shape(self):
        rank = self.pick([4, 4, 4, 4, 4, 4, 2, 2, 3, 1, 5])
        return [self.pick([1, 1, 2])] + [self.pick([1, 3, 4, 4, 4, 5, 8]) for _ in range(rank - 1)]

    def shape(self, x):
        return list(self.graph.graph.tensors[x].shape)

    def values(self, shape):
        return np.asarray(self.numbers.normal(size=shape), np.float32)

    def input(self, shape):
        self.inputs.append(self.values(shape))
        return self.graph.input(f"x{len(self.inputs)}", shape)

    def weights(self, *shape):
        return self.graph.constant(self.values(shape))

    def integers(self, values):
        return self.graph.constant(np.array(values, np.int32))

    def operand(self, shape):
        same = [x for x in self.live if self.shape(x) == shape]
        kind = self.pick(["constant", "input", "earlier"])
        if kind == "constant":
            return self.weights(*shape)
        return self.pick(same) if same and kind == "earlier" else self.input(shape)

    def op(self, kind, inputs, shape, note="", **options):
        tensors = self.graph.graph.tensors
        given = [
            i if i < 0 else f"{'c' * bool(tensors[i].buffer)}{i}{self.shape(i)}" for i in inputs
        ]
        y = self.graph.op(kind, inputs, list(shape), "float32", **options)
        self.steps.append(f"{kind} {given} {note} {options} -> {y}{list(shape)}")
        return y

    def activation(self):
        return {"fusedActivationFunction": self.pick([0, 0, 0, 1, 1, 3, 2])}

    def window(self, shape, dilations=(1,)):
        """Options for a sliding window, its size and the output's, or None where it cannot fit."""
        kernel = [self.pick([1, 2, 3, 3]) for _ in range(2)]
        strides = [self.pick([1, 1, 2, 3]) for _ in range(2)]
        dilation = [self.pick(dilations) for _ in range(2)]
        padding = self.pick([SAME, VALID])
        sizes = [
            math.ceil((size - (k - 1) * d * padding) / s)
            for size, k, s, d in zip(shape[1:3], kernel, strides, dilation, strict=False)
        ]
        options = {"padding": padding, "strideH": strides[0], "strideW": strides[1]}
        if len(dilations) > 1:
            options |= {"dilationHFactor": dilation[0], "dilationWFactor": dilation[1]}
        if len(shape) == 4 and min(sizes) > 0:
            return options | self.activation(), kernel, [shape[0], *sizes]
        return None

    def _step_unary(self, x, shape):
        return self.op(self.pick(UNARY), [x], shape)

    def _step_leaky_relu(self, x, shape):
        return self.op("LEAKY_RELU", [x], shape, alpha=0.3)

    def _step_prelu(self, x, shape):
        alpha = self.pick([shape[-1:], [1] * (len(shape) - 2) + shape[-1:], shape[1:], [1]])
        return self.op("PRELU", [x, self.weights(*alpha)], shape) if shape else None

    def _step_binary(self, x, shape):
        kind = self.pick(BINARY)
        sparse = [self.pick([1, size]) for size in shape]
        other = self.pick([shape, shape, sparse, sparse[1:], shape[-1:], shape[-2:], [1], []])
        inputs = [x, self.operand(other)][:: self.pick([1, 1, -1])]
        return self.op(kind, inputs, shape, **(self.activation() if len(kind) == 3 else {}))

    def _step_conv(self, x, shape):
        if window := self.window(shape, (1, 1, 1, 2)):
            options, kernel, start = window
            count = self.pick([1, 3, 4, 9])
            inputs = [x, self.weights(count, *kernel, shape[3]), self.weights(count)]
            return self.op("CONV_2D", inputs, [*start, count], **options)
        return None

    def _step_depthwise(self, x, shape):
        if window := self.window(shape, (1, 1, 1, 2)):
            options, kernel, start = window
            multiplier = self.pick([1, 1, 2])
            count = shape[3] * multiplier
            inputs = [x, self.weights(1, *kernel, count), self.weights(count)]
            options["depthMultiplier"] = multiplier
            return self.op("DEPTHWISE_CONV_2D", inputs, [*start, count], **options)
        return None

    def _step_transpose_conv(self, x, shape):
        if len(shape) != 4:
            return None
        kernel, stride, padding = self.pick([2, 3, 4]), self.pick([1, 2]), self.pick([SAME, VALID])
        sizes = [(size - 1) * stride + (kernel if padding else stride) for size in shape[1:3]]
        result = [shape[0], *sizes, 3]
        inputs = [self.integers(result), self.weights(3, kernel, kernel, shape[3]), x]
        inputs += [self.weights(3)] * self.pick([0, 1])
        options = {"padding": padding, "strideH": stride, "strideW": stride}
        return self.op("TRANSPOSE_CONV", inputs, result, **options, **self.activation())

    def _step_pool(self, x, shape):
        if window := self.window(shape):
            options, kernel, start = window
            options |= {"filterHeight": kernel[0], "filterWidth": kernel[1]}
            kind = self.pick(["MAX_POOL_2D", "AVERAGE_POOL_2D"])
            return self.op(kind, [x], [*start, shape[3]], **options)
        return None

    def _step_resize(self, x, shape):
        if len(shape) != 4:
            return None
        kind = self.pick(["RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"])
        sizes = [self.pick([1, 3, 4, 7, size * 2]) for size in shape[1:3]]
        options = self.pick([{}, {"alignCorners": True}, {"halfPixelCenters": True}])
        return self.op(kind, [x, self.integers(sizes)], [shape[0], *sizes, shape[3]], **options)

    def _step_dense(self, x, shape):
        if not shape:
            return None
        depth = self.pick([shape[-1], math.prod(shape[1:])])
        keep = depth == shape[-1] and self.pick([False, True])
        inputs = [x, self.weights(4, depth), self.pick([self.weights(4), -1])]
        result = [*shape[:-1], 4] if keep else [math.prod(shape) // depth, 4]
        return self.op("FULLY_CONNECTED", inputs, result, keepNumDims=keep, **self.activation())

    def _step_softmax(self, x, shape):
        return self.op("SOFTMAX", [x], shape, beta=self.pick([1.0, 1.0, 0.5])) if shape else None

    def _step_reshape(self, x, shape):
        size, last = math.prod(shape), ([1, *shape])[-1]
        mixed = self.random.sample(shape, len(shape))
        result = self.pick(
            [[1, size], [size], mixed, [1, size // last, last], [1, 1, 1, size], [1, *shape][-5:]]
        )
        if math.prod(result) != size:
            return None
        asked = self.pick([result, [-1, *result[1:]]]) if result else result
        return self.op("RESHAPE", [x, self.integers(asked)], result, asked)

    def _step_transpose(self, x, shape):
        order = self.random.sample(range(len(shape)), len(shape))
        if self.pick([False, True]):
            order.sort(key=bool)
        result = [shape[axis] for axis in order]
        return self.op("TRANSPOSE", [x, self.integers(order)], result, order) if shape else None

    def _step_reduce(self, x, shape):
        if not shape:
            return None
        axes = self.random.sample(range(len(shape)), self.random.randint(1, min(len(shape), 2)))
        keep = self.pick([False, True])
        result = np.empty(shape, bool).any(tuple(axes), keepdims=keep).shape
        axes = [axis - self.pick([0, len(shape)]) for axis in axes]
        kind = self.pick(["MEAN", "SUM", "REDUCE_MAX"])
        return self.op(kind, [x, self.integers(axes)], result, axes, keepDims=keep)

    def _step_concatenate(self, x, shape):
        if not shape:
            return None
        axis = self.random.randrange(-len(shape), len(shape))
        result = list(shape)
        result[axis] *= 2
        inputs = [x, self.operand(shape)][:: self.pick([1, -1])]
        return self.op("CONCATENATION", inputs, result, axis=axis)

    def _step_split(self, x, shape):
        axis = self.random.randrange(-len(shape), len(shape)) if shape else 0
        if not shape or shape[axis] % 2:
            return None
        half = list(shape)
        half[axis] //= 2
        y = self.op("SPLIT", [self.integers(axis), x], half, axis, numSplits=2)
        self.graph.graph.operators[-1].outputs.append(other := self.graph.tensor(None, half))
        return self.pick([y, other])

    def _step_pad(self, x, shape):
        amounts = [[self.pick([0, 1, 2]) * bool(axis) for _ in "ab"] for axis in range(len(shape))]
        result = [size + sum(pair) for size, pair in zip(shape, amounts, strict=True)]
        kind, fill = self.pick([("PAD", []), ("PADV2", [self.weights()])])
        return self.op(kind, [x, self.integers(amounts), *fill], result, amounts) if shape else None

    def _step_slice(self, x, shape):
        begin = [self.random.randrange(size) for size in shape]
        sizes = [self.random.randint(1, size - b) for size, b in zip(shape, begin, strict=True)]
        asked = [
            -1 if b + s == n and s % 2 else s for b, s, n in zip(begin, sizes, shape, strict=True)
        ]
        inputs = [x, self.integers(begin), self.integers(asked)]
        return self.op("SLICE", inputs, sizes, (begin, asked)) if shape else None

    def _step_strided_slice(self, x, shape):
        cuts = [(self.random.randrange(n), n, self.pick([1, 1, 2])) for n in shape]
        masks = {name: self.pick([0, 0, 0, 1, 6]) for name in ("beginMask", "endMask")}
        starts = [0 if masks["beginMask"] >> i & 1 else cut[0] for i, cut in enumerate(cuts)]
        result = [len(range(start, *cut[1:])) for start, cut in zip(starts, cuts, strict=True)]
        inputs = [x, *map(self.integers, zip(*cuts, strict=True))]
        return self.op("STRIDED_SLICE", inputs, result, cuts, **masks) if shape else None

    def _step_pack(self, x, shape):
        axis = self.random.randint(0, len(shape))
        result = [*shape[:axis], 2, *shape[axis:]]
        inputs = [x, self.operand(shape)]
        return self.op("PACK", inputs, result, valuesCount=2, axis=axis) if len(shape) < 5 else None
