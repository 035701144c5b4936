"""Which setting wins for each key of a route: the call's, the model's or the backend's."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from inference_engine._util.text import did_you_mean, listing
from inference_engine.config import options as opts
from inference_engine.config.settings import (
    DEFAULT_SECTION,
    NPU_SECTION,
    Config,
    Setting,
    backend_sections,
)
from inference_engine.dispatch import table
from inference_engine.dispatch.registry import Registry
from inference_engine.errors import ConfigError
from inference_engine.plugin import Option

LIMITS = ("cpus", "nice", "memory_limit", "environment")
#: The keys that only a worker can honour.
WORKER_KEYS = ("python", "timeout", *LIMITS)
#: Options of the call that also hold for a fallback. The rest belong to the backend it named.
_CARRIED = {"threads", "timeout", "load_timeout", "isolation", "give_up_after", "verify"}
_CARRIED |= {"float_io", *opts.YIELDING}
#: Those that also hold where `served by` puts another backend in its place.
_REDIRECTED = {*_CARRIED, "fallback", "op_fallback"}
#: Keys that choose the route, and are no option of it.
_SELECTORS = ("type", "backend", "device", "served_by", "enabled", "locked")


class Layers:
    """`model` is the model's section. A slip in the `call`'s options is a ConfigError at once."""

    def __init__(
        self,
        config: Config,
        registry: Registry,
        model: Mapping[str, Setting],
        backend: str,
        call: Mapping[str, Any],
    ) -> None:
        self._config, self._registry, self._model = config, registry, model
        self._core = opts.core_options(registry.names) | {"float_io": opts.FLOAT_IO}
        self._given = {key.lower(): value for key, value in call.items()}
        self._call: dict[str, Setting] = {}
        for key, value in self._given.items():
            receivers = [self._core[key]] if key in self._core else []
            if not receivers or key in opts.YIELDING:
                receivers += registry.options_named(key, backend, *registry.names)
            if not receivers:
                known = sorted(registry.options(*registry.names) | self._core)
                raise ConfigError(
                    f"{key}= is not an option.{did_you_mean(key, known)} "
                    f"The options are {listing(known)}."
                )
            if value is not None or key.endswith("timeout"):
                self._call[key] = from_call(key, value, receivers)

    def of_the_call(self, settings: Mapping[str, Setting]) -> dict[str, Any]:
        """The call's options that hold among these settings, as they were given."""
        return {k: self._given[k] for k, each in self._call.items() if settings.get(k) is each}

    def left_behind(self, asked: str, device: str, settings: Mapping[str, Setting]) -> list[str]:
        """A sentence for each safeguard in the section of a backend that another serves for."""
        titles = backend_sections(self._config, self._registry, asked, device)
        own = self._config.settings(*titles)
        lost = [k for k in ("timeout", "isolation", "locked") if k in own and k not in settings]
        return [f"{own[key].citation}, which `served by` leaves behind." for key in lost]

    def disabling(self, name: str, device: str) -> Setting | None:
        """The `enabled = no` that applies to this backend, if one does."""
        sections = backend_sections(self._config, self._registry, name, device)
        setting = self._config.settings(*sections).get("enabled")
        theirs = self._registry.options_named("enabled", name)
        return setting if setting and not setting.value and not theirs else None

    def settings(
        self, asked: str, name: str, device: str, primary: bool
    ) -> tuple[dict[str, Setting], list[str]]:
        """The settings where `name` serves for `asked`, and a sentence for each that is locked."""
        titles = backend_sections(self._config, self._registry, name, device)
        layers = [self._config.section(title) for title in (DEFAULT_SECTION, *titles)]
        named = self._model.get("backend")
        if primary and (named is None or named.value in (asked, name, "auto")):
            layers.append(self._model)
        carried = _REDIRECTED if primary else _CARRIED
        whole = primary and name == asked
        call = {key: each for key, each in self._call.items() if whole or key in carried}

        settings, overruled = _laid(layers, call)
        chosen = settings.get("api_framework")
        framework = self._registry.fixed_framework(name) or (chosen and chosen.value)
        if NPU_SECTION in titles or framework == table.MLAPI:
            layers.insert(1, self._config.section(table.MLAPI))
            settings, overruled = _laid(layers, call)
        if not primary:
            settings.pop("fallback", None)
        return settings, overruled

    def values(
        self, plugin: str, runtime: str, settings: Mapping[str, Setting], reasons: list[str]
    ) -> dict[str, Any]:
        """Every option's value, parsed by the backend that receives it.

        An option whose name the runtime or the core has too is kept as `BACKEND.KEY`.
        """
        receivers: dict[str, list[tuple[str, Option]]] = {}
        for name in dict.fromkeys([runtime, plugin]):
            for key, option in self._registry.options(name).items():
                slot = f"{name}.{key}" if key in receivers or key in opts.YIELDING else key
                receivers.setdefault(key, []).append((slot, option))
        ours = {k: o for k, o in self._core.items() if k not in opts.YIELDING or k not in receivers}
        receivers |= {key: [(key, option)] for key, option in ours.items()}
        values = {slot: option.default for each in receivers.values() for slot, option in each}
        values |= {key: option.default for key, option in self._core.items()}
        for key, setting in settings.items():
            if key == "api_framework" or (key in _SELECTORS and key not in receivers):
                continue
            refusals = []
            for slot, option in receivers.get(key, ()):
                try:
                    values[slot] = setting.value
                    if (key not in ours or key in opts.YIELDING) and setting.text is not None:
                        values[slot] = opts.parse_value(option, setting.text, setting.directory)
                except ValueError as error:
                    values[slot] = option.default
                    refusals.append(error)
                else:
                    reasons.append(f"{setting.citation}.")
                    break
            else:
                if refusals and setting is self._call.get(key):
                    raise ConfigError(f"{setting.citation}, which for {runtime} {refusals[0]}")
                reasons.append(f"{setting.citation}, which this route has no use for.")
        return values


