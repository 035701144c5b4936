import json

import numpy as np
import pytest
from flatbuffers import flexbuffers
from hypothesis import given
from hypothesis import strategies as st

import inference_engine as ie
from inference_engine.testing import GraphBuilder
from inference_engine.vision import Predictor
from tests.vision.models import exported, giving, plain

PICTURE = plain(0, 200, 100)
#: As y1, x1, y2, x2. The last row lies past the count, where the operator leaves old values.
SSD = {
    "boxes": [[[0.1, 0.2, 0.5, 0.6], [0.5, 0.5, 1.2, 1], [0, 0, 1, 1]]],
    "classes": [[1, 0, 2]],
    "scores": [[0.6, 0.9, 0.99]],
    "count": [2],
}
#: YOLO's three grids have this many cells for an input of 64x64.
CELLS = 84
#: As x1, y1, x2, y2, score and class. The model has kept both, so they are not suppressed.
FINISHED = [[[16, 16, 48, 32, 0.5, 1], [16, 16, 48, 40, 0.75, 1], *[[0] * 6] * 8]]


def head(rows, *boxes, objectness=False):
    """A YOLO head of three classes, from (x, y, width, height, class, score) in pixels."""
    table = np.zeros((1, rows, 7 + objectness), np.float32)
    for row, (*box, class_id, score) in zip(table[0], boxes, strict=False):
        row[:4], row[class_id - 3] = box, 1 if objectness else score
        row[4] = score if objectness else row[4]
    return table


def turned(table):
    return table.transpose(0, 2, 1)


@pytest.mark.parametrize(
    ("output", "settings", "class_ids", "scores"),
    [
        ([[0.1, 0.6, 0.3]], {}, [1, 2, 0], [0.6, 0.3, 0.1]),
        ([[0.4, 0.2, 0.4, 0.4]], {"top": 2}, [0, 2], [0.4, 0.4]),
        ([[0.1, 0.6, 0.3]], {"threshold": 0.3}, [1, 2], [0.6, 0.3]),
        ([[0.1, 0.2]], {"threshold": 0.5}, [], []),
        ([[0.6, 0.1, 0.3]], {"background": 0, "top": 1}, [2], [0.3]),
        ([[900, 900, 0]], {"kind": "logits", "top": 1}, [0], [0.5]),
        ([[0]], {"kind": "logits"}, [0], [0.5]),
        (
            (np.int8([[-128, 127, 0]]), ie.Quantization(1 / 256, -128)),
            {},
            [1, 2, 0],
            [255 / 256, 0.5, 0],
        ),
        ((np.uint8([[0, 64, 64]]), ie.Quantization(1 / 256)), {}, [1, 2, 0], [0.25, 0.25, 0]),
    ],
)
def test_classes_come_best_first(output, settings, class_ids, scores):
    found = Predictor(giving(output), **settings)(PICTURE)
    assert (found.class_ids.tolist(), found.scores.tolist()) == (class_ids, pytest.approx(scores))
    assert found.labels == tuple(f"class {i}" for i in class_ids)


@pytest.mark.parametrize(
    "order",
    ["boxes classes scores count", "scores boxes count classes", "boxes scores classes count"],
)
def test_an_ssd_is_read_in_any_order_and_only_up_to_its_count(order):
    found = Predictor(giving(*map(SSD.get, order.split())), labels=["a", "b"])(PICTURE)
    assert json.loads(json.dumps(found.to_dict())) == {
        "task": "detect", "width": 200, "height": 100,
        "class_ids": [0, 1], "labels": ["a", "b"], "scores": [0.9, 0.6],
        "boxes": [[100, 50, 200, 100], [40, 10, 120, 50]],
    }  # fmt: skip


