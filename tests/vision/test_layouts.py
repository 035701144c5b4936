"""Each layout of boxes, and what files and labels say of them, on outputs that tests dictate."""

import math
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import inference_engine as ie
from inference_engine.testing import GraphBuilder
from inference_engine.vision import Predictor
from tests.models import handmade
from tests.support import ROOT
from tests.vision.models import exported, giving, mean_color, plain
from tests.vision.test_decoders import CELLS, FINISHED, SSD, head, turned, zeros

SQUARE = plain(0, 64, 64)
ULTRALYTICS = {"author": "Ultralytics", "task": "detect", "names": "{0: 'a', 1: 'b', 2: 'c'}"}
VALUES = {
    "batch": 0, "_": 77, "x1": 8, "y1": 16, "x2": 24, "y2": 48, "x": 8, "y": 16, "cx": 16, "cy": 32,
    "w": 16, "h": 32, "score": 0.5, "class": 2, "objectness": 1, "scores": [0, 0.25, 0.5],
}  # fmt: skip


def brief(found):
    return found.class_ids.tolist(), found.scores.tolist(), found.boxes.tolist()


def finished(predict, *outputs):
    return predict.finish(list(map(np.float32, outputs)), predict.prepare(SQUARE)[1])


@given(
    st.sampled_from(["x1 y1 x2 y2", "x y w h", "cx cy w h"]),
    st.sampled_from(["score class", "scores", "objectness scores", "batch _ _ class score"]),
    st.booleans(),
    st.randoms(),
)
def test_rows_are_read_by_their_columns_in_any_order(box, rest, is_turned, chance):
    columns = chance.sample(names := f"{box} {rest}".split(), len(names))
    table = np.pad(np.float32([np.hstack([VALUES[name] for name in columns])]), [(0, 19), (0, 0)])
    session = giving(table.T[None] if is_turned else table)
    found = Predictor(session, columns=columns, labels=list("abc") if is_turned else None)(SQUARE)
    assert brief(found) == ([2], [0.5], [[8, 16, 24, 48]])


def test_fewer_rows_than_classes_need_labels_to_show_the_axis():
    table = np.zeros((1, 10, 24), np.float32)
    table[0, 0, [0, 1, 2, 3, 11]] = 8, 16, 24, 48, 0.5
    session, columns = giving(table), "x1 y1 x2 y2 scores"
    with pytest.raises(ie.ModelError, match="either axis"):
        Predictor(session, columns=columns)
    found = Predictor(session, columns=columns, labels=[f"c{n}" for n in range(20)])(SQUARE)
    assert brief(found) == ([7], [0.5], [[8, 16, 24, 48]])


@pytest.mark.parametrize("columns", ["x1 y1 x2 y2 score", "x1 y1 x2 y2 score class"])
def test_rows_past_a_count_are_left_out(columns):
    table = np.float32([[[8, 16, 24, 48, 0.5, 0], [0, 0, 9, 9, 1, 0]]])[..., : len(columns.split())]
    found = Predictor(giving(table, np.int32([1])), columns=columns)(SQUARE)
    assert brief(found) == ([0], [0.5], [[8, 16, 24, 48]])


@pytest.mark.parametrize("labels", [None, ["face"]])
def test_five_columns_may_be_corners_or_centres(labels):
    with pytest.raises(ie.ModelError, match=r"(?s)yolov8.*\[x1, y1, x2, y2, score\]"):
        Predictor(giving(np.zeros((1, 30, 5), np.float32)), task="detect", labels=labels)


@pytest.mark.parametrize(
    "names", [("scores", "locations"), ("box_scores", "boxes"), ("cls", "reg")]
)
def test_the_scores_of_four_classes_are_not_the_boxes(names):
    session = giving([[[0, 0, 0.5, 0]] * 2], [[[8, 16, 24, 48]] * 2], names=names)
    found = Predictor(session, kind="boxes", box_order="xyxy")(SQUARE)
    assert brief(found) == ([2], [0.5], [[8, 16, 24, 48]])


