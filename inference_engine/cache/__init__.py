"""What is slow to make and can be made again. A damaged or read-only cache costs only time."""

from __future__ import annotations

import os
from typing import NamedTuple

CachePath = str | os.PathLike[str] | None
#: The folders of large files. Each entry in them was made from a model, and goes with that.
ENTRY_KINDS = ("models", "weights", "compiled")
#: A smaller model loads in a few milliseconds, which is worth no wear of the flash.
WORTH_CACHING = 16 << 20


class Cache(NamedTuple):
    root: str

    @classmethod
    def at(cls, named: CachePath = None) -> Cache:
        """`named` is a route's `cache` option, which is None unless the INI or the call sets it."""
        return cls(os.path.abspath(named or os.environ.get("INFERENCE_ENGINE_CACHE") or _own()))

    @property
    def is_users_own(self) -> bool:
        """Whether it is the default one, which nobody has asked to share."""
        return self.root == os.path.abspath(_own())

    def path(self, *parts: str) -> str:
        return os.path.join(self.root, *parts)

    def prune(self) -> None:
        """Remove each entry whose source has gone, has changed or has become private."""
        writable = (os.access(self.path(kind), os.W_OK) for kind in ENTRY_KINDS)
        if any(writable):
            from inference_engine.cache import entries

            entries.prune(self)


def cache_directory(*parts: str, root: CachePath = None) -> str:
    """Where to keep what can be made again. It may be missing or read-only.

    `root` is the route's `cache` option, which is None unless the INI or the call sets it.
    """
    return Cache.at(root).path(*parts)


def _own() -> str:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(home, "inference-engine")
