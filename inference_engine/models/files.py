"""Reads the files of a model."""

import contextlib
import functools
import os
import stat
from collections.abc import Callable, Iterator

from inference_engine._util.contents import (
    SHARED_FROM,
    Contents,
    Mapped,
    chunks,
    is_sealed,
    sealed_file,
)
from inference_engine._util.files import CachePath, cache_directory
from inference_engine._util.text import did_you_mean
from inference_engine.errors import ModelError

#: `hold_file` with its cache, or `peek_file`.
Opener = Callable[[str], Contents]

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def check_fits(nbytes: int, what: str) -> None:
    """Refuse what cannot fit in memory. Linux would grant it, and kill the app later."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
            total = min(total, int(file.read()))
    if nbytes > total:
        raise ModelError(
            f"is larger than memory: {what} would take {nbytes >> 20:,} MiB, and this machine "
            f"has {total >> 20:,} MiB. Use a smaller model, or check that the file is intact."
        )


def read_file(path: str) -> bytes:
    """A private copy, for what is not a model: a descriptor, a manifest or labels."""
    with _opened(path) as descriptor:
        return _read(descriptor)


def read_head(path: str) -> bytes:
    """As much of a file as tells the formats that we know."""
    with _opened(path) as descriptor:
        return os.pread(descriptor, 64, 0)


def hold_file(path: str, cache: CachePath = None) -> Contents:
    """A model's file as it is now, whatever happens to it later."""
    with _opened(path) as descriptor:
        return _undisturbed(descriptor, lambda: _hold(descriptor, cache, trusted=True))


def hold_descriptor(descriptor: int, cache: CachePath = None, name: str = "The model") -> Contents:
    """`hold_file` for a file that someone else opened. The descriptor stays the caller's."""
    with _explained(name):
        _check(os.fstat(descriptor))
        return _undisturbed(descriptor, lambda: _hold(descriptor, cache, trusted=False))


def peek_file(path: str) -> Contents:
    """A model's file with zeros for its large weights, to be looked at and never run."""
    from inference_engine.models.peek import without_weights

    with _opened(path) as descriptor:
        return _undisturbed(descriptor, lambda: without_weights(descriptor))


def peek_weights(path: str) -> Contents:
    """`peek_file` for a file that holds nothing but weights."""
    with _opened(path) as descriptor:
        return bytes(os.fstat(descriptor).st_size)


def derived(original: Contents, name: str, make: Callable[[], bytes]) -> Contents:
    """A rewrite of a held file, shared as that is. `name` tells it from the file's others."""
    if not isinstance(original, Mapped) or original.cache is None:
        return make()
    from inference_engine import __version__
    from inference_engine._util import store

    key = f"{original.digest}-{name}-{__version__}"
    kept = store.find_or_add(key, len(original), make, original.cache, public=original.public)
    return kept or make()


def _undisturbed(descriptor: int, read: Callable[[], Contents]) -> Contents:
    """A file that is written while it is read would give a mixture of two models."""
    for _ in range(2):
        before, contents, after = os.fstat(descriptor), read(), os.fstat(descriptor)
        if (before.st_size, before.st_mtime_ns) == (after.st_size, after.st_mtime_ns):
            return contents
    raise ModelError("is being written. Load it when that is done.", transient=True)


def _hold(descriptor: int, cache: CachePath, *, trusted: bool) -> Contents:
    size = os.fstat(descriptor).st_size
    if size < SHARED_FROM:
        return _read(descriptor)
    try:
        held = _mapped(descriptor, size, cache, trusted)
    except ValueError:  # It was emptied meanwhile.
        return b""
    except OSError:
        return _read(descriptor)  # A limit on the size of files also holds for those in memory.
    held.cache = cache_directory(root=cache)
    return held


def _mapped(descriptor: int, size: int, cache: CachePath, trusted: bool) -> Mapped:
    from inference_engine._util import digests, store

    if is_sealed(descriptor):
        return Mapped(descriptor)
    if digests.is_immutable(descriptor):
        return Mapped(descriptor, functools.partial(digests.file_digest, cache=cache))
    if kept := store.snapshot(descriptor, cache):
        return kept
    before = digests.settled_stamp(descriptor) if trusted else None
    digest = before and digests.file_digest(descriptor, cache)
    with sealed_file(chunks(descriptor, size)) as copy:
        known = digest if before == digests.stamp(descriptor) else None
        return Mapped(copy, known)


def _read(descriptor: int) -> bytes:
    return b"".join(chunks(descriptor, step=1 << 30))


def _check(status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise ModelError("is not a regular file. Give the path of the model file.")
    check_fits(status.st_size, "the file")


@contextlib.contextmanager
def _opened(path: str) -> Iterator[int]:
    with _explained(path):
        _check(os.stat(path))  # First, since merely opening a device can act on it.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            yield descriptor
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise ModelError(f"{path} needs more memory than is free.") from None
    except ModelError as error:
        raise error.reworded(f"{path} {error.reason}") from None
    except FileNotFoundError:
        directory, name = os.path.split(path)
        near = os.listdir(directory or ".") if os.access(directory or ".", os.R_OK) else []
        raise ModelError(f"{path} does not exist.{did_you_mean(name, near[:2000])}") from None
    except (OSError, ValueError) as error:
        raise ModelError(f"{path} cannot be read: {getattr(error, 'strerror', error)}.") from None