def test_a_descriptor_gives_columns_and_classes(tmp_path):
    graph = GraphBuilder()
    graph.input("picture", [1, 64, 64, 3], "uint8")
    table = np.float32([[0, 0, 9, 9, 0]] * 4)
    graph.save(tmp_path / "m.tflite", [graph.constant(table), graph.constant(np.int32(range(4)))])
    (tmp_path / "m.yaml").write_text(
        "model: m.tflite\nlabels: [a, traffic light, c, d]\ndecode:\n"
        "  Columns: x1, y1, X2, Y2, score\n  activation: Sigmoid\n  classes: [Traffic Light, 3]"
    )
    found = Predictor(ie.load(tmp_path / "m.yaml"))(SQUARE)
    assert (found.labels, found.scores.tolist()) == (("traffic light", "d"), [0.5, 0.5])


@pytest.mark.parametrize(
    "columns",
    ["x1 y1 x2 score", "x1 y1 w h score", "x y w h", "x y w h score scores", "x y w h conf"],
)
def test_columns_that_make_no_box_and_score_are_refused(columns):
    with pytest.raises(ie.InputError, match="Name once each"):
        Predictor(giving(zeros(9, 5)), columns=columns)


def test_a_negative_picture_number_ends_a_list_and_no_rows_are_no_boxes():
    rows = [[0, 1, 0.5, 0, 0, 0.5, 0.5], [-1, 0, 0, 0, 0, 0, 0], [7, 0.5, 9, 0, 0, 1, 1]]
    predict = Predictor(giving([[rows]]), columns="batch class score x1 y1 x2 y2")
    assert brief(predict(SQUARE)) == ([1], [0.5], [[0, 0, 32, 32]])
    assert finished(predict, zeros(0, 7)).boxes.shape == (0, 4)


def test_the_first_boxes_that_leave_no_doubt_settle_the_units_for_good():
    def boxes(*frames):
        predict = Predictor(giving(zeros(2, 5)), columns="x1 y1 x2 y2 score")
        noise = [0, 0, 500, 500, 0.01]
        return [finished(predict, [[*box, 1], noise]).boxes[0].tolist() for box in frames]

    assert boxes([0, 0, 30, 30], [0, 0, 1, 1]) == [[0, 0, 30, 30], [0, 0, 1, 1]]
    assert boxes([0, 0, 0.5, 1], [0, 0, 0.5, 9]) == [[0, 0, 32, 64]] * 2
    assert boxes([1, 1, 3, 3], [0, 0, 0.5, 1]) == [[1, 1, 3, 3], [0, 0, 32, 64]]


def test_reversed_boxes_are_an_error_until_the_layout_has_given_a_sound_one():
    predict = Predictor(giving(zeros(2, 5)), columns="x1 y1 x2 y2 score")
    with pytest.raises(ie.InferenceError, match="end before they begin"):
        finished(predict, [[30, 30, 9, 9, 1]])
    assert [len(finished(predict, [[*box, 1]])) for box in ([0, 0, 9, 9], [30, 30, 9, 9])] == [1, 0]


def test_yolox_has_offsets_from_each_cell_and_letterboxes_bgr_to_the_top_left():
    table = zeros(1, CELLS, 7)
    table[0, 64 + 4 + 2] = 0.5, -0.25, math.log(2), 0, 0.5, 0.25, 1  # Row 1, column 2, stride 16.
    predict = Predictor(giving(table, dtype="float32"), kind="yolox")
    picture = plain((10, 20, 30), 128, 64)
    (tensor,), _ = predict.prepare(picture)
    assert tensor[0, [0, 31, 32], 0].tolist() == [[30, 20, 10], [30, 20, 10], [114] * 3]
    assert brief(predict(picture))[:2] == ([1], [0.5])
    assert predict(picture).boxes[0] == pytest.approx([48, 8, 112, 40])


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("unit", [1, 64])
@pytest.mark.parametrize("is_finished", [False, True])
def test_yolo_pose(size, unit, is_finished):
    points = np.float32([[8 / unit, 24 / unit, 0.75], [40 / unit, 32 / unit, 0.25]])[:, :size]
    table = zeros(1, CELLS, 5 + is_finished + points.size)
    for row, score in ((3, 0.5), (9, 0.375))[: 2 - is_finished]:
        table[0, row, :5] = *np.divide([16, 16, 32, 32], unit), score
        table[0, row, -points.size :] = points.ravel()
    said = {"task": "pose", "names": "{0: 'a'}", "kpt_shape": f"[2, {size}]"}
    said["end2end"] = str(is_finished)
    predict = Predictor(
        exported({"y": table if is_finished else turned(table)}, **ULTRALYTICS | said)
    )
    found = predict(plain(0, 128, 64))
    assert found.points.tolist() == [[[16, 16], [80, 32]]]
    assert found.scores.tolist() == [[0.75, 0.25] if size == 3 else [0.5, 0.5]]
    nobody = np.zeros_like(table if is_finished else turned(table))
    assert finished(predict, nobody).points.shape == (0, 2, 2)


