"""The options that every backend has, and how the text of any option becomes its value."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

from inference_engine._util.text import did_you_mean, listing, normal_key, unquote
from inference_engine.plugin import Option

DEVICES = ("cpu", "gpu", "npu")
WORKER_TIMEOUT = 60.0

_YES = ("yes", "true", "on", "1", "y")
_NO = ("no", "false", "off", "0", "n")
_UNITS = {"": 1, "s": 1, "sec": 1, "second": 1, "ms": 1e-3, "msec": 1e-3, "millisecond": 1e-3}
_UNITS |= {"us": 1e-6, "min": 60, "minute": 60, "h": 3600, "hour": 3600}


def choice(text: str, choices: Collection[str], noun: str = "valid here") -> str:
    """The member of `choices` that `text` names, in lower case."""
    if text.lower() in (name.lower() for name in choices):
        return text.lower()
    raise ValueError(f"is not {noun}.{did_you_mean(text, choices)} Use {listing(choices, 'or')}.")


def boolean(text: str) -> bool:
    if text.lower() in _YES + _NO:
        return text.lower() in _YES
    return choice(text, ("yes", "no")) == "yes"


def duration(text: str, examples: str = "500 ms, 2 s or 1.5 min, or as none") -> float | None:
    """Seconds, or None for no limit."""
    if text.lower() == "none":
        return None
    if match := re.fullmatch(r"\+?((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*([a-z]*)", text.lower()):
        unit = _UNITS.get(match[2]) or _UNITS.get(match[2].removesuffix("s"))
        if unit and 0 < (seconds := float(match[1]) * unit) < math.inf:
            return seconds
    raise ValueError(f"is not a time above zero. Write it as {examples}.")


def devices(text: str) -> tuple[str, ...]:
    names = ["npu" if name.lower() == "custom" else name for name in _items(text)] or [text]
    return tuple(dict.fromkeys(choice(name, DEVICES, "a device") for name in names))


def _whole_number(text: str, low: int, high: int) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,9}", text) or not low <= int(text) <= high:
        raise ValueError(f"is not a whole number from {low} to {high}.")
    return int(text)


def _nice(text: str) -> int | None:
    return None if text.lower() == "none" else _whole_number(text, -20, 19)


def _verify(text: str) -> str:
    if text.lower() in _YES + _NO:
        text = "yes" if boolean(text) else "no"
    return choice(text, ("auto", "yes", "no", "strict"))


def _every(text: str) -> int | None:
    if text.lower() in (*_NO, "none", "never"):
        return None
    if not re.fullmatch(r"\+?[0-9]{1,9}", text) or not int(text):
        raise ValueError("is not a number of calls. Write 1000 for one call in a thousand, or no.")
    return int(text)


def _pause(text: str) -> float | None:
    return None if text.lower() == "never" else duration(text, "30 s or 5 min, or never")


def _cpus(text: str) -> tuple[int, ...] | None:
    if text.lower() in ("all", "none"):
        return None
    chosen: set[int] = set()
    for item in re.split(r"[\s,]+", re.sub(r"\s*[-\u2013]\s*", "-", text).strip(", ")):
        span = re.fullmatch(r"([0-9]{1,4})(?:-([0-9]{1,4}))?", item)
        if not span or not (numbers := range(int(span[1]), int(span[2] or span[1]) + 1)):
            raise ValueError("is not a list of CPU numbers. Write it as 4-7 or 0, 2, or as all.")
        chosen.update(numbers)
    return tuple(sorted(chosen))


def size(text: str) -> int | None:
    """Bytes, or None for no limit. As in systemd, M is MiB; MB is a million bytes."""
    if text.lower() == "none":
        return None
    if match := re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?)\s*(?:([kmgt])(ib?|b)?|b)?", text.lower()):
        power = " kmgt".index(match[2] or " ")
        nbytes = int(float(match[1]) * (1000 if match[3] == "b" else 1024) ** power)
        if nbytes >= (1 if power else 1 << 20):  # A small bare number has lost its unit.
            return nbytes
    raise ValueError("is not a size. Write it with a unit, as 512 MiB or 2 GiB, or as none.")


def _environment(text: str) -> tuple[tuple[str, str], ...]:
    """A comma starts a new variable only before NAME=, so a value may be a list."""
    name, variables = r"[A-Za-z_][A-Za-z0-9_]*", {}
    item = re.compile(
        rf"""({name})\s*=\s*(?:"([^"\0]*)"|'([^'\0]*)'|(?![\s"'])([^\0]*?)|())"""
        rf"\s*(?:,\s*(?={name}\s*=)|,?\Z)"
    )
    position = len(text) if text.lower() == "none" else 0
    while position < len(text):
        found = item.match(text, position)
        if not found or re.search(rf"\s{name}=", found[4] or ""):
            raise ValueError(
                'is not a list such as NAME=value, OTHER="a value". Put commas between variables, '
                "and quotes round a value that holds another NAME=."
            )
        variables[found[1]], position = found[2] or found[3] or found[4] or "", found.end()
    return tuple(variables.items())


