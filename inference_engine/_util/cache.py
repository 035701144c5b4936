"""Remembers findings that are slow to make. A damaged or read-only cache costs only time."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import os
import time
from typing import Any

import inference_engine
from inference_engine._util.files import CachePath, cache_directory, replacing

_LARGEST_ENTRY = 16 << 20


def key(*parts: Any) -> str:
    """A name for whatever depends on these bytes and plain values, and on this release."""
    digest = hashlib.sha256(inference_engine.__version__.encode())
    for part in parts:
        data = part if isinstance(part, bytes) else _as_json(part).encode()
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return digest.hexdigest()


def read(kind: str, name: str, *, root: CachePath = None) -> Any:
    """Exactly what `write` stored under this name, or None if that is missing or expired."""
    path = cache_directory(kind, f"{name}.json", root=root)
    try:
        if not os.path.isfile(path):
            return None
        with open(path, "rb") as file:
            entry = json.loads(file.read(_LARGEST_ENTRY))
        data, written, keeps = entry["content"]
        sound = entry["check"] == key(name, entry["content"])
        return data if sound and abs(time.time() - written) < keeps else None
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None


def write(
    kind: str, name: str, data: Any, keeps: float = math.inf, *, root: CachePath = None
) -> None:
    """Store plain data for `keeps` seconds."""
    if not keeps:
        return
    content = json.loads(json.dumps([data, time.time(), keeps]))
    path = cache_directory(kind, f"{name}.json", root=root)
    with contextlib.suppress(OSError):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with replacing(path) as draft, open(draft, "x") as file:
            json.dump({"check": key(name, content), "content": content}, file)


def _as_json(value: Any) -> str:
    """A plugin's option may be of any type, such as Path."""
    return json.dumps(value, sort_keys=True, default=repr)
