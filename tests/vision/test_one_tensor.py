"""One picture, model and settings give one tensor, whoever asks and whatever is installed."""

import json
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import inference_engine as ie
from inference_engine.pictures import pixels
from inference_engine.testing import GraphBuilder
from inference_engine.vision import Predictor
from tests.support import cli, fitted, shared

NOISE = np.random.default_rng(0).integers(0, 256, (90, 130, 3), np.uint8)
FLOAT = ie.TensorSpec("x", (1, 2, 2, 3), "float32")
BYTES = ie.TensorSpec("x", (1, 2, 2, 3), "uint8")


def flattening(path):
    """A classifier whose scores are its input."""
    graph = GraphBuilder()
    x, shape = graph.input("x", [1, 2, 3, 3]), graph.constant(np.int32([1, 18]))
    return graph.save(path, [graph.op("RESHAPE", [x, shape], [1, 18])])


@pytest.mark.parametrize("resample", [None, "linear"])
def test_every_interface_gives_the_same(tmp_path, resample):
    model, picture = flattening(tmp_path / "m.tflite"), tmp_path / "p.jpg"
    Image.fromarray(NOISE).save(picture)
    session = ie.load(model)
    expected = session.preprocess(picture, ie.Preprocess(std=255, resample=resample))
    predictor = Predictor(session, std=255, resample=resample)
    assert f"({resample or 'antialias'})" in predictor.description
    assert np.array_equal(predictor.prepare(picture)[0][0], expected)
    flags = [
        model,
        picture,
        "--std",
        255,
        "--json",
        *(["--resample", resample] if resample else []),
    ]
    ran = json.loads(cli("run", *flags).stdout)["outputs"][0]["values"]
    assert ran == expected.reshape(1, 18).tolist()
    predicted = json.loads(cli("predict", *flags, "--top", 18).stdout)["scores"]
    assert predicted == pytest.approx(sorted(expected.ravel(), reverse=True), abs=1e-6)


@given(
    st.tuples(st.integers(1, 200), st.integers(1, 200), st.integers(1, 40), st.integers(1, 40)),
    st.sampled_from(["linear", "antialias"]),
    st.sampled_from([("grey", 1), ("bgr", 3), ("bgr", 4), ("bgra", 4)]),
    st.sampled_from(["rgb", "grey"]),
)
def test_opencv_changes_no_value(sizes, resample, frame, wanted):
    array = np.random.default_rng(0).integers(0, 256, (*sizes[:2], frame[1]), np.uint8)
    steps = ie.Preprocess(resample=resample, color=wanted, mean=(1, 2, 3), std=7)
    spec = ie.TensorSpec("x", (1, *sizes[2:], 3), "float32")
    with_opencv, _ = fitted(steps, array, spec, frame[0])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pixels, "optional_opencv", lambda: None)
        assert np.array_equal(fitted(steps, array, spec, frame[0])[0], with_opencv)


@pytest.mark.parametrize("side", [64, 128, 224])
def test_the_fast_antialias_is_within_a_few_levels_of_pillows(side):
    path, spec = shared("vision/cat_1080p.jpg"), ie.TensorSpec("x", (side, side, 3), "uint8")
    expected = np.int16(Image.open(path).resize((side, side), Image.Resampling.BILINEAR))
    for picture in (path, np.asarray(Image.open(path))):
        assert np.abs(fitted(ie.Preprocess(), picture, spec)[0] - expected).max() <= 5


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({}, "`std: 1` for raw pixels"),
        (
            {"mean": (0.485, 0.456, 0.406), "std": 0.2},
            r"mean \[123.675, 116.28, 103.53\] and std 51",
        ),
        ({"mean": 0.5}, "mean 127.5 and std 255"),
    ],
)
def test_a_normalisation_that_is_missing_or_for_unit_pixels_is_refused(settings, words):
    with pytest.raises(ie.InferenceEngineError, match=words):
        fitted(ie.Preprocess(**settings), NOISE, FLOAT)


def test_imagenet_follows_the_colour_order():
    red = np.full((2, 2, 3), (255, 0, 0), np.uint8)
    expected = [(1 - 0.485) / 0.229, -0.456 / 0.224, -0.406 / 0.225]
    for color, order in (("rgb", 1), ("bgr", -1)):
        array, _ = fitted(ie.Preprocess(normalize="imagenet", color=color), red, FLOAT)
        assert array[0, 0, 0].tolist() == pytest.approx(expected[::order], rel=1e-5)


