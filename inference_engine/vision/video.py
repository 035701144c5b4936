"""Reads the frames of a video file or a camera, and writes a video, through OpenCV."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from inference_engine._util.log import warn
from inference_engine._util.text import listing
from inference_engine.errors import InferenceEngineError, InputError
from inference_engine.tensors import Array
from inference_engine.vision.fitting import opencv
from inference_engine.vision.pictures import check_size

#: The codec for each kind of file that OpenCV's wheels can write.
CODECS = {".mp4": "mp4v", ".mov": "mp4v", ".mkv": "mp4v", ".avi": "MJPG"}


class Frame(NamedTuple):
    #: In BGR.
    pixels: Array
    seconds: float


class Video:
    """A file, or a camera by its number or its path under /dev."""

    def __init__(self, source: str | int) -> None:
        cv2 = self._cv2 = opencv()
        self.is_camera = isinstance(source, int) or not os.path.isfile(source)
        self.name = f"Camera {source}" if self.is_camera else str(source)
        # An absolute path, since FFmpeg takes a name such as "http:x" for a protocol.
        where = source if isinstance(source, int) else os.path.abspath(source)
        self._capture = cv2.VideoCapture(where, cv2.CAP_V4L2 if self.is_camera else cv2.CAP_ANY)
        if not self._capture.isOpened():
            if self.is_camera:
                raise InputError(
                    f"{self.name} cannot be opened.",
                    advice="Check that it is plugged in and free, and that you may read it.",
                )
            raise InputError(f"{self.name} is damaged, or is no picture or video that can be read.")
        read = self._capture.get
        check_size(
            self.name,
            *(int(read(p)) for p in (cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT)),
        )
        self.rate: float = rate if 0 < (rate := read(cv2.CAP_PROP_FPS)) < 1000 else 30.0
        count = 0 if self.is_camera else int(read(cv2.CAP_PROP_FRAME_COUNT))
        #: How many frames its header promises, if it says.
        self.length = count if 0 < count < 1 << 31 else None

    def __iter__(self) -> Iterator[Frame]:
        """An InputError follows the last sound frame of a video that is damaged or cut short."""
        count, start, seconds = 0, None, 0.0
        while (pixels := self._capture.read()[1]) is not None:
            clock = self._capture.get(self._cv2.CAP_PROP_POS_MSEC) / 1000
            start = clock if start is None else start
            # A bare stream, such as .h264, has no clock.
            count, seconds = count + 1, clock - start or count / self.rate
            yield Frame(pixels, seconds)
        if self.is_camera:
            raise InputError(f"{self.name} stopped giving frames after {count:,}.")
        # A read fails alike at the end and at a bad frame, but only a bad frame has a next one.
        if not count or any(self._capture.grab() for _ in range(64)):
            raise InputError(f"{self.name} is damaged after {count:,} frames.")
        missing = (self.length or 0) - max(count, round(seconds * self.rate) + 1)
        ending = f"{self.name} ends after {count:,} of {self.length or 0:,} frames"
        if missing > 2 and self.name.lower().endswith(".avi"):
            raise InputError(f"{ending}: it is damaged or cut short.")
        # Other containers count frames that were trimmed away, or give the length of the sound.
        if missing > self.rate:
            warn(f"{ending}. It is cut short, unless it was trimmed or its sound lasts longer.")

    def close(self) -> None:
        self._capture.release()


class Recorder:
    """Writes BGR frames. The file is made at the first, and can be played once this is closed."""

    def __init__(self, path: str, rate: float) -> None:
        self._path, self._rate, self._writer = path, rate, None
        self._codec = CODECS.get(os.path.splitext(path)[1].lower(), "")
        if not self._codec:
            raise InputError(f"{path} must end in {listing(CODECS, 'or')} to hold a video.")

    def write(self, pixels: Array) -> None:
        writer: Any = self._writer
        if writer is None:
            cv2, path = opencv(), os.path.abspath(self._path)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            codec = cv2.VideoWriter.fourcc(*self._codec)
            writer = self._writer = cv2.VideoWriter(path, codec, self._rate, pixels.shape[1::-1])
        # Before OpenCV 5, a write gives None whether it worked or not.
        if not writer.isOpened() or writer.write(pixels) is False:
            raise InferenceEngineError(
                f"{self._path} cannot be written.", advice="Check its folder and the free space."
            )

    def close(self) -> None:
        if self._writer is not None:
            self._writer.release()
