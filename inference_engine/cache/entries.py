"""The cache's large files: copies of models, and what runtimes make of them.

An entry is a directory KIND/SIZE-KEY, with the owner's id after that if it is private. It holds one
file that is never written again, named for its SHA-256 and its checksum, and a record of each
source that it was made from. Its mtime is its last use. Whoever uses the file holds a shared lock.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
import shutil
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from inference_engine._util.contents import Mapped, chunks, hash_file
from inference_engine._util.files import lock, locked_directory, replacing
from inference_engine._util.memory_file import memory_file
from inference_engine.cache import ENTRY_KINDS, Cache, findings, stamps
from inference_engine.cache.sources import SourceFile, is_public, opened
from inference_engine.errors import ConfigError

#: How long to wait for another process that is making the same entry, in seconds.
_PATIENCE = 5.0
_LIMIT, _DEFAULT_MIB = "INFERENCE_ENGINE_CACHE_MIB", 4096
#: What is left to others on the cache's disk: this, or a tenth of a smaller disk.
_RESERVE = 512 << 20
#: Written in pieces of this size, a file can be mapped in huge pages, with far fewer faults.
_HUGE_PAGE = 2 << 20
#: The names that we give. The cache may be a directory that has a `models` of the user's own.
_NAME = re.compile(
    r"(?P<draft>\.draft-)?(?:(?P<size>\d+)-)?(?P<key>[0-9a-f]{64}[^@]*)(?:@(?P<owner>[\w-]+))?"
)

#: The absolute path of each file that a model was read from, and its ctime then.
Origins = Sequence[tuple[str, int]]


class Entry(NamedTuple):
    path: str
    size: int
    key: str
    is_private: bool
    #: A draft is still being written, or was abandoned. It reserves its size.
    is_draft: bool

    def records(self) -> dict[str, list[SourceFile]]:
        """The files of each of its sources, by the path of their record."""
        found = {}
        for file in os.scandir(self.path):
            if file.name.endswith(".json") and file.is_file():
                with contextlib.suppress(ValueError, TypeError), open(file, "rb") as record:
                    found[file.path] = [SourceFile(*each) for each in json.load(record)]
        return found

    def file(self) -> str:
        """A ValueError means that the entry is damaged."""
        (file,) = (each for each in os.scandir(self.path) if "." not in each.name)
        if not file.is_file():
            raise ValueError("it is not a regular file")
        return file.path

    def is_in_use(self) -> bool:
        try:
            with opened(self.path if self.is_draft else self.file()) as descriptor:
                lock(descriptor, wait=False)
        except (BlockingIOError, PermissionError):
            return True
        except (OSError, ValueError):
            pass
        return False

    def remove(self) -> None:
        """Whoever has the file mapped keeps it."""
        shutil.rmtree(self.path, ignore_errors=True)
        with contextlib.suppress(OSError):
            os.remove(self.path)


def entries(cache: Cache, kinds: Iterable[str] = ENTRY_KINDS) -> list[Entry]:
    found = []
    for kind in kinds:
        with contextlib.suppress(OSError):
            for name in sorted(os.listdir(cache.path(kind))):
                if match := _NAME.fullmatch(name):
                    size, private = int(match["size"] or 0), bool(match["owner"])
                    path = cache.path(kind, name)
                    found.append(Entry(path, size, match["key"], private, bool(match["draft"])))
    return found


def copy_of(cache: Cache, source: int, origins: Origins) -> Mapped | None:
    """The cache's copy of an open file as it is now. None if there is none, nor room for one."""
    size = os.fstat(source).st_size

    def existing() -> Mapped | None:
        alike = [entry for entry in entries(cache, ["models"]) if entry.size == size]
        return _first(cache, alike, origins, lambda copy: stamps.same_content(cache, source, copy))

    if found := existing():
        return found
    key = file_digest(cache, source, origins[0][0])
    with contextlib.suppress(OSError), _draft(cache, "models", key, size) as draft:
        return existing() or _publish(cache, draft, chunks(source, size), origins, existing, key)
    return None