def is_set(value: Any) -> bool:
    return value is not None and value != ()


def _laid(
    layers: Sequence[Mapping[str, Setting]], call: Mapping[str, Setting]
) -> tuple[dict[str, Setting], list[str]]:
    """Each layer over the one before, and the call over all but what they lock."""
    settings: dict[str, Setting] = {}
    locks: dict[str, Setting] = {}
    for layer in layers:
        settings |= layer
        # A section adds to the locks under it, so that it cannot lift one by oversight.
        if (lock := layer.get("locked")) and isinstance(lock.value, tuple):
            locks = locks | dict.fromkeys(lock.value, lock) if lock.value else {}

    def lock_on(key: str, value: Any) -> Setting | None:
        """The lock on this key, or on one that this value would contradict."""
        held = [key]
        if key == "isolation" and value == "none":
            held += [k for k in WORKER_KEYS if k in settings and is_set(settings[k].value)]
        if key in WORKER_KEYS and "isolation" in settings and settings["isolation"].value == "none":
            held.append("isolation")
        return next((locks[each] for each in held if each in locks), None)

    allowed, overruled = {}, []
    for key, setting in call.items():
        if (lock := lock_on(key, setting.value)) is None:
            allowed[key] = setting
        elif key not in settings or settings[key].value != setting.value:
            overruled.append(f"{setting.citation}, which is ignored: {lock.citation}.")
    if "isolation" in locks and not (
        "isolation" in settings and settings["isolation"].value != "auto"
    ):
        # Under `auto`, the call must not lose the worker by clearing what asks for one.
        asking = [k for k in WORKER_KEYS if k in settings and is_set(settings[k].value)]
        if "api_framework" in settings and settings["api_framework"].value == table.MLAPI:
            asking.append("api_framework")
        if any(key in allowed for key in asking):
            kept = f"{locks['isolation'].citation}, so it keeps its worker"
            allowed["isolation"] = Setting("process", kept)
    return settings | allowed, overruled


def from_call(key: str, value: Any, receivers: Sequence[Option]) -> Setting:
    citation = f"{key}={value!r}"
    text = opts.option_text(key, value)
    try:
        relative = any(option.path for option in receivers) and not os.path.isabs(text)
        directory = os.path.abspath("") if relative else ""
        parsed = opts.parse_for_any(receivers, text, directory)
    except (ValueError, OSError) as error:
        raise ConfigError(f"{citation} {error}") from None
    return Setting(parsed, f"The call sets {citation}", text=text, directory=directory)
