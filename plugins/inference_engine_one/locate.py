"""Finds onert's library without loading it, and without importing the `onert` package."""

from __future__ import annotations

import importlib.util
import os
import sys

from inference_engine.plugin import Probe


def find_library(named: str | None) -> tuple[str, Probe]:
    spec = importlib.util.find_spec("onert")
    if spec and spec.origin:
        return os.path.join(os.path.dirname(spec.origin), "native", "libonert.so"), Probe()
    return "", Probe(unavailable=f"{sys.executable} has no module onert")