def test_a_pose_head_without_metadata_is_asked_about():
    session = giving(zeros(1, 56, CELLS))
    with pytest.raises(ie.ModelError, match=r"(?s)kind: yolov8.*task: pose"):
        Predictor(session)
    assert Predictor(session, task="pose")(SQUARE).points.shape == (0, 17, 2)


def test_ultralytics_suppresses_at_its_own_overlap_and_stops_at_300():
    table = turned(
        head(CELLS, (20, 20, 20, 20, 0, 0.9), (25, 20, 20, 20, 0, 0.8))
    )  # They share 0.6.
    session = exported({"y": table}, **ULTRALYTICS)
    assert [len(Predictor(session, **s)(SQUARE)) for s in ({}, {"overlap": 0.45})] == [2, 1]
    many = [(4 + 6 * (n % 20), 4 + 6 * (n // 20), 4, 4, 0, 0.5) for n in range(336)]
    session = exported({"y": turned(head(336, *many))}, (1, 3, 128, 128), **ULTRALYTICS)
    assert len(Predictor(session)(SQUARE)) == 300


def test_a_reversed_box_suppresses_no_other():
    table = turned(head(CELLS, (20, 20, -30, 30, 0, 0.9), (40, 40, 8, 8, 0, 0.5)))
    assert Predictor(exported({"y": table}, **ULTRALYTICS))(SQUARE).scores.tolist() == [0.5]


@pytest.mark.parametrize("task", ["depth", "obb", "anomaly"])
def test_a_task_that_no_decoder_reads_is_refused_by_name(task):
    with pytest.raises(ie.ModelError, match=f"task is {task}"):
        Predictor(exported({"y": [[0, 1]]}, task=task), std=1)


@pytest.mark.parametrize(
    ("name", "value"), [("orig_target_sizes", [[64, 32]]), ("im_shape", [[32, 64]])]
)
def test_a_second_input_gets_the_size(name, value):
    outputs = {"labels": np.int64([[1, 1]]), "boxes": [[[0, 8, 32, 16]] * 2], "scores": [[1, 0.5]]}
    session = exported(outputs, (1, 3, 32, 64), [(name, "int64", ["n", 2])])
    predict = Predictor(session, std=255)
    assert predict.prepare(SQUARE)[0][0].tolist() == value
    assert predict(SQUARE).boxes.tolist() == [[0, 16, 32, 32]] * 2


@pytest.mark.parametrize(("name", "words"), [("sizes", "width or the height"), ("k", "only input")])
def test_any_other_input_is_given_by_name(name, words):
    session = exported({"y": [[0, 1]]}, (1, 3, 32, 64), [(name, "int64", [1, 2])])
    with pytest.raises(ie.ModelError, match=words):
        Predictor(session, std=1)
    assert Predictor(session, std=1, inputs={name: [[1, 2]]})(SQUARE).class_ids[0] == 1


def test_detr_has_a_last_class_that_is_no_object():
    logits = np.log([[[0.1, 0.8, 0.1], [0.1, 0.1, 0.8]]])
    outputs = {"logits": logits, "pred_boxes": [[[0.5, 0.5, 0.5, 0.25]] * 2]}
    session = exported(outputs, inputs=[("pixel_mask", "int64", [1, "h", "w"])])
    decode = {"box_order": "cxcywh", "activation": "softmax", "background": 2}
    predict = Predictor(session, std=1, labels=["a", "b"], decode=decode)
    assert np.array_equal(predict.prepare(SQUARE)[0][0], np.ones((1, 64, 64)))
    found = predict(SQUARE)
    assert (found.labels, found.scores[0]) == (("b",), pytest.approx(0.8))
    assert found.boxes.tolist() == [[16, 24, 48, 40]]


def test_four_outputs_are_an_ssds_only_as_tensorflow_gives_them():
    outputs = [np.int32([[1]]), [[[8, 16, 24, 48]]], [[0.5]], np.int32([[2]])]
    with pytest.raises(ie.ModelError, match="box_order: xyxy"):
        Predictor(giving(*outputs))
    found = Predictor(giving(*outputs), box_order="xyxy")(SQUARE)
    assert brief(found) == ([2], [0.5], [[8, 16, 24, 48]])
    with pytest.raises(ie.InferenceError, match="not TensorFlow's SSD"):
        Predictor(giving([[[8, 16, 24, 48]]], [[2]], [[0.5]], [1]))(SQUARE)


@pytest.mark.parametrize("labels", [["background", "a", "b"], ["a", "b"]])
def test_fomo_joins_touching_cells(labels):
    grid = np.tile(np.float32([1, 0, 0]), (1, 8, 8, 1))
    grid[0, 1, 1], grid[0, 2, 2], grid[0, 1, 2] = (0.25, 0.75, 0), (0, 1, 0), (0.5, 0, 0.5)
    found = Predictor(giving(grid), task="detect", labels=labels)(SQUARE)
    assert (found.labels, found.scores.tolist()) == (("a", "b"), [1, 0.5])
    assert found.boxes.tolist() == [[8, 8, 24, 24], [16, 8, 24, 16]]


APART = (16, 16, 8, 8, 0, 0.75), (32, 32, 8, 8, 1, 0.5)
#: Each gives class 0 and then class 1.
KINDS = {
    "yolov8": ([turned(head(CELLS, *APART))], {}),
    "yolov5": ([head(3 * CELLS, *APART, objectness=True)], {}),
    "yolov10": ([[[[0, 0, 9, 9, 0.75, 0], [0, 0, 9, 9, 0.5, 1]]]], {"kind": "yolov10"}),
    "boxes": ([[[[0, 0, 9, 9]] * 2], [[[0.75, 0, 0], [0, 0.5, 0]]]], {"box_order": "xyxy"}),
}


@pytest.mark.parametrize("first", ["background", "__Background__", "???", "BACKGROUND"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_first_label_of_background_is_never_a_box(kind, first):
    outputs, settings = KINDS[kind]
    assert Predictor(giving(*outputs), labels=[first, "a", "b"], **settings)(SQUARE).labels == (
        "a",
    )
    if kind != "yolov10":  # The count shows that the model has no such class.
        found = Predictor(giving(*outputs), labels=[first, "a", "b", "c"], **settings)(SQUARE)
        assert found.labels == ("a", "b")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("classes", ["b", 1, ["c", np.int64(1)]])
def test_classes_are_filtered_before_the_best_are_taken(kind, classes):
    outputs, settings = KINDS[kind]
    predict = Predictor(giving(*outputs), labels=[*"abc"], classes=classes, top=1, **settings)
    assert predict(SQUARE).labels == ("b",)


def test_classes_filter_scores_and_masks_and_must_exist():
    scores = giving([[0.5, 0.25, 0.125]])
    assert Predictor(scores, classes=[2, 1], top=1)(SQUARE).class_ids.tolist() == [1]
    mask = giving(np.int32(np.indices((64, 64))[1:] // 16))
    assert Predictor(mask, classes=2)(SQUARE).mask[0, ::16].tolist() == [0, 0, 2, 0]
    for classes, words in ((3, "last class is 2"), ("ct", "Did you mean cat"), ([], "empty")):
        with pytest.raises(ie.InputError, match=words):
            Predictor(scores, labels=["cat", "dog", "owl"], classes=classes)


def test_labels_from_1_need_a_known_first_class_and_too_few_are_an_error():
    session, labels = giving(FINISHED), {1: "a", 2: "b"}
    with pytest.raises(ie.ModelError, match="numbered from 1"):
        Predictor(session, kind="yolov10", labels=labels)
    assert Predictor(session, kind="yolov10", labels=labels, background=0)(SQUARE).labels[0] == "a"
    with pytest.raises(ie.ModelError, match="gives class 1, but its labels end at class 0"):
        Predictor(session, kind="yolov10", labels=["a"])(SQUARE)


@pytest.mark.parametrize(
    ("value", "settings", "labels"),
    [(0.25, {}, ("a", "b")), (math.log(3), {"kind": "logits"}, ("b", "a"))],
)
def test_one_score_with_two_labels_is_the_chance_of_the_second(value, settings, labels):
    found = Predictor(giving([[value]]), labels=["a", "b"], **settings)(SQUARE)
    assert (found.labels, found.scores.tolist()) == (labels, pytest.approx([0.75, 0.25]))


def test_one_channel_stays_logits_once_it_has_shown_that():
    predict = Predictor(giving(zeros(1, 64, 64)), task="segment")
    masks = [finished(predict, zeros(1, 64, 64) + each).mask.max() for each in (0.2, -3.5, 0.2)]
    assert masks == [0, 0, 1]


def described(outputs, tensors, files, custom=()):
    """A session that gives these outputs, with this TFLite Metadata."""
    graph = GraphBuilder()
    graph.input("picture", [1, 64, 64, 3], "uint8")
    data = handmade.flatbuffer({3: [{3: tensors, 9: list(custom)}]}, b"M001")
    constants = [graph.constant(np.float32(each)) for each in outputs]
    return ie.load(handmade.with_metadata(graph, constants, data, files), "tflite")


CALIBRATED = {0: "score", 4: [{0: 2, 1: {0: 1, 1: 0.125}}], 6: [{0: "curves.csv", 2: 4}]}


def test_calibration_is_each_classs_own_sigmoid():
    # With a logarithm, a slope of 1 and no offset, a score s becomes scale * s / (1 + s).
    files = {"curves.csv": "0.5,1,0\n1,1,0,0.5\n1,1,0,0.5\n\n"}
    found = Predictor(described([[[1, 0.6, 0.4, 0.9]]], [CALIBRATED], files))(SQUARE)
    assert found.class_ids.tolist() == [1, 0, 2, 3]
    assert found.scores == pytest.approx([0.375, 0.25, 0.125, 0.125])
    ssd = described(SSD.values(), [{}, {}, CALIBRATED, {}], files)
    found = Predictor(ssd, threshold=0.3)(SQUARE)
    assert (found.class_ids.tolist(), found.scores[0]) == ([1], pytest.approx(0.375))


@pytest.mark.parametrize("text", [None, "1,1", "a,b,c", "1,1,0\n" * 3, "-1,1,0"])
def test_a_damaged_calibration_is_not_ignored(text):
    session = described([[[0.5, 0.25]]], [CALIBRATED], {"curves.csv": text} if text else {})
    with pytest.raises(ie.ModelError, match="calibration"):
        Predictor(session)


def test_the_files_threshold_and_english_names_are_used():
    files = [{0: "ids", 2: 2}, {0: "fr", 2: 2, 3: "fr"}, {0: "en", 2: 2, 3: "en"}]
    texts = {"ids": "/m/1\n/m/2", "fr": "chat\nchien", "en": "cat\ndog"}
    session = described([[[0.25, 0.75]]], [{4: [{0: 3, 1: {0: 0.5}}], 6: files}], texts)
    assert Predictor(session)(SQUARE).labels == ("dog",)
    assert Predictor(session, threshold=0)(SQUARE).labels == ("dog", "cat")


def test_anchors_come_from_the_metadata():
    def session(count):
        anchors = [{0: 0.5, 1: 0.25, 2: 0.25, 3: 0.125}] * count
        decoding = {6: 10.0, 7: 4.0, 8: 5.0, 9: 2.0, 10: 1, 11: 1}
        options = handmade.flatbuffer({1: {0: {0: anchors}}, 2: decoding}, b"V001")
        custom = {0: "DETECTOR_METADATA", 1: np.frombuffer(options, np.uint8)}
        offsets = [[[4, 5, 0, 5 * math.log(2)]] * 2]
        return described([offsets, [[[-9, 0], [-0.5, -9]]]], [], {}, [custom])

    found = Predictor(session(2))(SQUARE)
    assert brief(found)[:2] == ([1], [0.5])  # It suppresses the other class's box too.
    assert found.boxes[0] == pytest.approx([24, 20, 56, 28])
    with pytest.raises(ie.ModelError, match=r"anchors .* do not fit"):
        Predictor(session(3))


@pytest.mark.parametrize(
    ("pixels", "range", "values"),
    [
        ("Bgr8", "NominalRange_0_255", [0, 51, 255]),
        ("rgb8", "normalized_0_1", [1, 0.2, 0]),
        ("Rgb8", "Normalized_1_1", [1, -0.6, -1]),
        ("Rgb8", "NominalRange_16_235", [235, 59.8, 16]),
    ],
)
def test_onnx_image_metadata(pixels, range, values):
    said = {"Image.BitmapPixelFormat": pixels, "Image.NominalPixelRange": range}
    session, picture = exported({"y": [[0, 1]]}, **said), plain((255, 51, 0))
    assert session.preprocess(picture)[0, :, 0, 0] == pytest.approx(values, abs=1e-4)
    for steps, first in ((ie.Preprocess(std=1), 0), (ie.Preprocess(std=1, color="rgb"), 255)):
        assert session.preprocess(picture, steps)[0, 0, 0, 0] == (first if "Bgr" in pixels else 255)


SIDES = st.sampled_from([1, 2, 4, 5, 6, 7, 8, 17, 56, 64, CELLS])


@given(
    st.lists(st.lists(SIDES, max_size=3), min_size=1, max_size=4),
    st.sampled_from([None, "scores", "mask", "movenet", "ssd", "boxes", "yolov8", "yolox", "fomo"]),
    st.sampled_from([{}, {"box_order": "xyxy"}, {"labels": ["a", "b"]}, {"activation": "softmax"}]),
)
def test_no_outputs_break_a_decoder(shapes, kind, settings):
    outputs = [np.random.default_rng(0).random((1, *shape), np.float32) for shape in shapes]
    try:
        found = Predictor(giving(*outputs), kind=kind, **settings)(SQUARE)
    except ie.InferenceEngineError as error:
        assert error.__cause__ is None
    else:
        assert found.draw(SQUARE).shape == SQUARE.shape


def test_outputs_of_another_model_are_our_own_error():
    predict = Predictor(giving(*SSD.values()))
    with pytest.raises(ie.InferenceError, match="cannot be decoded"):
        finished(predict, zeros(3))


PLUGIN = """
    from inference_engine import vision
    from inference_engine.plugin import hookimpl

    class Own(vision.Decoder):
        kind, task, classes = {kind!r}, "classify", 3

        def __call__(self, outputs, origin):
            ids = outputs[0][0].argsort()
            labels = self.labels(ids)
            return vision.Classification(size=origin.size, class_ids=ids, scores=ids, labels=labels)

    @hookimpl
    def inference_engine_decoders():
        return {declared}
"""


def test_a_plugin_adds_a_kind_but_takes_none_over_and_a_broken_one_is_left_out(
    install_plugin, tmp_path, caplog
):
    install_plugin("broken", source=PLUGIN.format(kind="any", declared="[1 / 0]"))
    install_plugin("clashing", source=PLUGIN.format(kind="scores", declared="[Own]"))
    install_plugin("worst", source=PLUGIN.format(kind="worst", declared="[Own]"))
    session, picture = ie.load(mean_color(tmp_path / "m.tflite")), plain((3, 2, 1))
    settings = {"std": 1, "labels": [*"rgb"]}
    assert Predictor(session, kind="worst", **settings)(picture).labels == (*"bgr",)
    assert Predictor(session, kind="worst", classes="g", **settings)(picture).labels == ("g",)
    assert Predictor(session, kind="scores", **settings)(picture).labels == (*"rgb",)
    assert "ZeroDivisionError" in caplog.text and 'claims the kind "scores"' in caplog.text
    with pytest.raises(ie.InputError, match="Did you mean worst"):
        Predictor(session, kind="wurst", **settings)


def test_the_manuals_decoder_works(install_plugin):
    page = (ROOT / "docs" / "vision.md").read_text()
    install_plugin("corners", source=re.findall(r"(?ms)^```py\n(.*?)^```", page)[-1])
    found = Predictor(giving([[[32, 16, 1]] * 4]), kind="corners")(plain(0, 128, 64))
    assert found.points.tolist() == [[[64, 16]] * 4]


def test_the_weights_of_instance_masks_are_never_read_as_classes():
    session = giving(np.zeros((1, 38, 84), np.float32), np.zeros((1, 32, 16, 16), np.float32))
    with pytest.raises(ie.ModelError, match="yolov8 needs"):
        Predictor(session, kind="yolov8")
