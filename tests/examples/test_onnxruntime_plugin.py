"""A stranger's plugin, installed with pip, gets everything that ours do."""

import importlib.util
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.testing import cases
from tests.support import ROOT, cli, missing, require, shared

EXAMPLE = ROOT / "examples" / "onnxruntime_plugin"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    for module in ("onnxruntime", "onnx", "hatchling", "pip"):
        if importlib.util.find_spec(module) is None:
            missing(f"{module} is not installed")
    site = tmp_path_factory.mktemp("site")
    flags = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, EXAMPLE], check=True)
    return site


@pytest.fixture(autouse=True)
def _installed(site, monkeypatch):
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=":")


@pytest.fixture
def case(tmp_path):
    return cases.plain(tmp_path / "plain.onnx")


def run_and_check(case, session):
    case.check(case.sample(0), session.run(*case.sample(0)))


def test_it_passes_its_own_conformance_test(tmp_path):
    shutil.copy(EXAMPLE / "test_conformance.py", tmp_path)
    command = [sys.executable, "-m", "pytest", "-q", "-W", "error"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "skipped" not in done.stdout


def test_it_gets_its_ini_section(case, ini):
    config = ini("[OnnxRuntime]\noptimization = Basic\n")
    with ie.load(case.model, "onnxruntime", config=config) as session:
        run_and_check(case, session)
        assert "ONNX Runtime optimises at ORT_ENABLE_BASIC." in session.route.reasons
        assert (session.route.framework, session.worker_pids) == ("internal", ())
    with pytest.raises(ie.ConfigError, match=r"ini:2: .*Did you mean basic"):
        ie.load(case.model, "onnxruntime", config=ini("[ONNXRUNTIME]\noptimization = basik\n"))


def test_the_ini_can_send_it_through_mlapi(case, ini):
    config = ini("[ONNXRUNTIME]\nAPI framework = MLAPI\n")
    with ie.load(case.model, "onnxruntime", config=config) as session:
        run_and_check(case, session)
        route = session.route
        assert (route.plugin, route.runtime, route.provider) == ("mlapi", "onnxruntime", "builtin")
        assert len(session.worker_pids) == 1


def test_it_can_be_a_fallback_and_can_have_one(case, add, ini):
    config = ini("[TFLITE]\nfallback = ONNXRUNTIME\n[ONNXRUNTIME]\nfallback = TFLITE\n")
    with ie.load(case.model, "tflite", config=config) as session:
        run_and_check(case, session)
        assert session.route.runtime == "onnxruntime"
    with ie.load(add, "onnxruntime", config=config) as session:
        assert session.run([[1, 2, 3, 4]])[0].tolist() == [[3, 4, 5, 6]]
        assert session.route.runtime == "tflite"


def test_mnist_matches_its_published_outputs():
    known = np.load(shared("inputs/mnist_test_data_0.npz"))
    with ie.load(shared("models/mnist.onnx"), "onnxruntime") as session:
        (scores,) = session.run(known["inputs"][None])
    np.testing.assert_allclose(scores.ravel(), known["outputs"].ravel(), rtol=1e-4, atol=1e-3)


def test_compare_gives_it_a_row(case):
    require("opencv")
    done = cli("compare", case.model, "--json")
    assert done.returncode == 0, done.stderr
    rows = {(row["backend"], row["device"]): row for row in json.loads(done.stdout)["routes"]}
    assert rows["onnxruntime", "cpu"]["status"] == "agrees"
    assert rows["onnxruntime", "cpu"]["latency_ms"] > 0
