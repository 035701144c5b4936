"""Operators that PyArmNN alone gets wrong or dies of: each is made right, or refused."""

import platform

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.models.formats import make_model
from inference_engine.tensors import Quantization
from inference_engine.testing import GraphBuilder
from inference_engine_armnn.rewrite import for_parser

X = np.arange(24, dtype=np.float32).reshape(1, 2, 3, 4)
STEPS = Quantization(0.5, 30)
STRIDES = {"strideW": 2, "strideH": 2}
MARGINS = np.int32([[0, 0], [1, 0], [0, 2], [0, 0]])
GIVEN = object()


def single(kind, operands, results, x=X, quantization=None, **options):
    """One operator. In `operands`, GIVEN is the input, -1 is left out, and arrays are constants."""
    graph = GraphBuilder()
    source = graph.input("x", x.shape, x.dtype, quantization)
    inputs = [
        source if a is GIVEN else a if type(a) is int else graph.constant(a) for a in operands
    ]
    outputs = [graph.tensor(None, shape, x.dtype, quantization) for shape in results]
    graph.operator(kind, inputs, outputs, **options)
    return graph.build(outputs)


def ones(*shape):
    return np.ones(shape, np.float32)


CURED = {
    "a mean over the last axis": ("MEAN", [GIVEN, np.int32([-1])], {}, [X.mean(-1)]),
    "a mean that repeats an axis": ("MEAN", [GIVEN, np.int32([1, -3])], {}, [X.mean(1)]),
    "a split from the back": ("SPLIT", [np.int32(-1), GIVEN], {"numSplits": 2}, np.split(X, 2, -1)),
    "a pack from the back": (
        "PACK", [GIVEN, -X], {"axis": -2, "valuesCount": 2}, [np.stack([X, -X], -2)],
    ),
    "an unpack from the back": ("UNPACK", [GIVEN], {"axis": -3, "num": 2}, [X[:, 0], X[:, 1]]),
    "a squeeze from the back": ("SQUEEZE", [GIVEN], {"squeezeDims": [-4]}, [X[0]]),
    "a transpose from the back": (
        "TRANSPOSE", [GIVEN, np.int32([0, -1, 1, 2])], {}, [X.transpose(0, 3, 1, 2)],
    ),
    "no bias": ("FULLY_CONNECTED", [GIVEN, ones(1, 4), -1], {}, [X.sum(-1).reshape(6, 1)]),
    "half-pixel centres that change nothing": (
        "RESIZE_NEAREST_NEIGHBOR", [GIVEN, np.int32([4, 9])], {"halfPixelCenters": True},
        [X.repeat(2, 1).repeat(3, 2)],
    ),
    "a transposed convolution that it pads rightly": (
        "TRANSPOSE_CONV", [np.int32([1, 4, 6, 1]), ones(1, 2, 2, 4), GIVEN], STRIDES,
        [X.sum(-1, keepdims=True).repeat(2, 1).repeat(2, 2)],
    ),
}  # fmt: skip


@pytest.mark.parametrize("case", CURED)
def test_an_operator_is_put_so_that_arm_nn_gets_it_right(pyarmnn, case):
    kind, operands, options, expected = CURED[case]
    model = single(kind, operands, [y.shape for y in expected], **options)
    if kind == "TRANSPOSE_CONV" and platform.machine() == "aarch64":
        with pytest.raises(ie.ModelError, match="not supported on requested backend CpuAcc"):
            pyarmnn(model)
        return
    with pyarmnn(model) as runner:
        np.testing.assert_array_equal(runner.run([X]), expected)


def test_an_int8_mean_is_rounded_to_the_nearest_step(pyarmnn):
    x = np.arange(-128, 128, dtype=np.int8).reshape(1, 1, 1, 256).repeat(3, 2)
    options = {"padding": 1, "filterHeight": 1, "filterWidth": 3, "strideH": 1, "strideW": 1}
    model = single("AVERAGE_POOL_2D", [GIVEN], [(1, 1, 1, 256)], x, STEPS, **options)
    with pyarmnn(model) as runner:
        assert runner.run([x])[0].ravel().tolist() == [*range(-128, 128)]


@pytest.mark.parametrize(("dtype", "steps"), [("float32", None), ("uint8", STEPS)])
def test_parts_of_a_split_may_be_joined_again(pyarmnn, dtype, steps):
    graph = GraphBuilder()
    parts = [graph.tensor(None, [1, 2, 3, 1], dtype, steps) for _ in range(4)]
    inputs = [graph.constant(np.int32(3)), graph.input("x", X.shape, dtype, steps)]
    graph.operator("SPLIT", inputs, parts, numSplits=4)
    joined = graph.op("CONCATENATION", parts[:0:-2], [1, 2, 3, 2], quantization=steps, axis=3)
    with pyarmnn(graph.build([joined, parts[0], parts[2]])) as runner:
        np.testing.assert_array_equal(runner.run([X.astype(dtype)])[0], X[..., [3, 1]])


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_quantised_tensor_is_padded_with_its_zero_point(pyarmnn, dtype):
    x = np.arange(256).astype(dtype).reshape(1, 8, 8, 4)
    expected = np.pad(x, MARGINS, constant_values=30)
    with pyarmnn(single("PAD", [GIVEN, MARGINS], [expected.shape], x, STEPS)) as runner:
        np.testing.assert_array_equal(runner.run([x])[0], expected)


