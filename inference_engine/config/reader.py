"""Finds the INI, checks it, and freezes it with the file and line of every value."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from inference_engine._util.frozen import FrozenDict
from inference_engine._util.log import warn
from inference_engine._util.text import did_you_mean
from inference_engine.config import options, syntax
from inference_engine.dispatch import table
from inference_engine.dispatch.registry import Registry, discover
from inference_engine.errors import ConfigError
from inference_engine.plugin import Option

SYSTEM_PATH = "/etc/inference/inference_engine_backend_path.ini"
ENVIRONMENT_VARIABLE = "INFERENCE_ENGINE_CONFIG"
MAX_BYTES = 1 << 20
NPU_SECTION = "npu backend"
MODEL_PREFIX = "model "

#: For each key of a section, the options of the backends that may receive it.
_Keys = Mapping[str, Sequence[Option]]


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


@dataclass(frozen=True)
class Config:
    """One INI file, checked. `path` is None for the built-in defaults.

    `sections` maps a lower-case name (`tflite`, `npu backend`, `model x.tflite`) to its settings,
    whose keys are lower case with underscores.
    """

    path: str | None = None
    sections: Mapping[str, Mapping[str, Setting]] = field(default_factory=FrozenDict)
    warnings: tuple[str, ...] = ()

    def section(self, name: str) -> Mapping[str, Setting]:
        return self.sections.get(name, {})

    def model_section(self, file_name: str) -> Mapping[str, Setting]:
        """The section with exactly this file name, else the first whose glob matches it."""
        name = file_name.lower()
        if MODEL_PREFIX + name in self.sections:
            return self.sections[MODEL_PREFIX + name]
        for title, settings in self.sections.items():
            if title.startswith(MODEL_PREFIX):
                from fnmatch import fnmatchcase

                if fnmatchcase(name, title.removeprefix(MODEL_PREFIX)):
                    return settings
        return {}

    @property
    def title(self) -> str:
        """What a message calls this configuration."""
        return self.path or "the built-in configuration"


def read_config(path: str | os.PathLike[str] | None = None) -> Config:
    """Read `path`, else the file in $INFERENCE_ENGINE_CONFIG, else the system's, if any."""
    named_by = ""
    if path is None and (path := os.environ.get(ENVIRONMENT_VARIABLE) or None):
        named_by = f" (named by ${ENVIRONMENT_VARIABLE})"
    if path is None and not os.path.lexists(path := SYSTEM_PATH):
        return Config()
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"config must be a path or a Config, not {type(path).__name__}.")
    path = os.fspath(path)
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"{path}{named_by} cannot be read: {getattr(error, 'strerror', error)}. Correct the "
            "path, or make the file with: inference-engine explain --template"
        ) from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path} is over 1 MiB, too large for an INI file. Check the path.")
    config = parse_config(syntax.decode(data), path, discover())
    for warning in config.warnings:
        warn(warning)
    return config


def parse_config(text: str, path: str, registry: Registry) -> Config:
    warnings: list[str] = []
    known: dict[str, _Keys | None] = {}
    latest: dict[tuple[str, str], syntax.Statement] = {}
    for statement in syntax.parse(text, path):
        name = section_name(statement.section)
        where = f"{path}:{statement.line}: "
        if name not in known:
            known[name] = _section_options(name, registry)
        allowed = known[name]
        if statement.key is None:
            _refuse_older_form(name, where)
            if allowed is None:
                warnings.append(where + _unknown_section(statement.section, registry))
        elif not name:
            warnings.append(f"{where}{statement.key} is before any [section], so it is ignored.")
        elif allowed is not None:
            key = syntax.normal_key(statement.key)
            where += f"[{statement.section}] {statement.key}"
            if key not in allowed:
                warnings.append(where + _unknown_key(key, allowed))
                continue
            if earlier := latest.get((name, key)):
                warnings.append(
                    f"{where} is also set on line {earlier.line}. Only the last counts."
                )
            latest[name, key] = statement

    sections: dict[str, dict[str, Setting]] = {name: {} for name, keys in known.items() if keys}
    for (name, key), statement in latest.items():
        receivers = (known[name] or {})[key]
        if named := latest.get((name, "type" if name == NPU_SECTION else "backend")):
            own = registry.options_named(key, named.value.lower())
            receivers = [option for option in own if option in receivers] or receivers
        setting = sections[name][key] = _setting(statement, receivers, path)
        fixed = table.MLAPI if name == NPU_SECTION else registry.fixed_framework(name)
        if key == "api_framework" and fixed not in (None, setting.value):
            how = "through MLAPI" if fixed == table.MLAPI else "by Internal"
            warnings.append(f"{setting.citation} is ignored: it is always served {how}.")
    frozen = FrozenDict({name: FrozenDict(settings) for name, settings in sections.items()})
    return Config(path, frozen, tuple(warnings))


