"""Models that bare LiteRT refuses or gets wrong."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

import inference_engine as ie
from inference_engine.models.reader import read_source
from inference_engine.models.schema import mended
from inference_engine.tensors import Quantization
from inference_engine.testing import GraphBuilder
from tests.support import shared


@pytest.mark.parametrize("case", ["int8-to-int16-dense", "xnnpack-rank7"])
def test_field_cases(case):
    data = np.load(shared(f"cases/field/{case}/data.npz"))
    with ie.load(shared(f"cases/field/{case}/model.tflite")) as session:
        (y,) = session.run(*(data[key] for key in data if key.startswith("in_")))
    np.testing.assert_allclose(y, data["out_y"], atol=1 if y.dtype.kind == "i" else 1e-5)


def test_a_model_that_only_xnnpack_refuses_runs_without_it_and_says_so():
    g, shape = GraphBuilder(), [2, 1, 1, 1, 1, 1, 3]
    weights = np.arange(9, dtype=np.float32).reshape(3, 3)
    y = g.op("FULLY_CONNECTED", [g.input("x", shape), g.constant(weights), -1], keepNumDims=True)
    x = np.arange(6, dtype=np.float32).reshape(shape)
    with ie.load(g.build([y]), "tflite") as session:
        np.testing.assert_array_equal(session.run(x)[0], x @ weights.T)
        assert any("LiteRT's own" in reason for reason in session.route.reasons)


def wide_dense(weights, scales, bias, zero_point=0):
    g = GraphBuilder()
    steps = Quantization(scales, (0,) * 4, 0) if np.ndim(scales) else Quantization(scales)
    products = Quantization(np.multiply(scales, 0.5).tolist(), steps.zero_point, steps.axis)
    operands = [
        g.input("x", [-1, 6], "int8", Quantization(0.5, -7)),
        g.constant(weights, quantization=steps),
        -1 if bias is None else g.constant(bias, quantization=products),
    ]
    output = Quantization(0.25, zero_point)
    return g.build([g.op("FULLY_CONNECTED", operands, [-1, 4], "int16", quantization=output)])


@pytest.mark.parametrize("scales", [0.02, (0.01, 0.02, 0.03, 0.04)])
@pytest.mark.parametrize("bias", [None, np.int32([900, -900, 0, 5])])
def test_a_dense_layer_from_int8_to_int16_is_right(scales, bias):
    random = np.random.default_rng(0)
    weights, x = (random.integers(-127, 128, (n, 6), np.int8) for n in (4, 3))
    sums = (x.astype(int) + 7) @ weights.T.astype(int) + (0 if bias is None else bias)
    with ie.load(wide_dense(weights, scales, bias), "tflite") as session:
        np.testing.assert_allclose(session.run(x)[0], sums * 0.5 * scales / 0.25, atol=1)


def test_one_with_a_zero_point_in_its_output_is_refused_by_name():
    with pytest.raises(ie.ModelError, match="FULLY_CONNECTED from int8 to int16"):
        ie.load(wide_dense(np.ones((4, 6), np.int8), 0.02, None, zero_point=3), "tflite")


def detector(arrange):
    """Three anchors that do not overlap, one class, and room for three detections."""
    g = GraphBuilder()
    anchors = np.float32([[y, 0.5, 0.2, 0.2] for y in (0.2, 0.5, 0.8)])
    operands = [g.constant(np.zeros((1, 3, 4), "f")), g.input("x", [1, 3, 2]), g.constant(anchors)]
    outputs = [g.tensor(name, []) for name in ("boxes", "classes", "scores", "count")]
    g.operator("TFLite_Detection_PostProcess", operands, outputs)
    options = {f"{axis}_scale": 1.0 for axis in "xywh"} | {"max_detections": 3, "num_classes": 1}
    options |= {"max_classes_per_detection": 1}
    options |= {"nms_score_threshold": 0.5, "nms_iou_threshold": 0.5}
    g.graph.operators[-1].customOptions = np.frombuffer(flexbuffers.Dumps(options), np.uint8)
    return g.build(arrange(g, *outputs))


@pytest.mark.parametrize(
    ("arrange", "rewritten"),
    [
        (lambda g, boxes, classes, scores, count: [boxes, scores, classes, count], False),
        (lambda g, boxes, classes, scores, count: [boxes, scores], True),
        (lambda g, boxes, classes, scores, count: [boxes, g.op("ABS", [scores]), count], True),
    ],
)
def test_rows_past_a_detectors_count_are_zero(arrange, rewritten):
    data = detector(arrange)
    (model,) = read_source(data).forms
    assert (mended(model, zeroes_rows=True)[0] is not model) == rewritten
    with ie.load(data, "tflite") as session:
        for scores, kept in ([0.9, 0.8, 0.7], 3), ([0.6, 0.2, 0.1], 1), ([0.1, 0.1, 0.1], 0):
            boxes, found, *_ = session.run([[[0, score] for score in scores]])
            np.testing.assert_allclose(found[0], scores[:kept] + [0] * (3 - kept))
            assert boxes[0].any(axis=1).tolist() == [True] * kept + [False] * (3 - kept)


def test_a_damaged_file_is_told_from_one_that_is_not_supported():
    g = GraphBuilder()
    short = g.constant(np.ones(2, "f"))
    g.graph.tensors[short].shape = [4]
    other = GraphBuilder()
    models = {
        "damaged": g.build([g.op("ADD", [g.input("x", [4]), short])]),
        None: other.build([other.op("Acme.Warp", [other.input("x", [4])])]),
    }
    for code, data in models.items():
        with pytest.raises(ie.ModelError) as caught:
            ie.load(data, "tflite")
        assert caught.value.code == code


def test_an_output_that_is_a_dequantised_constant_is_written():
    g = GraphBuilder()
    weights = g.op("DEQUANTIZE", [g.constant(np.float16([1, 2]))], dtype="float32")
    with ie.load(
        g.build([weights, g.op("ADD", [g.input("x", [2]), weights])]), "tflite"
    ) as session:
        assert [y.tolist() for y in session.run([10, 10])] == [[1, 2], [11, 12]]
