"""A .tflite gives LiteRT's tensors on OpenCV or is refused, without the help of a trial run."""

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.testing import GraphBuilder
from tests.plugins.opencv.random_graphs import SAME, VALID
from tests.plugins.opencv.reference import (
    alone,
    assert_agrees,
    check_resnet8,
    check_shared_case,
    compare_random_graphs,
    noise,
)
from tests.support import counter_model, quantized_model, shared, shared_names

CUBE = [1, 4, 4, 4]  # Its size cannot tell NCHW from NHWC.
STEP = {"strideH": 1, "strideW": 1}


def weights(g, *shape):
    return g.constant(np.random.default_rng(1).normal(size=shape).astype(np.float32))


def ints(g, values):
    return g.constant(np.array(values, np.int32))


def reshape(g, x, shape):
    return g.op("RESHAPE", [x, ints(g, shape)], shape)


def conv(g, x, shape=None, **options):
    return g.op("CONV_2D", [x, weights(g, 4, 3, 3, 4), weights(g, 4)], shape, **STEP, **options)


def depthwise(g, x, **options):
    inputs = [x, weights(g, 1, 3, 3, 4), weights(g, 4)]
    return g.op("DEPTHWISE_CONV_2D", inputs, depthMultiplier=1, **STEP, **options)


def average(g, x, shape, padding, size, stride):
    window = {"filterHeight": size, "filterWidth": size, "strideH": stride, "strideW": stride}
    return g.op("AVERAGE_POOL_2D", [x], shape, padding=padding, **window)


def split(g, x, axis, half):
    halves = [g.tensor(None, half), g.tensor(None, half)]
    g.operator("SPLIT", [ints(g, axis), x], halves, numSplits=2)
    return halves


def save(directory, build, shape=CUBE):
    graph = GraphBuilder()
    outputs = build(graph, graph.input("x", shape))
    return graph.save(directory / "model.tflite", np.ravel(outputs).tolist())


# Most of these are wrong, or fail, when handed to OpenCV as they are.
MENDED = {
    "convolution": conv,
    "constant image": lambda g, x: g.op("ADD", [x, weights(g, *CUBE)]),
    "constant matrix first": lambda g, x: g.op("SUB", [weights(g, 4, 4), x], CUBE),
    "softmax of an image": lambda g, x: g.op("SOFTMAX", [x], beta=1.0),
    "image to image": lambda g, x: reshape(g, x, [1, 2, 8, 4]),
    "matrix to image": lambda g, x: reshape(g, reshape(g, x, [1, 64]), CUBE),
    "outputs in both layouts": lambda g, x: [reshape(g, x, CUBE), conv(g, x)],
    "mean drops a row": lambda g, x: g.op("MEAN", [x, ints(g, [1])], [1, 4, 4]),
    "dense on an image": lambda g, x: g.op("FULLY_CONNECTED", [x, weights(g, 3, 64), -1], [1, 3]),
    "dense keeps dimensions": lambda g, x: g.op(
        "FULLY_CONNECTED", [x, weights(g, 4, 4), weights(g, 4)], keepNumDims=True
    ),
    "split by rows": lambda g, x: split(g, x, 1, [1, 2, 4, 4]),
    "split and join": lambda g, x: [
        *(halves := split(g, x, 3, [1, 4, 4, 2])),
        g.op("CONCATENATION", halves[::-1], CUBE, axis=3),
    ],
    "begin mask": lambda g, x: g.op(
        "STRIDED_SLICE",
        [x, ints(g, [0, 2, 2, 0]), ints(g, CUBE), ints(g, [1] * 4)],
        [1, 4, 2, 4],
        beginMask=2,
    ),
    "dilation without padding": lambda g, x: conv(
        g, g.op("PAD", [x, ints(g, [[0, 0], [2, 2], [0, 0], [0, 0]])], [1, 8, 4, 4]),
        [1, 4, 2, 4], padding=VALID, dilationHFactor=2,
    ),
    "SAME that pads nothing": lambda g, x: average(g, x, [1, 2, 2, 4], SAME, 2, 2),
}  # fmt: skip

REFUSED = [
    ("dilation meets SAME", lambda g, x: depthwise(g, x, dilationHFactor=2, dilationWFactor=2)),
    ("dilation meets SAME", lambda g, x: conv(g, x, dilationWFactor=2)),
    ("padding into the average", lambda g, x: average(g, x, CUBE, SAME, 3, 1)),
    ("ignores its beta", lambda g, x: g.op("SOFTMAX", [x], beta=0.5)),
    ("mixes up the axes", lambda g, x: g.op("TRANSPOSE", [x, ints(g, [0, 3, 1, 2])])),
    ("for NCHW", lambda g, x: conv(g, reshape(g, x, CUBE))),
    ("with a plain one", lambda g, x: g.op("ADD", [x, g.input("bias", [4])])),
    ("one slope for each", lambda g, x: g.op("PRELU", [x, weights(g, 4, 4, 4)])),
    ("every axis", lambda g, x: g.op("SUM", [reshape(g, x, [1, 64]), ints(g, [0, 1])], [])),
    ("vectors and matrices", lambda g, x: g.op("PACK", [x, x], [2, *CUBE], valuesCount=2)),
    ("one row or column", lambda g, x: depthwise(g, g.input("row", [1, 1, 4, 4]))),
    ("weights and sizes constant", lambda g, x: g.op("PRELU", [x, g.input("slope", [4])])),
    ("no fused activation but", lambda g, x: g.op("ADD", [x, x], fusedActivationFunction=2)),
    ("this has int32", lambda g, x: g.op("CAST", [g.op("CAST", [x], None, "int32")], None, "f")),
    ("lacks it", lambda g, x: g.op("TANH", [x])),
    ("custom operator", lambda g, x: g.op("Mystery", [x])),
    (
        "neighbouring pixel",
        lambda g, x: g.op("RESIZE_NEAREST_NEIGHBOR", [x, ints(g, [7, 7])], [1, 7, 7, 4]),
    ),
]


