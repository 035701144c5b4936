"""What the tests of pools, folders and clusters share."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support import eventually

RUN = [sys.executable, "-m", "inference_engine", "run"]


def x(value):
    return np.full((1, 4), value, np.float32)


def write_samples(folder, numbers):
    """Each is named for the number that it holds."""
    folder.mkdir(exist_ok=True)
    for number in numbers:
        np.save(folder / f"{number:04}.npy", x(number))
    return folder


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def answers(rows):
    """Each row's file, with its first value or its kind of error."""
    return [(r["file"], r.get("error_type") or r["outputs"][0]["values"][0][0]) for r in rows]


def sums(numbers):
    """The `answers` of the `add` model for `write_samples`."""
    return [(f"{number:04}.npy", number + 2) for number in numbers]


def interrupted(arguments, how, when):
    """The exit status of a `run` that is sent the signal `how` as soon as `when()` holds."""
    with subprocess.Popen(
        [*RUN, *arguments],
        stderr=subprocess.PIPE,
        text=True,
        # A test run in the background ignores Ctrl-C, and its children would too.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as run:
        try:
            eventually(when, 60)
        finally:
            run.send_signal(how)
        assert "Traceback" not in run.stderr.read()
    return run.returncode


class Gate:
    """Controls the `gated` backend wherever its option `gate` is this `path`."""

    def __init__(self, path):
        path.mkdir()
        self.path = path

    def shut(self, at):
        (self.path / "new").write_text(str(at))
        (self.path / "new").rename(self.path / "shut")

    def wait_until_held(self):
        eventually((self.path / "held").exists, 60)

    def open(self):
        (self.path / "shut").unlink(missing_ok=True)

    def unplug(self):
        (self.path / "unplugged").touch()

    def plug_in(self):
        (self.path / "unplugged").unlink()


@pytest.fixture
def gate(tmp_path, install_plugin):
    install_plugin("gated", module="tests.doubles.gated_plugin")
    gate = Gate(tmp_path / "gate")
    yield gate
    gate.open()