def find_or_make(
    cache: Cache, kind: str, key: str, size: int, write: Callable[[int], object], origins: Origins
) -> Mapped | None:
    """What `write` makes of a model, in about `size` bytes. None if the cache cannot take it.

    `write` is given a file in memory, because a runtime may abort over a full disk.
    """

    def existing() -> Mapped | None:
        return _first(cache, [e for e in entries(cache, [kind]) if e.key == key], origins)

    if (found := existing()) or not origins:
        return found
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        draft = stack.enter_context(_draft(cache, kind, key, size))
        if found := existing():
            return found
        made = stack.enter_context(open(memory_file(kind), "r+b")).fileno()
        write(made)
        if (excess := os.fstat(made).st_size - size) > 0:
            stack.enter_context(_draft(cache, kind, f"{key}-more", excess))
        return _publish(cache, draft, chunks(made, step=_HUGE_PAGE), origins, existing)
    return None


def directory_for(cache: Cache, key: str, origins: Origins) -> str:
    """A folder for a driver to fill with what it makes of a model. It may not be writable."""
    private = not origins or not all(is_public(cache, path) for path, _ in origins)
    entry = cache.path("compiled", f"{key}@{os.geteuid()}" if private else key)
    with contextlib.suppress(OSError):
        os.makedirs(cache.path("compiled"), exist_ok=True)
        with locked_directory(cache.root):  # Until it has a record, `prune` would remove it.
            os.makedirs(entry, 0o700 if private else 0o755, exist_ok=True)
            _add_record(cache, entry, private, origins, lasting=True)
    return os.path.join(entry, "data")


def file_digest(cache: Cache, descriptor: int, path: str) -> str:
    """A file's SHA-256. That is slow, so an entry's record of the same file may supply it."""

    def work_out() -> str:
        for entry in entries(cache):
            with contextlib.suppress(OSError):
                for file in (file for record in entry.records().values() for file in record):
                    here = file.located(cache) == path
                    if here and file.checksum == stamps.checksum(cache, descriptor):
                        return file.digest
        return hash_file(descriptor)

    return stamps.remembered(cache, "sha256", [descriptor], work_out)


def prune(cache: Cache) -> None:
    for entry in entries(cache):
        # Another user's, or one whose source is out of our reach, or one that is just being made.
        with contextlib.suppress(OSError):
            if _is_wanted(cache, entry):
                continue
            with locked_directory(cache.root, wait=False):
                if not _is_wanted(cache, entry):
                    entry.remove()


def _is_wanted(cache: Cache, entry: Entry) -> bool:
    if entry.is_draft:
        return entry.is_in_use()
    records = entry.records()
    stale = [path for path, files in records.items() if not _holds(cache, entry, files)]
    for path in stale:
        os.remove(path)
    return len(stale) < len(records)


def _holds(cache: Cache, entry: Entry, files: Sequence[SourceFile]) -> bool:
    if not entry.is_private and not all(is_public(cache, file.located(cache)) for file in files):
        return False
    return all(file.is_unchanged(cache) for file in files)


def _first(
    cache: Cache,
    candidates: Iterable[Entry],
    origins: Origins,
    is_right: Callable[[int], bool] | None = None,
) -> Mapped | None:
    """The first that `is_right`, or is intact. No lack of room drops it while it is mapped."""
    for entry in (entry for entry in candidates if not entry.is_draft):
        with contextlib.suppress(OSError, ValueError), opened(path := entry.file()) as descriptor:
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            digest, checksum = os.path.basename(path).split("-")
            if is_right(descriptor) if is_right else stamps.checksum(cache, descriptor) == checksum:
                with contextlib.suppress(OSError):
                    os.utime(entry.path)
                    _add_record(cache, entry.path, entry.is_private, origins)
                return Mapped(descriptor, digest)
    return None


def _add_record(
    cache: Cache, folder: str, private: bool, origins: Origins, *, lasting: bool = False
) -> None:
    """Tie an entry to these files too. A public entry must not even name a private one.

    With `lasting`, a model that came from no file gets an empty record, which always holds.
    """
    paths = [path for path, _ in origins]
    record = os.path.join(folder, f"{zlib.crc32(repr(paths).encode()):08x}.json")
    if os.path.exists(record) or not (paths or lasting):
        return
    if not private and not all(is_public(cache, path) for path in paths):
        return
    with replacing(record) as draft, open(draft, "x") as file:
        json.dump([_source_file(cache, *origin) for origin in origins], file)


def _source_file(cache: Cache, path: str, changed: int) -> SourceFile:
    with opened(path) as descriptor:
        checksum, digest = stamps.checksum(cache, descriptor), file_digest(cache, descriptor, path)
        if os.fstat(descriptor).st_ctime_ns != changed:
            raise OSError(f"{path} has changed since it was read")
        relative = os.path.relpath(path, cache.root)
        return SourceFile(path, relative, stamps.stamp(descriptor), checksum, digest)