@pytest.mark.parametrize("name", MENDED)
def test_tensors_come_in_the_files_own_layout(tmp_path, name):
    path = save(tmp_path, MENDED[name])
    with alone(path, "opencv") as session:
        assert_agrees(session, path, noise(session))


@pytest.mark.parametrize(("cause", "build"), REFUSED)
def test_what_opencv_gets_wrong_is_refused_by_operator(tmp_path, cause, build):
    with pytest.raises(ie.ModelError, match=rf"operator \d \(\w+\) of model.tflite: .*{cause}"):
        alone(save(tmp_path, build), "opencv")


@pytest.mark.slow
def test_no_random_graph_gives_a_wrong_answer(tmp_path):
    agreed = compare_random_graphs("opencv", tmp_path, range(500), 1)
    agreed += compare_random_graphs("opencv", tmp_path, range(500), 3)
    assert len(agreed) >= 33
    assert agreed.total() > 700


def test_a_subgraph_and_tensors_need_no_names(tmp_path):
    graph = GraphBuilder(name=None)
    y = graph.op("SUB", [graph.input("", [1, 2]), graph.input("", [1, 2])], name="")
    with ie.load(graph.save(tmp_path / "m.tflite", [y]), "opencv", verify="no") as session:
        assert session.run([[5, 7]], [[1, 2]])[0].tolist() == [[4, 5]]


def test_float16_weights_are_widened(tmp_path):
    def build(g, x):
        return g.op("MUL", [x, g.op("DEQUANTIZE", [g.constant(np.float16([0.5, 3]))], None, "f")])

    with alone(save(tmp_path, build, [1, 2]), "opencv") as session:
        assert session.run([[4, 2]])[0].tolist() == [[2, 6]]


def test_integers_are_not_passed_through_float32(tmp_path):
    graph = GraphBuilder()
    x = graph.input("x", [1], "int32")
    with pytest.raises(ie.ModelError, match="float32 only, and this has int32"):
        alone(graph.save(tmp_path / "m.tflite", [graph.op("ADD", [x, x])]), "opencv")


@pytest.mark.parametrize(("write", "cause"), [(quantized_model, "int8"), (counter_model, "state")])
def test_quantised_and_stateful_models_are_refused(tmp_path, write, cause):
    with pytest.raises(ie.ModelError, match=cause):
        alone(write(tmp_path / "m.tflite"), "opencv")


def test_a_wrong_shape_never_reaches_opencv(tmp_path):
    with alone(save(tmp_path, conv), "opencv") as session:
        for shape in ([1, 4, 4, 1], [1, 0, 4, 4], [4, 4]):
            with pytest.raises(ie.InputError, match=r"needs float32\[1,4,4,4\]"):
                session.run(np.ones(shape, np.float32))


def test_the_batch_may_vary(tmp_path):
    def build(g, x):
        pooled = g.op("MEAN", [conv(g, x), ints(g, [1, 2])], [-1, 4])
        return [pooled, g.op("SOFTMAX", [x], beta=1.0)]

    path = save(tmp_path, build, [-1, 4, 4, 4])
    with alone(path, "opencv") as session:
        for batch in (3, 1, 4):
            assert_agrees(session, path, noise(session, batch=batch))


@pytest.mark.parametrize("shapes", [[(2, 1), (3, 1)], [(1, 2), (1, 2)], [(0, 1), (0, 1)]])
def test_other_sizes_never_reach_opencv(tmp_path, shapes):
    path = save(tmp_path, lambda g, x: g.op("ADD", [x, g.input("y", [-1, -1])]), [-1, -1])
    with alone(path, "opencv") as session:
        with pytest.raises(ie.InputError, match="only the first dimension may vary"):
            session.run(*map(np.ones, shapes))
        assert session.run([[1], [2]], [[3], [4]])[0].tolist() == [[4], [6]]


@pytest.mark.parametrize("name", shared_names("cases/graphs/*.tflite"))
def test_edge_case_graphs(name):
    refused = ("bool", "dilated_depthwise", "float16_input", "int32", "int64")
    check_shared_case(name, "opencv", refused)


def test_resnet8_agrees_with_litert():
    assert check_resnet8("opencv").version.startswith("OpenCV 5.")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("deeplabv3_257_mv_gpu", "dilation meets SAME"),
        ("split_concat", "uint8"),
        ("person_detect", "int8"),
        ("resnet8_int8", "int8"),
        ("ssd_traffic_postprocess", "uint8"),
        ("trained_lstm", "state"),
        ("mobilenet_v1_0.25_128_quant_edgetpu", "edgetpu-custom-op"),
    ],
)
def test_public_models_that_it_cannot_run_are_refused(name, cause):
    with pytest.raises(ie.ModelError, match=cause):
        alone(shared(f"models/{name}.tflite"), "opencv")
