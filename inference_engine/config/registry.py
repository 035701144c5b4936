"""Which backends are installed: pluggy plugins, found by entry point."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import os
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import pluggy

from inference_engine import plugin
from inference_engine._util.frozen import FrozenDict
from inference_engine._util.log import warn
from inference_engine._util.text import did_you_mean, listing
from inference_engine.config import table
from inference_engine.config.options import RESERVED
from inference_engine.errors import BackendUnavailableError, ConfigError, is_shortage
from inference_engine.plugin import Backend, Format, Option, Probe

_DISTRIBUTION = "inference-engine"
_GROUP = "inference_engine"


class Problem(NamedTuple):
    """A plugin, by its entry point's name, that could not be used, and why."""

    plugin: str
    reason: str


class Registry(NamedTuple):
    backends: Mapping[str, Backend]
    problems: tuple[Problem, ...] = ()
    #: Where each backend came from.
    entry_points: Mapping[str, importlib.metadata.EntryPoint] = FrozenDict()
    #: The hooks of each plugin that loaded. Ours come first.
    hooks: tuple[tuple[importlib.metadata.EntryPoint, pluggy.HookRelay], ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        """Every name that is not a typing slip, whether or not its plugin works."""
        broken = (problem.plugin for problem in self.problems)
        return tuple(dict.fromkeys([*table.STANDARD_NAMES, *sorted(self.backends), *broken]))

    @property
    def formats(self) -> list[Format]:
        return [f for b in self.backends.values() for f in b.formats if isinstance(f, Format)]

    def options(self, *names: str) -> dict[str, Option]:
        """The options that these backends declare. Of two with one name, the later counts."""
        backends = (self.backends[name] for name in names if name in self.backends)
        return {option.name: option for backend in backends for option in backend.options}

    def options_named(self, key: str, *names: str) -> list[Option]:
        """Every option of this name among these backends, which may each mean their own by it."""
        backends = (self.backends[name] for name in names if name in self.backends)
        return [option for backend in backends for option in backend.options if option.name == key]

    @property
    def npu_types(self) -> tuple[str, ...]:
        """What `[NPU backend] type` may be: any backend with an `npu` device."""
        broken = {problem.plugin for problem in self.problems} - set(table.STANDARD_NAMES)
        able = {name for name, backend in self.backends.items() if "npu" in backend.devices}
        kinds = {*table.NPU_TYPES, *able, *(broken - self.backends.keys())} - {table.MLAPI}
        return tuple(name for name in self.names if name in kinds)

    def is_npu(self, name: str) -> bool:
        """Whether the backend has no other device, so that asking for it is asking for the NPU."""
        backend = self.backends.get(name)
        return set(backend.devices) == {"npu"} if backend else name in table.NPU_TYPES

    def default_device(self, name: str) -> str:
        return "npu" if self.is_npu(name) else "cpu"

    def fixed_framework(self, name: str) -> str | None:
        """The framework that serves this backend whatever the INI says, if there is one."""
        if name in table.ALWAYS_MLAPI or self.is_npu(name):
            return table.MLAPI
        return self.backends[name].framework if name in self.backends else None

    def ranked(self) -> list[str]:
        """The backends that `auto` may choose, the preferred first."""
        ranks = {n: b.auto_rank for n, b in self.backends.items() if b.auto_rank is not None}
        return sorted((name for name in self.names if name in ranks), key=ranks.__getitem__)

    def reference_for(self, format: str) -> str | None:
        """The backend whose answers count as right for a format. Ours are registered first."""
        return next((n for n, b in self.backends.items() if format in b.reference_for), None)

    def probe(self, name: str, options: Mapping[str, Any]) -> Probe:
        """What the plugin says of its runtime. Only a worker can tell what another Python has."""
        backend = self.get(name)
        if backend.probe is None or options.get("python"):
            return Probe()
        defaults = {key: option.default for key, option in self.options(name).items()}
        try:
            return backend.probe({**defaults, **options})
        except Exception as error:
            if is_shortage(error):
                raise BackendUnavailableError(f"{name} cannot be looked for: {error}") from error
            return Probe(unavailable=f"its plugin's probe failed with {error!r}")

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
    try:
        return _discover(tuple((place, _modified(place)) for place in sys.path))
    except OSError as error:  # Raised and not noted, or a passing shortage would be remembered.
        raise BackendUnavailableError(f"The plugins cannot be looked for: {error}.") from error


def _modified(place: str) -> int:
    try:
        return os.stat(place or os.curdir).st_mtime_ns
    except OSError:
        return 0


@functools.lru_cache(maxsize=1)
def _discover(places: tuple[tuple[str, int], ...]) -> Registry:
    """`places` only keys the cache."""
    os.close(os.open(os.devnull, os.O_RDONLY))  # With no free descriptor it would find nothing.
    return register(importlib.metadata.entry_points(group=_GROUP))


def register(points: Iterable[importlib.metadata.EntryPoint]) -> Registry:
    backends: dict[str, Backend] = {}
    origins: dict[str, importlib.metadata.EntryPoint] = {}
    problems, hooks, points = [], [], list(points)
    # Ours come first, so that installing another package cannot change what a standard name means.
    if len({point.dist for point in points}) > 1:
        points.sort(key=lambda point: _owner(point.dist) != _DISTRIBUTION)
    for point in points:
        try:
            hook, declared = _load(point)
        except (Exception, SystemExit) as error:
            if isinstance(error, OSError) and is_shortage(error):
                raise
            reason = f"{plugin_title(point)} failed to load: {type(error).__name__}: {error}."
            problems.append(Problem(point.name.lower(), reason))
            continue
        hooks.append((point, hook))
        for backend in declared:
            name = backend.name.lower()
            if name in backends:
                owner = _owner(origins[name].dist)
                reason = (
                    f'{plugin_title(point)} claims the name "{name}", which {owner} already has.'
                )
                problems.append(Problem(point.name.lower(), reason))
            else:
                backends[name], origins[name] = backend, point
    for problem in problems:
        warn(problem.reason)
    return Registry(FrozenDict(backends), tuple(problems), FrozenDict(origins), tuple(hooks))


def plugin_title(point: importlib.metadata.EntryPoint) -> str:
    return f"The {point.name} plugin ({point.value}, from {_owner(point.dist)})"


@functools.lru_cache(maxsize=8)
def _owner(distribution: importlib.metadata.Distribution | None) -> str:
    """Cached, because each look parses the package's whole README."""
    return distribution.name if distribution else "an unknown package"


def _load(point: importlib.metadata.EntryPoint) -> tuple[pluggy.HookRelay, list[Backend]]:
    """Each plugin has a manager of its own, so that a broken one breaks no other."""
    manager = pluggy.PluginManager(_GROUP)
    manager.add_hookspecs(plugin.Hooks)
    manager.register(module := point.load())
    manager.check_pending()
    backends = [backend for found in manager.hook.inference_engine_backends() for backend in found]
    if not manager.get_hookcallers(module) or not all(isinstance(b, Backend) for b in backends):
        raise TypeError("its @hookimpl inference_engine_backends must return a list of Backend")
    for backend in backends:
        _check_declaration(backend)
    return manager.hook, backends


def _check_declaration(backend: Backend) -> None:
    if not re.fullmatch(r"[A-Za-z][\w.-]*", backend.name) or backend.name.lower() == "auto":
        raise ValueError(f'"{backend.name}" cannot be the name of a backend')
    if str in map(type, (backend.formats, backend.devices, backend.reference_for)):
        raise TypeError("formats and devices must be collections of names, not strings")
    if backend.framework not in (None, "internal", table.MLAPI):
        raise ValueError(f'"{backend.framework}" is not a framework')
    if not all(isinstance(option, Option) for option in backend.options):
        raise TypeError("options must be a list of Option")
    # Any backend can be served through MLAPI, and then shares a section with its options.
    reserved = RESERVED if backend.name == table.MLAPI else RESERVED | table.MLAPI_OPTIONS
    for option in backend.options:
        if option.name in reserved:
            raise ValueError(f'the name of its option "{option.name}" is reserved, so rename it')
