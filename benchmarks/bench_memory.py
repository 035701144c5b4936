"""Resident memory of the app and its worker, which must stay flat. Flat here is within 2%."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import inference_engine as ie
from benchmarks.harness import Row
from inference_engine.inputs.patterns import seeded_inputs
from inference_engine.session.profiler import memory_kib

_MODEL = Path(__file__).parent.parent / "examples/digits/digits.tflite"
_FIRST = 100


def _growth(what: str, step: Callable[[], object], count: int, pids: tuple[int, ...] = ()) -> Row:
    sizes = []
    for repeats in (_FIRST, count - _FIRST):
        for _ in range(repeats):
            step()
        gc.collect()
        sizes.append(memory_kib([os.getpid(), *pids]) / 1024)
    return Row(f"memory after {count:,} {what}", f"after {_FIRST}", sizes[1], sizes[0], "MiB", 1.02)


def _rows(backend: str, where: str) -> Iterator[Row]:
    def load_and_close() -> None:
        with ie.load(_MODEL, backend, config=ie.Config()) as session:
            session.run(x)

    with ie.load(_MODEL, backend, config=ie.Config()) as session:
        (x,) = seeded_inputs(session.inputs)
        yield _growth(f"runs, {where}", lambda: session.run(x), 100_000, session.worker_pids)
    yield _growth(f"loads and closes, {where}", load_and_close, 500)


def rows() -> Iterator[Row]:
    yield from _rows("tflite", "in process")
    yield from _rows("mlapi", "with a worker")
