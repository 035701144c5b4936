"""Finds onert's library without loading it, and without importing the `onert` package."""

from __future__ import annotations

import importlib.util
import os
import sys

from inference_engine import runner
from inference_engine.errors import BackendUnavailableError

#: The C API's library, by its present name and by the one that older boards have.
_NAMES = ("libonert.so", "libnnfw-dev.so")


def find_library(named: str | None) -> str:
    """The path of the library that the INI names, else the wheel's, else the system's."""
    for name in [named] if named else [*_in_wheel(), *_NAMES]:
        if found := runner.find_library(name):
            return found
    if named:
        raise BackendUnavailableError(f"the library {named} is not there. Correct [ONE] library.")
    raise BackendUnavailableError(
        f"{sys.executable} has no module onert, and the system has no {' or '.join(_NAMES)}."
    )


def _in_wheel() -> list[str]:
    spec = importlib.util.find_spec("onert")
    packages = spec.submodule_search_locations if spec else None
    return [os.path.join(package, "native", _NAMES[0]) for package in packages or ()]
