"""Reads the files of a model."""

import contextlib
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
from inference_engine._util.memory_file import total_memory
from inference_engine._util.text import did_you_mean, without_secrets
from inference_engine._util.version import VERSION
from inference_engine.cache import WORTH_CACHING, Cache
from inference_engine.errors import ModelError
from inference_engine.runner import Model

#: `hold_file` with its cache, or `peek_file`.
Opener = Callable[[str], Contents]
#: Given a large file's first bytes, its cache, and whether a runtime would map a copy there.
Placing = Callable[[bytes], tuple[Cache, bool]]
#: As much of a file as tells the formats that we know.
HEAD = 64


def check_fits(nbytes: int, what: str) -> None:
    """Refuse what cannot fit in memory. Linux would grant it, and kill the app later."""
    if nbytes > (total := total_memory()):
        raise ModelError(
            f"is larger than memory: {what} would take {nbytes >> 20:,} MiB, and this machine "
            f"has {total >> 20:,} MiB. Use a smaller model, or check that the file is intact."
        )


def read_file(path: str) -> bytes:
    """A private copy, for what is not a model: a descriptor, a manifest or labels."""
    with _opened(path) as descriptor:
        return _read(descriptor)


def read_head(path: str) -> bytes:
    with _opened(path) as descriptor:
        return os.pread(descriptor, HEAD, 0)


def hold_file(path: str, placing: Placing | None = None) -> Contents:
    """A model's file as it is now, whatever happens to it later."""
    with _opened(path) as descriptor:
        return _undisturbed(descriptor, lambda: _hold(descriptor, os.path.abspath(path), placing))


def hold_descriptor(descriptor: int, name: str = "The model") -> Contents:
    """`hold_file` for a file that someone else opened. The descriptor stays the caller's."""
    with _explained(name):
        _check(os.fstat(descriptor))
        return _undisturbed(descriptor, lambda: _hold(descriptor, "", None))


def peek_file(path: str) -> Contents:
    """A model's file with zeros for its large weights, to be looked at and never run."""
    from inference_engine.models.peek import without_weights

    with _opened(path) as descriptor:
        return _undisturbed(descriptor, lambda: without_weights(descriptor))


def peek_weights(path: str) -> Contents:
    """`peek_file` for a file that holds nothing but weights."""
    with _opened(path) as descriptor:
        return bytes(os.fstat(descriptor).st_size)


def derived(model: Model, name: str, make: Callable[[], bytes]) -> Contents:
    """A rewrite of a model's file, shared as that is. `name` tells it from the file's others."""
    original = model.contents[0]
    if not isinstance(original, Mapped) or original.cache is None:
        return make()
    from inference_engine.cache import entries

    def write(descriptor: int) -> None:
        with open(descriptor, "wb", closefd=False) as file:
            file.write(make())

    cache, key = Cache(original.cache), f"{original.digest}-{name}-{VERSION}"
    return entries.find_or_make(cache, "models", key, len(original), write, model.origins) or make()


def _undisturbed(descriptor: int, read: Callable[[], Contents]) -> Contents:
    """A file that is written while it is read would give a mixture of two models."""
    for _ in range(2):
        before, contents, after = os.fstat(descriptor), read(), os.fstat(descriptor)
        if _version(before) == _version(after):
            return contents
    raise ModelError("is being written. Load it when that is done.", transient=True)


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _hold(descriptor: int, path: str, placing: Placing | None) -> Contents:
    if os.fstat(descriptor).st_size < SHARED_FROM:
        return _read(descriptor)
    try:
        return _mapped(descriptor, path, placing)
    except ValueError:  # It was emptied meanwhile.
        return b""
    except OSError:
        return _read(descriptor)  # A limit on the size of files also holds for those in memory.


def _mapped(descriptor: int, path: str, placing: Placing | None) -> Mapped:
    """The file itself if it cannot change, else a copy in the cache or in memory."""
    from inference_engine.cache import stamps

    status = os.fstat(descriptor)
    unchanging = is_sealed(descriptor) or stamps.is_immutable(descriptor)
    if placing is None or status.st_size < WORTH_CACHING:
        return Mapped(descriptor) if unchanging else _in_memory(descriptor)

    from inference_engine.cache import entries

    cache, runtime_maps = placing(os.pread(descriptor, HEAD, 0))
    held = None
    if runtime_maps and not unchanging:
        held = entries.copy_of(cache, descriptor, [(path, status.st_ctime_ns)])
    if held is None:
        digest = entries.file_digest(cache, descriptor, path)
        held = Mapped(descriptor, digest) if unchanging else _in_memory(descriptor, digest)
    held.cache = cache.root if runtime_maps else None
    return held


def _in_memory(descriptor: int, digest: str | None = None) -> Mapped:
    with sealed_file(chunks(descriptor)) as copy:
        return Mapped(copy, digest)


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
        hint = did_you_mean(name, near[:2000])
        raise ModelError(f"{without_secrets(path)} does not exist.{hint}") from None
    except (OSError, ValueError) as error:
        raise ModelError(f"{path} cannot be read: {getattr(error, 'strerror', error)}.") from None
