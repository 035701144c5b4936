"""Gives a result for the frames of a video, which a thread reads while the model runs."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any, Self

from inference_engine.errors import InferenceError
from inference_engine.session.ahead import read_ahead_on_thread
from inference_engine.session.session import Session
from inference_engine.tensors import Array
from inference_engine.vision.video import Frame, Video

if TYPE_CHECKING:
    from inference_engine.session.executor import Work
    from inference_engine.session.pool import Pool

#: How many frames of a file are decoded ahead of the model.
_AHEAD = 4
#: How long closing waits for a read to return. The thread frees the source when it does.
_SECONDS_TO_STOP = 1.0


class Stream:
    """An iterator of (frame, result). Closing it, or letting go of it, frees the source."""

    #: The latest frame's place among the source's frames, from 0, and its time since the first.
    number, seconds = -1, 0.0
    #: How many frames before it were passed over for a newer one.
    dropped = 0

    def __init__(
        self, video: Video, session: Session | Pool, prepare: Callable[[Array], Any], work: Work
    ) -> None:
        #: Whether frames come at their own pace, how many a second, and how many in all if known.
        self.live, self.rate, self.length = video.live, video.rate, video.length
        reader = _Reader(video)
        self._results = _results(reader, session, prepare, work)
        self._stop = weakref.finalize(self, reader.stop)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[Array, Any]:
        try:
            if not self._stop.alive:
                raise StopIteration
            number, frame, result = next(self._results)
        except BaseException:
            self.close()
            raise
        self.dropped += number - self.number - 1
        self.number, self.seconds = number, frame.seconds
        return frame.pixels, result

    def close(self) -> None:
        """Any thread may call it, and the iteration then ends."""
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _results(
    reader: _Reader, session: Session | Pool, prepare: Callable[[Array], Any], work: Work
) -> Generator[tuple[int, Frame, Any], None, None]:
    def run(member: Session, taken: tuple[int, Frame]) -> tuple[int, Frame, Any]:
        number, frame = taken
        return number, frame, work(member, prepare(frame.pixels))

    if isinstance(session, Session):
        yield from (run(session, taken) for taken in reader)
        return
    # No live frame is taken before a member is free for it, or it would grow old in the queue.
    # Of a file, each member has its next frame waiting.
    executor = session.executor
    room = len(executor.members) * (1 if reader.live else 2)
    futures = (executor.submit(run, taken) for taken in reader)
    with contextlib.closing(read_ahead_on_thread(futures, room)) as ahead:
        for future in ahead:
            if future.cancelled():
                executor.check_open()
            yield future.result()


class _Reader:
    """Holds a live source's newest frame, or the next few of a file, each with its number."""

    def __init__(self, video: Video) -> None:
        self._video, self.live, self._changed = video, video.live, threading.Condition()
        self._frames = deque[tuple[int, Frame]](maxlen=1 if video.live else None)
        #: What ended the source: StopIteration, or an error.
        self._end: BaseException | None = None
        self._thread = threading.Thread(
            target=self._read, name="inference-engine-video", daemon=True
        )
        try:
            self._thread.start()
        except RuntimeError as error:
            video.close()
            raise InferenceError(f"No thread can be started to read {video.name}.") from error

    def __iter__(self) -> Iterator[tuple[int, Frame]]:
        return self

    def __next__(self) -> tuple[int, Frame]:
        with self._changed:
            self._changed.wait_for(lambda: self._frames or self._end)
            if self._end and not self._frames:
                raise self._end
            self._changed.notify_all()
            return self._frames.popleft()

    def stop(self) -> None:
        self._video.stopping.set()
        with self._changed:
            self._frames.clear()
            self._end = StopIteration()
            self._changed.notify_all()
        if threading.current_thread() is not self._thread:  # A finalizer may run on any thread.
            self._thread.join(_SECONDS_TO_STOP)

    def _read(self) -> None:
        end: BaseException = StopIteration()
        try:
            with contextlib.closing(self._video):
                for number, frame in enumerate(self._video):
                    if not self._video.live:
                        _ = frame.pixels  # It will be wanted, and here the model need not wait.
                    with self._changed:
                        self._changed.wait_for(lambda: len(self._frames) < _AHEAD)
                        if self._end:
                            return
                        self._frames.append((number, frame))
                        self._changed.notify_all()
        except BaseException as error:
            end = error
        with self._changed:
            self._end = self._end or end
            self._changed.notify_all()
