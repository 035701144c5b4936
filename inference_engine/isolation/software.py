"""The software under a route: its plugin's code, its worker's libraries and the drivers."""

from __future__ import annotations

import contextlib
import functools
import glob
import importlib.util
import os
import re
from collections.abc import Iterable
from pathlib import Path

#: The system's index of libraries, which says which of several with one name is loaded.
_LIBRARY_INDEX = "/etc/ld.so.cache"
_MODULES, _MODULE_FOLDERS = "/proc/modules", "/sys/module"


@functools.lru_cache(maxsize=32)
def sources(module: str) -> list[str]:
    """A module's file, or all the Python files of its package. Nothing is imported."""
    parts = module.split(".")
    try:
        top = importlib.util.find_spec(parts[0])
    except (ImportError, ValueError):
        top = None
    if top is None:
        return []
    homes = (os.path.join(home, *parts[1:-1]) for home in top.submodule_search_locations or ())
    patterns = (f"{glob.escape(home)}/**/*.py" for home in homes)
    found = [path for pattern in patterns for path in glob.glob(pattern, recursive=True)]
    return found or [path for path in [top.origin] if path and os.path.isfile(path)]


def libraries(pids: Iterable[int]) -> set[str]:
    """The files that these processes run code from. One that has ended has none."""
    found: set[bytes] = set()
    for pid in pids:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            found.update(re.findall(rb"(?m)^\S+ ..x. [^/\n]*(/.*)$", _read(f"/proc/{pid}/maps")))
    # The standard library's modules compute no model, and each costs a cached load a look.
    paths = (os.fsdecode(path) for path in found if b"/lib-dynload/" not in path)
    return set(filter(os.path.isfile, paths))


def with_links(paths: Iterable[str]) -> set[str]:
    """These files, and what leads to them. An update may only point libx.so at a new libx.so.2."""
    found = set(paths)
    for path in list(found):
        if match := re.match(r"(.*/[^/.]+)[^/]*\.so", path):
            found.update(filter(os.path.islink, glob.glob(f"{glob.escape(match[1])}.so*")))
    return set(filter(os.path.isfile, found | {_LIBRARY_INDEX}))


def drivers() -> list[str]:
    """The kernel's build, and each module that was built apart from it, as vendors' drivers are."""
    found = [os.uname().release, os.uname().version]
    with contextlib.suppress(FileNotFoundError, PermissionError):
        for name, size in sorted(
            re.findall(r"(?m)^(\S+) (\d+) .*\(\w*O", _read(_MODULES).decode())
        ):
            versions = Path(_MODULE_FOLDERS, name).glob("*version")
            found += [name, size, *sorted(path.read_text() for path in versions)]
    return found


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()
