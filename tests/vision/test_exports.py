"""Stand-ins for public reports give what their makers' own code gives, or ask and then do."""

import json
import re

import numpy as np
import pytest
import yaml
from PIL import Image

import inference_engine as ie
from inference_engine.vision import Predictor
from tests.support import cli, require, shared

LABELS = {"labels": "labels.txt"}
CORNERS = ["x1", "y1", "x2", "y2"]


class Case:
    def __init__(self, name):
        require("onnxruntime")
        self.folder = shared(f"cases/exports/{name}")
        self.model, self.picture = next(self.folder.glob("model.*")), self.folder / "picture.png"
        self.session = ie.load(self.model)

    @property
    def expected(self):
        return json.loads((self.folder / "expected.json").read_text())

    def predictor(self, **settings):
        if "labels" in settings:
            settings["labels"] = self.folder / settings["labels"]
        return Predictor(self.session, **settings)

    def found(self, **settings):
        return self.predictor(**settings)(self.picture)

    def check(self, found, pixels=0.01):
        expected = self.expected
        assert found.class_ids.tolist() == expected["class_ids"]
        assert found.scores == pytest.approx(expected["scores"], abs=0.002)
        assert found.boxes == pytest.approx(np.array(expected["boxes"]), abs=pixels)


def offers(error):
    """The settings of each layout that an error lists."""
    typed = [yaml.safe_load(re.search("`(.*)`$", line)[1]) for line in error.details]
    return [each.get("decode", each) for each in typed]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("background-label", {"std": 255, "box_order": "xyxy", **LABELS}),
        ("count-first-xyxy", {"box_order": "xyxy"}),
        ("detr-logits", {"std": 255, "box_order": "cxcywh", "activation": "sigmoid"}),
        ("detr-second-input", {"std": 255}),
        ("dets-and-labels", {"std": 255, "columns": [*CORNERS, "score"]}),
        ("objectness-on-v8-grid", {"std": 255, "kind": "yolov5"}),
        ("ultralytics-rtdetr", {}),
        ("ultralytics-rtdetr", {"kind": "yolov10", "box_order": "cxcywh", "fit": "stretch"}),
        ("ultralytics-square-head", {}),
        ("yolox-80-classes", {"kind": "yolox", **LABELS}),
        ("yolox-own-classes", {"kind": "yolox", "std": 1, "color": "bgr"}),
    ],
)
def test_boxes_are_the_makers(name, settings):
    case = Case(name)
    case.check(case.found(**settings))


@pytest.mark.parametrize(
    ("name", "settings", "makers"),
    [
        ("count-first-xyxy", {}, "YOLO-NAS"),
        ("dets-and-labels", {"std": 255, "task": "detect"}, "MMDeploy"),
        ("flat-seven-nas", {}, "YOLO-NAS"),
        ("flat-seven-v7", {"std": 255}, "YOLOv7"),
        ("objectness-on-v8-grid", {"std": 255}, "YOLOv6"),
        ("objectness-on-v8-grid", {"std": 255, **LABELS}, "YOLOv6"),
        ("yolox-80-classes", {"std": 1, "color": "bgr", **LABELS}, "YOLOX"),
        ("yolox-own-classes", {"std": 1, "color": "bgr"}, "YOLOX"),
        ("yolox-own-classes", {"std": 1, "color": "bgr", **LABELS}, "YOLOX"),
    ],
)
def test_a_shared_shape_is_asked_about_and_the_other_answers_are_refused(name, settings, makers):
    case = Case(name)
    with pytest.raises(ie.ModelError, match="does not settle") as asked:
        case.predictor(**settings)
    (right,) = [i for i, line in enumerate(asked.value.details) if makers in line]
    for index, offer in enumerate(offers(asked.value)):
        if index == right:
            case.check(case.found(**settings, **offer))
        else:
            with pytest.raises((ie.ModelError, ie.InferenceError)):
                case.found(**settings, **offer)


@pytest.mark.parametrize("name", ["dets-and-labels", "flat-seven-nas", "count-first-xyxy"])
@pytest.mark.parametrize("kind", ["yolov5", "yolov8", "yolox", "ssd", "fomo", "anchors"])
def test_a_kind_that_does_not_fit_is_refused_with_those_that_do(name, kind):
    with pytest.raises(ie.ModelError, match=f"{kind} needs .* They would fit"):
        Case(name).predictor(kind=kind, std=1)


