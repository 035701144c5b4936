import numpy as np
import pytest
from PIL import Image

import inference_engine as ie
from inference_engine.tensors import Quantization, TensorSpec
from inference_engine.vision.preprocess import Preprocess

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
    array, _ = Preprocess().apply(tmp_path / f"p.{extension}", RGB)
    assert (array.dtype, array.tolist()) == (np.uint8, [[[pixel] * 2] * 2])


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # To be shown a quarter turn clockwise.
    Image.fromarray(np.array([[1, 2, 3], [4, 5, 6]], "B")).save(tmp_path / "p.png", exif=exif)
    array, steps = Preprocess().apply(tmp_path / "p.png", TensorSpec("x", (1, 3, 2), "float32"))
    assert array.tolist() == [[[4, 1], [5, 2], [6, 3]]]
    assert "EXIF" in steps


@pytest.mark.parametrize(
    ("steps", "spec", "shape", "first_values", "words"),
    [
        (Preprocess(), ((1, 4, 6, 3), "float32"), (1, 4, 6, 3), [200, 100, 0], "from 5x7 to 6x4"),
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
        array, stated = steps.apply(picture, TensorSpec("x", *spec))
        assert (array.shape, array.ravel()[: len(first_values)].tolist()) == (shape, first_values)
        assert words in stated


@pytest.mark.parametrize(
    ("steps", "picture", "spec", "words"),
    [
        (Preprocess(), ORANGE, TensorSpec("x", (1, 4), "float32"), "not the shape of one picture"),
        (Preprocess(), "absent.jpg", RGB, "absent.jpg cannot be read: No such file"),
        (Preprocess(), np.zeros((2, 2, 3)), RGB, "float64, not uint8"),
        (Preprocess(size=(3, 3)), ORANGE, RGB, "Correct the size"),
        (Preprocess(mean=(1, 2)), ORANGE, RGB, "mean has 2 values"),
        (Preprocess(std=(0,)), ORANGE, RGB, "cannot be 0"),
        (Preprocess(std=(255,)), ORANGE, RGB, "no quantisation"),
    ],
)
def test_what_cannot_work_is_an_input_error(steps, picture, spec, words):
    with pytest.raises(ie.InputError, match=words):
        steps.apply(picture, spec)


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
