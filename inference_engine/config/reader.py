"""Finds the INI and its drop-ins, checks them, and keeps the file and line of every value."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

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
    texts = {} if optional and not os.path.lexists(path) else {path: _read(path, named_by)}
    texts |= {name: _read(name, "") for name in drop_ins(path)}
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


def _read(path: str, named_by: str) -> str:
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


def parse_config(text: str, path: str, registry: Registry) -> Config:
    return parse_files({path: text}, path, registry)


def parse_files(texts: Mapping[str, str], path: str, registry: Registry) -> Config:
    """`texts` are by path, and each is laid over the ones before."""
    slips = _Slips([], [], [])
    keys_of = functools.cache(functools.partial(_section_options, registry=registry))

    def allowed(name: str) -> _Keys | None:
        return keys_of(MODEL_PREFIX if name.startswith(MODEL_PREFIX) else name)

    titles: list[str] = []
    latest: dict[tuple[str, str], tuple[syntax.Statement, str]] = {}
    locks: dict[str, list[tuple[syntax.Statement, str]]] = {}
    for file, text in texts.items():
        parsed = syntax.parse(text, file)
        own_titles, statements = _known(parsed, file, allowed, registry, slips)
        # The first glob that matches counts, so those of a later file go in front.
        titles = [*own_titles, *titles]
        for (name, key), statement in statements.items():
            if key == "locked" and (name, key) in latest:
                locks.setdefault(name, []).append(latest[name, key])
            latest[name, key] = statement, file

    sections: dict[str, dict[str, Setting]] = {name: {} for name in titles}
    for (name, key), (statement, file) in latest.items():
        receivers = (allowed(name) or {})[key]
        if named := latest.get((name, "type" if name == NPU_SECTION else "backend")):
            own = registry.options_named(key, named[0].value.lower())
            receivers = [option for option in own if option in receivers] or receivers
        setting = sections[name][key] = _setting(statement, receivers, file)
        # A drop-in adds to the locks before it, back to one that says `none`.
        for before, its_file in reversed(locks.get(name, [])) if key == "locked" else ():
            if not (setting.value and (earlier := _setting(before, receivers, its_file)).value):
                break
            setting = sections[name][key] = setting.with_locks_of(earlier)
        fixed = table.MLAPI if name == NPU_SECTION else registry.fixed_framework(name)
        if key == "api_framework" and fixed not in (None, setting.value):
            how = "through MLAPI" if fixed == table.MLAPI else "by Internal"
            slips.warnings.append(f"{setting.citation} is ignored: it is always served {how}.")
    frozen = FrozenDict({name: FrozenDict(settings) for name, settings in sections.items()})
    config = Config(path, frozen, files=tuple(texts))
    if any(key == "served_by" for _, key in latest):
        for name in registry.names:  # A cycle shows now, and not in the app that meets it.
            serving(config, registry, name, registry.default_device(name))
    return replace(
        config,
        warnings=tuple(map(printable, slips.warnings)),
        near_misses=tuple(slips.near_misses),
        service_slips=tuple(slips.in_service),
    )


class _Slips(NamedTuple):
    """As `Config` keeps them."""

    warnings: list[str]
    near_misses: list[str]
    in_service: list[str]


def _known(
    statements: Sequence[syntax.Statement],
    path: str,
    keys_of: Callable[[str], _Keys | None],
    registry: Registry,
    slips: _Slips,
) -> tuple[list[str], dict[tuple[str, str], syntax.Statement]]:
    """A file's known sections, and the last statement of each known key. It warns of the rest."""
    warnings, near_misses = slips.warnings, slips.near_misses
    titles: list[str] = []
    latest: dict[tuple[str, str], syntax.Statement] = {}
    for statement in statements:
        name = section_name(statement.section)
        where, allowed = f"{path}:{statement.line}: ", keys_of(name)
        if statement.key is None:
            _refuse_older_form(name, where)
            if allowed is None:
                known = _section_titles(registry)
                warnings.append(where + _unknown_section(statement.section, known))
                if nearest(statement.section, known, NEAR) or name.startswith("model"):
                    near_misses.append(warnings[-1])
                continue
            titles.append(name)
            if name.startswith(MODEL_PREFIX) and "/" in name:
                warnings.append(
                    f"{where}[{statement.section}] names a path, and so can never match. Name only "
                    f"the file, as in [model {name.rstrip('/').rpartition('/')[2]}]."
                )
        elif not name:
            warnings.append(f"{where}{statement.key} is before any [section], so it is ignored.")
        elif allowed is not None:
            key = normal_key(statement.key)
            where += f"[{statement.section}] {statement.key}"
            if key not in allowed:
                warnings.append(where + _unknown_key(key, allowed))
                if name == SERVICE_SECTION:
                    slips.in_service.append(warnings[-1])
                if name == SERVICE_SECTION or nearest(key, allowed, NEAR):
                    near_misses.append(warnings[-1])
                continue
            if earlier := latest.get((name, key)):
                warnings.append(
                    f"{where} is also set on line {earlier.line}. Only the last counts."
                )
            latest[name, key] = statement
    return titles, latest


