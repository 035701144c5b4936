"""The cache's large files: copies of models, and what runtimes make of them.

An entry is a directory KIND/NAME with one file in it, which is named for its own SHA-256 and never
written again. The directory's mtime is its last use. Whoever uses the file holds a shared lock.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import re
import resource
import stat
import time
from collections.abc import Callable, Iterable, Iterator

from inference_engine._util.contents import Mapped, chunks
from inference_engine._util.digests import file_digest, remember, settled_stamp, stamp
from inference_engine._util.files import (
    CachePath,
    cache_directory,
    lock,
    locked_directory,
    own_cache,
)
from inference_engine._util.memory_file import memory_file
from inference_engine.errors import ConfigError

#: How long to wait for another process that is making the same entry, in seconds.
_PATIENCE = 5.0
_LIMIT, _DEFAULT_MIB = "INFERENCE_ENGINE_CACHE_MIB", 4096
#: What is left to others on the cache's disk: this, or a tenth of a smaller disk.
_RESERVE = 512 << 20
#: Written in pieces of this size, a file can be mapped in huge pages, with far fewer faults.
_HUGE_PAGE = 2 << 20
_DRAFT = ".draft-"
#: The names that we give. The cache may be a directory that has a `models` of the user's own.
_OURS = re.compile(r"\.draft-.+|\d+-[0-9a-f]{64}|[0-9a-f]{64}-.+")


def find(kind: str, name: str, cache: CachePath = None) -> Mapped | None:
    """The entry, if it is there and intact. It is not dropped while the mapping lives."""
    entry = cache_directory(kind, name, root=cache)
    try:
        (digest,) = os.listdir(entry)
        descriptor = os.open(os.path.join(entry, digest), os.O_RDONLY | os.O_NONBLOCK)
        try:
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            regular = stat.S_ISREG(os.fstat(descriptor).st_mode)
            if not regular or file_digest(descriptor, cache) != digest:
                raise ValueError("damaged")
            found = Mapped(descriptor, digest)
        finally:
            os.close(descriptor)
    except (ValueError, NotADirectoryError):
        _remove(entry)
        return None
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(entry)
    return found


def snapshot(source: int, cache: CachePath = None) -> Mapped | None:
    """The cache's copy of an open file as it is now. None if there is none, nor room for one."""
    status = os.fstat(source)
    size, stem = status.st_size, f"{status.st_size}-"

    def existing() -> Mapped | None:
        alike = any(entry.name.startswith(stem) for entry in _entries(cache, ["models"]))
        return find("models", stem + file_digest(source, cache), cache) if alike else None

    def make(draft: str) -> str:
        before = settled_stamp(source)
        public = bool(status.st_mode & stat.S_IROTH)
        digest = _fill(draft, chunks(source, size), cache, public=public)
        if before == stamp(source):
            remember(source, digest, cache, before)
        return stem + digest

    return existing() or _add("models", stem, size, existing, make, cache)


def find_or_add(
    name: str, size: int, content: Callable[[], bytes], cache: CachePath, *, public: bool
) -> Mapped | None:
    """A model of about `size` bytes that is made from another."""

    def make(draft: str) -> str:
        _fill(draft, [content()], cache, public=public)
        return name

    existing = functools.partial(find, "models", name, cache)
    return existing() or _add("models", name, size, existing, make, cache)


def find_or_make(
    name: str, size: int, write: Callable[[int], object], cache: CachePath, *, public: bool
) -> Mapped | None:
    """`write` is given a file in memory, because a runtime may abort over a full disk."""

    def make(draft: str) -> str:
        with open(memory_file("weights"), "r+b") as made:
            write(made.fileno())
            written = os.fstat(made.fileno()).st_size
            if written > size and not _make_room(written, cache):
                raise OSError("there is no room")
            _fill(draft, chunks(made.fileno(), step=_HUGE_PAGE), cache, public=public)
        return name

    existing = functools.partial(find, "weights", name, cache)
    unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)[0] == resource.RLIM_INFINITY
    return existing() or (_add("weights", name, size, existing, make, cache) if unlimited else None)


