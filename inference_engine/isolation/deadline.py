"""How far the daemon has put off a call's timeout, in memory that its client reads too."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator

import numpy as np

from inference_engine.isolation.channel import Region


class Deadline:
    """A timeout does not count the time for loading a model again. Over HTTP it has no region."""

    def __init__(self, region: Region | None = None) -> None:
        self._seconds = region.views([("float64", (1,))])[0][0] if region else np.zeros(1)

    @property
    def extension(self) -> float:
        """In seconds. It is infinite during a pause."""
        return float(self._seconds[0])

    def extend(self, seconds: float) -> None:
        self._seconds[0] += seconds

    def restart(self) -> None:
        self._seconds[0] = 0.0

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, start = self.extension, time.monotonic()
        self._seconds[0] = math.inf
        try:
            yield
        finally:
            self._seconds[0] = before + time.monotonic() - start
