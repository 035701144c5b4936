"""Places on this machine: its shared libraries, temporary files and locks."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterable, Iterator

from inference_engine.errors import BackendUnavailableError, InferenceEngineError

_PREFIXES = ("/usr/local/lib", "/usr/lib64", "/usr/lib", "/lib64", "/lib")
_SCRATCH = "inference-engine-scratch-"


def find_library(name: str, also_in: Iterable[str] = ()) -> str | None:
    """The path of a shared library, without loading it. A name with a slash is only checked.

    `libx.so` also finds `libx.so.1`, which is all that an image has without development packages.
    This is not ctypes.util.find_library, which starts ldconfig and a compiler to answer.
    """
    if os.sep in name:
        return name if os.path.isfile(name) else None
    triplet = getattr(sys.implementation, "_multiarch", "")
    places = [*filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")), *also_in]
    places += [os.path.join(prefix, folder) for prefix in _PREFIXES for folder in (triplet, "")]
    numbered = re.compile(re.escape(name) + r"(?:\.\d+)*")
    for place in places:
        with contextlib.suppress(OSError):
            for entry in sorted(filter(numbered.fullmatch, os.listdir(place))):
                if os.path.isfile(path := os.path.join(place, entry)):
                    return path
    with contextlib.suppress(OSError), open("/etc/ld.so.cache", "rb") as file:
        for path in os.fsdecode(file.read()).split("\0"):
            if path.startswith("/") and numbered.fullmatch(os.path.basename(path)):
                return path
    return None


@contextlib.contextmanager
def replacing(path: str) -> Iterator[str]:
    """A new name beside `path`. What is written there replaces `path` whole, or not at all."""
    directory, name = os.path.split(path)
    draft = os.path.join(directory, f".{os.urandom(6).hex()}-{name[-100:]}")
    try:
        yield draft
        os.replace(draft, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.remove(draft)
        raise


def save(path: str, content: bytes) -> None:
    """Write a file whole or not at all, and any folders above it."""
    try:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with replacing(path) as draft, open(draft, "xb") as file:
            file.write(content)
    except OSError as error:
        raise InferenceEngineError(f"{path} cannot be written: {error.strerror}.") from None


def lock(descriptor: int, *, wait: bool = True) -> bool:
    """Lock an open file or directory until it is closed, and say whether that worked.

    Without `wait`, a lock that another holds is BlockingIOError. Some file systems have no locks.
    """
    import fcntl

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True


@contextlib.contextmanager
def locked_directory(path: str, *, wait: bool = True) -> Iterator[int]:
    """Hold a directory's lock, as `lock` takes it. It gives the directory's descriptor."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        lock(descriptor, wait=wait)
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def writing_scratch() -> Iterator[None]:
    """A temporary file that cannot be written is this machine's fault, and never the model's."""
    try:
        yield
    except OSError as error:
        raise BackendUnavailableError(
            f"This runtime loads models only from files, and a temporary one cannot be written: "
            f"{error}.",
            advice="Set TMPDIR to a writable directory with room for the model.",
            transient=True,
        ) from error


def _scratch_root() -> str:
    import tempfile

    with contextlib.suppress(FileNotFoundError):
        return tempfile.gettempdir()
    named = map(os.environ.get, ("XDG_RUNTIME_DIR", "INFERENCE_ENGINE_CACHE"))
    places = ["/dev/shm", *filter(None, named)]
    for place in places:
        if os.path.isdir(place) and os.access(place, os.W_OK | os.X_OK):
            return place
    raise OSError(f"no temporary directory is writable (tried /tmp, {', '.join(places)})")


@contextlib.contextmanager
def scratch_directory() -> Iterator[str]:
    """A private temporary directory. If its process is killed, the next sweep removes it."""
    import shutil
    import tempfile

    sweep_scratch()
    while True:  # Until it is locked, a sweep by another process may take it.
        with writing_scratch():
            path = tempfile.mkdtemp(prefix=_SCRATCH, dir=_scratch_root())
        with writing_scratch(), contextlib.suppress(FileNotFoundError):
            held = os.open(path, os.O_RDONLY)
            lock(held)  # Without locks, no sweep removes anything either.
            if os.path.isdir(path):
                break
            os.close(held)
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)
        os.close(held)


def sweep_scratch() -> None:
    """Remove the temporary directories whose lock nobody holds any more."""
    with contextlib.suppress(OSError, MemoryError):  # Even an import needs a free descriptor.
        import glob
        import shutil

        for path in glob.glob(os.path.join(glob.escape(_scratch_root()), _SCRATCH + "*")):
            with contextlib.suppress(OSError):
                held = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
                try:
                    if lock(held, wait=False) and os.fstat(held).st_uid == os.geteuid():
                        shutil.rmtree(path, ignore_errors=True)
                finally:
                    os.close(held)
