import io
import itertools
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from PIL import Image

import inference_engine as ie
from inference_engine.testing import GraphBuilder
from inference_engine.vision import Predictor
from tests.support import DIGITS, fitted, python, require
from tests.vision.models import best_channel, exported, giving, mean_color, plain

ORANGE = (200, 100, 20)
RAW = {"mean": 0, "std": 1}
NOISE = np.random.default_rng(0).integers(0, 256, (30, 52, 3), np.uint8)
CLASSES = [[0, 1]]


def encoded(pixels, kind="png", **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind, **options)
    return file.getvalue()


def in_color(rgb, color):
    if color == "yuyv":
        return cv2.cvtColor(rgb, cv2.COLOR_RGB2YUV_YUYV)
    planar = cv2.cvtColor(rgb, cv2.COLOR_RGB2YUV_I420)
    chroma = planar[len(rgb) :].reshape(2, -1)[:: -1 if color == "nv21" else 1]
    chroma = chroma if color == "i420" else chroma.T
    return np.vstack([planar[: len(rgb)], chroma.reshape(-1, rgb.shape[1])])


def tensor(picture, color="rgb", shape=(1, 6, 8, 3), **settings):
    return Predictor(giving(CLASSES, shape=shape), **settings).prepare(picture, color)[0][0]


@pytest.mark.parametrize(
    ("picture", "color"),
    [
        (NOISE, "rgb"),
        (NOISE[..., ::-1].copy(), "BGR"),
        (NOISE[..., ::-1], "bgr"),
        (NOISE[..., ::-1].copy()[..., ::-1], "rgb"),
        (NOISE.repeat(2, 0).repeat(3, 1)[::2, ::3], "rgb"),
        (NOISE[::-1].copy()[::-1], "rgb"),
        (np.asfortranarray(NOISE), "rgb"),
        (np.pad(NOISE, ((2, 2), (0, 12), (0, 1)))[2:-2, :52, :3], "rgb"),
        (cv2.cvtColor(NOISE, cv2.COLOR_RGB2BGRA), "bgr"),
        (Image.fromarray(NOISE), "bgr"),
        (encoded(NOISE), "rgb"),
    ],
    ids=itertools.count(),
)
def test_every_kind_of_picture_gives_opencvs_pixels(picture, color):
    assert np.array_equal(tensor(picture, color, resample="linear")[0], cv2.resize(NOISE, (8, 6)))


@pytest.mark.parametrize("color", ["nv12", "nv21", "i420", "yuyv"])
@pytest.mark.parametrize("fit", ["stretch", "letterbox", "crop"])
@pytest.mark.parametrize("resample", ["linear", "antialias"])
@pytest.mark.parametrize("region", [None, (10, 4, 90, 50), (11, 5, 90, 50)])
def test_yuv_is_read_as_opencv_converts_it(color, fit, resample, region):
    frame = in_color(cv2.resize(NOISE[:2, :3], (104, 62)), color)
    frame = np.concatenate([frame, frame], 1)[:, :104]  # Cameras pad their rows.
    rgb = cv2.cvtColor(frame, getattr(cv2, f"COLOR_YUV2RGB_{color.upper()}"))
    prepare = Predictor(giving(CLASSES, shape=(1, 6, 8, 3)), fit=fit, resample=resample).prepare
    (ours,), (expected,) = prepare(frame, color, region=region)[0], prepare(rgb, region=region)[0]
    assert np.abs(ours.astype(int) - expected).max() <= 4


