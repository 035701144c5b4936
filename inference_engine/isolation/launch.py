"""Starts a worker's interpreter, whatever kind of program the app is."""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import json
import os
import signal
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from inference_engine.errors import BackendUnavailableError
from inference_engine.isolation import boot

_NAME_ONE = "Set `python` in the INI to a Python that has NumPy and the runtime."


class Launch(NamedTuple):
    """How to start a worker. `title` is its backend and model, for `ps`."""

    title: tuple[str, str]
    python: str | None
    packages: Iterable[str]
    environment: Mapping[str, str]

    def spawn(self, descriptors: Sequence[int], lifeline: int, output: int) -> int:
        """Start it at the head of a process group, since Ctrl-C is for the app to handle."""
        # Not `subprocess`: gevent's forks in Python, and any makes up a status that it has missed.
        command = self._command()
        sources = [*descriptors, lifeline]
        # Before glibc 2.29, a descriptor that is copied onto itself is still closed on exec.
        free = (number for number in itertools.count(3) if number not in sources)
        moves = list(zip(sources, free, strict=False))
        setup = {
            "descriptors": [target for _, target in moves],
            "name": _visible(":".join(self.title)),
            "path": None if self.python else [each for each in sys.path if isinstance(each, str)],
            "homes": _homes(self.packages) if self.python else {},
        }
        return os.posix_spawnp(
            command[0],
            [*command, "inference-engine-worker", *map(_visible, self.title)],
            {**self._environment(), boot.SETUP: json.dumps(setup)},
            file_actions=[
                *((os.POSIX_SPAWN_DUP2, *move) for move in [(output, 1), (output, 2), *moves]),
                (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
            ],
            setpgroup=0,
            setsigmask=(),
            setsigdef=(signal.SIGCHLD,),
        )

    def _command(self) -> list[str]:
        if not getattr(sys, "frozen", False) or (self.python and os.path.isfile(boot.__file__)):
            return [self.python or _own_python(), "-u", os.path.abspath(boot.__file__)]
        if boot.hooked and not self.python:
            return [sys.executable]
        raise BackendUnavailableError(
            f"A worker cannot be started, because {sys.executable} was frozen without "
            "inference-engine's PyInstaller hook, and would run the app again.",
            advice="Build it with PyInstaller, in an environment where pip has installed "
            "inference-engine.",
        )

    def _environment(self) -> dict[str, str]:
        environment = {"OPENBLAS_NUM_THREADS": "1", **os.environ}
        environment.pop("", None)  # Some shells pass one on, and posix_spawn refuses it.
        if self.python:
            environment.pop("PYTHONHOME", None)
            environment.pop("PYTHONPATH", None)
            if boot.hooked:  # The bundle's libraries are not for another Python.
                environment["LD_LIBRARY_PATH"] = environment.get("LD_LIBRARY_PATH_ORIG", "")
        return {**environment, **self.environment}


def _own_python() -> str:
    """This interpreter as a command. Where a host embeds it, `sys.executable` is no guide."""
    executable = sys.executable or ""
    named = "python" in os.path.basename(executable).lower() and os.path.isfile(executable)
    if named and sys.orig_argv:
        return executable
    name = "python{}.{}".format(*sys.version_info) + ("t" if "t" in sys.abiflags else "")
    places = [os.path.join(prefix, "bin") for prefix in (sys.exec_prefix, sys.base_exec_prefix)]
    for place in places:
        if os.access(path := os.path.join(place, name), os.X_OK):
            return path
    if named:
        return executable
    raise BackendUnavailableError(
        f"A worker cannot be started, because Python is embedded in {executable or 'this program'}"
        f" and there is no {name} in {' or '.join(dict.fromkeys(places))}.",
        advice=_NAME_ONE,
    )


def _visible(word: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in word[:200])


def _homes(import_strings: Iterable[str]) -> dict[str, str]:
    """The directory that holds each top-level package, ours included."""
    homes = {}
    for name in {
        "inference_engine",
        *(s.partition(":")[0].partition(".")[0] for s in import_strings),
    }:
        with contextlib.suppress(ImportError, ValueError):
            spec = importlib.util.find_spec(name)
            if spec is not None and (
                places := spec.submodule_search_locations or [spec.origin or ""]
            ):
                homes[name] = os.path.dirname(next(iter(places)))
    return homes
