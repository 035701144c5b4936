"""What Tizen makes of an INI file: a model of iniparser 4.1, and where it departs from us."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from inference_engine._util.text import normal_key
from inference_engine.config import syntax
from inference_engine.config.reader import NPU_SECTION, section_name
from inference_engine.config.table import NPU_TYPES

#: iniparser's buffer, less its terminator. A line's own end counts.
_LONGEST = 1023
#: The keys that Tizen's dispatcher reads, with the values that it knows.
_KEYS = {
    (NPU_SECTION, "type"): tuple(name.upper() for name in NPU_TYPES),
    **{(name, "api framework"): ("MLAPI",) for name in ("tflite", "armnn", "opencv")},
}


class Finding(NamedTuple):
    """A line for which Tizen rejects the whole file (`fatal`), or which it reads differently."""

    line: int
    fatal: bool
    message: str


class Entry(NamedTuple):
    value: bytes
    line: int


class Reading(NamedTuple):
    """`entries` are by `section:key` in lower case. With any rejection, iniparser gives none."""

    entries: dict[bytes, Entry]
    rejections: list[Finding]

    def value(self, section: str, key: str) -> str | None:
        """What Tizen's dispatcher acts on. It takes a value that it does not know for absent."""
        entry = self.entries.get(f"{section}:{key}".encode())
        text = entry and entry.value.decode("latin-1")
        return text if text in _KEYS[section, key] else None


def read(data: bytes, ours: Sequence[syntax.Statement] = ()) -> Reading:
    """`ours` says which rejected lines were meant as headers, so that the rest can be judged."""
    headers = {s.line: s.section.lower().encode() for s in ours if s.key is None}
    reading, section = Reading({}, []), b""
    for number, line in _lines(data, reading.rejections):
        if not line or line.startswith((b"#", b";")):
            continue
        key, equals, rest = line.partition(b"=")
        if line.startswith(b"[") and line.endswith(b"]"):
            section = (line[1:].partition(b"]")[0] or section).strip().lower()
        elif key and equals:
            reading.entries[section + b":" + key.strip().lower()] = Entry(_value(rest), number)
        else:
            reading.rejections.append(Finding(number, True, _why_rejected(line)))
            section = headers.get(number, section)
    return reading


def lint(data: bytes, ours: Sequence[syntax.Statement] | None) -> list[Finding]:
    """Every line that Tizen rejects, and, given our own reading, each that it takes otherwise."""
    reading = read(data, ours or ())
    if ours is None or b"\0" in data:
        return reading.rejections
    findings = {finding.line: finding for finding in reading.rejections}
    last = {(section_name(s.section), normal_key(s.key)): s for s in ours if s.key}
    for (section, key), known in _KEYS.items():
        statement = last.get((section, normal_key(key)))
        meant = statement.value.upper() if statement and statement.value.upper() in known else None
        if meant != (None if section == "opencv" else reading.value(section, key)):
            finding = _difference(section, key, meant, statement, reading)
            findings.setdefault(finding.line, finding)
    return sorted(findings.values())


def _lines(data: bytes, rejections: list[Finding]) -> Iterator[tuple[int, bytes]]:
    """Joined and stripped, each with the number that an editor shows for its first line."""
    pending, first, following = b"", 1, 1
    for raw in io.BytesIO(data):
        first = first if pending else following
        following += len(re.findall(rb"\r\n|\r|\n", raw))
        line = pending + raw
        text, nul, _ = line.partition(b"\0")
        at_end = not line.endswith(b"\n")
        if len(line) + at_end > _LONGEST or (nul and len(text) > 1 and not at_end):
            why = "Save the file as UTF-8." if nul else f"Keep it under {_LONGEST} bytes."
            what = "it holds NUL bytes, as UTF-16 does" if nul else "it is too long"
            rejections.append(Finding(first, True, f"{what}. {why}"))
            if nul:
                return
            pending = b""
        elif len(text) > 1:
            text = text.rstrip()
            pending = text[:-1] if text.endswith(b"\\") else b""
            if not text.endswith(b"\\"):
                yield first, text.strip()


def _value(rest: bytes) -> bytes:
    rest = rest.lstrip()
    if quoted := re.match(rb""""([^"]+)|'([^']+)""", rest):
        return quoted[1] or quoted[2]
    value = re.split(rb"[;#]", rest)[0].strip()
    return b"" if value in (b'""', b"''") else value


def _why_rejected(line: bytes) -> str:
    if line.startswith(b"\xef\xbb\xbf"):
        return "it starts with a byte-order mark. Save the file as UTF-8 without one."
    if line.startswith((b"\xff\xfe", b"\xfe\xff")):
        return "the file is UTF-16. Save it as UTF-8."
    if line.startswith(b"["):
        return "a section header must be alone on its line. Move any comment above it."
    if b":" in line:
        return "it has no = sign. Write key = value."
    return "it is neither a [section], a key = value nor a comment."


def _difference(
    section: str, key: str, meant: str | None, statement: syntax.Statement | None, reading: Reading
) -> Finding:
    entry = reading.entries.get(f"{section}:{key}".encode())
    title, absent = ("NPU backend", "no NPU") if key == "type" else (section.upper(), "Internal")
    name = f"[{title}] {key.replace('api', 'API')}"
    taken = None if section == "opencv" else reading.value(section, key)
    start = f"{name} means {meant or absent} here, but {taken or absent} there: "
    if statement is None:
        assert entry is not None
        return Finding(entry.line, False, f"{start}it takes this line for part of that section.")
    if section == "opencv":
        why = "it never serves OPENCV through MLAPI."
    elif entry and entry.line == statement.line:
        why = f"it matches values exactly. Write {meant or absent}."
    elif (statement.key or "").lower() != key:
        why = f'it knows the key only as "{key.replace("api", "API")}".'
    else:
        why = (
            "it does not see this line in that section. Check the header's spelling, the line "
            "ends (LF or CRLF), and that no comment above ends in a backslash."
        )
    return Finding(statement.line, False, start + why)
