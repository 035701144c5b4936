import contextlib
import json
import os
import pty
import signal
import subprocess

import pytest

from inference_engine.cli.common import default_jobs
from inference_engine.routing.request import Request
from inference_engine.session.loader import Loader
from tests import batches
from tests.batches import RUN, answers, interrupted, read_rows, sums, write_samples
from tests.support import cli

gate = batches.gate


@pytest.fixture
def folder(tmp_path):
    return write_samples(tmp_path / "set", range(40))


def test_rows_go_to_stdout_and_a_bad_one_gives_status_1(add, folder):
    (folder / "broken.npy").write_text("?")
    result = cli("run", add, folder, "--jobs", 2)
    rows = list(map(json.loads, result.stdout.splitlines()))
    assert answers(rows) == [*sums(range(40)), ("broken.npy", "InputError")]
    assert (result.returncode, result.stderr.splitlines()[-1]) == (1, "41 of 41 samples, 1 failed")


def test_a_terminal_shows_a_bar_while_rows_go_to_a_pipe(add, folder):
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm"}
    command = [*RUN, add, folder, "--top", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env=environment) as run:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError), open(ours, "rb", 0) as terminal:
            while data := terminal.read(4096):
                shown += data
        best = [json.loads(line)["top"] for line in run.stdout]
    assert best == [[{"index": 0, "label": None, "score": n + 2}] for n in range(40)]
    assert "━━━".encode() in shown
    assert run.returncode == 0


@pytest.mark.parametrize(("how", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_an_interrupted_run_resumes(add, folder, tmp_path, gate, how, status):
    gate.shut(25)
    output = tmp_path / "rows.jsonl"
    arguments = [add, folder, "-j", "2", "-o", output, "-b", "gated", "-s", f"gate={gate.path}"]

    def held_up():
        return output.exists() and output.read_text().count("\n") == 25

    assert interrupted([*arguments, "-s", "isolation=process"], how, held_up) == status
    gate.open()
    result = cli("run", *arguments)
    assert (result.returncode, result.stdout) == (0, "")
    assert "40 of 40 samples (25 from before), 0 failed" in result.stderr
    assert answers(read_rows(output)) == sums(range(40))


def test_a_reader_that_leaves_ends_the_run_quietly(add, folder):
    reading, writing = os.pipe()
    os.close(reading)
    result = subprocess.run([*RUN, add, folder], stdout=writing, stderr=subprocess.PIPE, text=True)
    os.close(writing)
    assert (result.returncode, "Error" in result.stderr) == (1, False)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["set", "set"], "Give one folder"),
        (["set/0001.npy", "--jobs", "2"], "Give one folder"),
        (["set", "--scheduler", "", "--config", "board.ini"], "its own INI"),
    ],
)
def test_a_wrong_call_gives_status_2(add, folder, arguments, complaint):
    result = cli("run", add, *arguments, cwd=folder.parent)
    assert (result.returncode, complaint in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("backend", "options", "cores", "jobs"),
    [
        ("tflite", {}, 2, 2),
        ("tflite", {}, 1, 1),
        ("tflite", {"threads": 2}, 2, 1),
        ("tflite", {"isolation": "process"}, 2, 1),
        ("gated", {}, 2, 1),  # It does not say that it uses one core.
    ],
)
def test_a_second_job_is_the_default_only_for_an_idle_core(
    add, gate, monkeypatch, backend, options, cores, jobs
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(cores)))
    loader = Loader(None)
    assert default_jobs(loader, Request(backend, None, options, loader.read(add))) == jobs
