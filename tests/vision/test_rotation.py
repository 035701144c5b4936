"""`.ci/pythons` also runs these on the lowest releases that pyproject.toml allows."""

import struct

import numpy as np
import pytest
from PIL import Image

import inference_engine as ie
from inference_engine.vision.video import Recorder, open_video
from tests.support import described

#: Wide, and white on the left. Turned clockwise it is tall, and white at the top.
STORED = np.zeros((32, 64, 3), np.uint8)
STORED[:, :32] = 255


@pytest.mark.parametrize("kind", ["jpeg", "png", "tiff"])
def test_a_picture_is_turned_upright(tmp_path, kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(STORED).save(tmp_path / f"p.{kind}", exif=exif)
    fitter = described(ie.TensorSpec("x", (-1, -1, 3), "uint8")).fitter()
    array, origin = fitter(tmp_path / f"p.{kind}")
    assert (array.shape, origin.placement.source) == ((64, 32, 3), (32, 64))
    assert array[:24].min() > 240 and array[40:].max() < 15


def test_a_video_is_turned_upright(tmp_path):
    recorder = Recorder(str(path := tmp_path / "v.mp4"), 10)
    recorder.write(STORED)
    recorder.close()
    data = bytearray(path.read_bytes())
    matrix = data.index(b"tkhd") + 44
    data[matrix : matrix + 20] = struct.pack(">5i", 0, 1 << 16, 0, -(1 << 16), 0)
    path.write_bytes(data)
    (frame,) = open_video(str(path))
    assert frame.pixels.shape == (64, 32, 3)
    assert frame.pixels[:24].min() > 240 and frame.pixels[40:].max() < 15
