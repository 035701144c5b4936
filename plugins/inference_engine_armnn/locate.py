"""Finds Arm NN by looking at files, so that the app's process never loads it."""

from __future__ import annotations

import glob
import importlib.util
import os
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from inference_engine.runner import find_library

DELEGATE = "libarmnnDelegate.so"
#: Patterns, since each Debian release has other numbers in these names.
APT_CPU, APT_GPU = "'libarmnn-cpu*-backend*'", "'libarmnn-gpuacc-backend*'"
APT_PARSER = "'libarmnntfliteparser2*'"

_RELEASES = {
    "22.0": "20.08", "23.0": "20.11", "24.0": "21.02", "25.0": "21.05", "26.0": "21.08",
    "27.0": "21.11", "28.0": "22.02", "29.0": "22.05", "30.0": "22.08", "31.0": "22.11",
    "32.0": "23.02", "33.0": "23.08",
}  # fmt: skip


class Installation(NamedTuple):
    python: str
    version: str | None


def release(abi: str) -> str:
    """Arm NN reports its ABI's number, 22.0.0, for the release that everyone calls 20.08."""
    return "Arm NN " + _RELEASES.get(abi.rpartition(".")[0], f"ABI {abi}")


def delegate(options: Mapping[str, Any]) -> str | None:
    """The delegate library to use, or None for PyArmNN."""
    if named := options.get("delegate"):
        return None if named.lower() == "none" else str(named)
    if not any(map(importlib.util.find_spec, ("ai_edge_litert", "tflite_runtime"))):
        return None
    return find_library(DELEGATE)


def system_pyarmnn(
    prefixes: Iterable[str] = (sys.base_prefix, "/usr/local", "/usr"),
) -> Installation | None:
    """An interpreter outside the app's environment that has PyArmNN."""
    for prefix in prefixes:
        sites = os.path.join(glob.escape(prefix), "lib*", "python3*", "*-packages")
        for module in sorted(glob.glob(f"{sites}/pyarmnn/_generated/_pyarmnn.cpython-3*.so")):
            # The extension's name says which Python it was built for.
            minor = re.findall(r"cpython-3(\d+)", module)[-1]
            site = module.rpartition("/pyarmnn/")[0]
            # Debian's own Python also reads /usr/local.
            home = "/usr" if prefix == "/usr/local" and site.endswith("dist-packages") else prefix
            python = os.path.join(home, "bin", f"python3.{minor}")
            if os.access(python, os.X_OK):
                versions = re.findall(
                    r"^pyarmnn-(\d+\.\d+\.\d+)", "\n".join(os.listdir(site)), re.M
                )
                return Installation(python, versions[0] if versions else None)
    return None