def _add(
    kind: str,
    stem: str,
    size: int,
    existing: Callable[[], Mapped | None],
    make: Callable[[str], str],
    cache: CachePath,
) -> Mapped | None:
    """`make` fills a draft with about `size` bytes, and returns the name that it is to have."""
    with contextlib.suppress(OSError), _draft(cache_directory(kind, root=cache), stem) as draft:
        if (found := existing()) or not _make_room(size, cache):
            return found
        name = make(draft)
        with contextlib.suppress(OSError):  # The first to finish wins.
            os.rename(draft, cache_directory(kind, name, root=cache))
        return find(kind, name, cache)
    return None


def _fill(draft: str, pieces: Iterable[bytes], cache: CachePath, *, public: bool) -> str:
    """Write a draft's file, and return its digest. Other users can read only a `public` one."""
    import hashlib

    digest, path = hashlib.sha256(), os.path.join(draft, "new")
    with open(path, "r+b") as file:
        for piece in pieces:
            digest.update(piece)
            file.write(piece)
        file.flush()
        os.fsync(file)  # After a power cut the times would vouch for blocks never written.
        # The model may lie in a private directory, and nobody asked to share the user's own cache.
        os.chmod(path, 0o444 if public and cache_directory(root=cache) != own_cache() else 0o400)
        os.utime(path, (0, 0))  # So that a write within the same tick shows.
        os.rename(path, os.path.join(draft, digest.hexdigest()))
        remember(file.fileno(), digest.hexdigest(), cache)
    return digest.hexdigest()


@contextlib.contextmanager
def _draft(folder: str, name: str) -> Iterator[str]:
    """A directory that is locked while it is filled, so that an abandoned one can be told.

    It is given once those that were begun earlier for this name are done, or are taking too long.
    """
    prefix = os.path.join(folder, f"{_DRAFT}{name}-")
    path = f"{prefix}{time.monotonic_ns():020}-{os.urandom(4).hex()}"
    with contextlib.ExitStack() as stack:
        stack.callback(_remove, path)
        os.makedirs(path)
        stack.enter_context(locked_directory(path, wait=False))
        os.close(os.open(os.path.join(path, "new"), os.O_CREAT | os.O_WRONLY, 0o600))
        deadline = time.monotonic() + _PATIENCE
        for other in list(os.scandir(folder)):
            with contextlib.suppress(OSError):
                while (
                    prefix < other.path < path
                    and _in_use(other.path)
                    and time.monotonic() < deadline
                ):
                    time.sleep(0.01)
        yield path


def _make_room(size: int, cache: CachePath) -> bool:
    """Drop abandoned drafts, and the least recently used entries if that makes `size` fit."""
    limit = os.environ.get(_LIMIT) or str(_DEFAULT_MIB)
    if not limit.isdecimal():
        raise ConfigError(f'{_LIMIT} is "{limit}", not a number of MiB such as {_DEFAULT_MIB}.')
    total, idle = 0, []
    for entry in _entries(cache):
        with contextlib.suppress(OSError):
            status = entry.stat()
            files = list(os.scandir(entry))
            held = sum(file.stat().st_size for file in files)
            if not entry.name.startswith(_DRAFT):
                if not any(_in_use(file.path) for file in files):
                    idle.append((status.st_mtime_ns, held, entry.path))
            elif files and not _in_use(entry.path):
                _remove(entry.path)
                continue
            total += held
    disk = os.statvfs(cache_directory(root=cache))
    spare = disk.f_bavail * disk.f_frsize - min(_RESERVE, disk.f_blocks * disk.f_frsize // 10)
    excess = size - min((int(limit) << 20) - total, spare)
    if excess > sum(held for _, held, _ in idle):
        return False
    for _, held, path in sorted(idle):
        if excess > 0:
            _remove(path)
            excess -= held
    return True


def _entries(
    cache: CachePath, kinds: Iterable[str] = ("models", "weights")
) -> Iterator[os.DirEntry[str]]:
    for kind in kinds:
        with contextlib.suppress(OSError):
            listed = os.scandir(cache_directory(kind, root=cache))
            yield from [entry for entry in listed if _OURS.fullmatch(entry.name)]


def _in_use(path: str) -> bool:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            lock(descriptor, wait=False)
        finally:
            os.close(descriptor)
    except (BlockingIOError, PermissionError):
        return True
    return False


def _remove(path: str) -> None:
    import shutil

    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        os.remove(path)
