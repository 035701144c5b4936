"""Anonymous files, which the kernel frees when the last process that has them ends."""

import os


def memory_file(name: str) -> int:
    """A new one's descriptor, for the caller to close. `name` shows only in /proc."""
    return os.memfd_create(name)
