"""Time and memory from a process's start to its first result."""

from __future__ import annotations

import compileall
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Row, model

_BY_HAND = """
import sys, numpy as np
from ai_edge_litert.interpreter import Interpreter
interpreter = Interpreter(model_path=sys.argv[1])
interpreter.allocate_tensors()
interpreter.set_tensor(interpreter.get_input_details()[0]["index"], np.zeros((1, 128, 128, 3), "B"))
interpreter.invoke()
interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
"""
_OURS = """
import sys, numpy as np, inference_engine as ie
session = ie.load(sys.argv[1], "tflite")
session.run(np.zeros((1, 128, 128, 3), "B"))
"""
_REPORT = """
import time
print(time.monotonic(), open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""


def _measure(script: str, path: str, ini: Path) -> tuple[float, float]:
    # Each load tidies the cache, so the figure would depend on what else this machine has run.
    environment = {**os.environ, "INFERENCE_ENGINE_CACHE": os.devnull}
    environment["INFERENCE_ENGINE_CONFIG"] = str(ini)
    start = time.monotonic()
    command = [sys.executable, "-c", script + _REPORT, path]
    end, kib = subprocess.run(
        command, capture_output=True, check=True, env=environment
    ).stdout.split()
    return 1e3 * (float(end) - start), int(kib) / 1024


def rows() -> Iterator[Row]:
    root = Path(__file__).parent.parent
    for folder in ("inference_engine", "plugins"):  # As pip does when it installs.
        compileall.compile_dir(root / folder, quiet=1)
    path, ini = model("mobilenet_v1_0.25_128_quant.tflite"), root / "etc/backend_path.ini"
    pairs = [(_measure(_OURS, path, ini), _measure(_BY_HAND, path, ini)) for _ in range(121)]
    time_taken = statistics.median(theirs[0] for _, theirs in pairs)
    ratio = statistics.median(ours[0] / theirs[0] for ours, theirs in pairs)
    baseline = "the LiteRT script by hand"
    yield Row(
        "start to first result, MobileNet", baseline, ratio * time_taken, time_taken, "ms", 1.75
    )
    extra = statistics.median(ours[1] - theirs[1] for ours, theirs in pairs)
    yield Row("its peak memory beyond that script's", "the limit", extra, 10, "MiB", 1)
