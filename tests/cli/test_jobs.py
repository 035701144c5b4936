"""How many sessions a command opens unasked, and what it imports."""

import json
import os

import numpy as np
import pytest

from inference_engine.session.loader import Loader
from inference_engine.testing import GraphBuilder
from tests.cli import test_predict
from tests.cli.test_predict import RAW, film
from tests.support import cli, python, shared

predict = test_predict.predict


@pytest.fixture
def loads(monkeypatch):
    """The requests of all sessions that are opened, on two cores."""
    requests, load = [], Loader.load
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1})
    monkeypatch.setattr(Loader, "load", lambda *given: requests.append(given[1]) or load(*given))
    return requests


@pytest.mark.parametrize(
    ("flags", "sessions"),
    [([], 2), (["-s", "threads=2"], 1), (["-s", "isolation=process"], 1), (["-j", 3], 3)],
)
def test_a_video_gets_a_second_session_only_for_an_idle_core(
    predict, tmp_path, loads, flags, sessions
):
    command = "colors.tflite", film(tmp_path / "in.avi", 20), *RAW, "--json"
    status, rows, _ = predict(*command, *flags)
    assert (status, len(loads)) == (0, sessions)
    assert rows == predict(*command, "-j", 1)[1]


@pytest.mark.parametrize("flags", [[], ["-j", 2]])
def test_a_stateful_model_sees_every_frame_in_order(predict, tmp_path, loads, flags):
    graph = GraphBuilder()
    graph.input("picture", [1, 8, 8, 3])
    one, state = graph.constant(np.ones((1, 1), "f")), graph.tensor("state", [1, 1])
    graph.graph.tensors[state].isVariable = True
    bias = graph.constant(np.zeros(1, "f"))
    graph.save("counter.tflite", [graph.op("RNN", [one, one, one, bias, state])])
    command = "counter.tflite", film(tmp_path / "in.avi", 12), *RAW, "--kind", "raw", "--json"
    rows = predict(*command, *flags)[1].splitlines()
    assert [np.ravel(json.loads(row)["outputs"][0])[0] for row in rows] == list(range(1, 13))


def test_one_picture_imports_nothing_for_folders_videos_or_tables():
    code = """import atexit, sys
atexit.register(lambda: print(*sys.modules))
from inference_engine.cli.main import main
main()"""
    model, picture = (
        shared("models/mobilenet_v1_0.25_128_quant.tflite"),
        shared("inputs/parrot.jpg"),
    )
    row, modules = python(code, "predict", model, picture, "--json").stdout.splitlines()
    assert json.loads(row)["class_ids"][0] == 89
    unused = {"av", "cv2", "rich", "yaml", "inference_engine.batch.folders"}
    assert not unused & set(modules.split())


def test_samples_that_a_flag_names_are_not_overwritten(tmp_path):
    np.savez(samples := tmp_path / "samples.npz", x=np.ones(1, "f"))
    before, model = samples.read_bytes(), shared("models/nnpkg_add")
    done = cli("run", model, "-s", f"samples={samples}", "-o", samples)
    assert (done.returncode, samples.read_bytes()) == (2, before)
