import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import Image

import inference_engine as ie
from inference_engine.pictures.preprocess import Preprocess
from inference_engine.tensors import Quantization, TensorSpec
from tests.support import ROOT, fitted, python, shared

RGB = TensorSpec("image", (1, 2, 2, 3), "uint8")
ORANGE = Image.new("RGB", (5, 7), (200, 100, 0))


def palette(**info):
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 200, 100, 0])
    image.info.update(info)
    return image


@pytest.mark.parametrize(
    ("image", "extension", "pixel"),
    [
        (ORANGE, "bmp", [200, 100, 0]),
        (Image.new("L", (3, 3), 77), "png", [77, 77, 77]),
        (Image.new("1", (3, 3), 1), "png", [255, 255, 255]),
        (Image.new("I;16", (3, 3), 77 * 257), "png", [77, 77, 77]),
        (Image.new("RGBA", (3, 3), (0, 0, 0, 0)), "png", [255, 255, 255]),
        (Image.new("RGBA", (3, 3), (0, 0, 255, 51)), "png", [204, 204, 255]),
        (Image.new("LA", (3, 3), (9, 255)), "png", [9, 9, 9]),
        (Image.new("CMYK", (3, 3), (255, 0, 0, 0)), "tiff", [0, 255, 255]),
        (palette(), "gif", [200, 100, 0]),
        (palette(transparency=1), "png", [255, 255, 255]),
    ],
)
def test_every_kind_of_picture_gives_its_colour(tmp_path, image, extension, pixel):
    image.save(tmp_path / f"p.{extension}")
    array, _ = fitted(Preprocess(), tmp_path / f"p.{extension}", RGB)
    assert (array.dtype, array.tolist()) == (np.uint8, [[[pixel] * 2] * 2])


def test_deep_grey_keeps_its_transparency_and_which_end_is_white(tmp_path):
    grey = Image.new("I;16", (3, 3), 77 * 257)
    grey.save(tmp_path / "p.png", transparency=77 * 257)
    assert set(fitted(Preprocess(), tmp_path / "p.png", RGB)[0].flat) == {255}
    grey.save(path := tmp_path / "p.tiff")
    photometric = b"\x06\x01\x03\0\x01\0\0\0"  # Its tag, type and count, which its value follows.
    path.write_bytes(path.read_bytes().replace(photometric + b"\1", photometric + b"\0"))
    assert set(fitted(Preprocess(), path, RGB)[0].flat) == {255 - 77}


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # To be shown a quarter turn clockwise.
    Image.fromarray(np.array([[1, 2, 3], [4, 5, 6]], "B")).save(tmp_path / "p.png", exif=exif)
    array, steps = fitted(
        Preprocess(std=1), tmp_path / "p.png", TensorSpec("x", (1, 3, 2), "float32")
    )
    assert array.tolist() == [[[4, 1], [5, 2], [6, 3]]]
    assert "EXIF" in steps


@pytest.mark.parametrize(
    ("steps", "spec", "shape", "first_values", "words"),
    [
        (
            Preprocess(std=1),
            ((1, 4, 6, 3), "float32"),
            (1, 4, 6, 3),
            [200, 100, 0],
            "from 5x7 to 6x4",
        ),
        (Preprocess(), ((1, 2, 2, 3), "int8"), (1, 2, 2, 3), [72, -28, -128], "pixel - 128"),
        (Preprocess(color="bgr"), ((2, 2, 3), "uint8"), (2, 2, 3), [0, 100, 200], "BGR, HWC"),
        (Preprocess(color="grey"), ((2, 2, 3), "uint8"), (2, 2, 3), [118] * 3, "grey"),
        (Preprocess(), ((1, 3, 1, 2), "uint8"), (1, 3, 1, 2), [200, 200, 100], "NCHW"),
        (Preprocess(), ((-1, -1, -1, 4), "uint8"), (1, 7, 5, 4), [200, 100, 0, 255], "RGBA"),
        (Preprocess(size=(3, 2)), ((1, -1, -1, 1), "uint8"), (1, 2, 3, 1), [118], "grey"),
        (
            Preprocess(mean=(100,), std=(100, 50, 25)),
            ((1, 2, 2, 3), "float32"),
            (1, 2, 2, 3),
            [1, 0, -4],
            "(pixel - 100) / [100, 50, 25]",
        ),
        (
            Preprocess(std=(100,)),
            ((1, 2, 2, 3), "int8", Quantization(0.25, -5)),
            (1, 2, 2, 3),
            [3, -1, -5],
            "quantised",
        ),
    ],
)
def test_the_tensor_follows_the_model_and_the_steps_are_stated(
    steps, spec, shape, first_values, words
):
    for picture in (ORANGE, np.asarray(ORANGE)):
        array, stated = fitted(steps, picture, TensorSpec("x", *spec))
        assert (array.shape, array.ravel()[: len(first_values)].tolist()) == (shape, first_values)
        assert words in stated


