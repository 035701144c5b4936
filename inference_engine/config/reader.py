"""Finds the INI and its drop-ins, checks them, and keeps the file and line of every value."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from inference_engine._util.frozen import FrozenDict
from inference_engine._util.log import warn
from inference_engine._util.text import NEAR, decode, did_you_mean, nearest, normal_key, unquote
from inference_engine.config import options, syntax, table
from inference_engine.config.registry import Registry, discover
from inference_engine.config.settings import DEFAULT_SECTION, SERVICE_SECTION, serving
from inference_engine.config.settings import MODEL_PREFIX as MODEL_PREFIX
from inference_engine.config.settings import NPU_SECTION as NPU_SECTION
from inference_engine.config.settings import Config as Config
from inference_engine.config.settings import Setting as Setting
from inference_engine.errors import ConfigError, is_shortage, printable
from inference_engine.plugin import Option

SYSTEM_PATH = "/etc/inference/inference_engine_backend_path.ini"
ENVIRONMENT_VARIABLE = "INFERENCE_ENGINE_CONFIG"
MAX_BYTES = 1 << 20

#: For each key of a section, the options of the backends that may receive it.
_Keys = Mapping[str, Sequence[Option]]
_MODEL_KEYS = ("backend", "compiled", "device")


def read_config(path: str | os.PathLike[str] | None = None) -> Config:
    """Read `path`, else the file in $INFERENCE_ENGINE_CONFIG, else the system's, if any.

    The files FILE.d/*.ini are laid over it, in order of name.
    """
    named_by = ""
    if path is None and (path := os.environ.get(ENVIRONMENT_VARIABLE) or None):
        named_by = f" (named by ${ENVIRONMENT_VARIABLE})"
    optional = path is None
    if not isinstance(path := SYSTEM_PATH if path is None else path, str | os.PathLike):
        raise ConfigError(f"config must be a path or a Config, not {type(path).__name__}.")
    path = os.fspath(path)
    texts = {} if optional and not os.path.lexists(path) else {path: read_text(path, named_by)}
    texts |= {name: read_text(name) for name in drop_ins(path)}
    if not texts:
        return Config()
    config = parse_files(texts, path, discover())
    strays = (
        f"{name} is not read. Give it a name that ends in .ini."
        for name in drop_ins(path, (".conf", ".cfg", ".ini.txt"))
    )
    config = replace(config, warnings=(*config.warnings, *strays))
    for warning in config.warnings:
        warn(warning)
    return config


def drop_ins(path: str, endings: tuple[str, ...] = (".ini",)) -> list[str]:
    try:
        names = sorted(os.listdir(directory := f"{path}.d"))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        advice = "" if is_shortage(error) else "Let the app's user read it."
        reason = f"{directory} cannot be listed: {error.strerror}."
        raise ConfigError(reason, advice=advice) from None
    wanted = (name for name in names if name.lower().endswith(endings) and name[0] != ".")
    return [os.path.join(directory, name) for name in wanted]


def read_text(path: str, named_by: str = "") -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        advice = "Correct the path, or make the file with: inference-engine explain --template"
        raise ConfigError(
            f"{path}{named_by} cannot be read: {getattr(error, 'strerror', error)}.",
            advice="" if is_shortage(error) else advice,
            transient=is_shortage(error),
        ) from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path} is over 1 MiB, too large for an INI file. Check the path.")
    return decode(data, "replace")


def parse_files(texts: Mapping[str, str], path: str, registry: Registry) -> Config:
    """`texts` are by path, and each is laid over the ones before."""
    reader = _Reader(registry)
    for file, text in texts.items():
        reader.add(syntax.parse(text, file))
    sections = {name: FrozenDict(reader.settings(name)) for name in reader.sections}
    config = Config(
        path,
        FrozenDict(sections),
        warnings=tuple(map(printable, reader.warnings)),
        near_misses=tuple(reader.near_misses),
        service_slips=tuple(reader.service_slips),
        files=tuple(texts),
    )
    if any("served_by" in settings for settings in sections.values()):
        for name in registry.names:  # A cycle shows now, and not in the app that meets it.
            serving(config, registry, name)
    return config


class _Reader:
    """Collects the known statements of each file, and warns of the rest."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._keys_of = functools.cache(functools.partial(_section_options, registry=registry))
        #: For each key of each section, its statement in every file that has one.
        self.sections: dict[str, dict[str, dict[str, syntax.Statement]]] = {}
        self.warnings: list[str] = []
        self.near_misses: list[str] = []
        self.service_slips: list[str] = []

    def add(self, statements: Sequence[syntax.Statement]) -> None:
        titles = []
        for statement in statements:
            name = section_name(statement.section)
            where = f"{statement.path}:{statement.line}:"
            if statement.key is None:
                self._check_header(name, f"{where} [{statement.section}]", statement.section)
                titles += [name] if self._keys(name) else []
            elif not name:
                self.warnings.append(
                    f"{where} {statement.key} is before any [section], so it is ignored."
                )
            elif self._keys(name):
                self._add_key(name, f"{where} [{statement.section}] {statement.key}", statement)
        # The first glob that matches counts, so those of a later file go in front.
        self.sections = {name: {} for name in titles} | self.sections

    def settings(self, name: str) -> dict[str, Setting]:
        section, settings = self.sections[name], {}
        latest = {key: list(by_file.values())[-1] for key, by_file in section.items()}
        named = latest.get("type" if name == NPU_SECTION else "backend")
        for key, statement in latest.items():
            receivers = self._keys(name)[key]
            own = self._registry.options_named(key, named.value.lower()) if named else ()
            settings[key] = _setting(statement, [o for o in own if o in receivers] or receivers)
        if "locked" in section:
            locks = [_setting(s, self._keys(name)["locked"]) for s in section["locked"].values()]
            settings["locked"] = functools.reduce(lambda old, new: new.with_locks_of(old), locks)
        fixed = table.MLAPI if name == NPU_SECTION else self._registry.fixed_framework(name)
        if fixed and (chosen := settings.get("api_framework")) and chosen.value != fixed:
            how = table.SERVED[fixed]
            self.warnings.append(f"{chosen.citation} is ignored: it is always served {how}.")
        return settings

    def _keys(self, name: str) -> _Keys:
        return self._keys_of(MODEL_PREFIX if name.startswith(MODEL_PREFIX) else name)

    def _check_header(self, name: str, where: str, title: str) -> None:
        if normal_key(name).startswith("inference_mlapi_"):
            raise ConfigError(
                f"{where} is from Tizen's older inference_engine_mlapi_backend.ini, whose numbers "
                "differ from build to build. Write it in the new form, as in:",
                details=["[NPU backend]", "type = TRIV2", "[TFLITE]", "API framework = MLAPI"],
            )
        if not self._keys(name):
            known = ["NPU backend", "model NAME", "DEFAULT", "service"]
            known += map(str.upper, self._registry.names)
            near = _near_miss(title, known)
            hint = did_you_mean(f"[{title}]", [f"[{each}]" for each in known])
            hint = f" Did you mean [{near}]?" if near else hint
            self.warnings.append(f"{where} is not a known section, so it is ignored.{hint}")
            if near or name.startswith("model"):
                self.near_misses.append(self.warnings[-1])
        elif name.startswith(MODEL_PREFIX) and "/" in name:
            self.warnings.append(
                f"{where} names a path, and so can never match. Name only the file, as in "
                f"[model {name.rstrip('/').rpartition('/')[2]}]."
            )
            self.near_misses.append(self.warnings[-1])

    def _add_key(self, name: str, where: str, statement: syntax.Statement) -> None:
        key, allowed = normal_key(statement.key or ""), self._keys(name)
        if key not in allowed:
            self.warnings.append(where + _unknown_key(key, allowed))
            if name == SERVICE_SECTION:
                self.service_slips.append(self.warnings[-1])
            if name == SERVICE_SECTION or key in _MODEL_KEYS or _near_miss(key, allowed):
                self.near_misses.append(self.warnings[-1])
            return
        by_file = self.sections.setdefault(name, {}).setdefault(key, {})
        if earlier := by_file.get(statement.path):
            self.warnings.append(
                f"{where} is also set on line {earlier.line}. Only the last counts."
            )
        by_file[statement.path] = statement


def section_name(title: str) -> str:
    """The key in `Config.sections` for a header as it was typed."""
    likely = title.lower().startswith("model")  # Compiling the pattern shows in start-up.
    if likely and (model := re.fullmatch(r"model[\s:]+(\S.*)", title, re.IGNORECASE)):
        return MODEL_PREFIX + unquote(model[1]).lower()
    return NPU_SECTION if normal_key(title) == "npu_backend" else title.lower()


def _setting(statement: syntax.Statement, receivers: Sequence[Option]) -> Setting:
    path = statement.path
    start = f"{path}:{statement.line}: [{statement.section}] {statement.key} ="
    text, directory = statement.value, os.path.dirname(os.path.abspath(path))
    try:
        value = options.parse_for_any(receivers, text, directory)
    except ValueError as error:
        raise ConfigError(f'{start} "{text[:200]}" {error}') from None
    return Setting(value, f"{start} {text}", path, statement.line, text, directory)


def _section_options(name: str, registry: Registry) -> _Keys:
    """The keys that a section takes: none where there is no such section."""

    def one_of(names: Sequence[str], noun: str) -> Callable[[str], str]:
        return lambda text: options.choice(text, [name.upper() for name in names], noun)

    own = options.core_options(registry.names)
    policy = options.policy_options(registry.names, [*own, *registry.options(*registry.names)])
    if name != MODEL_PREFIX:
        del own["compiled"]
    if name == NPU_SECTION:
        backends = (table.MLAPI, *registry.npu_types)
        own["type"] = Option(name="type", type=one_of(registry.npu_types, "an NPU type"))
    elif name == MODEL_PREFIX:
        backends, policy = registry.names, {"locked": policy["locked"]}
        own["backend"] = Option(name="backend", type=one_of([*backends, "auto"], "a backend"))
        own["device"] = options.DEVICE
    elif name in registry.names:
        backends = (name, table.MLAPI)
    elif name == DEFAULT_SECTION:
        backends = registry.names
        del own["api_framework"]
    elif name == SERVICE_SECTION:
        from inference_engine.config.service import OPTIONS

        return {option.name: [option] for option in OPTIONS}
    else:
        return {}
    keys = {key: registry.options_named(key, *backends) for key in registry.options(*backends)}
    return keys | {key: [option] for key, option in (own | policy).items()}


def _near_miss(typed: str, known: Collection[str]) -> str | None:
    """The name that was surely meant: one much like it, or with the same first five letters."""
    start = typed[:5].lower()
    alike = [name for name in known if len(start) >= 3 and name.lower().startswith(start)]
    return nearest(typed, known, NEAR) or nearest(typed, alike, 0)


def _unknown_key(key: str, allowed: _Keys) -> str:
    if key == options.FLOAT_IO.name:
        return " is ignored: it changes the app's tensors, so only the app can ask for it."
    if key == "api_framework":
        return " is ignored here, as it is by Tizen. Set it in each backend's own section."
    if key in ("served_by", "enabled"):
        return " is ignored here. It belongs in a backend's section."
    if key in _MODEL_KEYS:
        return " is ignored here. It belongs in the section [model NAME] of the app's file."
    near = _near_miss(key, allowed)
    hint = did_you_mean(options.spelled(key), map(options.spelled, allowed))
    hint = f" Did you mean {options.spelled(near)}?" if near else hint
    return f" is not a known key, so it is ignored.{hint}"
