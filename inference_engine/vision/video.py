"""Reads the frames of a video file, a camera or a stream's URL, and writes a video.

Files and URLs go through PyAV, since OpenCV reports neither a lost frame nor a failed write.
"""

from __future__ import annotations

import contextlib
import numbers
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from inference_engine._util.libraries import needed_for
from inference_engine._util.log import warn
from inference_engine._util.text import is_url, listing, without_secrets
from inference_engine.errors import InferenceEngineError, InputError
from inference_engine.pictures.pixels import converted, opencv
from inference_engine.pictures.reading import check_size
from inference_engine.tensors import Array

#: The codec and the pixel format for each kind of file that can be written.
CODECS = dict.fromkeys((".mp4", ".mov", ".mkv"), ("mpeg4", "yuv420p")) | {
    ".avi": ("mjpeg", "yuvj420p")
}
#: For how many seconds a URL may give no frame, by default.
TIMEOUT = 15.0
_USUAL_RATE = 30.0
#: It counts the usual rates exactly, and is within MPEG-4's limit.
_TICKS_A_SECOND = 60_000
_NETWORK_OPTIONS = {
    # A server must not lead to a file of this machine.
    "protocol_whitelist": "http,https,httpproxy,tcp,tls,udp,rtp,rtmp,rtmps,srt,crypto",
    "rtsp_flags": "prefer_tcp",  # UDP loses parts of frames.
    "analyzeduration": "500000",  # In microseconds. By default the first frame takes 5 s.
    "fpsprobesize": "0",  # Or the first result would wait for further frames.
    "tls_verify": "1",
}
_SECONDS_BETWEEN_TRIES = 0.25


class Frame:
    """Its pixels are converted when they are first wanted, which a dropped frame's never are."""

    def __init__(self, convert: Callable[[], Array], seconds: float) -> None:
        self._pixels: Array | Callable[[], Array] = convert
        self.seconds = seconds

    @property
    def pixels(self) -> Array:
        if callable(self._pixels):
            self._pixels = self._pixels()
        return self._pixels


class Video:
    """A source of frames. Only the thread that reads it may close it. Any may set `stopping`."""

    #: Whether frames come at their own pace, however slowly they are taken.
    live = True
    rate = _USUAL_RATE
    #: How many frames its header promises, if it says.
    length: int | None = None

    def __init__(self, name: str) -> None:
        self.name, self.stopping = name, threading.Event()

    def __iter__(self) -> Iterator[Frame]:
        raise NotImplementedError

    def close(self) -> None:
        pass


def open_video(source: Any, color: str = "bgr", timeout: float = TIMEOUT) -> Video:
    """A file, a camera by its number or its path, a URL, or an app's own frames."""
    source = os.fspath(source) if isinstance(source, os.PathLike) else source
    if isinstance(source, Iterable) and not isinstance(source, str | bytes | np.ndarray):
        return _OwnFrames(source)
    if not isinstance(source, str | int):
        kinds = "a file, a camera, a URL or an iterable of frames"
        raise InputError(f"A stream's source is {kinds}, not {type(source).__name__}.")
    if color not in ("rgb", "bgr"):
        raise InputError(f"A video's frames are given in rgb or bgr, not in {color}.")
    if not (isinstance(timeout, numbers.Real) and timeout > 0):
        raise InputError(f"timeout={timeout!r} is not valid. Give a number of seconds above 0.")
    if isinstance(source, int) or (source.isdecimal() and not os.path.exists(source)):
        return _Camera(int(source), color)
    if is_url(source):
        return _Url(source, color, timeout)
    if not os.path.exists(source):
        raise InputError(f"{without_secrets(source)} does not exist.")
    return _File(source, color) if os.path.isfile(source) else _Camera(source, color)


class _OwnFrames(Video):
    def __init__(self, frames: Iterable[Any]) -> None:
        super().__init__("the frames")
        self._frames, self.live = frames, not isinstance(frames, Sequence)

    def __iter__(self) -> Iterator[Frame]:
        start = time.monotonic()
        for pixels in self._frames:
            if not isinstance(pixels, np.ndarray):
                raise InputError(f"A frame must be an array, not {type(pixels).__name__}.")
            # A copy, since a camera may fill the same buffer again.
            yield Frame(partial(np.asarray, pixels.copy()), time.monotonic() - start)