@pytest.mark.parametrize(
    ("steps", "picture", "spec", "words"),
    [
        (Preprocess(), ORANGE, TensorSpec("x", (1, 4), "float32"), "not the shape of one picture"),
        (Preprocess(), "absent.jpg", RGB, "absent.jpg cannot be read: No such file"),
        (Preprocess(), np.zeros((2, 2, 3)), RGB, "needs uint8 pixels"),
        (Preprocess(size=(3, 3)), ORANGE, RGB, "Correct the size"),
        (Preprocess(mean=(1, 2)), ORANGE, RGB, "mean has 2 values"),
        (Preprocess(std=(0,)), ORANGE, RGB, "cannot be 0"),
        (Preprocess(std=(255,)), ORANGE, RGB, "no quantisation"),
    ],
)
def test_what_cannot_work_is_an_input_error(steps, picture, spec, words):
    with pytest.raises(ie.InputError, match=words):
        fitted(steps, picture, spec)


def test_settings_may_be_written_loosely():
    loose = Preprocess(size=8, color="BGR", mean=127.5, std=np.array([1, 2, 3]))
    assert loose == Preprocess(size=(8, 8), color="bgr", mean=(127.5,), std=(1.0, 2.0, 3.0))
    assert Preprocess(color="Grayscale").color == "grey"


@pytest.mark.parametrize(
    "setting", [{"color": "yuv"}, {"size": (1, 2, 3)}, {"size": 0}, {"mean": "dark"}, {"std": {}}]
)
def test_a_setting_that_means_nothing_is_refused(setting):
    with pytest.raises(ie.InputError, match=f"^{next(iter(setting))}="):
        Preprocess(**setting)


def encoded(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview, io.BytesIO])
def test_encoded_bytes_are_a_picture(kind):
    array, _ = fitted(Preprocess(), kind(encoded(ORANGE, "png")), RGB)
    assert array[0, 0, 0].tolist() == [200, 100, 0]


def test_bytes_are_never_a_path_or_a_program(tmp_path):
    ORANGE.save(tmp_path / "p.png")
    with pytest.raises(ie.InputError, match="not a kind of picture"):
        fitted(Preprocess(), bytes(tmp_path / "p.png"), RGB)
    with pytest.raises(ie.InputError, match="PostScript"):
        fitted(Preprocess(), encoded(ORANGE, "eps"), RGB)


@pytest.mark.parametrize("picture", [None, 3, [[1, 2]], {}])
def test_another_type_is_told_the_accepted_ones(picture):
    with pytest.raises(ie.InputError, match="a path, encoded bytes, a PIL image or a NumPy array"):
        fitted(Preprocess(), picture, RGB)


