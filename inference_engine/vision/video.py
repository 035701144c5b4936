"""Reads the frames of a video file or a camera, and writes a video.

Files go through PyAV, since OpenCV reports neither a lost frame nor a failed write.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from inference_engine._util.text import listing
from inference_engine.errors import BackendUnavailableError, InferenceEngineError, InputError
from inference_engine.pictures.pixels import opencv
from inference_engine.pictures.reading import check_size
from inference_engine.tensors import Array

#: The codec and the pixel format for each kind of file that can be written.
CODECS = dict.fromkeys((".mp4", ".mov", ".mkv"), ("mpeg4", "yuv420p")) | {
    ".avi": ("mjpeg", "yuvj420p")
}
_USUAL_RATE = 30.0


class Frame(NamedTuple):
    #: In BGR.
    pixels: Array
    seconds: float


def open_video(source: str | int) -> Camera | VideoFile:
    """A file, or a camera by its number or its path under /dev."""
    is_file = isinstance(source, str) and os.path.isfile(source)
    return VideoFile(str(source)) if is_file else Camera(source)


class Camera:
    length = None

    def __init__(self, source: str | int) -> None:
        cv2 = self._cv2 = opencv()
        self.name = f"Camera {source}"
        self._capture = cv2.VideoCapture(source, cv2.CAP_V4L2)
        if not self._capture.isOpened():
            raise InputError(
                f"{self.name} cannot be opened.",
                advice="Check that it is plugged in and free, and that you may read it.",
            )
        self.rate = _believable(self._capture.get(cv2.CAP_PROP_FPS))

    def __iter__(self) -> Iterator[Frame]:
        count, start = 0, None
        while (pixels := self._capture.read()[1]) is not None:
            clock = self._capture.get(self._cv2.CAP_PROP_POS_MSEC) / 1000
            start = clock if start is None else start
            yield Frame(pixels, clock - start or count / self.rate)
            count += 1
        raise InputError(f"{self.name} stopped giving frames after {count:,}.")

    def close(self) -> None:
        self._capture.release()


class VideoFile:
    def __init__(self, path: str) -> None:
        av = self._av = _pyav()
        self.name = path
        self._errors_seen = av.logging.get_last_error()[0]
        try:
            # A playlist must not lead to the network.
            options = {"protocol_whitelist": "file"}
            self._container = av.open(
                f"file:{os.path.abspath(path)}",
                container_options=options,
                metadata_errors="replace",
            )
            stream = self._stream = self._container.streams.video[0]
            size = stream.codec_context.width, stream.codec_context.height
        except (av.FFmpegError, IndexError, AttributeError):
            raise InputError(
                f"{path} is damaged, or is no picture or video that can be read."
            ) from None
        check_size(path, *size)
        self.rate = _believable(float(stream.average_rate or stream.guessed_rate or 0))
        #: How many frames its header promises, if it says.
        self.length: int | None = stream.frames or None

    def __iter__(self) -> Iterator[Frame]:
        """An InputError follows the last sound frame of a video that is damaged or cut short."""
        count, start = 0, None
        try:
            for frame in self._decoded():
                start = frame.time if start is None else start
                # A bare stream, such as .h264, has no clock.
                seconds = count / self.rate if frame.time is None else frame.time - start
                upright = np.rot90(frame.to_ndarray(format="bgr24"), round(frame.rotation / 90))
                yield Frame(np.ascontiguousarray(upright), seconds)
                count += 1
        except (self._av.FFmpegError, _LossError) as error:
            cause = str(getattr(error, "strerror", error)).strip().rstrip(".")
            reason = f"{self.name} is damaged after {count:,} frames: {cause}."
            if isinstance(error, _CutShortError):
                reason = f"{self.name} ends after {count:,} of {self.length:,} frames."
            raise InputError(reason) from None
        if not count:
            raise InputError(f"{self.name} is damaged, or has no frames.")

    def close(self) -> None:
        self._container.close()

    def _decoded(self) -> Iterator[Any]:
        """Gaps in time say nothing, as the rate may vary. So it goes by what FFmpeg reports."""
        packets, format = 0, self._container.format.name
        for packet in self._container.demux(self._stream):
            count, last = self._av.logging.get_last_error()
            if count != self._errors_seen and last[1] == format:
                raise _LossError(last[2])  # The container's reader has skipped something.
            if packet.is_corrupt:  # The file has ended in the middle of it.
                raise _CutShortError if self.length else _LossError("a frame is incomplete")
            if packet.size:
                # An AVI repeats a frame by an empty packet, which only its successor's time shows.
                packets = packet.dts + 1 if format == "avi" else packets + 1
            for frame in packet.decode():
                if frame.is_corrupt:
                    raise _LossError("a frame is incomplete")
                yield frame
            self._errors_seen = self._av.logging.get_last_error()[0]
        # An MP4 counts frames that were trimmed away, and reports a missing one by itself.
        if format == "avi" and packets < (self.length or 0) - 2:
            raise _CutShortError


class Recorder:
    """Writes BGR frames. The file is made at the first, and can be played once this is closed."""

    def __init__(self, path: str, rate: float) -> None:
        extension = os.path.splitext(path)[1].lower()
        if extension not in CODECS:
            raise InputError(f"{path} must end in {listing(CODECS, 'or')} to hold a video.")
        self._av, self._path, self._codec = _pyav(), path, CODECS[extension]
        self._rate = Fraction(rate).limit_denominator(1001)
        self._container: Any = None

    def write(self, pixels: Array) -> None:
        with self._explained():
            if self._container is None:
                self._open(*pixels.shape[1::-1])
            frame = self._av.VideoFrame.from_ndarray(pixels, format="bgr24")
            self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        container, self._container = self._container, None
        if container is not None:
            with self._explained(), container:
                container.mux(self._stream.encode(None))

    def _open(self, width: int, height: int) -> None:
        path = os.path.abspath(self._path)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        self._container = self._av.open(f"file:{path}", "w")
        codec, pixel_format = self._codec
        self._stream = self._container.add_stream(codec, self._rate, {"qmin": "2", "qmax": "4"})
        self._stream.width, self._stream.height, self._stream.pix_fmt = width, height, pixel_format

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, self._av.FFmpegError) as error:
            raise InferenceEngineError(
                f"{self._path} cannot be written: {error.strerror}.",
                advice="Check its folder and the free space.",
            ) from None


class _LossError(Exception):
    """Frames are missing."""


class _CutShortError(_LossError):
    """Its header promises more."""


def _believable(rate: float) -> float:
    return rate if 0 < rate < 1000 else _USUAL_RATE


def _pyav() -> Any:
    try:
        import av
    except ImportError:
        raise BackendUnavailableError(
            "A video file needs PyAV, which cannot be imported.",
            advice='To install it: pip install "inference-engine[vision]"',
        ) from None
    if av.logging.get_level() is None:
        av.logging.set_level(av.logging.PANIC)  # From then on it counts errors, and prints none.
    av.logging.set_skip_repeated(False)
    return av
