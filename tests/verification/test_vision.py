"""The faults of vision models' ports, against what rounding does. `-s` shows the counts."""

import collections
import json

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.tensors import TensorSpec
from inference_engine.verification.reference import Reference
from inference_engine.verification.tolerance import QUANTIZED
from tests.doubles.miswired_plugin import FAULTS
from tests.support import cli, eventually, require, shared
from tests.verification.helpers import disagreement

pytestmark = pytest.mark.usefixtures("miswired", "one_exam_for_each_model")

SSD, MOBILENET = "vision/coco_ssd_metadata.tflite", "models/mobilenet_v1_0.25_128_quant.tflite"
CLASSIFIERS = [
    MOBILENET, "models/resnet8_int8.tflite", "models/resnet8_float.tflite",
    "vision/mobilenet_float_metadata.tflite", "models/mnist.onnx", "models/person_detect.tflite",
]  # fmt: skip
DETECTORS = [SSD, "models/ssd_traffic_postprocess.tflite", "vision/yolox_nano.onnx"]
#: Generated pictures hold no person and no bird.
OTHERS = {
    "vision/movenet_lightning.tflite": "vision/squat.bmp",
    "vision/deeplab_quant.tflite": "vision/bird_segmentation.bmp",
    "models/deeplabv3_257_mv_gpu.tflite": None,
}


@pytest.fixture
def one_exam_for_each_model(monkeypatch):
    """The reference's answers and noise take most of the time, and are alike for every fault."""
    exams, exam = {}, Reference.exam

    def remembered(reference, model, samples, tolerance, tensors):
        key = model.digest, samples.path, tolerance
        if key not in exams:
            exams[key] = exam(reference, model, samples, tolerance, tensors)
        return exams[key]

    monkeypatch.setattr(Reference, "exam", remembered)


def outcome(model, backend="miswired", **options):
    try:
        with ie.load(shared(model), backend, **options) as session:
            assert session.route.verified != ("not compared" in session.route.reasons[-1])
            return "verified" if session.route.verified else "not compared"
    except ie.ModelError as error:
        assert "disagrees with" in str(error)
        return "refused"


@pytest.mark.slow
@pytest.mark.parametrize("model", [*CLASSIFIERS, *DETECTORS, *OTHERS])
def test_each_fault_is_refused_and_other_kernels_are_not(model):
    faults = [f for f in FAULTS if model not in CLASSIFIERS or f not in ("swapped", "scaled")]
    if model.endswith(("mnist.onnx", "person_detect.tflite")):
        faults.remove("channels")  # They take grey.
    outcomes = {fault: outcome(model, fault=fault) for fault in faults}
    print(model, dict(collections.Counter(outcomes.values())))
    sample = OTHERS.get(model) and shared(OTHERS[model])
    for fault in (fault for fault in faults if outcomes[fault] != "refused"):
        assert sample and outcomes[fault] == "not compared", fault
        assert outcome(model, fault=fault, samples=sample) == "refused", fault
    # LiteRT gives the traffic detector's state as zeros, whatever the input.
    sound = "not compared" if "traffic" in model else "verified"
    if "person" not in model:  # LiteRT by hand refuses that file.
        assert outcome(model, kernels="other", samples=sample) == sound


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "model"),
    [
        *(("one", model) for model in (MOBILENET, CLASSIFIERS[3], CLASSIFIERS[5])),
        *(("armnn", model) for model in (MOBILENET, CLASSIFIERS[1], CLASSIFIERS[5])),
        *(("opencv", model) for model in (CLASSIFIERS[2], CLASSIFIERS[4], DETECTORS[2])),
    ],
)
def test_the_real_runtimes_are_verified(backend, model):
    require(backend)
    assert outcome(model, backend) == "verified"


@pytest.mark.slow
@pytest.mark.parametrize("model", CLASSIFIERS[2:4])
def test_16_bit_floats_pass_and_no_fault_hides_in_their_tolerance(model):
    require("openvino")
    assert outcome(model, "openvino", allow_fp16=True) == "verified"
    for fault in ("channels", "mirrored", "shifted", "zeros"):
        assert outcome(model, fault=fault, allow_fp16=True) == "refused", fault


@pytest.mark.parametrize(("model", "fault"), [(SSD, "swapped"), (MOBILENET, "channels")])
def test_a_wrong_detector_or_classifier_is_refused(model, fault):
    assert outcome(model, fault=fault, verify="strict") == "refused"


@pytest.mark.slow
def test_a_detector_may_give_its_rows_in_any_order():
    assert outcome(SSD, fault="reordered", kernels="other") == "verified"


@pytest.mark.slow
def test_a_slip_that_barely_moves_the_keypoints_is_not_called_verified():
    options = {"fault": "channels", "kernels": "other", "samples": shared("vision/squat.bmp")}
    assert outcome("vision/movenet_lightning.tflite", **options) != "verified"


@pytest.mark.slow
def test_every_tool_and_the_spot_checks_see_a_wrong_detector():
    model, flags = shared(SSD), ("-b", "miswired", "-s", "fault=swapped", "--json")
    picture = shared("vision/cats_and_dogs.jpg")
    for inputs in ([], [picture]):
        (row,) = json.loads(cli("compare", model, *inputs, *flags).stdout)["routes"]
        assert row["status"] == "disagrees" and "the detections in" in row["detail"]
    assert json.loads(cli("doctor", model, *flags).stdout)["checks"][0]["status"] == "wrong"
    assert json.loads(cli("tune", model, *flags).stdout)["winner"] is None
    for fault, found in (("swapped", 1), (None, 0)):
        options = {"fault": fault, "kernels": "other", "verify": "no", "spot_check": 1}
        with ie.load(model, "miswired", **options) as session:
            session.run(session.preprocess(picture))
            eventually(lambda: session.stats.spot_checks, seconds=120)
            assert session.stats.disagreements == found


ROWS = np.float32([[10, 20, 50.5, 90, 0.9, 3], [60.5, 5, 99, 40, 0.6, 17], [1, 70, 30, 95, 0.4, 3]])


@pytest.mark.parametrize(
    ("given", "agrees"),
    [
        (ROWS[::-1], True),
        (ROWS + np.float32([0.2, 0, 0.2, 0, 0.004, 0]), True),
        (np.vstack([ROWS, np.zeros((2, 6), "f")]), True),
        (ROWS[:, [1, 0, 3, 2, 4, 5]], False),
        (ROWS + np.float32([0, 0, 0, 0, 0, 1]), False),
        (ROWS[1:], False),
        (ROWS[:0], False),
        (np.vstack([ROWS, np.float32([5, 5, 9, 9, 0.8, 1])]), False),
        (ROWS * np.float32("nan"), False),
        (ROWS[:, :5], False),
    ],
    ids=[
        "reordered", "rounded", "padded", "x for y", "next class", "one lost", "all lost",
        "one invented", "NaN", "a column lost",
    ],
)  # fmt: skip
def test_flat_rows_are_matched_whatever_their_order_and_number(given, agrees):
    specs, picture = [TensorSpec("rows", (1, -1, 6), "float32")], np.zeros((1, 8, 8, 3))
    fault = disagreement(specs, [ROWS[None]], [given[None]], QUANTIZED, [picture])
    assert (fault is None) == agrees


def test_rows_that_no_score_sorts_keep_their_places():
    rows, specs = ROWS[None, [1, 0, 2]], [TensorSpec("rows", (1, 3, 6), "float32")]
    assert disagreement(specs, [rows], [rows[:, ::-1]], inputs=[np.zeros((1, 8, 8, 3))])
