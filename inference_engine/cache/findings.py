"""Remembers findings that are slow to make."""

from __future__ import annotations

import contextlib
import json
import math
import os
import time
from pathlib import Path
from typing import Any

from inference_engine._util.files import replacing
from inference_engine._util.version import VERSION
from inference_engine.cache import Cache

KINDS = ("verdicts", "plans")
_LARGEST_ENTRY = 16 << 20


def key(*parts: Any) -> str:
    """A name for whatever depends on these bytes and plain values, and on this release."""
    import hashlib

    digest = hashlib.sha256(VERSION.encode())
    for part in parts:
        data = part if isinstance(part, bytes) else _as_json(part).encode()
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return digest.hexdigest()


def read(cache: Cache, kind: str, name: str) -> Any:
    """Exactly what `write` stored under this name, or None if that is missing or expired."""
    path = cache.path(kind, f"{name}.json")
    try:
        if not os.path.isfile(path):
            return None
        with open(path, "rb") as file:
            entry = json.loads(file.read(_LARGEST_ENTRY))
        data, written, lifetime = entry["content"]
        sound = entry["check"] == key(name, entry["content"])
        return data if sound and abs(time.time() - written) < lifetime else None
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None


def write(cache: Cache, kind: str, name: str, data: Any, lifetime: float = math.inf) -> None:
    """Store plain data for `lifetime` seconds."""
    if not lifetime:
        return
    content = json.loads(json.dumps([data, time.time(), lifetime]))
    path = cache.path(kind, f"{name}.json")
    with contextlib.suppress(OSError):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with replacing(path) as draft, open(draft, "x") as file:
            json.dump({"check": key(name, content), "content": content}, file)


def files(cache: Cache) -> list[str]:
    pattern = "[0-9a-f]" * 64 + ".json"
    return [str(path) for kind in KINDS for path in Path(cache.path(kind)).glob(pattern)]


def _as_json(value: Any) -> str:
    """A plugin's option may be of any type, such as Path."""
    return json.dumps(value, sort_keys=True, default=repr)
