"""`fast math` moves a uint8 model to the signed kernels."""

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.inputs.patterns import seeded_inputs
from inference_engine.models.reader import read_source
from inference_engine.models.schema import Editor
from inference_engine.tensors import Quantization
from inference_engine.testing import GraphBuilder
from inference_engine_tflite import signed
from tests.support import shared

pytestmark = pytest.mark.usefixtures("cache")
_STEPS = {"strideW": 1, "strideH": 1, "dilationWFactor": 1, "dilationHFactor": 1}


def network(path, zero_point=128, batch=1):
    """Two branches that are joined, a MAXIMUM that cannot move, and a dense layer with no bias."""
    graph, random = GraphBuilder(), np.random.default_rng(0)
    unit, of_weights = Quantization(1 / 64, 120), Quantization(1 / 256, zero_point)

    def weights(*shape):
        return graph.constant(random.integers(1, 256, shape, np.uint8), quantization=of_weights)

    def convolved(kind, shape, scale, **options):
        bias = random.integers(-999, 999, 8, np.int32)
        inputs = [x, weights(*shape), graph.constant(bias, quantization=Quantization(1 / 64 / 256))]
        return graph.op(kind, inputs, quantization=Quantization(scale, 128), **_STEPS, **options)

    x = graph.input("x", [batch, 4, 4, 8], "uint8", unit)
    wide = Quantization(1 / 16, 128)
    left = convolved("CONV_2D", (8, 1, 1, 8), 1 / 16)
    right = convolved("DEPTHWISE_CONV_2D", (1, 3, 3, 8), 1 / 32, depthMultiplier=1)
    joined = graph.op("CONCATENATION", [left, right], [batch, 4, 4, 16], quantization=wide, axis=3)
    floor = graph.constant(np.uint8([120]), quantization=wide)
    raised = graph.op("MAXIMUM", [joined, floor], quantization=wide)
    inputs = [raised, weights(10, 256), -1]
    y = graph.op(
        "FULLY_CONNECTED", inputs, [batch, 10], name="y", quantization=Quantization(0.5, 128)
    )
    return graph.save(path, [y, left])


def fast_reason(session):
    return next(reason for reason in session.route.reasons if reason.startswith("Fast math"))


@pytest.mark.parametrize("zero_point", [128, 110])
def test_the_answers_and_the_tensors_stay(tmp_path, zero_point):
    model = network(tmp_path / "m.tflite", zero_point, batch=-1)
    with ie.load(model) as usual, ie.load(model, fast_math=True, verify="no") as fast:
        assert (fast.inputs, fast.outputs, fast.digest) == (
            usual.inputs,
            usual.outputs,
            usual.digest,
        )
        assert fast.route.verified and fast.route.fast_math and not usual.route.fast_math
        assert str(fast.route).endswith("in process, with fast math")
        x = np.random.default_rng(1).integers(0, 256, (5, 4, 4, 8), np.uint8)
        for wanted, given in zip(usual.run(x), fast.run(x), strict=True):
            assert np.ptp(wanted) > 20
            assert np.abs(wanted.astype(int) - given).max() <= 2


def test_what_can_move_does_and_the_old_weights_go(tmp_path):
    (model,) = read_source(network(tmp_path / "m.tflite")).forms
    editor = Editor.open(signed.signed(model, {}).buffer)
    unsigned = {editor.kind(op) for op in editor.operators if editor.is_type(op.inputs[0], "UINT8")}
    assert unsigned == {"DEQUANTIZE", "MAXIMUM"}
    stored = [
        n for n in range(len(editor.tensors)) if editor.is_type(n, "UINT8") and editor.data(n)
    ]
    assert list(map(editor.shape, stored)) == [[1]]


def test_the_rewrite_is_cached_until_the_model_changes(tmp_path, monkeypatch):
    rewrites, result = [], signed._Rewrite.result
    monkeypatch.setattr(signed._Rewrite, "result", lambda self: rewrites.append(1) or result(self))
    for zero_point, count in (128, 1), (None, 1), (110, 2):
        if zero_point:
            network(tmp_path / "m.tflite", zero_point)
        with ie.load(tmp_path / "m.tflite", fast_math=True) as session:
            assert session.route.fast_math and len(rewrites) == count


def test_a_wrong_rewrite_is_not_used(tmp_path, monkeypatch):
    model, twin_of = network(tmp_path / "m.tflite"), signed._Rewrite._twin_of
    monkeypatch.setattr(signed._Rewrite, "_twin_of", lambda self, index: twin_of(self, 0))
    with ie.load(model) as usual, ie.load(model, fast_math=True) as session:
        assert not session.route.fast_math
        assert fast_reason(session) == f"Fast math is not used: {session.route.fast_math_refusal}"
        assert session.route.fast_math_refusal.startswith("it disagrees with tflite")
        x = seeded_inputs(usual.inputs)
        assert np.array_equal(session.run(*x)[0], usual.run(*x)[0])


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({}, "it has no uint8 convolution"),
        ({"backend": "opencv"}, "opencv has none"),
        ({"op_backends": "ADD:tflite"}, "the model runs as a plan"),
    ],
)
def test_where_it_gains_nothing_the_route_says_why(add, ini, options, why):
    with ie.load(add, config=ini("[DEFAULT]\nfast math = yes"), **options) as session:
        assert session.run(np.float32([[1, 2, 3, 4]]))[0].tolist() == [[3, 4, 5, 6]]
        assert not session.route.fast_math
        assert why in fast_reason(session)


def test_it_holds_in_a_worker_and_for_a_model_from_bytes(tmp_path):
    network(tmp_path / "m.tflite")
    data = (tmp_path / "m.tflite").read_bytes()
    with ie.load(data) as usual, ie.load(data, "mlapi", fast_math=True) as fast:
        x = seeded_inputs(usual.inputs)
        assert fast.route.fast_math
        assert np.abs(fast.run(*x)[0].astype(int) - usual.run(*x)[0]).max() <= 2


def test_a_published_classifier_still_knows_a_macaw():
    with ie.load(shared("models/mobilenet_v1_0.25_128_quant.tflite"), fast_math=True) as session:
        (scores,) = session.run(session.preprocess(shared("inputs/parrot.jpg")))
        assert session.route.fast_math
    labels = shared("models/imagenet_labels.txt").read_text().splitlines()
    assert "macaw" in labels[scores.argmax()]


@pytest.mark.slow
def test_a_published_detector_and_segmenter_need_no_samples():
    from inference_engine.vision import Predictor

    with ie.load(shared("vision/coco_ssd_metadata.tflite"), fast_math=True) as session:
        found = Predictor(session, threshold=0.55)(shared("vision/cats_and_dogs.jpg"))
        assert session.route.fast_math and list(found.labels)[:2] == ["cat", "cat"]
    model = shared("vision/deeplab_quant.tflite")
    with ie.load(model) as usual, ie.load(model, fast_math=True) as fast:
        assert "the scores behind its ARG_MAX" in fast.route.reasons[-1] and fast.route.fast_math
        x = usual.preprocess(shared("vision/bird_segmentation.bmp"))
        assert (fast.run(x)[0] == usual.run(x)[0]).mean() > 0.98