def section_name(title: str) -> str:
    """The key in `Config.sections` for a header as it was typed."""
    if model := re.fullmatch(r"model[\s:]+(\S.*)", title, re.IGNORECASE):
        return MODEL_PREFIX + syntax.unquote(model[1]).lower()
    return NPU_SECTION if syntax.normal_key(title) == "npu_backend" else title.lower()


def _setting(statement: syntax.Statement, receivers: Sequence[Option], path: str) -> Setting:
    start = f"{path}:{statement.line}: [{statement.section}] {statement.key} ="
    text, directory = statement.value, os.path.dirname(os.path.abspath(path))
    try:
        value = options.parse_for_any(receivers, text, directory)
    except ValueError as error:
        raise ConfigError(f'{start} "{text[:200]}" {error}') from None
    return Setting(value, f"{start} {text}", path, statement.line, text, directory)


def _section_options(name: str, registry: Registry) -> _Keys | None:
    """The keys that a section takes, or None where there is no such section."""

    def one_of(key: str, names: Sequence[str], noun: str) -> dict[str, Option]:
        choices = [name.upper() for name in names]
        return {key: Option(name=key, type=lambda text: options.choice(text, choices, noun))}

    own = options.core_options(registry.names)
    if name == NPU_SECTION:
        backends = (table.MLAPI, *registry.npu_types)
        own |= one_of("type", registry.npu_types, "an NPU type")
    elif name.startswith(MODEL_PREFIX):
        backends = registry.names
        own |= one_of("backend", (*registry.names, "auto"), "a backend")
        own["device"] = Option(name="device", type=options.devices)
    elif name in registry.names:
        backends, own = (), registry.options(table.MLAPI, name) | own
    else:
        return None
    shared = {key: registry.options_named(key, *backends) for key in registry.options(*backends)}
    return shared | {key: [option] for key, option in own.items()}


def _unknown_section(title: str, registry: Registry) -> str:
    known = ["[NPU backend]", "[model NAME]", *(f"[{name.upper()}]" for name in registry.names)]
    return f"[{title}] is not a known section, so it is ignored.{did_you_mean(f'[{title}]', known)}"


def _unknown_key(key: str, allowed: _Keys) -> str:
    if key == options.FLOAT_IO.name:
        return " is ignored: it changes the app's tensors, so only the app can ask for it."
    hint = did_you_mean(options.spelled(key), map(options.spelled, allowed))
    return f" is not a known key, so it is ignored.{hint}"


def _refuse_older_form(name: str, where: str) -> None:
    if syntax.normal_key(name).startswith("inference_mlapi_"):
        raise ConfigError(
            f"{where}[{name}] is from Tizen's older inference_engine_mlapi_backend.ini, whose "
            "numbers differ from build to build. Write it in the new form:\n"
            f"  [NPU backend]\n  type = {'    ; or '.join(table.NPU_TYPES).upper()}\n"
            f"  [{table.DEFAULT_RUNTIME.upper()}]\n  API framework = MLAPI"
        )
