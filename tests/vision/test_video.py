from fractions import Fraction

import av
import numpy as np
import pytest

import inference_engine as ie
from inference_engine.vision.video import Recorder, open_video


def noise(count):
    return np.random.default_rng(0).integers(0, 256, (count, 48, 64, 3), np.uint8)


def film(path, times):
    """With a frame at each of these thirtieths of a second."""
    with av.open(str(path), "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("mpeg4", 30, width=64, height=48)
        for pixels, time in zip(noise(len(times)), times, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, format="bgr24")
            frame.pts, frame.time_base = time, Fraction(1, 30)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


@pytest.mark.parametrize("kind", ["mkv", "mp4", "avi", "ts"])
def test_a_variable_rate_is_no_loss(tmp_path, kind):
    times = [*range(20), *range(200, 220)]
    frames = list(open_video(str(film(tmp_path / f"v.{kind}", times))))
    assert [round(30 * frame.seconds) for frame in frames] == times


@pytest.mark.parametrize("kind", ["mkv", "mp4", "avi", "ts"])
@pytest.mark.parametrize("damage", ["zeroed", "cut"])
def test_lost_frames_are_an_error(tmp_path, kind, damage):
    data = (path := film(tmp_path / f"v.{kind}", range(300))).read_bytes()
    third = len(data) // 3
    path.write_bytes(
        data[:third] + (bytes(third) + data[2 * third :] if damage == "zeroed" else b"")
    )
    with pytest.raises(ie.InputError, match=r"(damaged|ends) after"):
        list(open_video(str(path)))


@pytest.mark.parametrize("kind", ["mkv", "mp4", "avi"])
def test_a_full_disk_is_an_error(tmp_path, kind):
    (path := tmp_path / f"v.{kind}").symlink_to("/dev/full")
    recorder = Recorder(str(path), 30)
    with pytest.raises(ie.InferenceEngineError, match="No space left"):
        for pixels in noise(5):
            recorder.write(pixels)
        recorder.close()
