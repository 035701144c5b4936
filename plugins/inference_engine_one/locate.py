"""Finds onert's library without loading it, and without importing the `onert` package."""

from __future__ import annotations

import importlib.util
import os
import sys

from inference_engine.errors import BackendUnavailableError

#: The C API's library, by its present name and by the one that older boards have.
_NAMES = ("libonert.so", "libnnfw-dev.so")
_PREFIXES = ("/usr/local/lib", "/usr/lib64", "/usr/lib", "/lib64", "/lib")


def find_library(named: str | None) -> str:
    """The path of the library that the INI names, else the wheel's, else the system's."""
    if named and os.sep in named:
        candidates = [named]
    else:
        directories = _system_directories() if named else _wheel() + _system_directories()
        names = (named,) if named else _NAMES
        candidates = [os.path.join(place, name) for place in directories for name in names]
    if found := next(filter(os.path.isfile, candidates), None):
        return found
    if named:
        raise BackendUnavailableError(f"the library {named} is not there. Correct [ONE] library.")
    raise BackendUnavailableError(
        f"{sys.executable} has no module onert, and the system has no {' or '.join(_NAMES)}."
    )


def _wheel() -> list[str]:
    spec = importlib.util.find_spec("onert")
    packages = spec.submodule_search_locations if spec else None
    return [os.path.join(package, "native") for package in packages or ()]


def _system_directories() -> list[str]:
    # Not ctypes.util.find_library, which starts ldconfig and a compiler to answer.
    chosen = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    triplet = getattr(sys.implementation, "_multiarch", "")
    return [*filter(None, chosen), *(os.path.join(p, t) for p in _PREFIXES for t in (triplet, ""))]
