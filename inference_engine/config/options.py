"""The options that every backend has, and how the text of any option becomes its value."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from inference_engine._util.text import did_you_mean, listing
from inference_engine.config.syntax import unquote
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


def duration(text: str) -> float | None:
    """Seconds, or None for no limit."""
    if text.lower() == "none":
        return None
    if match := re.fullmatch(r"\+?((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*([a-z]*)", text.lower()):
        unit = _UNITS.get(match[2]) or _UNITS.get(match[2].removesuffix("s"))
        if unit and 0 < (seconds := float(match[1]) * unit) < math.inf:
            return seconds
    raise ValueError("is not a time above zero. Write it as 500 ms, 2 s or 1.5 min, or as none.")


def devices(text: str) -> tuple[str, ...]:
    names = ["npu" if name.lower() == "custom" else name for name in _items(text)] or [text]
    return tuple(dict.fromkeys(choice(name, DEVICES, "a device") for name in names))


def _count(text: str) -> int:
    if not re.fullmatch(r"\+?[0-9]{1,4}", text) or not 1 <= int(text) <= 1024:
        raise ValueError("is not a whole number from 1 to 1024.")
    return int(text)


def _verify(text: str) -> str:
    if text.lower() in _YES + _NO:
        text = "yes" if boolean(text) else "no"
    return choice(text, ("auto", "yes", "no"))


def _items(text: str) -> list[str]:
    return [unquote(item) for item in text.split(",") if item.strip()]


def core_options(backends: Collection[str]) -> dict[str, Option]:
    """The options of every backend's section, given the backend names that may appear in them."""
    names = [name.upper() for name in backends]

    def entry(text: str) -> str:
        name, slash, device = (part.strip() for part in text.partition("/"))
        try:
            name = choice(name, names, "a backend")
            return f"{name}/{devices(device)[0]}" if slash else name
        except ValueError as error:
            raise ValueError(f'has "{text}", which {error}') from None

    def entries(text: str) -> tuple[str, ...]:
        return () if text.lower() == "none" else tuple(map(entry, _items(text)))

    def pins(text: str) -> tuple[tuple[str, str], ...]:
        pairs = [re.split(r"\s*[:=]\s*", item) for item in _items(text) if item.lower() != "none"]
        if not all(len(pair) == 2 and pair[0] for pair in pairs):
            raise ValueError(f"is not a list such as CONV_2D:{names[1]}, 12:{names[0]}.")
        return tuple((operator.upper(), entry(target)) for operator, target in pairs)

    options = [
        Option(
            name="api_framework",
            type=lambda text: choice(text, ("Internal", "MLAPI"), "a framework"),
            default="internal",
        ),
        Option(name="threads", type=_count),
        Option(name="timeout", type=duration),
        Option(name="load_timeout", type=duration, default=600.0),
        Option(name="isolation", choices=("auto", "none", "process"), default="auto"),
        Option(name="python", path=True),
        Option(name="give_up_after", type=_count, default=5),
        Option(name="fallback", type=entries, default=()),
        Option(name="verify", type=_verify, default="auto"),
        Option(name="op_fallback", type=entries, default=()),
        Option(name="op_backends", type=pins, default=()),
    ]
    return {option.name: option for option in options}


#: It changes what the app's tensors mean, so only the app may set it.
FLOAT_IO = Option(name="float_io", type=bool, default=False)


def parse_value(option: Option, text: str, directory: str) -> Any:
    """The value of an option, or a ValueError whose message continues `key = "text" `."""
    if not text:
        raise ValueError("has no value. Give it one, or remove it.")
    if option.choices:
        return choice(text, option.choices)
    if option.path:
        # A bare name is left for the system's own search.
        return os.path.join(directory, os.path.expanduser(text)) if os.sep in text else text
    convert: Callable[[str], Any] = boolean if option.type is bool else option.type
    try:
        return convert(text)
    except ValueError as error:
        phrase = {int: "is not a whole number", float: "is not a number"}.get(convert, str(error))  # type: ignore[call-overload]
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
    if isinstance(value, list | tuple):
        items = [":".join(map(str, v)) if isinstance(v, list | tuple) else str(v) for v in value]
        return ", ".join(items) or "none"
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value).strip()


def spelled(key: str) -> str:
    """A key as the INI's documentation writes it."""
    return key.replace("_", " ").replace("api framework", "API framework")
