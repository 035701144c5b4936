"""Which backends are installed: pluggy plugins, found by entry point."""

from __future__ import annotations

import functools
import importlib
import os
import re
import sys
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import pluggy

from inference_engine import entry_points, plugin
from inference_engine.errors import BackendUnavailableError, ConfigError
from inference_engine.frozen import FrozenDict
from inference_engine.log import warn
from inference_engine.plugin import Backend, Format, Option
from inference_engine.wording import did_you_mean, listing

#: The names that the routing table speaks of, which mean something even without their plugins.
STANDARD_NAMES = ("tflite", "one", "opencv", "armnn", "mlapi", "vivante", "triv2")
_DISTRIBUTION = "inference-engine"


class Problem(NamedTuple):
    """A plugin, by its entry point's name, that could not be used, and why."""

    plugin: str
    reason: str


class Registry(NamedTuple):
    backends: Mapping[str, Backend]
    problems: tuple[Problem, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        """Every name that is not a typing slip, whether or not its plugin works."""
        broken = (problem.plugin for problem in self.problems)
        return tuple(dict.fromkeys([*STANDARD_NAMES, *sorted(self.backends), *broken]))

    @property
    def formats(self) -> list[Format]:
        return [f for b in self.backends.values() for f in b.formats if isinstance(f, Format)]

    def options(self, *names: str) -> dict[str, Option]:
        """The options that these backends declare. Of two with one name, the later counts."""
        backends = (self.backends[name] for name in names if name in self.backends)
        return {option.name: option for backend in backends for option in backend.options}

    def check_name(self, name: str) -> None:
        if name not in self.names:
            raise ConfigError(
                f'"{name}" is not a backend.{did_you_mean(name, self.names)} '
                f"The known ones are {listing(self.names)}."
            )

    def get(self, name: str) -> Backend:
        if name in self.backends:
            return self.backends[name]
        self.check_name(name)
        for problem in self.problems:
            if problem.plugin == name:
                raise BackendUnavailableError(f"{problem.reason} Repair or reinstall that package.")
        raise BackendUnavailableError(
            f"The {name} plugin is not installed. It comes with {_DISTRIBUTION}: install that "
            "package whole with pip, which registers the plugin's entry point."
        )


def discover() -> Registry:
    """The installed plugins. They are looked for again when anything on `sys.path` changes."""
    return _discover(tuple((place, _modified(place)) for place in sys.path))


def register(points: Iterable[entry_points.EntryPoint]) -> Registry:
    """Load each plugin apart from the others, so that a broken one breaks nothing else."""
    backends: dict[str, Backend] = {}
    owners: dict[str, str] = {}
    problems = []
    for point in points:
        title = f"The {point.name} plugin ({point.value}, from {point.distribution})"
        try:
            declared = _declared(point)
        except (Exception, SystemExit) as error:
            reason = f"{title} failed to load: {type(error).__name__}: {error}."
            problems.append(Problem(point.name.lower(), reason))
            continue
        for backend in declared:
            name = backend.name.lower()
            if name in backends:
                reason = f'{title} claims the name "{name}", which {owners[name]} already has.'
                problems.append(Problem(point.name.lower(), reason))
            else:
                backends[name], owners[name] = backend, point.distribution
    return Registry(FrozenDict(backends), tuple(problems))


@functools.lru_cache(maxsize=1)
def _discover(places: tuple[tuple[str, int], ...]) -> Registry:
    points = entry_points.scan([place for place, _ in places])
    # Ours come first, so that installing another package cannot change what a standard name means.
    registry = register(sorted(points, key=lambda point: point.distribution != _DISTRIBUTION))
    for problem in registry.problems:
        warn(problem.reason)
    return registry


def _modified(place: str) -> int:
    try:
        return os.stat(place or os.curdir).st_mtime_ns
    except OSError:
        return 0


def _declared(point: entry_points.EntryPoint) -> list[Backend]:
    module, _, attributes = point.value.partition(":")
    names = attributes.split(".") if attributes else []
    manager = pluggy.PluginManager(entry_points.GROUP)
    manager.add_hookspecs(plugin)
    manager.register(functools.reduce(getattr, names, importlib.import_module(module)))
    manager.check_pending()
    backends = [backend for found in manager.hook.inference_engine_backends() for backend in found]
    if not backends or not all(isinstance(backend, Backend) for backend in backends):
        raise TypeError("its @hookimpl inference_engine_backends must return a list of Backend")
    for backend in backends:
        if not re.fullmatch(r"[A-Za-z][\w.-]*", backend.name) or backend.name.lower() == "auto":
            raise ValueError(f'"{backend.name}" cannot be the name of a backend')
        if isinstance(backend.formats, str) or isinstance(backend.devices, str):
            raise TypeError("formats and devices must be collections of names, not strings")
        if not all(isinstance(option, Option) for option in backend.options):
            raise TypeError("options must be a list of Option")
    return backends
