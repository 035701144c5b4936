"""Remembers findings that are slow to make, for as long as the files that they rest on stay."""

from __future__ import annotations

import contextlib
import json
import math
import os
import sys
import time
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from inference_engine._util.files import replacing
from inference_engine._util.version import VERSION
from inference_engine.cache import Cache, stamps

KINDS = ("verdicts", "plans")
_LARGEST_ENTRY = 16 << 20
#: A glance reads a small file whole, and of a library the start, where its build ID lies.
_SMALL, _START = 64 << 10, 4 << 10


def key(*parts: Any) -> str:
    """A name for whatever depends on these bytes and plain values, and on this release."""
    import hashlib

    digest = hashlib.sha256(VERSION.encode())
    for part in parts:
        data = part if isinstance(part, bytes) else _as_json(part).encode()
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return digest.hexdigest()


def read(cache: Cache, kind: str, name: str, in_use: Iterable[str] = ()) -> Any:
    """Exactly what `write` stored under this name, or None if that is missing or has ended.

    It ends with its lifetime, when a file that it rests on changes, and if one that is `in_use`
    now was not among those.
    """
    path = cache.path(kind, f"{name}.json")
    try:
        if not os.path.isfile(path):
            return None
        with open(path, "rb") as file:
            text = file.read(_LARGEST_ENTRY)
        check, _, content = text.partition(b"\n")
        data, written, lifetime, states = json.loads(content)
        if check.decode() != key(name, content) or abs(time.time() - written) >= lifetime:
            return None
        known = all(_portable(each) in states for each in in_use)
        return data if known and all(_is_as(cache, *each) for each in states.items()) else None
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None


def write(
    cache: Cache,
    kind: str,
    name: str,
    data: Any,
    lifetime: float = math.inf,
    rests_on: Iterable[str] = (),
) -> None:
    """Store plain data for `lifetime` seconds, or until one of these files changes."""
    if not lifetime:
        return
    path = cache.path(kind, f"{name}.json")
    with contextlib.suppress(OSError):
        states = {_portable(each): _state(cache, each) for each in rests_on}
        content = json.dumps([data, time.time(), lifetime, states]).encode()
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with replacing(path) as draft, open(draft, "xb") as file:
            file.write(key(name, content).encode() + b"\n" + content)


def _portable(path: str) -> str:
    """Relative to this Python's home, if it lies there. A frozen app has a new one each time."""
    return path.removeprefix(os.path.join(sys.prefix, ""))


def _state(cache: Cache, path: str) -> list[str]:
    with open(path, "rb") as file:
        return [stamps.checksum(cache, file.fileno()), _glance(file.fileno())]


def _is_as(cache: Cache, path: str, state: list[str]) -> bool:
    """Other times alone are no change: a cache that was filled in an image's build still serves."""
    checksum, glance = state
    descriptor = os.open(os.path.join(sys.prefix, path), os.O_RDONLY | os.O_NONBLOCK)
    try:
        return _glance(descriptor) == glance or stamps.checksum(cache, descriptor) == checksum
    finally:
        os.close(descriptor)


def _glance(descriptor: int) -> str:
    """Two builds of an image can agree in every time, so it has some of the content too."""
    status = os.fstat(descriptor)
    start = os.pread(descriptor, status.st_size if status.st_size <= _SMALL else _START, 0)
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {zlib.crc32(start)}"


def files(cache: Cache) -> list[str]:
    pattern = "[0-9a-f]" * 64 + ".json"
    return [str(path) for kind in KINDS for path in Path(cache.path(kind)).glob(pattern)]


def _as_json(value: Any) -> str:
    """A plugin's option may be of any type, such as Path."""
    return json.dumps(value, sort_keys=True, default=repr)
