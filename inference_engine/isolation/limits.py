"""The limits that a worker puts on itself, and how it tells that it has run out of something."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import resource
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from inference_engine.errors import ConfigError, InputError, causes, is_shortage

_errno_location = ctypes.PyDLL(None).__errno_location
_errno_location.restype = ctypes.POINTER(ctypes.c_int)
_LACKING = {errno.ENOMEM: "memory", errno.EMFILE: "file descriptors"}
_HEADROOM = 12 << 20


class Limits(NamedTuple):
    cpus: Sequence[int] | None = None
    nice: int | None = None
    #: In bytes, of private writable memory. What it shares, such as the model, does not count.
    memory: int | None = None

    def apply(self) -> list[str]:
        """Limit this process, and return a sentence for each limit that holds only in part."""
        notes = []
        if self.cpus:
            try:
                for thread in _threads():
                    with contextlib.suppress(ProcessLookupError):
                        os.sched_setaffinity(thread, self.cpus)
            except OSError:
                raise ConfigError(
                    f"`cpus` names only CPUs that are absent or forbidden: {_listed(self.cpus)}.",
                    advice=f"Choose from {_listed(os.sched_getaffinity(0))}.",
                ) from None
            if absent := set(self.cpus) - os.sched_getaffinity(0):
                notes.append(f"Of its `cpus`, these are absent or forbidden: {_listed(absent)}.")
        if self.nice is not None:
            try:
                for thread in _threads():
                    with contextlib.suppress(ProcessLookupError):
                        os.setpriority(os.PRIO_PROCESS, thread, self.nice)
            except PermissionError:
                notes.append(
                    f"Its worker stays at nice {os.getpriority(os.PRIO_PROCESS, 0)}, because "
                    f"`nice = {self.nice}` needs CAP_SYS_NICE or a higher RLIMIT_NICE."
                )
        if self.memory:
            # Not RLIMIT_AS, which counts what malloc and GPU drivers reserve and never use.
            soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
            if soft == resource.RLIM_INFINITY or self.memory < soft:
                resource.setrlimit(resource.RLIMIT_DATA, (self.memory, hard))
        return notes

    def advice(self) -> str:
        if not self.memory:
            return ""
        return f"If it needs over {self.memory / 2**20:.4g} MiB, raise `memory limit`."

    def pressing(self, pid: int | str) -> bool:
        """Whether a process is too near its memory limit to start a thread or load a library."""
        if not self.memory:
            return False
        try:
            with open(f"/proc/{pid}/status", "rb", buffering=0) as file:
                kib = int(file.read().partition(b"VmData:")[2].split()[0])
        except (OSError, IndexError, MemoryError) as error:
            return isinstance(error, MemoryError)
        return 1024 * kib > self.memory - _HEADROOM

    def shortage(self, error: Exception) -> str | None:
        """What this process has run out of, if that is why it has just raised `error`."""
        # Runtimes report a failed allocation in words of their own, but errno often tells of it.
        if _errno_location()[0] == errno.ENOMEM:
            return "memory"
        first = causes(error)[-1]
        if isinstance(first, MemoryError):
            return "memory"
        if isinstance(first, OSError) and first.errno in _LACKING:
            return _LACKING[first.errno]
        if isinstance(first, RuntimeError) and is_shortage(first):
            return "threads"
        # The dynamic loader keeps an errno of its own, and frees what it had mapped.
        if self.memory and "failed to map segment" in str(first):
            return "memory"
        return "memory" if not isinstance(error, InputError) and self.pressing("self") else None


def _threads() -> Iterator[int]:
    """Linux keeps both settings for each thread. New threads inherit them."""
    yield 0
    with contextlib.suppress(OSError):
        yield from map(int, os.listdir("/proc/self/task"))


def _listed(cpus: Sequence[int] | set[int]) -> str:
    return ", ".join(map(str, sorted(cpus)))