class _Camera(Video):
    def __init__(self, source: str | int, color: str) -> None:
        super().__init__(f"Camera {source}")
        cv2, self._color = opencv(), color
        self._capture = cv2.VideoCapture(source, cv2.CAP_V4L2)
        if not self._capture.isOpened():
            raise InputError(
                f"{self.name} cannot be opened.",
                advice="Check that it is plugged in and free, and that you may read it.",
            )
        self.rate = _believable(self._capture.get(cv2.CAP_PROP_FPS))

    def __iter__(self) -> Iterator[Frame]:
        count, start = 0, time.monotonic()
        while (pixels := self._capture.read()[1]) is not None:
            yield Frame(partial(converted, pixels, "bgr", self._color), time.monotonic() - start)
            count += 1
        raise InputError(f"{self.name} stopped giving frames after {count:,}.")

    def close(self) -> None:
        self._capture.release()


class _File(Video):
    live = False

    def __init__(self, name: str, color: str) -> None:
        super().__init__(name)
        av = self._av = _pyav()
        self._errors_seen = av.logging.get_last_error()[0]
        # One for all frames, since making one takes longer than using it.
        reformat = av.video.reformatter.VideoReformatter().reformat
        # Newer releases would spread a frame over threads, which costs more than it saves.
        alone = {"threads": 1} if "threads" in (reformat.__doc__ or "") else {}
        self._convert = partial(reformat, format=f"{color}24", **alone)
        self._converting = threading.Lock()
        if cause := self._open():
            raise InputError(f"{name} {cause}.")
        self.rate = _believable(float(self._stream.average_rate or self._stream.guessed_rate or 0))
        self.length = self._stream.frames or None

    def _open(self) -> str | None:
        """What is wrong, if it fails."""
        # A playlist must not lead to the network.
        failed = self._connect(f"file:{os.path.abspath(self.name)}", {"protocol_whitelist": "file"})
        return failed and "is damaged, or is no picture or video that can be read"

    def _connect(self, url: str, options: dict[str, str], timeout: Any = None) -> str | None:
        """The cause of a failure. PyAV's own error would carry the URL, and so its password."""
        try:
            self._container = self._av.open(
                url, container_options=options, metadata_errors="replace", timeout=timeout
            )
        except (self._av.FFmpegError, ValueError) as error:
            return self._cause(error)
        videos = [stream for stream in self._container.streams.video if stream.codec_context]
        if not videos:
            self.close()
            return "it has no video that can be decoded"
        self._stream = videos[0]
        check_size(self.name, self._stream.width, self._stream.height)
        return None

    def _cause(self, error: Exception) -> str:
        if isinstance(error, self._av.ExitError):
            return "it does not answer"
        return str(getattr(error, "strerror", "it is not valid"))

    def __iter__(self) -> Iterator[Frame]:
        """An InputError follows the last sound frame of a video that is damaged or cut short."""
        count, start, reason = 0, None, None
        try:
            for frame in self._decoded():
                start = frame.time if start is None else start
                # A bare stream, such as .h264, has no clock.
                seconds = count / self.rate if frame.time is None else frame.time - start
                yield Frame(partial(self._pixels, frame), seconds)
                count += 1
        except _CutShortError:
            reason = f"ends after {count:,} of {self.length:,} frames"
        except _LossError as error:
            reason = f"is damaged after {count:,} frames: {error}"
        except self._av.FFmpegError as error:
            reason = f"is damaged after {count:,} frames: {self._cause(error)}"
        if reason or not count:
            raise InputError(f"{self.name} {reason or 'is damaged, or has no frames'}.")

    def close(self) -> None:
        self._container.close()

    def _pixels(self, frame: Any) -> Array:
        check_size(self.name, frame.width, frame.height)
        with self._converting:
            pixels = self._convert(frame).to_ndarray()
        return np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)))

    def _decoded(self) -> Iterator[Any]:
        """A gap in time may be a varying rate. So it goes by what FFmpeg reports."""
        packets, format = 0, self._container.format.name
        latest, has_gap, has_complaint = None, False, False
        for packet in self._container.demux(self._stream):
            if self._complainer() == format:
                raise _LossError("a part of it cannot be read")
            if packet.is_corrupt:  # The file has ended in the middle of it.
                raise _CutShortError if self.length else _LossError("a frame is incomplete")
            if packet.size:
                # An AVI repeats a frame by an empty packet, which only its successor's time shows.
                packets = packet.dts + 1 if format == "avi" else packets + 1
            frames = packet.decode()
            has_complaint |= self._complainer() is not None and latest is not None
            for frame in frames:
                if frame.is_corrupt:
                    raise _LossError("a frame is incomplete")
                if latest is not None and frame.time is not None:
                    has_gap |= frame.time - latest > 1.5 / self.rate
                # Such a stream passes over damage in silence, and only the decoder misses it.
                if format in ("mpegts", "mpeg") and has_gap and has_complaint:
                    raise _LossError("frames are missing")
                latest = frame.time
                yield frame
            self._complainer()  # What the app logged meanwhile is not about this video.
        if format == "avi" and packets < (self.length or 0) - 2:
            raise _CutShortError
        # An MP4 counts frames that were trimmed away, but its index says where each one lies.
        index = getattr(self._stream, "index_entries", ())  # An older PyAV does not show it.
        if self.length and len(index) and index[len(index) - 1].pos >= self._container.size > 0:
            raise _CutShortError

    def _complainer(self) -> str | None:
        """The part of FFmpeg that has logged an error since the last call, if any has."""
        count, last = self._av.logging.get_last_error()
        is_new, self._errors_seen = count != self._errors_seen, count
        return str(last[1]) if is_new else None


