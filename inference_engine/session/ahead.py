"""Keeps a bounded number of futures in flight ahead of whoever waits for them in order.

An error of the source comes after the futures that precede it. Closing cancels those that are left.
"""

from __future__ import annotations

import contextlib
import contextvars
import os
import threading
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any

from inference_engine.errors import InferenceError

Futures = Generator[Future[Any], None, None]


def read_ahead(futures: Iterator[Future[Any]], room: int) -> Futures:
    """For a source that always has its next item at hand."""
    ahead: deque[Future[Any]] = deque()
    try:
        try:
            for future in futures:
                ahead.append(future)
                while ahead and (len(ahead) >= room or ahead[0].done()):
                    yield ahead.popleft()
        except Exception:
            while ahead:
                yield ahead.popleft()
            raise
        while ahead:
            yield ahead.popleft()
    finally:
        for future in ahead:
            future.cancel()


def read_ahead_on_thread(futures: Iterator[Future[Any]], room: int) -> Futures:
    """For a source that may keep its reader waiting, such as a camera."""
    ahead: SimpleQueue[Future[Any] | BaseException | None] = SimpleQueue()
    permits: SimpleQueue[None] = SimpleQueue()
    stopped, owner = threading.Event(), os.getpid()

    def cancel_waiting() -> None:
        with contextlib.suppress(Empty):
            while True:
                if isinstance(waiting := ahead.get_nowait(), Future):
                    waiting.cancel()

    def read() -> None:
        try:
            while not stopped.is_set() and (future := next(futures, None)) is not None:
                ahead.put(future)
                permits.get()
            ahead.put(None)
        except BaseException as error:
            ahead.put(error)
        stopped.wait()
        cancel_waiting()

    for _ in range(room - 1):
        permits.put(None)
    run = contextvars.copy_context().run
    threading.Thread(target=run, args=[read], name="inference-engine-reader", daemon=True).start()
    try:
        while (taken := ahead.get()) is not None:
            if isinstance(taken, BaseException):
                raise taken
            yield taken
            if os.getpid() != owner:
                raise InferenceError("This process is a fork of the one that began this map.")
            permits.put(None)
    finally:
        taken = None  # An error's traceback holds this frame, which would keep the pool alive.
        stopped.set()
        cancel_waiting()  # The reader does so too, but its source may keep it waiting.
        permits.put(None)
