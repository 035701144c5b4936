"""How the time to read an INI grows with its number of [model …] sections."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import inference_engine as ie
from benchmarks.harness import Row, interleave


def _ini(folder: str, sections: int) -> Path:
    pair = "[model exact{0}.tflite]\nthreads = 2\n[model glob{0}*]\ntimeout = 1 s\n"
    path = Path(folder) / f"{sections}.ini"
    path.write_text("".join(map(pair.format, range(sections // 2))))
    return path


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        few, many = interleave(*(partial(ie.read_config, _ini(folder, n)) for n in (1000, 4000)))
    yield Row("reading an INI of 4,000 sections", "one of 1,000", 1e3 * many, 1e3 * few, "ms", 5)
