"""Reads the files of a model."""

import contextlib
import os
import stat

from inference_engine._util.text import did_you_mean
from inference_engine.errors import ModelError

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
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise ModelError("is not a regular file. Give the path of the model file.")
        check_fits(status.st_size, "the file")
        with open(path, "rb") as file:
            return file.read()
    except ModelError as error:
        raise ModelError(f"{path} {error}") from None
    except FileNotFoundError:
        directory, name = os.path.split(path)
        near = os.listdir(directory or ".") if os.access(directory or ".", os.R_OK) else []
        raise ModelError(f"{path} does not exist.{did_you_mean(name, near[:2000])}") from None
    except (OSError, ValueError) as error:
        raise ModelError(f"{path} cannot be read: {getattr(error, 'strerror', error)}.") from None
