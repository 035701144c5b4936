"""Public models give their published results through a Predictor."""

import cv2
import numpy as np
import pytest
from PIL import Image

import inference_engine as ie
from inference_engine import vision
from tests.support import require, shared
from tests.vision.models import giving, plain

#: As x, y, width and height.
PETS = np.array(
    [[54, 396, 393, 196], [602, 157, 394, 447], [260, 394, 180, 209], [389, 197, 278, 409]]
)


def predictor(model, backend="tflite", **options):
    return vision.Predictor(ie.load(shared(f"vision/{model}.tflite"), backend, **options))


def overlaps(boxes, published):
    others = np.hstack([published[:, :2], published[:, :2] + published[:, 2:]])
    sides = np.minimum(boxes[:, 2:], others[:, 2:]) - np.maximum(boxes[:, :2], others[:, :2])
    common = sides.clip(0).prod(1)
    return common / ((boxes[:, 2:] - boxes[:, :2]).prod(1) + published[:, 2:].prod(1) - common)


def test_metadata_normalises_and_names_a_burger():
    predict = predictor("mobilenet_float_metadata")
    found = predict(shared("vision/burger.jpg"))
    assert (found.labels[0], found.scores[0]) == ("cheeseburger", pytest.approx(0.988, abs=0.002))
    assert "(pixel - 127.5) / 127.5 (from the model's metadata)" in predict.description


@pytest.mark.parametrize("float_io", [False, True])
def test_a_quantised_classifier_needs_no_extra_step(float_io):
    session = ie.load(shared("models/mobilenet_v1_0.25_128_quant.tflite"), float_io=float_io)
    labels = shared("models/imagenet_labels.txt")
    found = vision.Predictor(session, labels=labels, resample="antialias")(
        shared("inputs/parrot.jpg")
    )
    assert (found.labels[0], found.scores[0]) == ("macaw", pytest.approx(0.762, abs=0.005))


@pytest.mark.parametrize("color", ["path", "bgr", "nv12"])
def test_the_ssd_finds_the_published_boxes(color):
    path, predict = shared("vision/cats_and_dogs.jpg"), predictor("coco_ssd_metadata")
    frame = cv2.imread(str(path))
    if color == "nv12":
        planar = cv2.cvtColor(frame, cv2.COLOR_BGR2YUV_I420)
        frame = np.vstack([planar[:600], planar[600:].reshape(2, -1).T.reshape(300, 1200)])
    found = predict(path) if color == "path" else predict(frame, color=color)
    assert found.labels[:4] == ("cat", "cat", "cat", "dog")
    assert found.scores[:4] == pytest.approx([0.64, 0.61, 0.56, 0.50], abs=0.03)
    assert overlaps(found.boxes[:4], PETS).min() >= 0.9


@pytest.mark.slow
def test_the_ssd_finds_the_same_objects_on_one_with_op_fallback():
    require("one")
    session = ie.load(shared("vision/coco_ssd_metadata.tflite"), "one", op_fallback="tflite")
    found = vision.Predictor(session)(shared("vision/cats_and_dogs.jpg"))
    assert session.route.runtime == "one"
    assert found.labels[:4] == ("cat", "cat", "cat", "dog")
    assert overlaps(found.boxes[:4], PETS).min() >= 0.9


def test_deeplab_gives_the_published_mask():
    found = predictor("deeplab_quant")(shared("vision/bird_segmentation.bmp"))
    published = np.asarray(Image.open(shared("vision/bird_segmentation_mask.bmp")))
    assert (found.mask == published).mean() >= 0.96
    assert len(str(found.to_dict())) < 500


def test_movenet_gives_the_published_keypoints_and_nobody_in_a_blank_picture():
    predict = predictor("movenet_lightning")
    found = predict(shared("vision/squat.bmp"))
    published = np.loadtxt(shared("vision/squat_keypoints.csv"), delimiter=",", skiprows=1)
    assert found.points[0] / (500, 610) == pytest.approx(published[:, 4:], abs=0.03)
    assert predict(plain(200)).points.shape == (0, 17, 2)


@pytest.mark.parametrize("pixels", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("kind", "columns", "class_ids", "scores", "first"),
    [
        ("yolov8", 84, [16, 16, 0], [0.94, 0.71, 0.67], [126, 34, 312, 301]),
        ("yolov5", 85, [0, 5, 0, 0], [0.89, 0.86, 0.81, 0.75], [55, 116, 112, 267]),
    ],
)
def test_recorded_yolo_heads(kind, columns, class_ids, scores, first, transposed, pixels):
    head = np.fromfile(shared(f"vision/{kind}_head.raw"), "<f4").reshape(-1, columns)
    head[:, :4] *= 320 if pixels else 1
    session = giving((head.T if transposed else head)[None], shape=(1, 320, 320, 3))
    found = vision.Predictor(session)(plain(0, 320, 320))
    assert found.class_ids.tolist() == class_ids
    assert found.scores == pytest.approx(scores, abs=0.006)
    assert found.boxes[0] == pytest.approx(first, abs=1)


def test_yolox_is_asked_about_and_then_gives_its_makers_boxes(tmp_path):
    require("onnxruntime")
    model, picture = shared("vision/yolox_nano.onnx"), shared("vision/cats_and_dogs.jpg")
    with ie.load(model) as session:
        for settings in ({}, {"kind": "yolov5", "std": 1}, {"kind": "yolov8", "std": 1}):
            with pytest.raises(ie.ModelError, match="kind: yolox"):
                vision.Predictor(session, **settings)
    (tmp_path / "d.yaml").write_text(f"model: {model}\ndecode: {{kind: yolox, threshold: 0.4}}")
    with ie.load(tmp_path / "d.yaml") as session:
        predict = vision.Predictor(session)
        assert np.array_equal(predict.prepare(picture)[0][0], session.preprocess(picture))
        found = predict(picture)
    assert found.class_ids.tolist() == [15, 15, 15, 77]
    assert found.scores == pytest.approx([0.77, 0.75, 0.72, 0.43], abs=0.006)
    known = [[82, 404, 420, 598], [880, 409, 1085, 598], [613, 155, 911, 594], [388, 218, 652, 600]]
    assert found.boxes == pytest.approx(np.array(known), abs=1)


def test_a_model_with_several_inputs_is_refused():
    with pytest.raises(ie.ModelError, match="only input is one picture"):
        vision.Predictor(ie.load(shared("models/ssd_traffic_postprocess.tflite")))


def test_a_stateful_model_says_that_it_needs_a_reset_between_pictures():
    with ie.load(shared("models/trained_lstm.tflite")) as session:
        predict = vision.Predictor(session, std=255)
        assert "until session.reset()" in predict.description
        for digit in range(10):
            session.reset()
            assert predict(shared(f"inputs/digit_sample{digit}.png")).class_ids[0] == digit
