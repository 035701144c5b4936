"""Which setting wins for each key of a route: the call's, the model's or the backend's."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from inference_engine._util.text import did_you_mean, listing
from inference_engine.config import options as opts
from inference_engine.config import table
from inference_engine.config.registry import Registry
from inference_engine.config.settings import (
    DEFAULT_SECTION,
    NPU_SECTION,
    Config,
    Section,
    Serving,
    Setting,
    backend_sections,
    guarding_sections,
    safeguards,
    stricter,
)
from inference_engine.errors import ConfigError
from inference_engine.plugin import Option

#: The keys that only a worker can honour.
WORKER_KEYS = tuple(key for key, option in opts.CORE.items() if option.needs_worker)
#: Options of the call that also hold for a fallback. The rest belong to the backend it named.
_CARRIED = {key for key, option in opts.CORE.items() if option.holds_for_fallback}
#: Those that also hold where `served by` puts another backend in its place.
_REDIRECTED = {*_CARRIED, "fallback", "op_fallback"}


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
            if key in self._core:
                receivers = [self._core[key]]
            else:
                receivers = registry.options_named(key, backend, *registry.names)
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

    def compiled(self, name: str) -> Setting | None:
        """It belongs to the model of this name, so its section counts on every route."""
        layers = self._config.section(DEFAULT_SECTION), self._config.model_section(name)
        return _laid(layers, self._call)[0].get("compiled")

    def disabling(self, name: str, device: str) -> Setting | None:
        """The `enabled = no` that applies to this backend, if one does."""
        sections = backend_sections(self._config, self._registry, name, device)
        setting = self._config.settings(*sections).get("enabled")
        return setting if setting and not setting.value else None

    def settings(self, asked: str, served: Serving, primary: bool) -> tuple[Section, list[str]]:
        """The settings of whoever serves for `asked`, and a sentence for each that is locked."""
        config, name = self._config, served.name
        titles = backend_sections(config, self._registry, name, served.device)
        own = [config.section(title) for title in titles]
        for passed_over in served.passed_over:
            guarding = guarding_sections(config, self._registry, name, served.device)
            carried = safeguards(config.layered(*passed_over))
            own.append(stricter(carried, than=config.layered(*guarding)))
        layers = [config.section(DEFAULT_SECTION), *own]
        named = self._model.get("backend")
        if primary and (named is None or named.value in (asked, name, "auto")):
            layers.append(self._model)
        elif primary:
            below = {key: setting for layer in layers for key, setting in layer.items()}
            layers.append(stricter(safeguards(self._model), than=below))

        call = self._call
        if not primary or name != asked:
            kept = _REDIRECTED if primary else _CARRIED
            call = {key: setting for key, setting in call.items() if key in kept}
        settings, overruled = _laid(layers, call)
        chosen = settings.get("api_framework")
        framework = self._registry.fixed_framework(name) or (chosen and chosen.value)
        if NPU_SECTION in titles or framework == table.MLAPI:
            layers.insert(1, config.section(table.MLAPI))
            settings, overruled = _laid(layers, call)
        if not primary:
            settings.pop("fallback", None)
        return settings, overruled

    def values(
        self, plugin: str, runtime: str, settings: Mapping[str, Setting], reasons: list[str]
    ) -> dict[str, Any]:
        """Every option's value. A plugin's own is parsed by the backend that receives it."""
        own = self._registry.options(plugin, runtime)
        values = {key: option.default for key, option in (own | self._core).items()}
        for key, setting in settings.items():
            if key == "api_framework" or key in opts.SELECTORS:
                continue
            used = key in values
            if key in own and setting.text is not None:
                try:
                    values[key] = opts.parse_value(own[key], setting.text, setting.directory)
                except ValueError as error:  # It was meant for another backend's key of that name.
                    if setting is self._call.get(key):
                        refusal = f"{setting.citation}, which for {runtime} {error}"
                        raise ConfigError(refusal) from None
                    used = False
            elif used:
                values[key] = setting.value
            unused = "" if used else ", which this route has no use for"
            reasons.append(f"{setting.citation}{unused}.")
        return values


def is_set(value: Any) -> bool:
    return value is not None and value != ()


def _laid(
    layers: Sequence[Mapping[str, Setting]], call: Mapping[str, Setting]
) -> tuple[Section, list[str]]:
    """Each layer over the one before, and the call over all but what they lock."""
    settings: Section = {}
    locks: Section = {}
    for layer in layers:
        settings |= layer
        # A section adds to the locks under it, so that it cannot lift one by oversight.
        if lock := layer.get("locked"):
            locks = locks | dict.fromkeys(lock.value, lock) if lock.value else {}
    isolation = settings["isolation"].value if "isolation" in settings else "auto"
    asking_for_worker = [k for k in WORKER_KEYS if k in settings and is_set(settings[k].value)]

    def lock_on(key: str, value: Any) -> Setting | None:
        """The lock on this key, or on one that this value would contradict."""
        held = [key]
        if key == "isolation" and value == "none":
            held += asking_for_worker
        if key in WORKER_KEYS and isolation == "none":
            held.append("isolation")
        return next((locks[each] for each in held if each in locks), None)

    allowed, overruled = {}, []
    for key, setting in call.items():
        if (lock := lock_on(key, setting.value)) is None:
            allowed[key] = setting
        elif key not in settings or settings[key].value != setting.value:
            overruled.append(f"{setting.citation}, which is ignored: {lock.citation}.")

    if "isolation" in locks and isolation == "auto":
        # The call must not lose the worker by clearing what asks for one.
        if "api_framework" in settings and settings["api_framework"].value == table.MLAPI:
            asking_for_worker.append("api_framework")
        if any(key in allowed for key in asking_for_worker):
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
