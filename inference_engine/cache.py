"""Remembers findings that are slow to make. A damaged or read-only cache costs only time."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from typing import Any

import inference_engine
from inference_engine.runner import cache_directory

#: For how many seconds a finding is reused where a failed run may have been the machine's doing.
A_WHILE = 600.0
_LARGEST_ENTRY = 16 << 20


def key(*parts: Any) -> str:
    """A name for whatever depends on these bytes and plain values, and on this release."""
    digest = hashlib.sha256(inference_engine.__version__.encode())
    for part in parts:
        data = part if isinstance(part, bytes) else json.dumps(part, sort_keys=True).encode()
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return digest.hexdigest()


def read(kind: str, name: str) -> Any:
    """Exactly what `write` stored under this name, or None. A new form needs a new `kind`."""
    path = cache_directory(kind, f"{name}.json")
    try:
        if not os.path.isfile(path):
            return None
        with open(path, "rb") as file:
            entry = json.loads(file.read(_LARGEST_ENTRY))
        return entry["data"] if entry["check"] == key(name, entry["data"]) else None
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None


def write(kind: str, name: str, data: Any) -> None:
    data = json.loads(json.dumps(data))
    path = cache_directory(kind, f"{name}.json")
    draft = f"{path}.{os.urandom(6).hex()}"
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(draft, "x") as file:
            json.dump({"check": key(name, data), "data": data}, file)
        os.replace(draft, path)
    except OSError:
        with contextlib.suppress(OSError):
            os.remove(draft)
