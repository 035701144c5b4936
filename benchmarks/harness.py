"""What every benchmark shares. A benchmark is a module here with `rows() -> Iterator[Row]`."""

from __future__ import annotations

import importlib
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class Row(NamedTuple):
    """One figure beside its baseline. The ratio is to be `at_most` or `at_least` its target."""

    what: str
    baseline: str
    ours: float
    theirs: float
    unit: str
    at_most: float | None = None
    at_least: float | None = None

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs

    @property
    def met(self) -> bool:
        return (self.at_least or 0) <= self.ratio <= (self.at_most or float("inf"))


def measure(name: str) -> list[Row]:
    return list(importlib.import_module(f"benchmarks.bench_{name}").rows())


def model(name: str) -> str:
    """A public model from $BENCHMARK_MODELS, or else from ../shared/models."""
    default = Path(__file__).resolve().parents[2] / "shared" / "models"
    for folder in os.environ.get("BENCHMARK_MODELS", default), default:
        if (path := Path(folder, name)).exists():
            return str(path)
    raise FileNotFoundError(f"{name} is missing; set BENCHMARK_MODELS to the folder that has it")


def interleave(*calls: Callable[[], object], seconds: float = 4.0) -> list[float]:
    """The time of one call of each, in seconds.

    The calls take turns in batches of about 5 ms, in rotating order, so that a change in the
    machine's speed hits all alike. The first figure is a median. Each other one is that times the
    median of its ratios to the first within a round.
    """
    counts = []
    for call in calls:
        _batch(call, 3)
        counts.append(max(1, int(0.005 / _batch(call, 3))))
    rounds: list[list[float]] = []
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or len(rounds) < 9:
        times = [0.0] * len(calls)
        for step in range(len(calls)):
            index = (len(rounds) + step) % len(calls)
            times[index] = _batch(calls[index], counts[index])
        rounds.append(times)
    first = statistics.median(times[0] for times in rounds)
    return [first * statistics.median(t[i] / t[0] for t in rounds) for i in range(len(calls))]


def median_pair(measure_once: Callable[[], list[float]]) -> list[float]:
    """Of five measurements of a baseline and ours, the one with the middle ratio.

    Each should load afresh: where a model's memory lies, and on which core a worker starts, moves
    a time by several percent.
    """
    return sorted((measure_once() for _ in range(5)), key=lambda pair: pair[1] / pair[0])[2]


def _batch(call: Callable[[], object], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count