@pytest.mark.parametrize("fit", ["stretch", "letterbox", "crop"])
@pytest.mark.parametrize("picture", [NOISE, encoded(NOISE)], ids=["array", "png"])
def test_a_region_is_seen_as_its_crop_and_results_refer_to_the_whole(fit, picture):
    crop, region = NOISE[6:30, 10:42], (10.2, 5.9, 41.7, 99)
    detect = Predictor(giving([[[0.25, 0.25, 0.5, 0.75]]], [[0]], [[1]], [1]), fit=fit)
    assert np.array_equal(detect.prepare(picture, region=region)[0], detect.prepare(crop)[0])
    found = detect(picture, region=region)
    assert found.size == (52, 30)
    assert found.boxes == pytest.approx(detect(crop).boxes + np.array([10, 6, 10, 6]))
    segment = Predictor(giving(np.int32(np.indices((64, 64)).sum(0)[None] // 32 + 1)), fit=fit)
    expected = np.pad(segment(crop).mask, ((6, 0), (10, 10)))
    assert np.array_equal(segment(picture, region=region).mask, expected)


@pytest.mark.parametrize(
    "region", [(9, 9, 9, 20), (60, 0, 70, 9), (0, 0, np.nan, 9), (1, 2), "all"]
)
def test_a_region_that_is_no_part_of_the_picture(region):
    with pytest.raises(ie.InputError, match="no part of this picture of 52x30"):
        Predictor(giving(CLASSES))(NOISE, region=region)


def test_detections_are_indexed_sliced_and_masked():
    boxes = [[[0, 0, 0.5, 0.5], [0, 0.5, 0.5, 1], [0.5, 0, 1, 0.5]]]
    session = giving(boxes, [[0, 1, 0]], [[0.5, 0.75, 1]], [3])
    found = Predictor(session, labels=["a", "b"])(plain(0, 100, 100), "bgr")
    assert (found[0].boxes.tolist(), found[0].color) == ([[0, 50, 50, 100]], "bgr")
    assert (found[-1].scores.tolist(), found[1:].labels) == ([0.5], ("b", "a"))
    assert found[found.class_ids == 0].scores.tolist() == [1, 0.5]
    assert (found[[2, 1]].labels, len(found[found.scores > 1])) == (("a", "b"), 0)
    assert [each.labels for each in found] == [("a",), ("b",), ("a",)]
    for index in (3, found.labels == "a"):
        with pytest.raises(IndexError):
            found[index]


@pytest.mark.parametrize(
    "shape", [(1, 6, 8, 3), (1, 3, 6, 8), (6, 8, 4), (1, 6, 8, 1), (1, 6, 8), (1, 1, 6, 8)]
)
@pytest.mark.parametrize(
    ("dtype", "color"), [("float32", "rgb"), ("float16", "bgr"), ("int8", "grey")]
)
def test_the_tensor_is_that_of_preprocess(shape, dtype, color):
    graph = GraphBuilder()
    graph.input("x", shape, dtype, None if dtype[0] == "f" else ie.Quantization(0.5, 0))
    session = ie.load(graph.build([graph.constant(np.float32(CLASSES))]), "tflite")
    mean = (1, 20, 40) if 3 in shape else 9
    steps = ie.Preprocess(color=color, mean=mean, std=4, fit="letterbox", resample="linear")
    for picture in (NOISE, NOISE[..., 0], encoded(NOISE)):
        (ours,), _ = Predictor(session, preprocess=steps).prepare(picture)
        expected, _ = fitted(steps, picture, session.inputs[0])
        assert (ours.dtype, ours.shape) == (expected.dtype, expected.shape)
        assert np.array_equal(ours, expected)


@pytest.mark.parametrize("resample", ["linear", "antialias"])
@pytest.mark.parametrize(
    ("alpha", "pixel"), [(255, [255, 0, 0]), (51, [255, 204, 204]), (0, [255, 255, 255])]
)
def test_a_fourth_channel_is_transparency_only_where_the_colour_says_so(resample, alpha, pixel):
    frame = np.full((30, 30, 4), (0, 0, 255, alpha), np.uint8)
    assert tensor(frame, "bgra", resample=resample)[0, 0, 0].tolist() == pixel
    assert tensor(frame, "bgr", resample=resample)[0, 0, 0].tolist() == [255, 0, 0]


def test_a_large_jpeg_is_decoded_smaller_and_results_keep_its_upright_size():
    photo = np.hstack([plain((250, 0, 0), 400, 600), plain((0, 0, 250), 400, 600)])
    exif = Image.Exif()
    exif[0x0112] = 6  # To be shown a quarter turn clockwise, which puts the red half on top.
    predict = Predictor(giving([[[0, 0, 0.5, 1]]], [[0]], [[1]], [1]))
    (pixels,), origin = predict.prepare(jpeg := encoded(photo, "jpeg", exif=exif))
    assert origin.placement.size == (150, 200)
    assert pixels[0, [8, 56], 32].argmax(1).tolist() == [0, 2]
    found = predict(jpeg)
    assert (found.boxes.tolist(), found.draw(jpeg).shape) == ([[0, 0, 600, 400]], (800, 600, 3))


@pytest.mark.parametrize(
    ("picture", "color", "words"),
    [
        (NOISE / 255, "rgb", r"needs uint8 pixels .* got float64\[30,52,3\]"),
        (NOISE.transpose(2, 0, 1), "rgb", r"got uint8\[3,30,52\]"),
        (NOISE[None], "rgb", r"got uint8\[1,30,52,3\]"),
        (NOISE[:0], "rgb", r"got uint8\[0,52,3\]"),
        (NOISE, "nv12", r"height \* 3 / 2"),
        (NOISE[:29, :, 0], "nv12", "even height"),
        (NOISE, "grey", "A frame in grey needs"),
        (NOISE, "yuv420", "Use rgb, bgr, rgba, bgra, grey, nv12, nv21, i420 or yuyv"),
        (NOISE[..., 0], "yuyv", r"width, 2\]"),
        (None, "bgr", "not None"),
        ("absent.jpg", "rgb", "absent.jpg cannot be read"),
        (b"", "rgb", "not a kind of picture"),
        (encoded(NOISE, "jpeg")[:900], "rgb", "truncated"),
    ],
    ids=itertools.count(),
)
def test_a_bad_picture_is_an_input_error(picture, color, words):
    with pytest.raises(ie.InputError, match=words):
        tensor(picture, color)


def test_keywords_override_the_descriptor(tmp_path):
    mean_color(tmp_path / "m.tflite")
    (tmp_path / "m.yaml").write_text(
        "model: m.tflite\nlabels: [r, g, b]\npreprocess: {std: 100, color: bgr}\ndecode: {top: 2}"
    )
    session = ie.load(tmp_path / "m.yaml")
    assert Predictor(session)(plain(ORANGE)).labels == ("b", "g")
    predict = Predictor(session, color="rgb", preprocess={"fit": "crop"}, decode={"top": 1})
    found = predict(plain(ORANGE))
    assert (found.labels, found.scores.tolist()) == (("r",), [2])
    assert (
        str(predict)
        == "classify: crop to 4x4 (antialias), RGB, NHWC, (pixel - 0) / 100; best 1 of 3"
    )


@pytest.mark.parametrize(
    ("shape", "settings", "error", "words"),
    [
        ((1, 4, 4, 3), {}, ie.ModelError, "`std: 1` for raw pixels"),
        ((1, -1, -1, 3), RAW, ie.ModelError, "preprocess: {size: "),
        ((1, 4, 4, 3), {"treshold": 1}, ie.InputError, "Did you mean threshold"),
        ((1, 4, 4, 3), {"decode": {"fit": "crop"}}, ie.InputError, "decode must be a dict of"),
        ((1, 4, 4, 3), RAW | {"labels": {"a", "b"}}, ie.InputError, "labels must be a list"),
        ((1, 4, 4, 3), {"background": False}, ie.InputError, "whole number"),
        ((1, 4, 4, 3), {"mean": (1, 2)}, ie.InputError, "mean has 2 values"),
        ((1, 4, 4, 3), RAW | {"task": "pose", "kind": "ssd"}, ie.InputError, "ssd is for detect"),
    ],
)
def test_settings_that_are_missing_or_wrong(tmp_path, shape, settings, error, words):
    with pytest.raises(error, match=words):
        Predictor(ie.load(mean_color(tmp_path / "m.tflite", shape)), **settings)


def test_dynamic_outputs_are_learnt_from_a_trial():
    graph = GraphBuilder()
    model = graph.build([graph.op("RELU", [graph.input("x", [-1, -1, -1, 3])])])
    predict = Predictor(ie.load(model), size=(8, 6), labels=["r", "g", "b"], **RAW)
    assert predict(plain((0, 9, 0))).mask.tolist() == [[1] * 64] * 48


@pytest.mark.parametrize("backend", ["mlapi", "one", "opencv"])
def test_any_route_serves(backend):
    require(backend)
    with ie.load(DIGITS / "digits.yaml", backend) as session:
        assert Predictor(session)(DIGITS / "seven.png").labels[0] == "seven"


@pytest.mark.parametrize("load", [ie.load, lambda model: ie.Pool(model, size=2)])
def test_threads_share_it_and_a_stream_keeps_its_order(tmp_path, load):
    def camera():
        frame = plain(0, 4, 4)
        for n in itertools.count():
            frame[:] = n % 200
            yield {5: None, 6: encoded(frame), 7: b"junk"}.get(n, frame)

    with load(mean_color(tmp_path / "m.tflite")) as session:
        predict = Predictor(session, **RAW)
        with ThreadPoolExecutor(4) as threads:
            results = list(threads.map(predict, [plain(n, n + 1) for n in range(99)]))
        assert [(r.scores[0], r.size[0]) for r in results] == [(n, n + 1) for n in range(99)]
        results = list(itertools.islice(predict.map(camera(), return_exceptions=True), 99))
        assert [type(results.pop(n)) for n in (7, 5)] == [ie.InputError] * 2
        assert [r.scores[0] for r in results] == [n for n in range(99) if n not in (5, 7)]
        with pytest.raises(ie.InputError, match="not None"):
            list(predict.map(camera()))


def test_running_out_of_memory_is_our_own_error(tmp_path):
    session = ie.load(mean_color(tmp_path / "m.tflite", (1, -1, -1, 3)))
    endless = np.broadcast_to(np.uint8(0), (1 << 24, 1 << 24, 3))
    with pytest.raises(ie.InputError, match="too large"):
        session.preprocess(endless, std=1)
    predict = Predictor(giving(np.zeros((1, 64, 64), np.int32)))
    (pixels,), origin = predict.prepare(NOISE)
    vast = origin._replace(placement=origin.placement._replace(source=(1 << 24, 1 << 24)))
    with pytest.raises(ie.InputError, match="too large"):
        predict.finish([np.int32(pixels[..., 0])], vast)


def test_a_yolo_export_needs_no_descriptor_and_settings_still_win():
    head = np.zeros((1, 6, 42))
    head[0, :, 0] = 32, 16, 32, 16, 0, 0.75
    said = {"task": "detect", "imgsz": "[32, 64]", "names": "{0: 'cat', 1: 'dog'}"}
    session = exported({"output0": head}, ["n", 3, "h", "w"], author="Ultralytics", **said)
    predict, picture = Predictor(session), plain(51, 64, 64)
    (tensor,), _ = predict.prepare(picture)
    assert tensor.shape == (1, 3, 32, 64)
    assert tensor[0, 0, 0, [0, 32]] == pytest.approx([114 / 255, 0.2])
    assert (predict(picture).labels, predict(picture).boxes.tolist()) == (
        ("dog",),
        [[0, 16, 64, 48]],
    )
    own = Predictor(session, fit="stretch", std=1)
    assert own.prepare(picture)[0][0].min() == 51
    assert own(picture).boxes.tolist() == [[16, 16, 48, 48]]
    with pytest.raises(ie.ModelError, match="normalised"):
        Predictor(exported({"output0": head}, **said))


@pytest.mark.parametrize("labels", [{2: "b", 0: "r"}, {"0": "r", "2": "b"}])
def test_labels_may_be_a_dict_by_id(labels):
    found = Predictor(giving([[0.3, 0.2, 0.5]]), labels=labels)(plain(0))
    assert found.labels == ("b", "r", "class 1")


@pytest.mark.parametrize("one", [plain(0), plain(0)[..., 0], "a.png", Image.new("L", (2, 2))])
def test_map_does_not_take_one_pictures_rows_for_pictures(one):
    predict = Predictor(giving([[0.3, 0.7]]))
    with pytest.raises(ie.InputError, match="not one"):
        predict.map(one)
    for stack in (np.stack([plain(0)] * 2), np.zeros((2, 48, 64), np.uint8)):
        assert [found.size for found in predict.map(stack)] == [(64, 48)] * 2


def test_raw_nv12_bytes_are_not_called_a_damaged_file():
    with pytest.raises(ie.InputError, match="frombuffer"):
        tensor(bytes(24), "nv12")


def test_the_input_never_shares_memory_with_the_frame():
    frame = NOISE[:6, :8].copy()
    assert not np.shares_memory(tensor(frame), frame)


def test_a_drawing_is_a_copy_in_the_frames_own_colour_order():
    predict = Predictor(
        giving([[[0.5, 0.25, 0.9, 0.75]]], [[3]], [[1]], [1]), labels=["\x1b\ud800猫"] * 4
    )
    frame = plain(ORANGE, 400, 200)
    drawn = predict(frame).draw(frame)
    assert (frame == ORANGE).all()
    changed = (drawn != frame).any(2)
    assert changed[[100, 180, 140, 140], [200, 200, 100, 300]].all()
    assert not changed[104:176, 104:296].any() and not changed[184:].any()
    flipped = frame[..., ::-1].copy()
    assert np.array_equal(predict(flipped, "bgr").draw(flipped)[..., ::-1], drawn)
    for color in ("nv12", "nv21", "i420", "yuyv"):
        raw = in_color(frame, color)
        assert np.abs(predict(raw, color).draw(raw) - drawn.astype(int)).max() <= 2
    with pytest.raises(ie.InputError, match="of 400x200, and cannot be drawn on one of 64x48"):
        predict(frame).draw(plain(0))


def test_a_mask_tints_all_but_the_background_and_a_skeleton_joins_what_is_seen(tmp_path):
    frame = np.hstack([plain((9, 0, 0), 200, 200), plain((0, 9, 0), 200, 200)])
    predict = Predictor(ie.load(best_channel(tmp_path / "m.tflite")), task="segment", **RAW)
    changed = (predict(frame).draw(frame) != frame).any(2)
    assert changed[100:].tolist() == [[False] * 200 + [True] * 200] * 100
    pose = np.zeros((1, 1, 17, 3), np.float32)
    pose[0, 0, [5, 7, 9]] = [[0.5, 0.1, 1], [0.5, 0.5, 1], [0.5, 0.9, 0.1]]
    changed = (Predictor(giving(pose))(frame).draw(frame) != frame).any(2)
    assert changed[100, [120, 280, 360]].tolist() == [True, False, False]


def test_opencv_is_needed_only_for_more_than_classes():
    code = """if True:
        import sys
        sys.modules["cv2"] = None
        import inference_engine as ie
        from inference_engine import vision
        session = ie.load(sys.argv[1], "tflite")
        print(session.preprocess(sys.argv[2]).shape, "vision.results" in str(sys.modules))
        found = vision.Predictor(session)(sys.argv[2])
        print(found.labels[0])
        found.draw(sys.argv[2])
    """
    result = python(code, DIGITS / "digits.yaml", DIGITS / "seven.png")
    assert result.stdout == "(1, 8, 8, 1) False\nseven\n"
    assert 'pip install "inference-engine[vision]"' in result.stderr
