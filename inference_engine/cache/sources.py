"""The files that an entry was made from, which decide who may read it and how long it stays."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import PurePath
from typing import NamedTuple

from inference_engine.cache import Cache, stamps


class SourceFile(NamedTuple):
    """One such file, as an entry records it."""

    path: str
    #: From the cache's root. That stays true when both are built into an image.
    relative_path: str
    stamp: str
    checksum: str
    digest: str

    def located(self, cache: Cache) -> str:
        moved = os.path.normpath(cache.path(self.relative_path))
        return moved if os.path.exists(moved) and not os.path.exists(self.path) else self.path

    def is_unchanged(self, cache: Cache) -> bool:
        """It raises OSError where that cannot be told."""
        try:
            with opened(self.located(cache)) as descriptor:
                now = stamps.stamp(descriptor)
                if now.split()[0] != self.stamp.split()[0]:  # The sizes.
                    return False
                return now == self.stamp or stamps.checksum(cache, descriptor) == self.checksum
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return False


@contextlib.contextmanager
def opened(path: str) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def is_public(cache: Cache, path: str) -> bool:
    """Whether every user who can reach the cache may read this file."""
    if cache.is_users_own:
        return False
    file, root = PurePath(os.path.realpath(path)), PurePath(os.path.realpath(cache.root))
    # A folder that holds both keeps out of the cache whoever it keeps from the file.
    folders = [folder for folder in file.parents if not root.is_relative_to(folder)]
    reachable = all(_allows_all(folder, stat.S_IXGRP | stat.S_IXOTH) for folder in folders)
    return reachable and _allows_all(file, stat.S_IRGRP | stat.S_IROTH)


def _allows_all(path: PurePath, bits: int) -> bool:
    try:
        if os.stat(path).st_mode & bits != bits:
            return False
    except OSError:
        return False
    with contextlib.suppress(OSError):  # An access list may shut anyone out.
        return not os.getxattr(path, "system.posix_acl_access")
    return True
