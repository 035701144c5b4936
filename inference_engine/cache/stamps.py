"""Tells whether a file has changed, and remembers what was found out about it until it has."""

from __future__ import annotations

import contextlib
import ctypes
import os
import stat
import sys
import time
import zlib
from collections.abc import Callable, Iterator

from inference_engine._util.contents import chunks
from inference_engine._util.files import replacing
from inference_engine.cache import Cache

#: With these, a read-only superblock means that nobody writes. With NFS or FUSE it does not.
_LOCAL = "btrfs cramfs erofs ext2 ext3 ext4 f2fs iso9660 romfs squashfs ubifs vfat xfs"
#: All that a container with a read-only root may be able to write.
_MEMORY = "/dev/shm"
NOTES = "digests"
_SAMPLES = 16
_MOST_NOTES = 1000
#: A write within one tick of the last leaves a file's times as they are. FAT's tick is 2 s.
_FINE_TICK, _COARSE_TICK = 0.02, 2.0
#: Small enough for a piece that was just read to be in the CPU's cache.
_PIECE = 256 << 10
# From <linux/stat.h> and <linux/fcntl.h>.
_STATX_MNT_ID, _STATX_MNT_ID_UNIQUE, _AT_EMPTY_PATH = 0x1000, 0x4000, 0x1000
_STATX_WORDS, _MNT_ID_WORD = 32, 18
_CPU_FACTS = ("flags", "model name", "Features", "CPU implementer", "CPU part")


def cpu_kind() -> str:
    """A word that differs between CPUs for which a runtime may choose other kernels."""
    facts = {line for line in _text("/proc/cpuinfo").splitlines() if line.startswith(_CPU_FACTS)}
    # Under an emulator the process sees other features than the kernel lists.
    seen = getattr(sys.modules.get("numpy._core._multiarray_umath"), "__cpu_features__", "")
    return f"{zlib.crc32(repr([os.uname().machine, sorted(facts), seen]).encode()):08x}"


def is_immutable(descriptor: int) -> bool:
    """Whether the file system itself is read-only. A read-only bind mount is written elsewhere."""
    with contextlib.suppress(OSError):
        if os.fstatvfs(descriptor).f_flag & os.ST_RDONLY:
            for line in _text("/proc/self/mountinfo").splitlines():
                _, _, device, *_, kind, _, options = line.split(" ")
                if device == _device(descriptor):
                    return kind in _LOCAL.split() and "ro" in options.split(",")
    return False


def stamp(descriptor: int) -> str:
    """Words that change when the file is written. No program can set a ctime back.

    The samples catch most writes that leave the times alone, as through a mapping on tmpfs.
    """
    status = os.fstat(descriptor)
    sample = 0
    for step in range(_SAMPLES + 1):
        offset = max(status.st_size - 512, 0) * step // _SAMPLES
        sample = zlib.crc32(os.pread(descriptor, 512, offset), sample)
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {sample}"


def checksum(cache: Cache, descriptor: int) -> str:
    """A fast hash of a file's content. It shows damage and change, but not forgery."""
    return remembered(cache, "checksum", [descriptor], lambda: fresh_checksum(descriptor))


def fresh_checksum(descriptor: int) -> str:
    # The last bytes are kept apart, since all files that end in their own CRC have the same one.
    end, crc = max(os.fstat(descriptor).st_size - 8, 0), 0
    for piece in chunks(descriptor, end, _PIECE):
        crc = zlib.crc32(piece, crc)
    return f"{crc:08x}{os.pread(descriptor, 8, end).hex()}"


def same_content(cache: Cache, one: int, other: int) -> bool:
    """Comparing is faster than hashing both, and cannot be fooled."""

    def work_out() -> str:
        pairs = zip(chunks(one, step=_PIECE), chunks(other, step=_PIECE), strict=False)
        same_size = os.fstat(one).st_size == os.fstat(other).st_size
        return str(same_size and all(first == second for first, second in pairs))

    return remembered(cache, "same", [one, other], work_out) == "True"


