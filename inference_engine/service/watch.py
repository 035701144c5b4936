"""Notices that files have changed, and that whoever changes them has paused."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable

#: How long files must stay as they are before they are read.
SETTLING = 0.4


class Watch:
    """It polls, which works on every file system and through links that are swapped."""

    def __init__(self, paths: Iterable[str] = ()) -> None:
        self._taken = self._seen = _stamp(paths)
        self._since = time.monotonic()

    def changed(self, paths: Iterable[str]) -> bool:
        """True once for each change, when it has settled."""
        now, stamp = time.monotonic(), _stamp(paths)
        if stamp != self._seen:
            self._seen, self._since = stamp, now
        if stamp == self._taken or now - self._since < SETTLING:
            return False
        self._taken = stamp
        return True

    def unchanged(self, paths: Iterable[str]) -> bool:
        """Whether they still are as they were when `changed` was last true."""
        return _stamp(paths) == self._taken


def _stamp(paths: Iterable[str]) -> dict[str, tuple[int, ...]]:
    stamp: dict[str, tuple[int, ...]] = {}
    for path in paths:
        inside = (os.path.join(top, name) for top, _, names in os.walk(path) for name in names)
        for each in (path, *inside):
            try:
                status = os.stat(each)
            except OSError:
                continue
            stamp[each] = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return stamp
