"""Notices that files have changed, and that whoever changes them has finished."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import stat
import time
from collections.abc import Iterable, Sequence

from inference_engine.errors import InferenceEngineError
from inference_engine.models.files import peek_file
from inference_engine.models.forms import read_form
from inference_engine.models.source import models_of
from inference_engine.plugin import Format

#: How long files must stay as they are before they are read.
SETTLING = 0.4
#: These refuse a lease whether or not the file has a writer.
_NETWORK_FILE_SYSTEMS = ("nfs", "nfs4", "cifs", "smb3")


class Watch:
    """It polls, which works on every file system and through links that are swapped."""

    def __init__(self, paths: Iterable[str] = ()) -> None:
        self._taken = self._seen = stamp(paths)
        self._since = time.monotonic()

    def changed(self, paths: Iterable[str]) -> bool:
        """True once for each change, when it has settled and no writer has a file open."""
        now, files = time.monotonic(), stamp(paths)
        if files != self._seen:
            self._seen, self._since = files, now
        if files == self._taken or now - self._since < SETTLING or any(map(has_writer, files)):
            return False
        self._taken = files
        return True

    def unchanged(self, paths: Iterable[str]) -> bool:
        """Whether they are as they were when it was made, or when `changed` was last true."""
        return stamp(paths) == self._taken


def stamp(paths: Iterable[str]) -> dict[str, tuple[int, ...]]:
    """What changes with each of these files, and with each file in those that are folders."""
    files: dict[str, tuple[int, ...]] = {}
    for path in paths:
        try:
            status = os.stat(path)
        except OSError:
            continue
        if stat.S_ISDIR(status.st_mode):
            files |= stamp(f"{top}/{name}" for top, _, names in os.walk(path) for name in names)
        elif stat.S_ISREG(status.st_mode):
            files[path] = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return files


def files_of_build(paths: Sequence[str], formats: Sequence[Format]) -> set[str]:
    """What `compiled` names, and the files that lie beside that, such as its weights."""
    files = set(map(os.path.abspath, paths))
    with contextlib.suppress(InferenceEngineError):  # The load will say so.
        for model in models_of(read_form(paths, formats, peek_file)) if paths else ():
            files |= {path for path, _ in model.origins}
    return files


def has_writer(path: str) -> bool:
    """Linux refuses a read lease on such a file. Only its owner may ask, or who has CAP_LEASE."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
            # A writer that came just now would otherwise end this process, with SIGIO.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            try:
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            except BlockingIOError:
                return not _is_on_network(os.fstat(file.fileno()).st_dev)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError:
        pass
    return False


def _is_on_network(device: int) -> bool:
    number = f"{os.major(device)}:{os.minor(device)}"
    with open("/proc/self/mountinfo", errors="replace") as mounts:
        own = (line for line in mounts if line.split()[2] == number)
        return any(line.partition(" - ")[2].split()[0] in _NETWORK_FILE_SYSTEMS for line in own)