def remembered(cache: Cache, what: str, files: list[int], work_out: Callable[[], str]) -> str:
    """A fact about the content of open files. It is worked out once for each boot and mount.

    Times alone do not vouch for content: two builds of an image can agree in every time and inode,
    and a medium can be damaged while it is not mounted.
    """
    mounts = " ".join(map(_mount, files))
    inodes = "".join(f"-{os.fstat(each).st_ino}" for each in files)
    name = f"{what}-{os.geteuid()}-{zlib.crc32(mounts.encode()):08x}{inodes}"
    boot = _text("/proc/sys/kernel/random/boot_id") or os.urandom(8).hex()

    def heading(fact: str, stamps: list[str]) -> str:
        return f"{boot} {mounts} {stamps} {zlib.crc32(fact.encode())}"

    stamps = list(map(stamp, files))
    for folder, temporary in _note_folders(cache):
        noted, _, fact = _text(os.path.join(folder, name)).rpartition("\n")
        if noted == heading(fact, stamps) and (not temporary or _is_ours(folder)):
            return fact
    settled = all(list(map(_settle, files)))
    stamps = list(map(stamp, files))
    fact = work_out()
    if settled and stamps == list(map(stamp, files)):
        _write_note(cache, name, f"{heading(fact, stamps)}\n{fact}")
    return fact


def _settle(descriptor: int) -> bool:
    """Make sure that the next write changes the file's stamp. False if it is too new for that."""
    changed = os.fstat(descriptor).st_ctime_ns
    fine = changed % 10_000_000 != 0
    age = abs(time.time() - changed / 1e9)
    if fine and age < _FINE_TICK:
        time.sleep(_FINE_TICK - age)
    # A write through a mapping sets the times only if it is the first since the page was saved.
    with contextlib.suppress(OSError):
        os.fdatasync(descriptor)
    return os.fstat(descriptor).st_ctime_ns == changed and (fine or age > _COARSE_TICK)


def _device(descriptor: int) -> str:
    device = os.fstat(descriptor).st_dev
    return f"{os.major(device)}:{os.minor(device)}"


def _mount(descriptor: int) -> str:
    """Words that differ each time that the file's medium is mounted.

    Linux numbers mounts uniquely from 6.8 on. Before that it reuses the numbers, but makes a new
    folder in /sys/fs for each mount, and counts the media that a drive has held.
    """
    result = (ctypes.c_uint64 * _STATX_WORDS)()
    if statx := getattr(ctypes.CDLL(None), "statx", None):
        statx(descriptor, b"", _AT_EMPTY_PATH, _STATX_MNT_ID | _STATX_MNT_ID_UNIQUE, result)
    block = f"/sys/dev/block/{_device(descriptor)}"
    words = [_device(descriptor), str(result[_MNT_ID_WORD]), _text(f"{block}/diskseq")]
    with contextlib.suppress(OSError):
        drive = os.path.basename(os.readlink(block))
        folders = (f"/sys/fs/{kind}/{drive}" for kind in ("ext4", "f2fs", "xfs", "erofs"))
        words += [str(os.stat(folder).st_ino) for folder in folders if os.path.isdir(folder)]
    return "/".join(words)


def _write_note(cache: Cache, name: str, text: str) -> None:
    for folder, temporary in _note_folders(cache):
        with contextlib.suppress(OSError):
            os.makedirs(folder, 0o700 if temporary else 0o777, exist_ok=True)
            if temporary and not _is_ours(folder):
                continue
            with replacing(os.path.join(folder, name)) as draft:
                descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
                with open(descriptor, "w") as file:
                    file.write(text)
            if len(notes := notes_in(folder)) > _MOST_NOTES:
                for note in sorted(notes, key=os.path.getmtime)[: _MOST_NOTES // 2]:
                    os.remove(note)
            return


def notes_in(folder: str) -> list[str]:
    """Only ours, since the cache may be a directory that holds the user's own files too."""
    ours = ("checksum-", "same-", "sha256-")
    names = os.listdir(folder) if os.path.isdir(folder) else []
    return [os.path.join(folder, name) for name in names if name.startswith(ours)]


def _note_folders(cache: Cache) -> Iterator[tuple[str, bool]]:
    """Where notes may lie, and whether that is a temporary folder, which anyone could have made."""
    yield cache.path(NOTES), False
    for folder in os.environ.get("TMPDIR") or "/tmp", _MEMORY:
        yield os.path.join(folder, f"inference-engine-{os.geteuid()}"), True


def _is_ours(folder: str) -> bool:
    status = os.lstat(folder)
    return status.st_uid == os.geteuid() and status.st_mode & ~0o7000 == stat.S_IFDIR | 0o700


def _text(path: str) -> str:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            return (file.read() or b"").decode(errors="replace").strip()
    except OSError:
        return ""
