"""The peak memory of `run MODEL DIR` on 10,000 files, against that on 1,000."""

from __future__ import annotations

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Row

_DIGITS = Path(__file__).resolve().parents[1] / "examples" / "digits"
# The command reports its own peak: the one that wait4 gives starts from this process's.
_COMMAND = """
import atexit, os
from inference_engine.cli.main import main
from inference_engine.session.profiler import memory_kib
atexit.register(lambda: print(memory_kib([os.getpid()], "VmHWM")))
main()
"""


def _peaks(count: int) -> list[float]:
    """In MiB: for a whole run, and for one that resumes with a tenth left to do."""
    peaks = []
    with tempfile.TemporaryDirectory() as folder:
        for number in range(count):
            shutil.copyfile(_DIGITS / "seven.png", f"{folder}/sample_{number:05}.png")
        output = Path(folder, "rows.jsonl")
        arguments = ["run", _DIGITS / "digits.yaml", folder, "--jobs", "2", "--output", output]
        for _ in range(2):
            command = [sys.executable, "-c", _COMMAND, *map(str, arguments)]
            peaks.append(int(subprocess.check_output(command, stderr=subprocess.DEVNULL)) / 1024)
            lines = output.read_text().splitlines(keepends=True)
            assert len(lines) == count
            output.write_text("".join(lines[: count * 9 // 10]))
    return peaks


def rows() -> Iterator[Row]:
    for what, many, few in zip(("run", "resumed run"), _peaks(10_000), _peaks(1_000), strict=True):
        yield Row(f"peak memory of a {what} on 10,000 files", "1,000 files", many, few, "MiB", 1.05)
