"""An INI file's checked settings, and which of them apply to a backend or a model."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from inference_engine._util.frozen import FrozenDict
from inference_engine.config import table
from inference_engine.config.options import CORE
from inference_engine.config.registry import Registry
from inference_engine.errors import ConfigError

DEFAULT_SECTION = "default"
NPU_SECTION = "npu backend"
SERVICE_SECTION = "service"
MODEL_PREFIX = "model "


class Setting(NamedTuple):
    """A value, and the words that cite it: `board.ini:7: [TFLITE] threads = 2`.

    Backends may mean different things by one key, so the one that receives it parses `text` again.
    A relative path in that is taken from `directory`.
    """

    value: Any
    citation: str
    file: str | None = None
    line: int | None = None
    text: str | None = None
    directory: str = ""

    def with_locks_of(self, earlier: Setting) -> Setting:
        """A `locked` that adds to an earlier one, unless it says `none`."""
        if not (self.value and earlier.value):
            return self
        citation = f"{earlier.citation}; {self.citation}"
        return self._replace(value=earlier.value + self.value, citation=citation)


Section = dict[str, Setting]


@dataclass(frozen=True)
class Config:
    """An INI file with its drop-ins, checked. `path` is None for the built-in defaults.

    `sections` maps a lower-case name (`tflite`, `npu backend`, `model x.tflite`) to its settings,
    whose keys are lower case with underscores.
    """

    path: str | None = None
    sections: Mapping[str, Mapping[str, Setting]] = field(default_factory=FrozenDict)
    warnings: tuple[str, ...] = ()
    #: The warnings of a section or key that is nearly a known one, and so was surely meant.
    near_misses: tuple[str, ...] = ()
    #: Those of an unknown key in [service], where a slip could leave HTTP open.
    service_slips: tuple[str, ...] = ()
    #: The files that were read, in order.
    files: tuple[str, ...] = ()

    def section(self, name: str) -> Mapping[str, Setting]:
        return self.sections.get(name, {})

    def layered(self, *names: str) -> Section:
        """These sections, each laid over the one before."""
        return {key: setting for name in names for key, setting in self.section(name).items()}

    def settings(self, *names: str) -> Section:
        """The same, over [DEFAULT]."""
        return self.layered(DEFAULT_SECTION, *names)

    def enabled(self, name: str) -> bool:
        npu = self.section(NPU_SECTION).get("type")
        titles = (NPU_SECTION, name) if npu and npu.value == name else (name,)
        return (setting := self.settings(*titles).get("enabled")) is None or bool(setting.value)

    def model_titles(self, file_name: str) -> list[str]:
        """The section with exactly this file name, and the first whose glob matches it."""
        exact = MODEL_PREFIX + file_name.lower()
        globs = (title for title in self.sections if title != exact and _is_glob(title))
        matching = next((glob for glob in globs if fnmatchcase(exact, glob)), "")
        return [title for title in (exact, matching) if title in self.sections]

    def model_section(self, file_name: str) -> Section:
        """The first of those sections. An exact one keeps the safeguards of the glob it hides."""
        sections = [self.sections[title] for title in self.model_titles(file_name)]
        if len(sections) < 2:
            return dict(*sections)
        own, hidden = sections[0], safeguards(sections[1])
        merged = hidden | dict(own)
        if "locked" in hidden and "locked" in own:
            merged["locked"] = own["locked"].with_locks_of(hidden["locked"])
        if _forbids_worker(own):
            return {k: s for k, s in merged.items() if k in own or not _needs_worker(k)}
        return merged

    @property
    def title(self) -> str:
        """What a message calls this configuration."""
        return self.path or "the built-in configuration"


def _is_glob(title: str) -> bool:
    return any(sign in title for sign in "*?[")


def safeguards(section: Mapping[str, Setting]) -> Section:
    """What must follow a request to another backend: its limits, checks, locks and locked keys."""
    locked = section["locked"].value if "locked" in section else ()
    kept = {key: section[key] for key in locked if key in section and key in CORE}
    kept |= {key: setting for key, setting in section.items() if _strictness(key, setting)}
    if locked:
        kept["locked"] = section["locked"]
    framework = section.get("api_framework")
    if framework and framework.value == table.MLAPI and "isolation" not in section:
        kept["isolation"] = framework._replace(value="process", text="process")
    return kept


def stricter(carried: Section, than: Mapping[str, Setting]) -> Section:
    """The safeguards to lay over a section, so that neither loses any of its own."""
    kept = {}
    for key, setting in carried.items():
        if key not in than or _strictness(key, setting) >= _strictness(key, than[key]):
            kept[key] = setting
    asking = next((setting for key, setting in kept.items() if _needs_worker(key)), None)
    if asking and _forbids_worker(than):
        kept["isolation"] = Setting("auto", f"{asking.citation}, which lifts isolation = none")
    return kept


def _strictness(key: str, setting: Setting) -> float:
    measure = CORE[key].strictness if key in CORE else None
    return measure(setting.value) if measure else 0.0


def _needs_worker(key: str) -> bool:
    return key in CORE and CORE[key].needs_worker


def _forbids_worker(section: Mapping[str, Setting]) -> bool:
    return "isolation" in section and section["isolation"].value == "none"


def backend_sections(config: Config, registry: Registry, name: str, device: str) -> list[str]:
    """The sections that speak for a backend on a device, the weakest first."""
    if device == "npu" or registry.is_npu(name):
        npu = config.section(NPU_SECTION).get("type")
        if npu:
            return [NPU_SECTION, npu.value]
        return [NPU_SECTION, name] if registry.is_npu(name) else [NPU_SECTION]
    return [table.DEFAULT_RUNTIME, name] if name == table.MLAPI else [name]


def guarding_sections(config: Config, registry: Registry, name: str, device: str) -> list[str]:
    """Those, and under them [MLAPI] for a backend that is served through it."""
    sections = backend_sections(config, registry, name, device)
    chosen = config.layered(*sections).get("api_framework")
    framework = registry.fixed_framework(name) or (chosen and chosen.value)
    return (
        [table.MLAPI, *sections]
        if NPU_SECTION in sections or framework == table.MLAPI
        else sections
    )


class Serving(NamedTuple):
    """Who serves a request, and the `served by` lines that lead there."""

    name: str
    device: str
    steps: tuple[Setting, ...] = ()
    #: The `guarding_sections` of each backend that handed the request on.
    passed_over: tuple[list[str], ...] = ()


def serving(config: Config, registry: Registry, name: str, device: str | None = None) -> Serving:
    """Follow `served by` to its end. Without a device it keeps the request's, unless an NPU."""
    device = device or registry.default_device(name)
    steps: list[Setting] = []
    passed_over: list[list[str]] = []
    while True:
        sections = backend_sections(config, registry, name, device)
        step = config.settings(*sections).get("served_by")
        if step is None or step.value is None:
            return Serving(name, device, tuple(steps), tuple(passed_over))
        guarding = guarding_sections(config, registry, name, device)
        name, _, named_device = step.value.partition("/")
        if named_device:
            device = named_device
        elif device == "npu" or registry.is_npu(name):
            device = registry.default_device(name)
        # A backend may name itself to choose a device, and [DEFAULT] names one for all, itself too.
        is_default = step is config.section(DEFAULT_SECTION).get("served_by")
        names_itself = backend_sections(config, registry, name, device) == sections
        if names_itself and (named_device or is_default):
            if step not in steps:
                steps.append(step)
            return Serving(name, device, tuple(steps), tuple(passed_over))
        if step in steps:
            raise ConfigError(
                "`served by` goes round in a cycle. Remove one of these:",
                details=[each.citation for each in steps[steps.index(step) :]],
            )
        steps.append(step)
        passed_over.append(guarding)


def compiled_files(sections: Iterable[Mapping[str, Setting]]) -> set[str]:
    """The files that stand in for other models, and so are no models of their own."""
    named = (section["compiled"].value for section in sections if "compiled" in section)
    return {os.path.abspath(path) for files in named for path in files}
