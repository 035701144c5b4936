"""Anonymous files, which the kernel frees when the last process that has them ends."""

import contextlib
import os

_CLOSE_ON_EXEC, _ALLOW_SEALING = 1, 2
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def total_memory() -> int:
    """The machine's in bytes, or this container's if that is less."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
            total = min(total, int(file.read()))
    return total


def memory_file(name: str) -> int:
    """A new one's descriptor, for the caller to close. It can be sealed. `name` shows in /proc."""
    flags = _CLOSE_ON_EXEC | _ALLOW_SEALING
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name, flags)
    # conda-forge builds Python against a C library that is older than the function.
    import ctypes

    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(os.fsencode(name), flags)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
