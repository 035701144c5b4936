"""Tells sessions and workers when they find themselves in a forked child."""

from __future__ import annotations

import os
import weakref
from typing import Protocol


class Inheritable(Protocol):
    def on_fork(self) -> None:
        """Called in the child: let go of what belongs to the parent, without touching it."""


# Process-wide because a fork is. It holds no settings and keeps nothing alive.
_watched: weakref.WeakSet[Inheritable] = weakref.WeakSet()


def watch(thing: Inheritable) -> None:
    _watched.add(thing)


def _after_fork() -> None:
    for thing in list(_watched):
        thing.on_fork()
    _watched.clear()


os.register_at_fork(after_in_child=_after_fork)
