"""What the onnxruntime backend costs over ONNX Runtime driven by hand, on one thread."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial

import numpy as np

import inference_engine as ie
from benchmarks.harness import Row, interleave, median_pair, model

_BY_HAND = """import sys, numpy, onnxruntime
x = numpy.zeros((1, 1, 28, 28), "f4")
onnxruntime.InferenceSession(sys.argv[1]).run(None, {"Input3": x})"""
_OURS = """import sys, numpy, inference_engine as ie
x = numpy.zeros((1, 1, 28, 28), "f4")
ie.load(sys.argv[1], config=ie.Config()).run(x)"""


def _calls(path: str) -> list[float]:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    bare = onnxruntime.InferenceSession(path, settings)
    x = np.random.default_rng(0).random((1, 1, 28, 28), np.float32)
    with ie.load(path, "onnxruntime", config=ie.Config(), threads=1) as session:
        return interleave(lambda: bare.run(None, {"Input3": x}), lambda: session.run(x), seconds=2)


def rows() -> Iterator[Row]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # As the backend does.
    path, baseline = model("mnist.onnx"), "ONNX Runtime by hand"
    theirs, ours = median_pair(partial(_calls, path))
    yield Row("`session.run`, mnist.onnx", baseline, 1e6 * ours, 1e6 * theirs, "µs", 1.05)
    commands = ([sys.executable, "-c", code, path] for code in (_BY_HAND, _OURS))
    theirs, ours = interleave(*(partial(subprocess.run, each, check=True) for each in commands))
    yield Row("start to first result, mnist.onnx", baseline, 1e3 * ours, 1e3 * theirs, "ms")
