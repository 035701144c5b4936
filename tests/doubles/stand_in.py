"""The Python side of stand_in.h: steers the TRIV2 and ML API doubles, and reads their record."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from inference_engine.tensors import Quantization, TensorSpec

_TYPES = ["int32", "uint32", "int16", "uint16", "int8", "uint8", "float64", "float32", "int64"]
PIXELS = TensorSpec("pixels", (1, 2, 3, 1), np.uint8, Quantization(0.5, 3))
SCORES = TensorSpec("scores", (1, 1, 1, 6), np.uint8, Quantization(0.25, 1))


def write_model(path, inputs=(PIXELS,), outputs=(SCORES,), version=3, size=0):
    """A .tvn or .nb for the doubles. Output j is (j + 2) * the sum of the inputs + 1.

    `size` is the length that the file claims to have.
    """
    lines = [f"MODEL {version} {size} {len(inputs)} {len(outputs)}"]
    for spec in (*inputs, *outputs):
        quantization = spec.quantization or Quantization(0.0)
        words = [spec.name, _TYPES.index(spec.dtype.name), quantization.scale]
        words += [quantization.zero_point, len(spec.shape), *spec.shape]
        lines.append(" ".join(map(str, words)))
    Path(path).write_text("\n".join(lines))
    return path


class Call(NamedTuple):
    thread: int
    function: str
    arguments: list[str]


class Controls:
    """Set these before loading: a worker keeps the environment that it started with."""

    def __init__(self, directory, monkeypatch):
        self._log, self._monkeypatch = directory / "calls.log", monkeypatch
        self._log.touch()
        self.set(log=self._log)

    def set(self, **settings):
        for name, value in settings.items():
            self._monkeypatch.setenv(f"DOUBLE_{name.upper()}", str(value))

    def fail(self, function, code, where=""):
        """`where` is a device's number, or for runNPU_model a sample's first byte."""
        self.set(fail=f"{function} {code} {where}")

    def mend(self):
        self.set(fail="")

    def calls(self, function=None):
        rows = (line.split("\t") for line in self._log.read_text().splitlines())
        calls = [Call(int(thread), name, rest) for thread, name, *rest in rows]
        return [call for call in calls if function in (None, call.function)]

    def live(self):
        """What the double has handed out and not got back, as a count for each kind."""
        counts = {}
        for _, function, arguments in self.calls():
            if function in ("+", "-"):
                counts[arguments[0]] = counts.get(arguments[0], 0) + int(function + "1")
        return {kind: count for kind, count in counts.items() if count}