def option_text(key: str, value: Any) -> str:
    """`as_text` for this key. The values of an environment stay whole whatever they hold."""
    pairs = list(value.items()) if isinstance(value, Mapping) else value
    if key != "environment" or not isinstance(pairs, list | tuple):
        return as_text(value)
    items = []
    for pair in pairs:
        if isinstance(pair, list | tuple) and len(pair) == 2:
            quote = "'" if '"' in str(pair[1]) else '"'
            pair = f"{pair[0]}={quote}{pair[1]}{quote}"
        items.append(pair)
    return as_text(items)


def _directory(text: str) -> str:
    if text.lower() in (*_YES, *_NO, "none", "auto"):
        raise ValueError("is not a directory. Give one, such as /var/cache/inference-engine.")
    return text


def _model_files(text: str) -> tuple[str, ...]:
    """One model: a file, or the two of its format."""
    files = () if text.lower() == "none" else tuple(_items(text))
    if len(files) > 2 or text.lower() in _YES + _NO:
        raise ValueError("is not a model. Give its file, or its two files with a comma between.")
    if any(re.search(r"\.so(\.[0-9]+)*$", file) for file in files):
        raise ValueError("names a library. Only the app can load a model that comes with one.")
    return files


def _items(text: str) -> list[str]:
    return [unquote(item) for item in text.split(",") if item.strip()]


def _entry(text: str, backends: Collection[str]) -> str:
    name, slash, device = (part.strip() for part in text.partition("/"))
    try:
        name = choice(name, [each.upper() for each in backends], "a backend")
        return f"{name}/{devices(device)[0]}" if slash else name
    except ValueError as error:
        raise ValueError(f'has "{text}", which {error}') from None


def _shorter_is_stricter(limit: float | None) -> float:
    return 1 / limit if limit else 0.0


def _in_order(*values: object) -> Callable[[Any], float]:
    """The strictness of values that are listed from the mildest safeguard to the strictest."""
    return lambda value: values.index(value) + 1 if value in values else 0


def core_options(backends: Collection[str]) -> dict[str, Option]:
    """The options of every backend's section, given the backend names that may appear in them."""
    names = [name.upper() for name in backends]

    def entries(text: str) -> tuple[str, ...]:
        return () if text.lower() == "none" else tuple(_entry(e, names) for e in _items(text))

    def pins(text: str) -> tuple[tuple[str, str], ...]:
        pairs = [re.split(r"\s*[:=]\s*", item) for item in _items(text) if item.lower() != "none"]
        if not all(len(pair) == 2 and pair[0] for pair in pairs):
            raise ValueError(f"is not a list such as CONV_2D:{names[1]}, 12:{names[0]}.")
        return tuple((operator.upper(), _entry(target, names)) for operator, target in pairs)

    framework = partial(choice, choices=("Internal", "MLAPI"), noun="a framework")
    count = partial(_whole_number, low=1, high=1024)
    # These choose what computes.
    routing = partial(Option, client_may_set=True)
    # These say how a route is run and watched, whichever route it is.
    running = partial(Option, affects_results=False, holds_for_fallback=True, client_may_set=True)
    limit = partial(running, needs_worker=True, client_may_set=False)
    options = [
        routing(name="api_framework", type=framework, default="internal"),
        routing(name="fallback", type=entries, default=()),
        routing(name="op_fallback", type=entries, default=()),
        routing(name="op_backends", type=pins, default=()),
        Option(name="compiled", type=_model_files, path=True, holds_for_fallback=True),
        Option(name="fast_math", type=bool, default=False),
        running(name="threads", type=count),
        running(name="timeout", type=duration, needs_worker=True, strictness=_shorter_is_stricter),
        running(name="load_timeout", type=duration, default=600.0, strictness=_shorter_is_stricter),
        running(
            name="isolation",
            choices=("auto", "none", "process", "service"),
            default="auto",
            client_may_set=False,
            strictness=_in_order("process", "service"),
        ),
        running(name="give_up_after", type=count, default=5),
        running(name="retry_after", type=_pause, default=30.0),
        running(name="verify", type=_verify, default="auto", strictness=_in_order("yes", "strict")),
        running(name="spot_check", type=_every, strictness=_shorter_is_stricter),
        running(name="samples", type=_directory, path=True, client_may_set=False),
        running(name="keep_disagreements", type=_directory, path=True, client_may_set=False),
        running(name="max_batch", type=count, default=1),
        running(name="service_priority", choices=("low", "normal", "high"), default="normal"),
        running(name="cache", type=_directory, path=True, client_may_set=False),
        limit(name="cpus", type=_cpus),
        limit(name="nice", type=_nice),
        limit(name="memory_limit", type=size, strictness=_shorter_is_stricter),
        limit(name="environment", type=_environment, default=(), affects_results=True),
        Option(name="python", path=True, needs_worker=True),
    ]
    return {option.name: option for option in options}