def test_nothing_found_is_an_empty_result_that_can_be_drawn():
    found = Predictor(giving(*(SSD | {"count": [0]}).values()))(PICTURE)
    assert (len(found), found.labels, found.boxes.shape) == (0, (), (0, 4))
    assert (found.boxes.dtype, found.class_ids.dtype.kind) == (np.float32, "i")
    assert np.array_equal(found.draw(PICTURE), PICTURE)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("map.pbtxt", 'item { id: 1 name: "a" }\nitem { id: 2 name: "b" }'),
        ("map.txt", "???\na\nb"),
        ("map.txt", "1 a\n2 b"),
        ("map.txt", "a\nb"),
    ],
)
def test_an_ssds_classes_do_not_count_a_label_maps_background(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert Predictor(giving(*SSD.values()), labels=tmp_path / name)(PICTURE).labels == ("a", "b")


@pytest.mark.parametrize(
    ("box_order", "box"),
    [
        ("xyxy", [16, 32, 48, 40]),
        ("yxyx", [32, 16, 40, 48]),
        ("xywh", [16, 32, 32, 8]),
        ("cxcywh", [32, 36, 32, 8]),
    ],
)
@pytest.mark.parametrize("unit", [1, 64])
@pytest.mark.parametrize("layout", ["pair", "transposed", "scores first", "with classes"])
def test_boxes_and_scores(box_order, box, unit, layout):
    boxes = np.float32([[box] * 3]) / unit
    scores = np.float32([[[0.1, 0.7], [0.1, 0.8], [0.5, 0]]])
    outputs = {
        "pair": (boxes, scores),
        "transposed": (boxes, scores.transpose(0, 2, 1)),
        "scores first": (scores, boxes),
        "with classes": (boxes[0], scores[0].max(1), scores[0].argmax(1)),
    }[layout]
    found = Predictor(giving(*outputs), box_order=box_order)(PICTURE)
    assert (found.class_ids.tolist(), found.scores.tolist()) == ([1, 0], pytest.approx([0.8, 0.5]))
    assert found.boxes.tolist() == [[50, 50, 150, 62.5]] * 2


def test_a_background_class_does_not_hide_the_next_best():
    session = giving([[[0, 0, 1, 1]] * 3], [[[0.6, 0.4], [0.9, 0.1], [1, 0]]])
    found = Predictor(session, box_order="xyxy", background=0)(PICTURE)
    assert (found.class_ids.tolist(), found.scores.tolist()) == ([1], pytest.approx([0.4]))


@pytest.mark.parametrize("objectness", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("stored", ["pixels", "fractions", "int8"])
def test_yolo_heads_are_told_apart_and_suppressed_class_by_class(objectness, transposed, stored):
    rows = [
        (0, 0, 32, 32, 0, 0.5),
        (1, 0, 32, 32, 0, 0.375),
        (0, 0, 32, 32, 2, 0.75),
        (48, 48, 8, 8, 1, 0.125),
    ]
    table = head(CELLS * (3 if objectness else 1), *rows, objectness=objectness)
    table[..., :4] /= 1 if stored == "pixels" else 64
    table = table.transpose(0, 2, 1) if transposed else table
    output = (
        (np.int8(table * 128 - 128), ie.Quantization(1 / 128, -128)) if stored == "int8" else table
    )
    # With a row for each cell and the cells first, it could be YOLOX or YOLOv6 too.
    named = {} if objectness or transposed else {"kind": "yolov8"}
    found = Predictor(giving(output), **named)(PICTURE)
    assert (found.class_ids.tolist(), found.scores.tolist()) == ([2, 0], [0.75, 0.5])
    assert found.boxes.tolist() == [[0, 0, 50, 25]] * 2
    assert len(Predictor(giving(output), overlap=0.99, threshold=0.1, **named)(PICTURE)) == 4


@pytest.mark.parametrize("rows", [10, CELLS])
@pytest.mark.parametrize(
    ("said", "settings"),
    [
        ({"end2end": "True"}, {}),
        ({"args": "{'half': False, 'nms': True}"}, {}),
        ({}, {"kind": "yolo26"}),
    ],
)
def test_finished_boxes_are_not_taken_for_a_head_of_two_classes(said, settings, rows):
    table = np.pad(FINISHED, [(0, 0), (0, rows - 10), (0, 0)])
    session = exported({"output0": table}, task="detect", names="{0: 'a', 1: 'b'}", **said)
    found = Predictor(session, std=255, **settings)(PICTURE)
    assert (found.labels, found.scores.tolist()) == (("b", "b"), [0.75, 0.5])
    assert found.boxes.tolist() == [[50, 25, 150, 62.5], [50, 25, 150, 50]]


@pytest.mark.parametrize("labels", [["a", "b"], ["background", "a", "b"], {1: "a", 2: "b"}])
def test_tensorflows_own_ssd_counts_its_classes_from_1(labels):
    outputs = SSD | {"classes": [[2, 1, 1]]}
    session = giving(*outputs.values(), names=[f"detection_{name}:0" for name in outputs])
    found = Predictor(session, labels=labels)(PICTURE)
    assert (found.class_ids.tolist(), found.labels) == ([1, 2], ("a", "b"))


@pytest.mark.parametrize("labels", ["abc", ["???", *"abc"]])
def test_labels_are_counted_against_the_ssd_operators_classes(labels):
    graph = GraphBuilder()
    graph.input("picture", [1, 8, 8, 3], "uint8")
    operands = zeros(1, 1, 4), np.float32([[[0, 0, 0, 0.9]]]), np.float32([[0.5, 0.5, 0.2, 0.2]])
    outputs = [graph.tensor(name, []) for name in "wxyz"]
    graph.operator("TFLite_Detection_PostProcess", list(map(graph.constant, operands)), outputs)
    options = {f"{axis}_scale": 1.0 for axis in "xywh"} | {"max_detections": 3, "num_classes": 3}
    options |= {"max_classes_per_detection": 1, "nms_score_threshold": 0.5}
    options |= {"nms_iou_threshold": 0.5}
    graph.graph.operators[-1].customOptions = np.frombuffer(flexbuffers.Dumps(options), np.uint8)
    session = ie.load(graph.build(outputs), "tflite")
    assert Predictor(session, labels=list(labels))(PICTURE).labels == ("c",)
    with pytest.raises(ie.ModelError, match="2 labels for 3"):
        Predictor(session, labels=["a", "c"])


def test_labels_settle_a_head_of_another_size_even_when_counted_from_1(tmp_path):
    (tmp_path / "labels.txt").write_text("1 a\n2 b\n3 c")
    session = giving(head(2, (32, 32, 8, 8, 0, 0.5)))
    found = Predictor(session, kind="yolov8", labels=tmp_path / "labels.txt")(PICTURE)
    assert found.labels == ("a",)
    assert Predictor(session, task="detect", labels=["a", "b", "c"])(PICTURE).labels == ("a",)


def test_labels_that_do_not_fit_are_refused():
    for outputs, labels in ((turned(head(CELLS)), ["a"]), ([[0, 1, 0]], ["a", "b"])):
        with pytest.raises(ie.ModelError, match=f"{len(labels)} labels for 3 scores"):
            Predictor(giving(outputs), labels=labels)


def test_a_box_in_a_letterboxs_bar_is_dropped():
    session = giving(turned(head(CELLS, (32, 4, 8, 8, 0, 0.9), (32, 16, 8, 8, 1, 0.5))))
    found = Predictor(session, fit="letterbox", top=1)(PICTURE)
    assert (found.class_ids.tolist(), found.boxes.tolist()) == ([1], [[87.5, 0, 112.5, 12.5]])


HALVES = np.tile(np.arange(64) >= 32, (1, 64, 1))


@pytest.mark.parametrize(
    ("output", "settings", "right"),
    [
        (np.eye(5, dtype="f")[HALVES * 4], {}, 4),
        (np.eye(5, dtype="f")[HALVES * 4].transpose(0, 3, 1, 2), {}, 4),
        (np.eye(5, dtype="f")[HALVES[:, ::8, ::8] * 4], {"task": "segment"}, 4),
        ((np.eye(2, dtype="b")[HALVES * 1], ie.Quantization(0.1, 3)), {}, 1),
        (HALVES * np.int64(300), {}, 300),
        (HALVES[..., None] * np.int32(7), {}, 7),
        (HALVES * np.float32(7), {"task": "segment"}, 7),
        (np.float32(HALVES[:, None] * 0.2 + 0.4), {"task": "segment"}, 1),
        (np.float32(HALVES * 0.2 + 0.6), {"task": "segment", "threshold": 0.7}, 1),
        (np.float32(HALVES * 4.2 - 4), {"task": "segment"}, 1),
        ((np.uint8(HALVES * 100 + 100), ie.Quantization(1 / 256)), {"task": "segment"}, 1),
    ],
)
def test_masks(output, settings, right):
    found = Predictor(giving(output), **settings)(PICTURE)
    assert found.mask.tolist() == [[0] * 100 + [right] * 100] * 100
    assert found.to_dict()["classes"][1] == {
        "class_id": right,
        "label": f"class {right}",
        "pixels": 10_000,
    }


@pytest.mark.parametrize(
    ("fit", "row"),
    [("letterbox", [1] * 100 + [2] * 100), ("crop", [0] * 50 + [1] * 50 + [2] * 50 + [0] * 50)],
)
def test_a_mask_is_mapped_back_and_what_was_cropped_is_class_0(fit, row):
    ids = HALVES + np.int32(1)
    if fit == "letterbox":
        ids[:, :16] = ids[:, 48:] = 9
    assert Predictor(giving(ids), fit=fit)(PICTURE).mask.tolist() == [row] * 100


def test_one_channels_one_label_names_what_it_finds():
    found = Predictor(giving(np.float32(HALVES)), labels=["person"])(PICTURE)
    assert [found.labels[i] for i in found.mask[0, [0, -1]]] == ["background", "person"]


def test_movenet_with_several_people():
    people = np.zeros((1, 6, 56), np.float32)
    people[0, 1, :3], people[0, 4, :3] = (0.5, 0.25, 0.125), (0.25, 1, 0.75)
    people[0, :, 55] = 0.1, 0.5, 0, 0, 0.9, 0
    found = Predictor(giving(people), fit="letterbox")(PICTURE)
    assert (found.points.shape, found.scores[:, 0].tolist()) == ((2, 17, 2), [0.75, 0.125])
    assert found.points[:, 0].tolist() == [[200, 0], [50, 50]]


def zeros(*shape):
    return np.zeros(shape, np.float32)


@pytest.mark.parametrize(
    ("outputs", "settings", "words"),
    [
        ([zeros(1, 1)], {}, "add `task: classify`"),
        ([zeros(1, 64, 64, 3)], {}, "add `task: segment`"),
        ([zeros(1, 64, 64, 1)], {}, "add `task: segment`"),
        ([zeros(1, 500, 9)], {}, "(?s)kind: yolov5}`.*kind: yolov8}`"),
        ([zeros(1, 56, CELLS)], {}, "does not settle"),
        ([zeros(1, 2, 3, 4, 5)], {}, r"float32\[1,2,3,4,5\]: that fits no task"),
        ([zeros(1, 10)], {"task": "detect"}, "(?s)detect needs .* They would fit.*task: classify"),
        ([zeros(1, 10)], {"kind": "yolov8"}, r"yolov8 needs one head of \[1, 4 \+ classes, N\]"),
        ([zeros(1, 10), zeros(1, 20)], {"task": "classify"}, "needs one row of scores"),
        ([head(CELLS)], {"task": "pose"}, "needs MoveNet's"),
        ([turned(head(CELLS))], {"kind": "yolov5"}, r"classes: 3\), add `decode: {kind: yolov8"),
        ([head(3 * CELLS)], {"kind": "yolov8"}, r"classes: 2\), add `decode: {kind: yolov5"),
        ([turned(head(CELLS, (1, 1, 1, 1, 0, -7)))], {}, "they run from -7"),
        ([(np.int8(turned(head(CELLS))), ie.Quantization(2.5))], {}, "too coarse to hold a score"),
        ([FINISHED], {"task": "detect", "labels": ["a"]}, "add `decode: {kind: yolov10}`"),
        ([FINISHED], {"kind": "yolov8", "labels": ["a", "b"]}, "list of finished boxes"),
        ([zeros(1, 9, 6) + 0.5], {"kind": "yolov10"}, "fractions in place of class ids"),
        ([zeros(1, 39, CELLS), zeros(1, 16, 16, 32)], {"task": "segment"}, "instance masks"),
        ([zeros(1, 896, 16), zeros(1, 896, 1)], {}, "fits no task"),
        ([zeros(1, 9, 4), zeros(1, 9, 2)], {}, "box_order"),
        ([head(CELLS)], {}, "(?s)kind: yolov5.*kind: yolov8.*kind: yolox"),
        ([zeros(1, CELLS, 84 + 1)], {"labels": ["a"] * 80}, "(?s)kind: yolov5.*kind: yolox"),
        ([head(CELLS, (9, 9, 30, 30, 0, 1))], {"kind": "yolox"}, "already decoded"),
        ([zeros(1, 8, 8, 3)], {"kind": "fomo"}, "do not add up to 1"),
        ([zeros(1, 9, 7)], {"columns": "x1 y1 x2 y2 score class"}, "rows of 6 columns"),
        ([zeros(1, 9, 4) - 1, zeros(1, 9, 2)], {"box_order": "cxcywh"}, "offsets from anchors"),
        ([zeros(1, 9, 4), zeros(1, 8, 2)], {"kind": "boxes"}, "boxes needs"),
        (list((SSD | {"classes": [[0.5] * 3]}).values()), {}, "fractions in place of class ids"),
    ],
)
def test_outputs_that_do_not_fit_are_refused_when_it_is_made(outputs, settings, words):
    with pytest.raises(ie.ModelError, match=words):
        Predictor(giving(*outputs), **settings)


@pytest.mark.parametrize(
    "outputs",
    [
        [zeros(1, 9)],
        [turned(head(CELLS))],
        [head(3 * CELLS, objectness=True)],
        list(map(np.float32, SSD.values())),
        [zeros(1, 64, 64, 5)],
        [zeros(1, 1, 17, 3)],
    ],
)
def test_nan_is_an_error_and_not_an_empty_result(outputs):
    predict = Predictor(giving(*outputs))
    with pytest.raises(ie.InferenceError, match="NaN"):
        predict.finish(
            [o * np.nan if o.ndim > 1 else o for o in outputs], predict.prepare(PICTURE)[1]
        )


@given(
    st.sampled_from(["stretch", "letterbox", "crop"]),
    st.sampled_from(["linear", "antialias"]),
    st.tuples(*[st.integers(1, 400)] * 2),
    st.sampled_from([(64, 64), (96, 40), (33, 80)]),
    st.data(),
)
def test_boxes_map_back_exactly_for_every_fit_and_aspect_ratio(fit, resample, size, canvas, data):
    """Where the picture lies in the tensor is found by looking at the tensor."""
    session = giving(*SSD.values(), shape=(1, *canvas[::-1], 3))
    predict = Predictor(session, fit=fit, fill=0, resample=resample, units="pixels")
    frame = plain(255, *size)
    (tensor,), origin = predict.prepare(frame)
    rows, columns = np.nonzero(tensor[0, ..., 0])
    start, end = np.array([columns.min(), rows.min()]), np.array([columns.max(), rows.max()]) + 1
    first, last = np.zeros(2), np.array(size, float)
    if fit == "crop":
        kept = np.maximum(1, np.round(np.multiply(canvas, min(np.divide(size, canvas)))))
        first = (size - kept) // 2
        last = first + kept
        frame[:] = 0
        frame[int(first[1]) : int(last[1]), int(first[0]) : int(last[0])] = 255
        assert predict.prepare(frame)[0][0].min() == 255
    elif fit == "letterbox":
        assert end - start == pytest.approx(np.multiply(size, min(np.divide(canvas, size))), abs=1)
    shares = np.array([[data.draw(st.floats(low, low + 0.45)) for _ in "xy"] for low in (0, 0.55)])
    (x1, y1), (x2, y2) = start + shares * (end - start)
    outputs = SSD | {"boxes": [[[y1, x1, y2, x2]] * 3], "count": [1]}
    (box,) = predict.finish(list(map(np.float32, outputs.values())), origin).boxes
    assert box == pytest.approx((first + shares * (last - first)).ravel(), abs=0.01)


def test_the_order_of_scores_and_classes_is_settled_once():
    boxes = np.float32([[[0.1, 0.1, 0.5, 0.5]]])
    predict = Predictor(giving(boxes, [[0.5]], [[0]]), box_order="xyxy")
    # Alone, these values could as well be the class 1 with the score 0.
    found = predict.finish([boxes, *np.float32([[[1]], [[0]]])], predict.prepare(PICTURE)[1])
    assert (found.class_ids.tolist(), found.scores.tolist()) == ([0], [1])


@pytest.mark.parametrize("order", [1, -1])
def test_quantised_class_ids_are_not_taken_for_scores(order):
    scores = np.uint8([[192]]), ie.Quantization(1 / 256, 0)
    classes = np.uint8([[255]]), ie.Quantization(0.00392, 0)
    session = giving([[[0.1, 0.1, 0.5, 0.5]]], *(scores, classes)[::order])
    found = Predictor(session, box_order="xyxy")(PICTURE)
    assert (found.class_ids.tolist(), found.scores.tolist()) == ([1], [0.75])


def test_a_yolo_keypoint_outside_the_picture_moves_to_its_edge():
    row = [8, 20, 40, 40, 0.9, 0, -5, 32, 0.5, 32, 60, 0.5]
    session = giving([[row]])
    found = Predictor(session, kind="yolov10", task="pose", fit="letterbox")(PICTURE)
    assert found.points.tolist() == [[[0, 50], [100, 100]]]


def test_a_yolo_that_lacks_a_label_is_not_told_to_add_a_background():
    session = giving(head(CELLS).transpose(0, 2, 1))
    with pytest.raises(ie.ModelError, match=r"1 labels for 3 scores.*no background"):
        Predictor(session, kind="yolov8", labels=["a"])


def test_lines_of_labels_in_onnx_metadata_are_not_interpreted():
    session = exported({"scores": [[0.1, 0.7, 0.2]]}, labels="2 euro\n1 dollar\n3 yen\n")
    assert Predictor(session, std=1)(PICTURE).labels == ("1 dollar", "3 yen", "2 euro")
