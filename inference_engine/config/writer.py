"""Stores one model's section in an INI file, and leaves every other byte as it was."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import webencodings

from inference_engine._util.files import locked_directory, replacing
from inference_engine._util.text import decode, normal_key
from inference_engine.config import syntax, tizen_lint
from inference_engine.config.options import spelled
from inference_engine.config.reader import drop_ins, parse_files, read_text, section_name
from inference_engine.config.registry import discover
from inference_engine.config.settings import MODEL_PREFIX, Config, Setting, safeguards
from inference_engine.errors import ConfigError

#: The text for each key, or None to take the key out.
Values = Mapping[str, str | None]

_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_PARTS = re.compile(r"([^=:]*[=:][ \t]*)[^;#]*?([ \t]*(?:[;#].*)?)")


class _DryRunError(Exception):
    """Abandons the draft."""


def store(
    path: str, model: str, values: Values, *, main: str | None = None, dry_run: bool = False
) -> bool:
    """Set these keys for the model with this file name, and say whether the file changed.

    A missing file is made. `dry_run` raises what the real call would, and changes nothing.
    `main` is the INI itself, where `path` is one of its drop-ins.
    """
    real = os.path.realpath(path)
    try:
        with locked_directory(os.path.dirname(real)) as directory:  # The file itself is replaced.
            exists = os.path.exists(real)
            if exists and not os.path.isfile(real):
                raise ConfigError(f"{path} is not a regular file, so it cannot be written.")
            old = Path(real).read_bytes() if exists else b""
            new = edited(old, path, model, values, main)
            if new != old:
                if exists:  # A rename would go through even where the file is read-only.
                    os.close(os.open(real, os.O_WRONLY))
                with contextlib.suppress(_DryRunError), replacing(real) as draft:
                    _write_like(real if exists else None, draft, new)
                    if dry_run:
                        raise _DryRunError
                os.fsync(directory)
    except OSError as error:
        raise ConfigError(
            f"{path} cannot be written: {error.strerror}. Check its directory, run as its owner, "
            "or name another file with --config."
        ) from None
    return new != old


def edited(data: bytes, path: str, model: str, values: Values, main: str | None = None) -> bytes:
    """The file's new bytes. They are read back by both parsers before they are trusted."""
    as_read = section_name(f"model {model}".strip())
    if not model.isprintable() or re.search("[;#]", model) or as_read != _exact(model):
        raise ConfigError(
            f"{model!r} cannot be the name of an INI section. Rename the model, leaving out ; and "
            "#, control characters, and blanks or quotes round the name."
        )
    # Escaped bytes are written back as they were, so a comment in another encoding survives.
    try:
        text, encoding = webencodings.decode(data, "utf-8", errors="surrogateescape")
        body = text.encode(encoding.name, "surrogateescape")
    except UnicodeError:
        raise ConfigError(f"{path} cannot be written, as its encoding is damaged.") from None
    byte_order_mark = data.removesuffix(body)
    before = with_drop_ins(main or path, path, text)
    statements, lines = syntax.parse(text, path), _LINE.findall(text)
    ending = match[0] if (match := re.search(r"\r\n|\r|\n", text)) else "\n"
    # Escaped, a name such as net[2].tflite is no pattern for other models.
    title = model if _exact(model) in before.sections else glob.escape(model)
    if own := [s for s in statements if section_name(s.section) == _exact(title)]:
        _update(lines, own, values, ending)
    else:
        # The new section takes the place of a glob's, so it takes over that one's other keys.
        hidden = before.model_section(model)
        # Safeguards go on holding from the glob itself, and so follow later edits of it.
        holding = safeguards(hidden) if title == model else {}
        inherited = {
            key: setting
            for key, setting in hidden.items()
            if key not in values and key not in holding and setting.text is not None
        }
        numbers = {s.line for s in inherited.values() if s.file == path}
        kept = (lines[s.line - 1 : s.last_line] for s in statements if s.line in numbers)
        added = [""] * bool(text.strip("\ufeff")) + [f"[model {title}]", *_settings(values)]
        added += [line.rstrip("\r\n") for group in kept for line in group]
        added += _settings({spelled(k): _moved(s) for k, s in inherited.items() if s.file != path})
        _insert(lines, len(lines), added, ending)
    new = byte_order_mark + "".join(lines).encode(encoding.name, "surrogateescape")
    read_back = decode(new, "replace")
    if with_drop_ins(main or path, path, read_back).model_titles(model)[:1] != [_exact(title)]:
        problem = "an earlier glob would match the name first"
    elif not _holds(syntax.parse(read_back, path), title, values):
        problem = "its last line would run into the next. Remove the backslash or Ctrl-Z there"
    elif ending != "\r" and not _same_for_tizen(data, new):
        problem = "a line that ends in a backslash would change what Tizen's parser reads"
    else:
        return new
    raise ConfigError(f"The section for {model} cannot be written to {path}: {problem}.")