def _publish(
    cache: Cache,
    draft: Entry,
    pieces: Iterable[bytes],
    origins: Origins,
    existing: Callable[[], Mapped | None],
    digest: str | None = None,
) -> Mapped | None:
    """Fill a draft, and make it an entry. `digest` is that of the pieces, where it is known."""
    private = not all(is_public(cache, path) for path, _ in origins)
    path = os.path.join(draft.path, "new")
    with open(path, "x+b") as file:
        file.writelines(pieces)
        file.flush()
        os.fsync(file)
        size, digest = file.tell(), digest or hash_file(file.fileno())
        checksum = stamps.fresh_checksum(file.fileno())
    os.chmod(path, 0o400 if private else 0o444)
    os.rename(path, os.path.join(draft.path, f"{digest}-{checksum}"))
    _add_record(cache, draft.path, private, origins)
    os.chmod(draft.path, 0o700 if private else 0o755)

    name = f"{size}-{draft.key}" + (f"@{os.geteuid()}" if private else "")
    final = draft._replace(path=os.path.join(os.path.dirname(draft.path), name))
    if os.path.lexists(final.path):
        if found := existing():  # The first to finish wins.
            return found
        final.remove()
    os.rename(draft.path, final.path)
    return existing()


@contextlib.contextmanager
def _draft(cache: Cache, kind: str, key: str, size: int) -> Iterator[Entry]:
    """A private directory that reserves room, once any earlier one for this key is done.

    It is locked while it is filled, so that an abandoned one can be told.
    """
    deadline = time.monotonic() + _PATIENCE
    path = cache.path(kind, f".draft-{size}-{key}@{os.urandom(6).hex()}")
    draft = Entry(path, size, key, is_private=True, is_draft=True)
    os.makedirs(cache.path(kind), exist_ok=True)
    prune(cache)
    with contextlib.ExitStack() as stack:
        while True:
            late = time.monotonic() > deadline
            # One process at a time counts the room, or each would find enough for itself.
            with contextlib.suppress(BlockingIOError), locked_directory(cache.root, wait=False):
                others = (e for e in entries(cache, [kind]) if e.is_draft and e.key == key)
                if late or not any(other.is_in_use() for other in others):
                    made = any(e.key == key and not e.is_draft for e in entries(cache, [kind]))
                    if not made:  # Else it is the one to use, or a damaged one to replace.
                        _make_room(cache, size)
                    stack.callback(draft.remove)
                    os.mkdir(path, 0o700)
                    stack.enter_context(locked_directory(path))
                    break
            if late:
                raise TimeoutError("another process keeps the cache locked")
            time.sleep(0.01)
        yield draft


def _make_room(cache: Cache, size: int) -> None:
    """Drop the least recently used entries if that makes `size` fit. Else raise OSError."""
    limit = os.environ.get(_LIMIT) or str(_DEFAULT_MIB)
    if not limit.isdecimal():
        raise ConfigError(f'{_LIMIT} is "{limit}", not a number of MiB such as {_DEFAULT_MIB}.')
    held = entries(cache)
    disk = os.statvfs(cache.root)
    reserve = min(_RESERVE, disk.f_blocks * disk.f_frsize // 10)
    promised = sum(entry.size for entry in held if entry.is_draft)
    room_on_disk = disk.f_bavail * disk.f_frsize - reserve - promised
    room_in_limit = (int(limit) << 20) - sum(entry.size for entry in held)
    excess = size - min(room_on_disk, room_in_limit)
    idle = [entry for entry in held if entry.size and os.access(entry.path, os.W_OK)]
    idle = [entry for entry in idle if not entry.is_in_use()]
    if excess > sum(entry.size for entry in idle):
        raise OSError("there is no room")
    for entry in sorted(idle, key=lambda entry: os.stat(entry.path).st_mtime_ns):
        if excess > 0:
            entry.remove()
            excess -= entry.size


def clear(cache: Cache) -> None:
    """Remove everything that we have put there, and nothing else."""
    for entry in entries(cache):
        entry.remove()
    small = stamps.notes_in(cache.path(stamps.NOTES)) + findings.files(cache)
    for path in small:
        with contextlib.suppress(OSError):
            os.remove(path)
