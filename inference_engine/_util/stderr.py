"""Overhears a runtime that gives its reasons only on stderr."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

from inference_engine._util.memory_file import memory_file

_lock = threading.RLock()


class Captured:
    """`text` is what was printed, once the block has ended."""

    text: str = ""


@contextlib.contextmanager
def captured_stderr() -> Iterator[Captured]:
    """Hold back all that this process writes to stderr, also from native code and other threads."""
    captured = Captured()
    with _lock, open(memory_file("stderr"), "rb") as file:
        saved = os.dup(2)
        try:
            os.dup2(file.fileno(), 2)
            yield captured
        finally:
            os.dup2(saved, 2)
            os.close(saved)
            file.seek(0)
            captured.text = file.read().decode(errors="replace")