@pytest.mark.parametrize("same", [False, True])
@pytest.mark.parametrize("axis", range(4))
def test_a_pad_is_not_lost_in_the_convolution_after_it(pyarmnn, axis, same):
    margins = np.int32([[index == axis, 0] for index in range(4)])
    padded = np.pad(X, margins)
    rows = np.pad(padded.sum(-1, keepdims=True), [[0, 0], [0, 0], [int(same)] * 2, [0, 0]])
    expected = rows[:, :, :-2] + rows[:, :, 1:-1] + rows[:, :, 2:]
    graph = GraphBuilder()
    pad = graph.op("PAD", [graph.input("x", X.shape), graph.constant(margins)], padded.shape)
    operands = [pad, graph.constant(ones(1, 1, 3, padded.shape[3])), graph.constant(0 * ones(1))]
    y = graph.op("CONV_2D", operands, expected.shape, padding=int(not same), strideW=1, strideH=1)
    with pyarmnn(graph.build([y])) as runner:
        np.testing.assert_array_equal(runner.run([X])[0], expected)


def test_float16_weights_are_widened(pyarmnn):
    graph = GraphBuilder()
    half = graph.op("DEQUANTIZE", [graph.constant(np.float16([0.5, 1, 2, 4]))], dtype="float32")
    with pyarmnn(graph.build([graph.op("MUL", [graph.input("x", X.shape), half])])) as runner:
        np.testing.assert_array_equal(runner.run([X])[0], X * [0.5, 1, 2, 4])


def test_a_code_in_the_wide_field_alone_is_not_read_as_add(pyarmnn):
    graph = GraphBuilder()
    x = graph.input("x", X.shape)
    y = graph.op("MAXIMUM", [x, graph.constant(ones(1) * 9)])
    graph.model.operatorCodes[0].deprecatedBuiltinCode = 0
    with pyarmnn(graph.build([y])) as runner:
        np.testing.assert_array_equal(runner.run([X])[0], np.maximum(X, 9))


def test_only_the_main_subgraph_runs(pyarmnn):
    graph, other = GraphBuilder(), GraphBuilder()
    y = graph.op("NEG", [graph.input("x", X.shape)])
    other.build([other.op("NEG", [other.input("z", [2])])])
    graph.model.subgraphs.append(other.graph)
    with pyarmnn(graph.build([y])) as runner:
        np.testing.assert_array_equal(runner.run([X])[0], -X)


SIZE, FIVE_D = np.int32([5, 7]), ones(2, 2, 2, 2, 2)
REFUSED = [
    ("half-pixel", "RESIZE_BILINEAR", [GIVEN, SIZE], {"halfPixelCenters": True}),
    ("half-pixel", "RESIZE_NEAREST_NEIGHBOR", [GIVEN, SIZE], {"halfPixelCenters": True}),
    ("aligns corners", "RESIZE_NEAREST_NEIGHBOR", [GIVEN, SIZE], {"alignCorners": True}),
    ("has groups", "CONV_2D", [GIVEN, ones(4, 1, 1, 2), ones(4)], {}),
    ("SAME padding", "TRANSPOSE_CONV", [np.int32([1, 4, 6, 1]), ones(1, 3, 3, 4), GIVEN], STRIDES),
    ("activation", "TRANSPOSE_CONV", [SIZE, X, GIVEN], {"fusedActivationFunction": 1}),
    ("activation", "ADD", [GIVEN, GIVEN], {"fusedActivationFunction": 4}),
    ("activation", "ADD", [GIVEN, GIVEN], {"fusedActivationFunction": 1, "x": np.int32([1])}),
    ("shuffled", "FULLY_CONNECTED", [GIVEN, ones(1, 4)], {"weightsFormat": 1}),
    ("ellipsis", "STRIDED_SLICE", [GIVEN, SIZE, SIZE, SIZE], {"ellipsisMask": 1}),
    ("on integers", "NEG", [GIVEN], {"x": np.int32([1])}),
    ("more than 4 dimensions", "PAD", [GIVEN, np.ones([5, 2], np.int32)], {"x": FIVE_D}),
    ("more than 4 dimensions", "MEAN", [GIVEN, np.int32([1])], {"x": FIVE_D}),
    ("not have 4 dimensions", "SPACE_TO_BATCH_ND", [GIVEN, SIZE, SIZE], {"x": X[0]}),
    ("input 1 to be a constant", "TRANSPOSE", [X, GIVEN], {"x": np.int32([0, 1, 2, 3])}),
    ("not quantised", "MAXIMUM", [GIVEN, GIVEN], {"x": np.int8([1])}),
    ("empty tensor", "RELU", [GIVEN], {"x": ones(0, 4)}),
    ("input 0 is never used", "RELU", [X], {}),
    ("custom operator", "TFLite_Detection_PostProcess", [GIVEN], {}),
]


@pytest.mark.parametrize(("reason", "kind", "operands", "options"), REFUSED)
def test_what_it_would_get_wrong_is_refused(reason, kind, operands, options):
    shape = [1, 4, 6, 1] if kind == "TRANSPOSE_CONV" else [1, 5, 7, 4]
    model = make_model(["m.tflite"], [single(kind, operands, [shape], **options)], [])
    with pytest.raises(ie.ModelError, match=rf"cannot run m\.tflite correctly: .*{reason}"):
        for_parser(model)


def test_a_fully_connected_layer_with_a_scale_a_channel_is_refused():
    graph = GraphBuilder()
    weights = graph.constant(np.ones([2, 4], np.int8), None, Quantization((0.5, 1.0), (0, 0), 0))
    x = graph.input("x", [1, 4], "int8", STEPS)
    data = graph.build([graph.op("FULLY_CONNECTED", [x, weights], [1, 2], quantization=STEPS)])
    with pytest.raises(ie.ModelError, match=r"operator 0 \(FULLY_CONNECTED\) has a scale for each"):
        for_parser(make_model(["m.tflite"], [data], []))
