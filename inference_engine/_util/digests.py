"""Remembers each large file's SHA-256 for as long as the file is unchanged."""

from __future__ import annotations

import contextlib
import os
import stat
import time
import zlib
from collections.abc import Iterator

from inference_engine._util.contents import hash_file
from inference_engine._util.files import CachePath, cache_directory, replacing

#: With these, a read-only superblock means that nobody writes. With NFS or FUSE it does not.
_LOCAL = "btrfs cramfs erofs ext2 ext3 ext4 f2fs iso9660 romfs squashfs ubifs vfat xfs"
#: All that a container with a read-only root may be able to write.
_MEMORY = "/dev/shm"
_SAMPLES = 16
_MOST_NOTES = 1000
#: A write within one tick of the last leaves a file's times as they are. FAT's tick is 2 s.
_FINE_TICK, _COARSE_TICK = 0.02, 2.0


def is_immutable(descriptor: int) -> bool:
    """Whether the file system itself is read-only. A read-only bind mount is written elsewhere."""
    with contextlib.suppress(OSError):
        if os.fstatvfs(descriptor).f_flag & os.ST_RDONLY:
            device = os.fstat(descriptor).st_dev
            for line in _text("/proc/self/mountinfo").splitlines():
                fields = line.split(" ")
                if fields[2] == f"{os.major(device)}:{os.minor(device)}":
                    return fields[-3] in _LOCAL.split() and "ro" in fields[-1].split(",")
    return False


def stamp(descriptor: int) -> str:
    """Words that change when the file does. No program can set a ctime back.

    The samples catch most writes that leave the times alone, as through a mapping on tmpfs.
    """
    status = os.fstat(descriptor)
    sample = 0
    for step in range(_SAMPLES + 1):
        offset = max(status.st_size - 512, 0) * step // _SAMPLES
        sample = zlib.crc32(os.pread(descriptor, 512, offset), sample)
    words = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {sample}"
    if is_immutable(descriptor):  # Two builds of an image can agree in every time and inode.
        disk = f"/sys/dev/block/{os.major(status.st_dev)}:{os.minor(status.st_dev)}/diskseq"
        boot = _text("/proc/sys/kernel/random/boot_id") or os.urandom(8).hex()
        words += f" {boot} {_text(disk)} {os.fstatvfs(descriptor).f_blocks}"
    return words


def settled_stamp(descriptor: int) -> str | None:
    """A stamp that the next write is sure to change, or None if the file is too new for that."""
    changed = os.fstat(descriptor).st_ctime_ns
    fine = changed % 10_000_000 != 0
    age = abs(time.time() - changed / 1e9)
    if fine and age < _FINE_TICK:
        time.sleep(_FINE_TICK - age)
    # A write through a mapping sets the times only if it is the first since the page was saved.
    with contextlib.suppress(OSError):
        os.fdatasync(descriptor)
    words = stamp(descriptor)
    unchanged = os.fstat(descriptor).st_ctime_ns == changed
    return words if unchanged and (fine or age > _COARSE_TICK) else None


def file_digest(descriptor: int, cache: CachePath = None) -> str:
    """The file's SHA-256, which is worked out only if it has changed since the last time."""
    words = stamp(descriptor)
    for place, private in _places(cache):
        noted, _, digest = _text(_note(place, descriptor)).rpartition("\n")
        if noted == _checked(words, digest) and (not private or _is_ours(place)):
            return digest
    before = settled_stamp(descriptor)
    digest = hash_file(descriptor)
    if before == stamp(descriptor):
        remember(descriptor, digest, cache, before)
    return digest


def remember(descriptor: int, digest: str, cache: CachePath, words: str | None = None) -> None:
    """Note a digest in the cache or, where that is read-only, in a private place."""
    text = f"{_checked(words or stamp(descriptor), digest)}\n{digest}"
    for place, private in _places(cache):
        with contextlib.suppress(OSError):
            os.makedirs(place, 0o700 if private else 0o777, exist_ok=True)
            if private and not _is_ours(place):
                continue
            with replacing(_note(place, descriptor)) as draft, open(draft, "x") as file:
                file.write(text)
            notes = [note for note in os.scandir(place) if note.name.replace("-", "").isdecimal()]
            if len(notes) > _MOST_NOTES:
                for note in sorted(notes, key=lambda n: n.stat().st_mtime)[: _MOST_NOTES // 2]:
                    os.remove(note)
            return


def _checked(words: str, digest: str) -> str:
    return f"{words} {zlib.crc32(digest.encode())}"


def _note(place: str, descriptor: int) -> str:
    status = os.fstat(descriptor)
    return os.path.join(place, f"{status.st_dev}-{status.st_ino}")


def _places(cache: CachePath) -> Iterator[tuple[str, bool]]:
    """Where notes may lie, and whether others could have made that folder before us."""
    yield cache_directory("digests", root=cache), False
    for folder in os.environ.get("TMPDIR") or "/tmp", _MEMORY:
        yield os.path.join(folder, f"inference-engine-{os.geteuid()}"), True


def _is_ours(place: str) -> bool:
    status = os.lstat(place)
    return status.st_uid == os.geteuid() and status.st_mode & ~0o7000 == stat.S_IFDIR | 0o700


def _text(path: str) -> str:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            return (file.read() or b"").decode(errors="replace").strip()
    except OSError:
        return ""
