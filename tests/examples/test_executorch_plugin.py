"""A stranger's plugin, installed with pip, gets everything that ours do."""

import importlib.util
import shutil
import subprocess
import sys

import numpy as np
import pytest

import inference_engine as ie
from tests.support import ROOT, cli, missing, python, shared

EXAMPLE = ROOT / "examples" / "executorch_plugin"
MODEL = EXAMPLE / "square.pte"
X = np.float32([[0, 1, 2], [3, 4, 5]])


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    for module in ("executorch", "hatchling", "pip"):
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


def run_and_check(session):
    assert session.run(X, X)[0].tolist() == [[0, 2, 6], [12, 20, 30]]


@pytest.mark.slow
def test_it_passes_its_own_conformance_test(tmp_path):
    for name in ("test_conformance.py", MODEL.name):
        shutil.copy(EXAMPLE / name, tmp_path)
    command = [sys.executable, "-m", "pytest", "-q"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "skipped" not in done.stdout


def test_a_model_for_xnnpack_gives_pytorchs_answer_without_torch():
    code = """if True:
        import sys, numpy, inference_engine as ie
        data = numpy.load("data.npz")
        (y,) = ie.load("model.pte", isolation="none").run(data["x"])
        print(numpy.allclose(y, data["y"], atol=1e-6), "torch" in sys.modules)
    """
    assert python(code, cwd=shared("cases/executorch")).stdout.split() == ["True", "False"]


def test_it_gets_its_ini_section(ini):
    with pytest.raises(ie.ModelError, match=r'no method "encode".*one of: forward'):
        ie.load(MODEL, config=ini("[ExecuTorch]\nmethod = encode\n"))


def test_the_ini_can_send_it_through_mlapi(ini):
    with ie.load(MODEL, config=ini("[EXECUTORCH]\nAPI framework = MLAPI\n")) as session:
        run_and_check(session)
        route = session.route
        assert (route.plugin, route.runtime, route.provider) == ("mlapi", "executorch", "builtin")
        assert len(session.worker_pids) == 1


def test_it_can_be_a_fallback(ini):
    with ie.load(MODEL, "tflite", config=ini("[TFLITE]\nfallback = EXECUTORCH\n")) as session:
        run_and_check(session)
        assert 'ExecuTorch runs the method "forward".' in session.route.reasons


def test_the_command_runs_it(tmp_path):
    np.savez(tmp_path / "in.npz", input0=X, input1=X)
    done = cli("run", MODEL, tmp_path / "in.npz", "-o", tmp_path / "out.npz")
    assert done.returncode == 0, done.stderr
    assert np.load(tmp_path / "out.npz")["output1"].tolist() == (X * X).tolist()
