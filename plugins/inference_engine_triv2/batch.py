"""Spreads the samples of a batch over the devices, on one persistent thread for each."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from inference_engine.errors import InferenceError
from inference_engine_triv2.context import DeviceContext


class BatchPool:
    """A thread starts with the first batch, and takes the next sample whenever it is free."""

    def __init__(self, context: DeviceContext, cleanup: contextlib.ExitStack) -> None:
        self._context = context
        self._threads = [
            cleanup.enter_context(ThreadPoolExecutor(1, f"triv2-{number}"))
            for number in range(len(context))
        ]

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
                        raise context.late(f"Sample {sample} of {samples} had not begun in time.")
                    context.run(device, inputs, outputs, sample)
                except InferenceError as error:
                    errors[sample] = error

        jobs = []
        try:
            for device, thread in enumerate(self._threads):
                jobs.append(thread.submit(drive, device))
            for job in jobs:
                job.result()
        except BaseException:  # After Ctrl-C too, no device may still be writing.
            waiting.clear()
            wait(jobs)
            raise
        if errors:
            raise errors[min(errors)]
