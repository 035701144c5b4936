"""What a cached verdict adds to a load, with its look at every file that it rests on."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Iterator
from typing import Any

import inference_engine as ie
from benchmarks.harness import Row, interleave, model

CASES = (
    ("mobilenet_v1_0.25_128_quant", "one", "process"),
    ("deeplabv3_257_mv_gpu", "one", "process"),
    ("deeplabv3_257_mv_gpu", "tflite", "none"),
)


def _load(name: str, backend: str, **options: Any) -> None:
    ie.load(model(f"{name}.tflite"), backend, config=ie.Config(), threads=1, **options).close()


def rows() -> Iterator[Row]:
    for name, backend, isolation in CASES:
        with tempfile.TemporaryDirectory() as cache:
            load = functools.partial(_load, name, backend, isolation=isolation, cache=cache)
            load(verify="strict")
            theirs, ours = interleave(*(functools.partial(load, verify=v) for v in ("no", "yes")))
        place = "in a worker" if isolation == "process" else "in process"
        what = f"a load with a cached verdict, {name} on {backend.upper()} {place}"
        yield Row(what, "with `verify = no`", 1e3 * ours, 1e3 * theirs, "ms")
