"""The routes that an INI file relies on."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from inference_engine.config.options import NPUS
from inference_engine.config.reader import MODEL_PREFIX, NPU_SECTION, Config, Setting
from inference_engine.registry import Registry
from inference_engine.tools.survey import Choice, choices


class Subject(NamedTuple):
    """A route, under the settings of a [model …] section where `model` is that section's name."""

    choice: Choice
    model: str | None = None

    def __str__(self) -> str:
        return f"{self.choice} for [model {self.model}]" if self.model else str(self.choice)


def named_routes(config: Config, registry: Registry) -> dict[Subject, str]:
    """Each with the citation of the first line that names it. A bare header names nothing."""
    npu = config.section(NPU_SECTION).get("type")
    named: dict[Subject, str] = {}
    for title, settings in config.sections.items():
        mentions = [*_own(title, settings, registry, npu), *_listed(settings)] if settings else []
        for subject, setting in mentions:
            backend, device = subject.choice
            if device == "npu" and backend not in NPUS and npu and not subject.model:
                subject = Subject(Choice(npu.value, device))
            named.setdefault(subject, setting.citation)
    return named


def _own(
    title: str, settings: Mapping[str, Setting], registry: Registry, npu: Setting | None
) -> Iterator[tuple[Subject, Setting]]:
    first = next(iter(settings.values()))
    if title == NPU_SECTION:
        yield Subject(Choice("auto", "npu")), npu or first
    elif title.startswith(MODEL_PREFIX):
        backend, devices = settings.get("backend"), settings.get("device")
        name = backend.value if backend else "auto"
        # A section that only picks a route is checked by that route's own row.
        plain = name != "auto" and settings.keys() <= {"backend", "device", "threads"}
        for device in devices.value if devices else [None]:
            model = None if plain else title.removeprefix(MODEL_PREFIX)
            yield Subject(_choice(name, device), model), devices or backend or first
    # One file may hold the settings of both NPUs, with `type` saying which this board has.
    elif not (title in NPUS and npu and npu.value != title):
        yield Subject([*choices(registry, title), Choice(title, "npu")][0]), first


def _listed(settings: Mapping[str, Setting]) -> Iterator[tuple[Subject, Setting]]:
    for key in ("fallback", "op_fallback", "op_backends"):
        for entry in settings[key].value if key in settings else ():
            name, _, device = (entry[1] if key == "op_backends" else entry).partition("/")
            yield Subject(_choice(name, device)), settings[key]


def _choice(name: str, device: str | None) -> Choice:
    return Choice(name, device or ("npu" if name in NPUS else "cpu"))