def section_name(title: str) -> str:
    """The key in `Config.sections` for a header as it was typed."""
    likely = title.lower().startswith("model")  # Compiling the pattern shows in start-up.
    if likely and (model := re.fullmatch(r"model[\s:]+(\S.*)", title, re.IGNORECASE)):
        return MODEL_PREFIX + unquote(model[1]).lower()
    return NPU_SECTION if normal_key(title) == "npu_backend" else title.lower()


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
    policy = options.policy_options(registry.names, [*own, *registry.options(*registry.names)])
    if name == NPU_SECTION:
        backends = (table.MLAPI, *registry.npu_types)
        own |= one_of("type", registry.npu_types, "an NPU type")
    elif name == MODEL_PREFIX:
        backends, policy = registry.names, {"locked": policy["locked"]}
        own |= one_of("backend", (*registry.names, "auto"), "a backend")
        own["device"] = Option(name="device", type=options.devices)
    elif name in registry.names:
        backends = (name, table.MLAPI)
    elif name == DEFAULT_SECTION:
        backends = registry.names
        del own["api_framework"]
    elif name == SERVICE_SECTION:
        from inference_engine.config.service import OPTIONS

        return {option.name: [option] for option in OPTIONS}
    else:
        return None
    keys = {key: registry.options_named(key, *backends) for key in registry.options(*backends)}
    return keys | {key: [option] for key, option in (own | policy).items()}


def _section_titles(registry: Registry) -> list[str]:
    return ["NPU backend", "model NAME", "DEFAULT", "service", *map(str.upper, registry.names)]


def _unknown_section(title: str, known: Sequence[str]) -> str:
    hint = did_you_mean(f"[{title}]", [f"[{name}]" for name in known])
    return f"[{title}] is not a known section, so it is ignored.{hint}"


def _unknown_key(key: str, allowed: _Keys) -> str:
    if key == options.FLOAT_IO.name:
        return " is ignored: it changes the app's tensors, so only the app can ask for it."
    if key == "api_framework":
        return " is ignored here, as it is by Tizen. Set it in each backend's own section."
    if key in ("served_by", "enabled"):
        return " is ignored here. It belongs in a backend's section."
    hint = did_you_mean(options.spelled(key), map(options.spelled, allowed))
    return f" is not a known key, so it is ignored.{hint}"


def _refuse_older_form(name: str, where: str) -> None:
    if normal_key(name).startswith("inference_mlapi_"):
        raise ConfigError(
            f"{where}[{name}] is from Tizen's older inference_engine_mlapi_backend.ini, whose "
            "numbers differ from build to build. Write it in the new form:",
            details=[
                "[NPU backend]",
                f"type = {'    ; or '.join(table.NPU_TYPES).upper()}",
                f"[{table.DEFAULT_RUNTIME.upper()}]",
                "API framework = MLAPI",
            ],
        )
