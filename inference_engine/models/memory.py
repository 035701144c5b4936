"""Refuses what cannot fit in memory. Linux would grant the allocation, and kill the app later."""

import contextlib
import os

from inference_engine.errors import ModelError

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def check_fits(nbytes: int, what: str) -> None:
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
            total = min(total, int(file.read()))
    if nbytes > total:
        raise ModelError(
            f"is larger than memory: {what} would take {nbytes >> 20:,} MiB, and this machine "
            f"has {total >> 20:,} MiB. Use a smaller model, or check that the file is intact."
        )