def png_of_16_bits(values):
    """Pillow writes none in colour."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = struct.pack(">IIBBBBB", 2, 2, 16, 2 if len(values) == 3 else 0, 0, 0, 0)
    rows = zlib.compress((b"\0" + np.array(values * 2, ">u2").tobytes()) * 2)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + header) + chunk(b"IDAT" + rows) + chunk(b"IEND")


@pytest.mark.parametrize(
    ("values", "pixel"), [([2048], [128, 128, 128]), ([4095, 2048, 16], [255, 128, 1])]
)
def test_a_16_bit_picture_of_unclear_depth_needs_bits(values, pixel):
    with pytest.raises(ie.InputError, match="bits: 12"):
        fitted(ie.Preprocess(), png_of_16_bits(values), BYTES)
    with pytest.raises(ie.InputError, match="10 bits cannot hold"):
        fitted(ie.Preprocess(bits=10), png_of_16_bits(values), BYTES)
    assert (
        fitted(ie.Preprocess(bits=12), png_of_16_bits(values), BYTES)[0][0, 0, 0].tolist() == pixel
    )
    whole = png_of_16_bits([257 * level for level in pixel[: len(values)]])
    assert fitted(ie.Preprocess(), whole, BYTES)[0][0, 0, 0].tolist() == pixel


@pytest.mark.parametrize("kind", ["gif", "tiff", "png", "webp", "mpo"])
def test_several_frames_are_not_one_picture_unless_a_camera_added_them(tmp_path, kind):
    first, second = (Image.new("RGB", (8, 8), color) for color in ("white", "red"))
    first.save(path := tmp_path / f"p.{kind}", save_all=True, append_images=[second])
    if kind == "mpo":
        assert fitted(ie.Preprocess(), path, BYTES)[0].min() == 255
    else:
        with pytest.raises(ie.InputError, match="several frames or pages"):
            fitted(ie.Preprocess(), path, BYTES)


@pytest.mark.parametrize(("magic", "values"), [(b"P5", [2048]), (b"P6", [2048] * 3)])
def test_a_pgm_or_ppm_states_its_depth_only_by_a_white_below_65535(magic, values):
    def netpbm(white):
        return b"%s 2 2 %d\n" % (magic, white) + np.array(values * 4, ">u2").tobytes()

    with pytest.raises(ie.InputError, match="bits: 12"):
        fitted(ie.Preprocess(), netpbm(65535), BYTES)
    for white, bits in (65535, 12), (4095, None), (4095, 12):
        assert set(fitted(ie.Preprocess(bits=bits), netpbm(white), BYTES)[0].flat) == {128}


@pytest.mark.parametrize("opaque", [4095, 65535])
def test_deep_alpha_is_opaque_at_the_colours_depth_too(opaque):
    data = pytest.importorskip("cv2").imencode(".png", np.uint16([[[16, 2048, 4095, opaque]]]))[1]
    array, _ = fitted(ie.Preprocess(bits=12), data.tobytes(), BYTES)
    assert array[0, 0, 0].tolist() == [255, 128, 1]


def test_a_normalisation_that_a_quantised_input_cannot_hold_is_refused():
    spec = ie.TensorSpec("x", (1, 2, 2, 3), "uint8", ie.Quantization(1 / 128, 128))
    grey = np.full((2, 2, 3), 64, np.uint8)
    with pytest.raises(ie.InputError, match=r"clip that to 0 to 0\.992.*Leave them out"):
        fitted(ie.Preprocess(std=1), grey, spec)
    assert set(fitted(ie.Preprocess(mean=128, std=128), grey, spec)[0].flat) == {64}


def test_a_factor_given_as_std_is_told_from_a_std_for_unit_pixels():
    with pytest.raises(ie.InputError, match="to multiply by, give its inverse: std 255"):
        fitted(ie.Preprocess(std=1 / 255), np.zeros((2, 2, 3), np.uint8), FLOAT)


@pytest.mark.parametrize("size", ["320x240", "320 X 240", "320×240", (320, 240)])
def test_a_size_may_be_written_as_in_a_descriptor(size):
    assert ie.Preprocess(size=size).size == (320, 240)


def test_12_bit_colours_in_a_16_bit_jpeg_2000_are_not_read_as_dark(tmp_path):
    def read(level, dtype, **settings):
        pixels.opencv().imwrite(path := str(tmp_path / "p.jp2"), np.full((64, 64, 3), level, dtype))
        return fitted(ie.Preprocess(**settings), path, BYTES)[0].max()

    for settings in {}, {"bits": 12}:
        with pytest.raises(ie.InputError, match="fewer than its 16 bits"):
            read(4096, np.uint16, **settings)
    assert read(4096, np.uint16, bits=16) == read(16, np.uint8) == 16
    assert read(200 * 256, np.uint16) == 200
