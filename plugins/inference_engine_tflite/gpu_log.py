"""Reads what LiteRT's GPU path prints. Its exceptions hold source line numbers and little else.

The adapter that it chose, the operators that it refused and WebGPU's errors are only on stderr.
"""

from __future__ import annotations

import contextlib
import logging
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from inference_engine.runner import captured_stderr

_CHATTER = re.compile(
    r"(INFO|WARNING): \[\w+\.(cc|h):\d+\]|I\d{4} [\d:.]+ +\d+ \w+\.cc:|└ Could not load shared"
    r"|WARNING: Logging before InitGoogle|Warning: maxDynamic|INFO: Created TensorFlow Lite|$"
)
_log = logging.getLogger("inference_engine.tflite")


class Adapter(NamedTuple):
    name: str
    software: bool


class GpuLog:
    """What was printed during one `capture`, once that has ended."""

    text = ""

    @property
    def adapter(self) -> Adapter | None:
        found = re.search(r"Selected adapter: (.*?), arch=.*adapterType=(.*)", self.text)
        return found and Adapter(found[1], found[2].startswith("CPU"))

    @property
    def found_no_gpu(self) -> bool:
        return "Failed to initialize WebGPU environment" in self.text

    @property
    def refused(self) -> list[str]:
        """A line for each kind of operator that would have been left to the CPU."""
        found = re.search(
            r"not supported by GPU delegate:\n(.*?)\n[^\n]*will run on the CPU", self.text, re.S
        )
        return [line.strip().rstrip(".") for line in found[1].splitlines()] if found else []

    @property
    def webgpu_error(self) -> str | None:
        """After one of these a run still succeeds, with outputs that were never computed."""
        found = re.search(r"^E\d{4} .* environment\.cc:\d+\] (.*)", self.text, re.M)
        return found and found[1].rstrip(".")

    @property
    def first_error(self) -> str | None:
        found = re.search(r"^ERROR: (?:\[\S+\] *)?(\w.*)", self.text, re.M)
        return found and found[1].rstrip(".")


@contextlib.contextmanager
def capture() -> Iterator[GpuLog]:
    """Hold back the process's stderr, then pass on all of it but LiteRT's progress lines."""
    log, printed = GpuLog(), None
    try:
        with captured_stderr() as printed:
            yield log
    finally:
        if printed and printed.text:
            log.text = printed.text
            lines = log.text.splitlines(keepends=True)
            with contextlib.suppress(OSError):
                os.write(2, "".join(line for line in lines if not _CHATTER.match(line)).encode())
            _log.debug("%s", log.text.rstrip())
