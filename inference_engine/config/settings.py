"""An INI file's checked settings, and which of them apply to a backend or a model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field
from typing import Any, NamedTuple

from inference_engine._util.frozen import FrozenDict
from inference_engine._util.records import record
from inference_engine._util.text import listing
from inference_engine.dispatch import table
from inference_engine.dispatch.registry import Registry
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


@record(frozen=True)
class Config:
    """An INI file with its drop-ins, checked. `path` is None for the built-in defaults.

    `sections` maps a lower-case name (`tflite`, `npu backend`, `model x.tflite`) to its settings,
    whose keys are lower case with underscores.
    """

    path: str | None = None
    sections: Mapping[str, Mapping[str, Setting]] = field(default_factory=FrozenDict)
    warnings: tuple[str, ...] = ()
    #: The files that were read, in order.
    files: tuple[str, ...] = ()

    def section(self, name: str) -> Mapping[str, Setting]:
        return self.sections.get(name, {})

    def settings(self, *names: str) -> dict[str, Setting]:
        """These sections laid over [DEFAULT], each over the one before."""
        return {k: s for name in (DEFAULT_SECTION, *names) for k, s in self.section(name).items()}

    def enabled(self, name: str) -> bool:
        npu = self.section(NPU_SECTION).get("type")
        titles = (NPU_SECTION, name) if npu and npu.value == name else (name,)
        return (setting := self.settings(*titles).get("enabled")) is None or bool(setting.value)

    def model_section(self, file_name: str) -> Mapping[str, Setting]:
        """The section with exactly this file name, else the first whose glob matches it."""
        title = MODEL_PREFIX + file_name.lower()
        return self.section(title if title in self.sections else self._glob_for(title))

    def hidden_limits(self) -> list[str]:
        """A warning for each exact [model …] section that hides a glob's timeout or isolation."""
        warnings = []
        globs = [title for title in self.sections if _is_glob(title)]
        for title, own in self.sections.items() if globs else ():
            if title.startswith(MODEL_PREFIX) and not _is_glob(title):
                glob = self.section(self._glob_for(title, globs))
                if lost := [k for k in ("timeout", "isolation") if k in glob and k not in own]:
                    start = next((f"{s.file}:{s.line}: " for s in own.values()), "")
                    warnings.append(
                        f"{start}[{title}] hides {listing(glob[key].citation for key in lost)}, "
                        f"since a model takes one section only. Set {listing(lost)} there too."
                    )
        return warnings

    def _glob_for(self, title: str, among: list[str] | None = None) -> str:
        for glob in filter(_is_glob, among or self.sections):
            from fnmatch import fnmatchcase

            if fnmatchcase(title, glob):
                return glob
        return ""

    @property
    def title(self) -> str:
        """What a message calls this configuration."""
        return self.path or "the built-in configuration"


def _is_glob(title: str) -> bool:
    return title.startswith(MODEL_PREFIX) and any(sign in title for sign in "*?[")


def backend_sections(config: Config, registry: Registry, name: str, device: str) -> list[str]:
    """The sections that speak for a backend on a device, the weakest first."""
    if device == "npu" or registry.is_npu(name):
        npu = config.section(NPU_SECTION).get("type")
        return [NPU_SECTION, *([npu.value] if npu else [name] if registry.is_npu(name) else [])]
    return [table.DEFAULT_RUNTIME, name] if name == table.MLAPI else [name]


class Serving(NamedTuple):
    """Who serves a request, and the `served by` lines that lead there."""

    name: str
    device: str
    steps: tuple[Setting, ...] = ()


def serving(config: Config, registry: Registry, name: str, device: str) -> Serving:
    """Follow `served by` to its end. Without a device it keeps the request's, unless an NPU."""
    steps: list[Setting] = []
    while True:
        sections = backend_sections(config, registry, name, device)
        step = config.settings(*sections).get("served_by")
        if step is None or step.value is None:
            return Serving(name, device, tuple(steps))
        target, _, named = step.value.partition("/")
        keeps = device != "npu" and not registry.is_npu(target)
        reached = named or (device if keeps else registry.default_device(target))
        if backend_sections(config, registry, target, reached) == sections and (
            named or step is config.section(DEFAULT_SECTION).get("served_by")
        ):  # It only moves a backend to one device, or names the one that serves all others.
            return Serving(target, reached, (*steps, step) if step not in steps else tuple(steps))
        if step in steps:
            lines = "".join(f"\n  {each.citation}" for each in steps[steps.index(step) :])
            raise ConfigError(f"`served by` goes round in a cycle. Remove one of these:{lines}")
        steps.append(step)
        name, device = target, reached
