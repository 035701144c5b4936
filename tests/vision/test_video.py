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


def test_an_mp4_that_ends_between_two_frames_is_cut_short(tmp_path):
    with av.open(str(path := film(tmp_path / "v.mp4", range(40)))) as container:
        starts = [packet.pos for packet in container.demux()]
    path.write_bytes(path.read_bytes()[: starts[25]])
    with pytest.raises(ie.InputError, match="ends after 25 of 40 frames"):
        list(open_video(str(path)))


def test_frames_that_a_transport_stream_loses_in_silence_are_an_error(tmp_path):
    with av.open(str(path := tmp_path / "v.ts"), "w") as container:
        stream = container.add_stream(
            "libx264", 30, {"g": "15", "threads": "1"}, width=64, height=48
        )
        for shift in range(120):
            pixels = np.roll(noise(1)[0] // 8, shift, 1)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="bgr24")))
        container.mux(stream.encode(None))
    data = path.read_bytes()
    assert len(list(open_video(str(path)))) == 120
    # The counter in a packet's header has four bits, so it misses a loss of 16 packets of video.
    packets = [data[start : start + 188] for start in range(0, len(data), 188)]
    video = [number for number, packet in enumerate(packets) if packet[1:3] in (b"A\0", b"\1\0")]
    starts = [place for place, number in enumerate(video) if packets[number][1] == ord("A")]
    first = next(place for place in starts[25:] if place + 16 in starts)
    lost = video[first : first + 16]
    path.write_bytes(b"".join(each for number, each in enumerate(packets) if number not in lost))
    with pytest.raises(ie.InputError, match="frames are missing"):
        list(open_video(str(path)))


@pytest.mark.parametrize("kind", ["mkv", "mp4", "avi"])
def test_a_full_disk_is_an_error(tmp_path, kind):
    (path := tmp_path / f"v.{kind}").symlink_to("/dev/full")
    recorder = Recorder(str(path), 30)
    with pytest.raises(ie.InferenceEngineError, match="No space left"):
        for pixels in noise(5):
            recorder.write(pixels)
        recorder.close()
