"""INI text as people type it, turned into statements that keep their line numbers."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from inference_engine._util.text import QUOTES, UNDECODED, unquote
from inference_engine.errors import ConfigError

_INVISIBLE = str.maketrans("", "", "\ufeff\u200b\x1a")
#: A setting, up to the first character of its value.
_VALUE = r"[^\[#;=:][^#;=:]*[=:]\s*(.)"


class Statement(NamedTuple):
    """A section header (`key` is None) or a setting, on lines `line` to `last_line`."""

    section: str
    key: str | None
    value: str
    line: int
    last_line: int
    path: str


def parse(text: str, path: str) -> list[Statement]:
    """Every statement in order. One before the first header has the section ""."""
    import iniconfig  # A board may have no INI.

    statements, section = [], ""
    for first, last, content in _logical_lines(text):
        _check(content, f"{path}:{first}")
        if content.startswith("["):
            section = content[1:-1].strip()
            statements.append(Statement(section, None, "", first, last, path))
            continue
        try:  # One line at a time, since iniconfig refuses a name that is repeated.
            ((key, value),) = iniconfig.IniConfig(path, data=f"[s]\n{content}")["s"].items()
        except iniconfig.ParseError:
            raise _not_ini(content, f"{path}:{first}") from None
        statements.append(Statement(section, key, unquote(value), first, last, path))
    return statements


def _logical_lines(text: str) -> Iterator[tuple[int, int, str]]:
    """(first line, last line, content), without indentation, comments or continuations."""
    first, context = 0, ""
    parts: list[str] = []
    physical = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    for number, raw in enumerate([*physical, ""], 1):
        if not parts and raw[:1] in "#;":  # Most of the template, or an empty line.
            continue
        # Other characters that Python takes for line ends are only blanks in an editor.
        line = " ".join(raw.translate(_INVISIBLE).splitlines()).strip()
        content = _without_comment(context + line)[len(context) :]
        first = first if parts else number
        if content.endswith("\\"):
            if content[:-1]:
                parts.append(content[:-1])
                context = _context(context + content[:-1])
            continue
        if content := "".join([*parts, content]).rstrip():
            yield first, number, content
        parts, context = [], ""


def _context(start: str) -> str:
    """A few characters that quote the rest of a line as `start` does, however long that is."""
    if value := re.match(_VALUE, start):
        closing = QUOTES.get(value[1], "")
        return f"k={value[1]}{closing if closing in start[value.end() :] else ''}"
    return start[0] + ("=" if "=" in start or ":" in start else "")


def _without_comment(line: str) -> str:
    start = 0
    if "#" not in line and ";" not in line:
        return line.rstrip()
    if value := re.match(_VALUE, line):
        closing = QUOTES.get(value[1])
        start = line.find(closing, value.end()) + 1 if closing else 0
    return (line[:start] + line[start:].partition("#")[0].partition(";")[0]).rstrip()


def _check(content: str, where: str) -> None:
    if "\0" in content:
        raise ConfigError(
            f"{where}: this is binary data, not text.",
            advice="Check the path, or save the file as UTF-8.",
        )
    if UNDECODED in content:
        raise ConfigError(f"{where}: this line is not UTF-8.", advice="Save the file as UTF-8.")
    if content.startswith("[") and not (content.endswith("]") and content[1:-1].strip()):
        raise ConfigError(
            f'{where}: "{content[:60]}" is not a section header. Write it as [TFLITE], alone on '
            "its line."
        )
    if content.startswith(("=", ":", "//")):
        raise _not_ini(content, where)


def _not_ini(content: str, where: str) -> ConfigError:
    return ConfigError(
        f'{where}: "{content[:60]}" is neither a [section] nor a "key = value" line. '
        "A comment starts with ; or #."
    )