@pytest.mark.parametrize(
    ("values", "pixels"),
    [
        (np.float32([0.2, 1]), [51, 255]),
        (np.float32([3.4, 200]), [3, 200]),
        (np.int32([3, 200]), [3, 200]),
        (np.int32([257, 65535]), [1, 255]),
        (np.float32([0, 1.5]), None),
        (np.float32([-1, 1]), None),
        (np.float32([0, np.nan]), None),
        (np.int32([0, 1000]), None),
        (np.int32([0, 2**30]), None),
    ],
)
def test_a_32_bit_tiff_shows_its_content_or_is_refused(values, pixels):
    tiff, spec = encoded(Image.fromarray(values[None]), "tiff"), TensorSpec("x", (1, 1, 2, 1), "B")
    if pixels:
        assert fitted(Preprocess(), tiff, spec)[0].ravel().tolist() == pixels
    else:
        with pytest.raises(ie.InputError, match="unclear which is white"):
            fitted(Preprocess(), tiff, spec)


def test_the_field_cases_of_a_float_tiff_and_a_letterbox():
    case = shared("cases/field/float-tiff")
    assert ie.load(case / "model.tflite").preprocess(case / "picture.tif", std=1).max() > 200
    case = shared("cases/field/letterbox")
    array = ie.load(case / "model.yaml").preprocess(case / "picture.png", std=1)
    assert array.tolist() == np.load(case / "data.npz")["out_preprocessed"].tolist()


@pytest.mark.parametrize(
    ("fit", "rows"),
    [("letterbox", [[9] * 4, [1, 2, 3, 4], [5, 6, 7, 8], [9] * 4]), ("crop", [[2, 3], [6, 7]])],
)
@pytest.mark.parametrize("resample", ["linear", "antialias"])
def test_a_picture_can_keep_its_aspect_ratio(fit, rows, resample):
    spec = TensorSpec("x", (1, len(rows), len(rows), 1), "uint8")
    pixels = np.uint8([[1, 2, 3, 4], [5, 6, 7, 8]])
    array, _ = fitted(Preprocess(fit=fit, fill=9, resample=resample), pixels, spec)
    assert array[0, ..., 0].tolist() == rows


@given(st.tuples(*[st.integers(1, 300)] * 4))
def test_a_frame_gets_exactly_the_pixels_of_pillows_bilinear_resize(sizes):
    assume(sizes[0] <= 4 * sizes[2] or sizes[1] <= 4 * sizes[3])
    frame = np.random.default_rng(0).integers(0, 256, (*sizes[:2], 3), np.uint8)[::-1]
    array, _ = fitted(Preprocess(), frame, TensorSpec("x", (*sizes[2:], 3), "uint8"))
    expected = Image.fromarray(frame).resize(sizes[:1:-1], Image.Resampling.BILINEAR)
    assert np.array_equal(array, expected)
    assert not np.shares_memory(array, frame)


@pytest.mark.parametrize("size", [(13_000, 13_000), (20_000, 20_000), (1, 1_000_000)])
def test_a_huge_picture_is_refused_within_a_cap_on_memory_and_time(tmp_path, size):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", *size, 1, 0, 0, 0, 0))
    rows = zlib.compress(bytes((1 + (size[0] + 7) // 8) * size[1]), 1)
    png = b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT" + rows) + chunk(b"IEND")
    (tmp_path / "p.png").write_bytes(png)
    code = """if True:
        import resource, sys, time, PIL.Image, inference_engine as ie
        from tests.support import fitted
        steps, spec = ie.Preprocess(), ie.TensorSpec("x", (1, 224, 224, 3), "uint8")
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (64 << 20),) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 2,) * 2)
        fitted(steps, sys.argv[1], spec)
    """
    assert "the limit is 67,108,864 pixels" in python(code, tmp_path / "p.png", cwd=ROOT).stderr


def test_a_jpeg_past_the_limit_is_decoded_smaller_unless_it_is_progressive(monkeypatch):
    monkeypatch.setattr("inference_engine.pictures.reading.MAX_PIXELS", 1000)
    photo = Image.new("RGB", (64, 48), "white")
    array, steps = fitted(
        Preprocess(), encoded(photo, "jpeg"), TensorSpec("x", (1, 8, 8, 3), "uint8")
    )
    assert (array.min(), "decoded at 32x24" in steps) == (255, True)
    with pytest.raises(ie.InputError, match="is 64x48 pixels"):
        fitted(Preprocess(), encoded(photo, "jpeg", progressive=True), RGB)
