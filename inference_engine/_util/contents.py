"""A file's contents, held so that they cannot change: as bytes, or as a mapping that all share."""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from inference_engine._util.memory_file import memory_file

#: Below this a private copy costs less than the means to share one.
SHARED_FROM = 1 << 20
#: Of one model's files. Each mapping takes two descriptors, and a process may have only 1,024.
MOST_MAPPED = 64
# From <linux/fcntl.h>. Some builds of Python leave these names out.
_ADD_SEALS, _GET_SEALS = 1033, 1034
#: Against shrinking, growing and writing.
FROZEN = 0x2 | 0x4 | 0x8


class Mapped(mmap.mmap):
    """A whole file, mapped read-only. It has `len`, indices, slices and the buffer of `bytes`.

    It keeps a `descriptor` of its own. Whoever makes one answers for the file never changing.
    """

    descriptor: int
    #: The root of the cache for rewrites of it. None where they are not to be kept.
    cache: str | None = None

    def __new__(cls, descriptor: int, digest: str | None = None) -> Mapped:
        return super().__new__(cls, descriptor, 0, access=mmap.ACCESS_READ)

    def __init__(self, descriptor: int, digest: str | None = None) -> None:
        self.descriptor = os.dup(descriptor)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self.known_digest = digest

    @property
    def digest(self) -> str:
        self.known_digest = self.known_digest or hash_file(self.descriptor)
        return self.known_digest

    @property
    def path(self) -> str | None:
        """A name for this very file, even if it is deleted.

        None where /proc is not mounted, or the process has since become a user who may not open it.
        """
        path = f"/proc/self/fd/{self.descriptor}"
        return path if os.access(path, os.R_OK, effective_ids=True) else None

    @functools.cached_property
    def copied(self) -> bytes:
        """Kept, because a runtime may hold on to its address."""
        return self[:]

    def startswith(self, prefix: bytes) -> bool:
        return self[: len(prefix)] == prefix

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, bytes | Mapped):
            return NotImplemented
        return self is other or (len(self) == len(other) and self.digest == digest_of(other))

    def __hash__(self) -> int:
        return len(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (self[:],)


Contents = bytes | Mapped


def as_bytes(contents: Contents) -> bytes:
    return contents.copied if isinstance(contents, Mapped) else contents


def digest_of(contents: Contents) -> str:
    """The SHA-256, in hex."""
    if isinstance(contents, Mapped):
        return contents.digest
    import hashlib

    return hashlib.sha256(contents).hexdigest()


def place(contents: Contents, path: str, *, link: bool) -> None:
    """Make a new file, or where it can be a `link`, one that lasts as long as `contents`."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    if link and isinstance(contents, Mapped) and contents.path:
        with contextlib.suppress(OSError):  # FAT has no links.
            os.symlink(contents.path.replace("self", os.readlink("/proc/self")), path)
            return
    with open(path, "xb") as file:
        file.write(contents)


def chunks(descriptor: int, size: int | None = None, step: int = 1 << 17) -> Iterator[bytes]:
    """A file in pieces. Unlike a mapping, this survives truncation and adds nothing to our RSS."""
    offset, end = 0, os.fstat(descriptor).st_size if size is None else size
    while chunk := os.pread(descriptor, min(step, end - offset), offset):
        offset += len(chunk)
        yield chunk


def hash_file(descriptor: int) -> str:
    import hashlib

    digest = hashlib.sha256()
    for chunk in chunks(descriptor):
        digest.update(chunk)
    return digest.hexdigest()


@contextlib.contextmanager
def sealed_file(pieces: Iterator[bytes] | Sequence[bytes]) -> Iterator[int]:
    """The descriptor of an anonymous file of these pieces, which no holder can change."""
    with open(memory_file("model"), "wb") as file:
        file.writelines(pieces)
        file.flush()
        seal(file.fileno())  # Unsealed, it is copied by whoever distrusts us.
        yield file.fileno()


def seal(descriptor: int, seals: int = FROZEN) -> None:
    """Forbid these changes to a memory file for good, where the system can."""
    import fcntl

    with contextlib.suppress(OSError):
        fcntl.fcntl(descriptor, _ADD_SEALS, seals)


def is_sealed(descriptor: int, seals: int = FROZEN) -> bool:
    import fcntl

    try:
        return fcntl.fcntl(descriptor, _GET_SEALS) & seals == seals
    except OSError:
        return False


def shareable(parts: Sequence[Contents]) -> list[Contents]:
    """The same, with large bytes moved to files that other processes can map."""
    shared = list(parts)
    large = [i for i, part in enumerate(parts) if len(part) >= SHARED_FROM]
    for index in large[:MOST_MAPPED]:
        if isinstance(part := parts[index], bytes):
            with sealed_file([part]) as descriptor:
                shared[index] = Mapped(descriptor)
    return shared


@contextlib.contextmanager
def sharing(parts: Sequence[Contents]) -> Iterator[tuple[list[Any], list[int]]]:
    """Plain data and descriptors for `receive`. The first descriptor has all that is not mapped."""
    layout = [[part.known_digest] if isinstance(part, Mapped) else len(part) for part in parts]
    with sealed_file([part for part in parts if not isinstance(part, Mapped)]) as small:
        yield layout, [small, *(part.descriptor for part in parts if isinstance(part, Mapped))]


def receive(
    layout: Sequence[Any],
    descriptors: Sequence[int],
    hold: Callable[[int], Contents] | None = None,
) -> list[Contents]:
    """What `sharing` was given. With `hold`, nothing that the sender says of a file is trusted."""
    size = os.fstat(descriptors[0]).st_size
    small = hold(descriptors[0]) if hold else Mapped(descriptors[0]) if size else b""
    mapped, offset = list(descriptors[:0:-1]), 0
    parts: list[Contents] = []
    for entry in layout:
        if not isinstance(entry, int):
            parts.append(hold(mapped.pop()) if hold else Mapped(mapped.pop(), entry[0]))
        elif 0 <= entry <= len(small) - offset:
            parts.append(small[offset : offset + entry])
            offset += entry
        else:
            raise ValueError("the model's files are shorter than was announced")
    return parts