class _Url(_File):
    """A live stream, or a recording that has an end and so is read as a file is."""

    def __init__(self, url: str, color: str, timeout: float) -> None:
        self._url, self._timeout = url, timeout
        super().__init__(without_secrets(url), color)
        is_playlist = self._container.format.name in ("hls", "dash", "sdp")
        has_size = (self._container.size or 0) > 0
        self.live = not self._container.duration and (is_playlist or not has_size)

    def _open(self) -> str | None:
        import ssl

        options, trusted = _NETWORK_OPTIONS, ssl.get_default_verify_paths().cafile
        if trusted:  # PyAV's FFmpeg does not know where this system keeps its certificates.
            options = options | {"ca_file": trusted}
        # A third, so that a stall leaves time to connect again.
        cause = self._connect(self._url, options, min(self._timeout / 3, 60))
        return cause and f"cannot be opened: {cause}"

    def __iter__(self) -> Iterator[Frame]:
        return self._reconnecting() if self.live else super().__iter__()

    def _reconnecting(self) -> Iterator[Frame]:
        start = self._latest = time.monotonic()
        trouble: str | None = None
        while not self._is_overdue():
            if trouble is None:
                try:
                    for frame in self._sound_frames():
                        self._latest = time.monotonic()
                        yield Frame(partial(self._pixels, frame), self._latest - start)
                    trouble = "has ended or stalled"
                except self._av.FFmpegError as error:
                    trouble = f"broke off: {self._cause(error)}"
                self.close()
            if self.stopping.wait(_SECONDS_BETWEEN_TRIES):
                return
            if not self._is_overdue():
                earlier, trouble = trouble, self._open()
                if trouble is None:
                    warn(f"{self.name} {earlier}. It is connected again.")
        raise InputError(
            f"{self.name} has given no frame for {self._timeout:g} s: it {trouble or 'is silent'}.",
            advice="Check the camera and the network, or allow a longer timeout.",
        )

    def _is_overdue(self) -> bool:
        return time.monotonic() > self._latest + self._timeout

    def _sound_frames(self) -> Iterator[Any]:
        """A live stream starts between key frames, and mends itself at the next after a loss."""
        for packet in self._container.demux():  # Sound too, which may go on without pictures.
            if self._is_overdue() or self.stopping.is_set():
                return
            if packet.stream is self._stream:
                with contextlib.suppress(self._av.InvalidDataError):
                    yield from (frame for frame in packet.decode() if not frame.is_corrupt)


class Recorder:
    """Writes BGR frames. The file is made at the first, and can be played once this is closed."""

    def __init__(self, path: str, rate: float) -> None:
        from fractions import Fraction

        extension = os.path.splitext(path)[1].lower()
        if extension not in CODECS:
            raise InputError(f"{path} must end in {listing(CODECS, 'or')} to hold a video.")
        self._av, self._path, self._codec = _pyav(), path, CODECS[extension]
        self._rate = Fraction(rate).limit_denominator(1001)
        #: An AVI has a slot for each frame, so frames that come faster than `rate` slow it down.
        self.keeps_times = extension != ".avi"
        self._tick = Fraction(1, _TICKS_A_SECOND) if self.keeps_times else 1 / self._rate
        self._container: Any = None
        self._ticks: int | None = None

    def write(self, pixels: Array, seconds: float = 0) -> None:
        """It is shown from that time on, or else right after the frame before."""
        with self._explained():
            if self._container is None:
                self._open(*pixels.shape[1::-1])
            frame = self._av.VideoFrame.from_ndarray(pixels, format="bgr24")
            ticks = max(round(seconds / self._tick), 0)
            if self._ticks is not None and ticks <= self._ticks:
                ticks = self._ticks + round(1 / self._rate / self._tick)
            frame.pts, frame.time_base, self._ticks = ticks, self._tick, ticks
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
        self._stream.codec_context.time_base = self._tick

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
    with needed_for("A video file or stream", extra="vision"):
        import av
    # With a level, it counts errors. It is set anew, since an OpenCV on the same FFmpeg takes the
    # log over. PANIC prints nothing.
    av.logging.set_level(av.logging.get_level() or av.logging.PANIC)
    av.logging.set_skip_repeated(False)
    return av