def test_logits_are_refused_until_their_activation_is_named():
    case, settings = Case("detr-logits"), {"std": 255, "box_order": "cxcywh"}
    with pytest.raises(ie.ModelError, match="activation: sigmoid"):
        case.predictor(**settings)
    with pytest.raises(ie.ModelError, match="stands for no object"):
        case.predictor(**settings, activation="softmax")


def test_an_unnamed_background_is_asked_for():
    with pytest.raises(ie.ModelError, match="stands for no object"):
        Case("background-label").predictor(std=255, box_order="xyxy")


def test_anchors_in_metadata():
    case = Case("anchors-in-metadata")
    found = case.found()
    assert list(found.labels) == case.expected["labels"]
    assert found.scores == pytest.approx(case.expected["scores"], abs=0.005)
    assert found.boxes == pytest.approx(np.array(case.expected["boxes"]), abs=2)  # Its are cut off.
    with pytest.raises(ie.ModelError, match="kind: anchors"):
        case.predictor(kind="boxes")


def test_fomo_is_not_taken_for_a_mask():
    case = Case("fomo-grid")
    with pytest.raises(ie.ModelError, match="kind: fomo"):
        case.predictor(**LABELS)
    found = case.found(task="detect", **LABELS)
    assert sorted(found.boxes.reshape(-1, 2, 2).mean(1).tolist()) == case.expected["centres"]
    assert (found.class_ids.tolist(), found.labels) == ([1, 1], ("screw", "screw"))


@pytest.mark.parametrize("color", ["i420", "yuyv"])
def test_camera_formats(color):
    case = Case(f"camera-{color}")
    found = case.predictor(std=255)(np.load(case.folder / "frame.npy"), color=color)
    assert found.scores[found.class_ids.argsort()] == pytest.approx(
        case.expected["scores"], abs=2e-3
    )


def test_independent_logits():
    case = Case("multi-label-logits")
    found = case.found(std=255, threshold=0.5, activation="sigmoid", **LABELS)
    scores = dict(zip(found.labels, found.scores.tolist(), strict=True))
    assert scores == pytest.approx(case.expected["scores"], abs=0.001)


@pytest.mark.parametrize("picture", ["first", "second"])
def test_one_sigmoid_with_two_labels(picture):
    case = Case("one-sigmoid-two-labels")
    path, expected = case.folder / f"{picture}.png", case.expected[picture]
    expected["score"] = pytest.approx(expected["score"], abs=0.001)
    found = case.predictor(std=255, task="classify", **LABELS)(path)
    assert {"label": found.labels[0], "score": found.scores[0]} == expected
    flags = "--std", 255, "--json", "--labels", case.folder / "labels.txt"
    best = json.loads(cli("run", case.model, path, *flags).stdout)["top"][0]
    assert {"label": best["label"], "score": best["score"]} == expected


def test_onnx_image_metadata_gives_the_colour_and_the_range():
    case = Case("onnx-bgr-metadata")
    for settings in ({}, {"std": 1}):
        found = case.found(**LABELS, **settings)
        assert (found.labels[0], found.scores[0]) == ("red", pytest.approx(0.981, abs=0.001))
    assert case.found(**LABELS, std=1, color="rgb").labels[0] == "blue"


def test_score_calibration():
    case = Case("score-calibration")
    assert list(case.found().labels) == case.expected["labels"]
    assert case.found().scores == pytest.approx(case.expected["scores"], abs=0.001)
    assert case.found(activation="none").labels[0] == "apple"


def test_ultralytics_classifier_is_antialiased():
    found = Case("ultralytics-classify-resample").found()
    assert (found.labels[0], found.scores[0]) == ("plain", pytest.approx(0.996, abs=0.002))


def test_depth_is_refused_by_name_and_can_be_had_raw():
    case = Case("ultralytics-depth")
    with pytest.raises(ie.ModelError, match=r"task is depth.*kind: raw"):
        case.predictor()
    found = case.found(kind="raw")
    _, y, _, height = found.origin.placement.target
    metres = found.outputs[0][0, 0, y : y + height]
    assert [metres.min(), metres.max()] == pytest.approx([*case.expected.values()], abs=0.05)
    assert found.origin.to_source([(0, y), (96, y + height)]).tolist() == [[0, 0], [400, 240]]


def test_ultralytics_pose():
    case = Case("ultralytics-pose")
    assert case.found().points == pytest.approx(np.array(case.expected["points"]), abs=0.01)


def test_ultralytics_semantic():
    case = Case("ultralytics-semantic")
    assert (case.found().mask == np.asarray(Image.open(case.folder / "expected.png"))).mean() > 0.99
