"""Spreads the samples of a batch over the devices, on one persistent thread for each."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any

from inference_engine.errors import InferenceError
from inference_engine_triv2.context import DeviceContext, late


class BatchPool:
    """A thread starts with the first batch, and takes the next sample whenever it is free."""

    def __init__(self, context: DeviceContext, cleanup: contextlib.ExitStack) -> None:
        self._context = context
        self._threads = [_DeviceThread(device) for device in range(len(context))]
        for thread in self._threads:
            cleanup.callback(thread.close)

    def run(self, inputs: list[Any], outputs: list[Any], samples: int) -> None:
        """Returns, or raises the earliest sample's error, only when every slice has ended."""
        context, waiting = self._context, deque(range(samples))
        deadline = time.monotonic() + context.timeout
        errors: dict[int, InferenceError] = {}

        def drive(device: int) -> None:
            while True:
                try:
                    sample = waiting.popleft()
                except IndexError:
                    return
                try:
                    # The driver's own limit is for one sample, and `timeout` for the whole call.
                    if time.monotonic() >= deadline:
                        what = f"Sample {sample} of {samples} had not begun in time."
                        raise late(what, context.timeout)
                    context.run(device, inputs, outputs, sample)
                except InferenceError as error:
                    errors[sample] = error

        jobs = []
        try:
            for thread in self._threads:
                jobs.append(thread.submit(drive))
            for job in jobs:
                job.result()
        except BaseException:  # After Ctrl-C too, no device may still be writing.
            waiting.clear()
            wait(jobs)
            raise
        if errors:
            raise errors[min(errors)]


class _DeviceThread:
    """Not a ThreadPoolExecutor, which refuses all work once the app's main thread has returned."""

    def __init__(self, device: int) -> None:
        self._device = device
        self._jobs: SimpleQueue[tuple[Callable[[int], None], Future[None]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=f"triv2-{device}", daemon=True)

    def submit(self, drive: Callable[[int], None]) -> Future[None]:
        if self._thread.ident is None:
            self._thread.start()
        job: Future[None] = Future()
        self._jobs.put((drive, job))
        return job

    def close(self) -> None:
        self._jobs.put(None)
        if self._thread.is_alive() and not sys.is_finalizing():
            self._thread.join()

    def _serve(self) -> None:
        while item := self._jobs.get():
            drive, job = item
            try:
                drive(self._device)
            except BaseException as error:
                job.set_exception(error)
            else:
                job.set_result(None)
            del item, drive, job  # They would keep the batch's arrays alive.