def with_drop_ins(main: str, path: str, text: str) -> Config:
    """The INI `main` and its drop-ins as apps would read them, if the file `path` held `text`."""
    files = (file for file in (main, *drop_ins(main)) if file == path or os.path.exists(file))
    texts = {file: text if file == path else read_text(file) for file in files}
    return parse_files(texts, main, discover())


def home_of(config: Config, model: str, main: str) -> str:
    """The file in which the model's keys take effect: the last that sets any for it."""
    used = {setting.file for setting in config.layered(*config.model_titles(model)[:1]).values()}
    return next((file for file in reversed(config.files) if file in used), main)


def _moved(setting: Setting) -> str | None:
    """Its text for another file, from whose directory a relative path would lead elsewhere."""
    values = setting.value if isinstance(setting.value, tuple) else (setting.value,)
    if values and all(isinstance(v, str | os.PathLike) and os.path.isabs(v) for v in values):
        return ", ".join(map(os.fspath, values))
    return setting.text


def _exact(title: str) -> str:
    return MODEL_PREFIX + title.lower()


def _settings(values: Values) -> list[str]:
    return [f"{key} = {value}" for key, value in values.items() if value is not None]


def _update(lines: list[str], own: Sequence[syntax.Statement], values: Values, ending: str) -> None:
    """`lines` keep their positions: one that goes becomes empty."""
    absent = {}
    for key, value in values.items():
        found = [s for s in own if s.key and normal_key(s.key) == normal_key(key)]
        if not found:
            absent[key] = value
        # Of a key that is set twice, only the last counts.
        for statement in found if value is None else found[-1:]:
            if value is None or statement.value.lower() != value.lower():
                _rewrite(lines, statement, value)
    _insert(lines, own[-1].last_line, _settings(absent), ending)


def _rewrite(lines: list[str], statement: syntax.Statement, value: str | None) -> None:
    """Change the value alone: the key's spelling, the indentation and a comment stay."""
    span = slice(statement.line - 1, statement.last_line)
    *heads, last = lines[span]
    content = last.rstrip("\r\n")
    parts = _PARTS.fullmatch("".join(re.sub(r"\\\s*$", "", head) for head in heads) + content)
    assert parts is not None
    line = parts[2].lstrip() if value is None else parts[1] + value + parts[2]
    lines[span] = [line and line + last[len(content) :], *[""] * len(heads)]


def _insert(lines: list[str], position: int, added: Sequence[str], ending: str) -> None:
    above = "".join(lines[:position]).strip("\ufeff")
    start = [ending] if added and above and not above.endswith(("\r", "\n")) else []
    lines[position:position] = start + [line + ending for line in added]


def _holds(statements: Sequence[syntax.Statement], title: str, values: Values) -> bool:
    own = (s for s in statements if section_name(s.section) == _exact(title))
    found = {normal_key(s.key): s.value.lower() for s in own if s.key}
    return all(
        found.get(normal_key(key)) == (value and value.lower()) for key, value in values.items()
    )


def _same_for_tizen(old: bytes, new: bytes) -> bool:
    before, after = tizen_lint.read(old), tizen_lint.read(new)

    def rest(reading: tizen_lint.Reading) -> dict[bytes, bytes]:
        entries = reading.entries.items()
        return {key: entry.value for key, entry in entries if not key.startswith(b"model")}

    return bool(before.rejections) or (not after.rejections and rest(before) == rest(after))


def _write_like(original: str | None, draft: str, data: bytes) -> None:
    with open(draft, "xb") as file:
        if original is not None:
            status = os.stat(original)
            os.chown(draft, status.st_uid, status.st_gid)
            shutil.copystat(original, draft)  # With the mode come ACLs and security labels.
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
