"""Every public .tflite, on every real backend, with tflite taking what that backend cannot."""

import contextlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import inference_engine as ie
from inference_engine.inputs.patterns import seeded_inputs
from inference_engine.routing.request import Request
from inference_engine.session.loader import Loader
from inference_engine.tools.locate import locate
from inference_engine.verification.judge import Judge
from inference_engine.verification.tolerance import tolerance_for
from inference_engine.verification.trials import REAL, Oracle, Series, Trial
from tests.support import require, shared, shared_names

BACKENDS = ("one", "opencv", "armnn")
NOT_ON_LITERT = ("person_detect", "mobilenet_v1_0.25_128_quant_edgetpu")
#: Where a refusal is right, because the backend has no operator of the model for its types.
MAY_REFUSE = {
    "one": {"hello_world_int8", "float16_input"},
    "armnn": {"bool", "float16_input", "int64"},
    "opencv": {
        "hello_world_int8", "kws_ref_model", "mobilenet_v1_0.25_128_quant", "resnet8_int8",
        "split_concat", "ssd_traffic_postprocess",
        "bool", "dilated_depthwise", "float16_input", "int32", "int64",
    },
}  # fmt: skip
KEEPS_AT_LEAST = {("resnet8_int8", "one"): 15, ("deeplabv3_257_mv_gpu", "opencv"): 60}
SLOW = {
    ("deeplabv3_257_mv_gpu", "armnn"),
    ("deeplabv3_257_mv_gpu", "one"),
    ("deeplabv3_257_mv_gpu", "opencv"),
    ("ssd_traffic_postprocess", "armnn"),
    ("ssd_traffic_postprocess", "one"),
}
#: Arm NN's reference kernels take eight seconds for one run, and it has all of these operators.
NOT_PROBED = {("deeplabv3_257_mv_gpu", "armnn")}


@pytest.fixture(autouse=True)
def _few_trials_for_a_slow_backend(monkeypatch):
    monkeypatch.setattr("inference_engine.verification.verify._PATIENCE", 1.0)


def assert_agrees_or_takes_nothing(path, backend):
    loader = Loader()
    source = loader.read(path)
    options = {"verify": "no"} if (path.stem, backend) in NOT_PROBED else {"op_fallback": "tflite"}
    try:
        session = ie.load(path, backend, timeout=600, **options)
    except ie.ModelError as error:
        assert f"{backend} can take no operator" in str(error)
        assert path.stem in MAY_REFUSE[backend]
        return
    tolerance = tolerance_for(source.forms)
    with session, contextlib.closing(loader.open(Request("tflite", source=source))) as litert:
        # A seed that probing does not use.
        inputs = seeded_inputs(litert.inputs, seed=101)
        judge = Judge(litert, tolerance, Oracle.of(litert))
        judge.grade(Series([Trial("it", inputs)], REAL).answered(litert), [session.run(*inputs)])
        assert judge.fault is None, path
        shares, operators = session.route.shares, source.forms[0].signature.operators
    assert sum(shares.values()) == operators
    assert shares.get(backend, 0) >= KEEPS_AT_LEAST.get((path.stem, backend), min(operators, 1))


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        pytest.param(name, backend, marks=[pytest.mark.slow] * ((Path(name).stem, backend) in SLOW))
        for name in shared_names("models/**/*.tflite")
        for backend in BACKENDS
        if Path(name).stem not in NOT_ON_LITERT
    ],
)
def test_a_public_model_agrees_with_litert(name, backend):
    require(backend)
    assert_agrees_or_takes_nothing(shared(name), backend)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_every_edge_graph_agrees_with_litert(backend):
    require(backend)
    for name in shared_names("cases/graphs/*.tflite"):
        assert_agrees_or_takes_nothing(shared(name), backend)


def test_a_split_int8_resnet_knows_a_batch_of_cats():
    require("one")
    picture = Image.open(shared("inputs/cat.bmp")).convert("RGB").resize((32, 32), Image.BILINEAR)
    labels = shared("models/cifar10_labels.txt").read_text().split()
    model = shared("models/resnet8_int8.tflite")
    with ie.load(model, "one", op_fallback="tflite", float_io=True) as session:
        for batch in (1, 3):
            (scores,) = session.run(np.stack([np.asarray(picture, np.float32)] * batch))
            assert [labels[best] for best in scores.argmax(1)] == ["cat"] * batch
            np.testing.assert_allclose(scores.max(1), 0.930, atol=0.04)


def test_a_split_lstm_reads_every_digit():
    require("one")
    with ie.load(shared("models/trained_lstm.tflite"), "one", op_fallback="tflite") as session:
        for digit in range(10):
            picture = Image.open(shared(f"inputs/digit_sample{digit}.png")).convert("L")
            session.reset()
            assert session.run(np.asarray(picture)[None] / 255)[0].argmax() == digit


def test_a_real_circle_is_split_with_tflite():
    require("one")
    model = shared("models/test_onnx.circle")
    with ie.load(model, "one") as whole, ie.load(model, "one", op_backends="CONV_2D:tflite") as cut:
        assert cut.route.shares == {"one": 7, "tflite": 2}
        inputs = seeded_inputs(whole.inputs)
        np.testing.assert_allclose(cut.run(*inputs)[0], whole.run(*inputs)[0], atol=1e-4)


def test_locate_names_the_operator_that_onert_lacks():
    require("one")
    loader = Loader()
    found = locate(loader, Request("one", source=loader.read(shared("models/resnet8_int8.tflite"))))
    assert (found.operator, found.type) == (14, "FULLY_CONNECTED")