def policy_options(backends: Collection[str], keys: Collection[str]) -> dict[str, Option]:
    """What only the INI can say. `keys` are those that a call could set."""

    def served_by(text: str) -> str | None:
        return None if text.lower() == "none" else _entry(text, backends)

    def locked(text: str) -> tuple[str, ...]:
        names = [] if text.lower() == "none" else [normal_key(item) for item in _items(text)]
        for name in names:
            if name in ("backend", "device"):
                raise ValueError(f"has {name}, which cannot be locked. Use `served by` for that.")
            if name not in keys:
                hint = did_you_mean(spelled(name), map(spelled, keys))
                hint = hint or " Name keys such as timeout or isolation, with commas between."
                raise ValueError(f'has "{spelled(name)}", which a call cannot set.{hint}')
        return tuple(names)

    return {
        "served_by": Option(name="served_by", type=served_by),
        "enabled": Option(name="enabled", type=bool, default=True),
        "locked": Option(name="locked", type=locked, default=()),
    }


DEVICE = Option(name="device", type=devices)
#: It changes what the app's tensors mean, so only the app may set it.
FLOAT_IO = Option(
    name="float_io", type=bool, default=False, client_may_set=False, holds_for_fallback=True
)
#: The core's options, for reading their fields. Only `core_options` knows the backends' names.
CORE = core_options(()) | {"float_io": FLOAT_IO}
#: Keys that choose the route, and are no option of it.
SELECTORS = ("type", "backend", "device", "served_by", "enabled", "locked")
#: What no plugin may call an option.
RESERVED = frozenset({*CORE, *SELECTORS})


def parse_value(option: Option, text: str, directory: str) -> Any:
    """The value of an option, or a ValueError whose message continues `key = "text" `."""
    if not text:
        raise ValueError("has no value. Give it one, or remove it.")
    if option.choices:
        return choice(text, option.choices)
    if option.type is _model_files:
        return tuple(os.path.join(directory, os.path.expanduser(f)) for f in _model_files(text))
    # Any other bare name is left for the system's own search.
    if option.type is _directory or (option.path and os.sep in text):
        return os.path.join(directory, os.path.expanduser(_directory(text)))
    if option.path:
        return text
    convert: Callable[[str], Any] = boolean if option.type is bool else option.type
    try:
        return convert(text)
    except ValueError as error:
        phrases: dict[object, str] = {int: "is not a whole number", float: "is not a number"}
        phrase = phrases.get(convert, str(error))
        raise ValueError(phrase if phrase.endswith((".", "?")) else f"{phrase}.") from None
    except Exception as error:  # A plugin's own function.
        raise ValueError(f"is not valid here: {error!r}.") from None


def parse_for_any(receivers: Sequence[Option], text: str, directory: str) -> Any:
    """The value for the first of these options that takes the text, else the first's error."""
    for option in receivers:
        with contextlib.suppress(ValueError):
            return parse_value(option, text, directory)
    return parse_value(receivers[0], text, directory)


def as_text(value: Any) -> str:
    """What the INI would say for a value given in Python, so that both pass the same checks."""
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, set | frozenset | range):
        value = sorted(value, key=str)
    if isinstance(value, list | tuple):
        items = [":".join(map(str, v if isinstance(v, list | tuple) else [v])) for v in value]
        return ", ".join(items) or "none"
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value).strip()


def spelled(key: str) -> str:
    """A key as the INI's documentation writes it."""
    return key.replace("_", " ").replace("api framework", "API framework")
