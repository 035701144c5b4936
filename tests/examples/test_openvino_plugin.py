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
from tests.support import ROOT, cli, missing, shared

EXAMPLE = ROOT / "examples" / "openvino_plugin"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    for module in ("openvino", "onnxruntime", "onnx", "hatchling", "pip"):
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


@pytest.mark.slow
def test_it_passes_its_own_conformance_test(tmp_path):
    shutil.copy(EXAMPLE / "test_conformance.py", tmp_path)
    command = [sys.executable, "-m", "pytest", "-q", "-W", "error"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "skipped" not in done.stdout


def test_it_gets_its_ini_section(case, ini):
    config = ini("[OpenVINO]\nperformance hint = Throughput\n")
    with ie.load(case.model, "openvino", config=config) as session:
        run_and_check(case, session)
        assert "OpenVINO compiled it for THROUGHPUT on the CPU." in session.route.reasons
        assert (session.route.framework, session.worker_pids) == ("internal", ())
    with pytest.raises(ie.ConfigError, match=r"ini:2: .*Did you mean latency"):
        ie.load(case.model, "openvino", config=ini("[OPENVINO]\nperformance hint = latncy\n"))


def test_the_ini_can_send_it_through_mlapi(case, ini):
    config = ini("[OPENVINO]\nAPI framework = MLAPI\nverify = no\n")
    with ie.load(case.model, "openvino", config=config) as session:
        run_and_check(case, session)
        route = session.route
        assert (route.plugin, route.runtime, route.provider) == ("mlapi", "openvino", "builtin")
        assert len(session.worker_pids) == 1


def test_it_can_be_the_npu_and_have_a_fallback(case, ini):
    text = "[NPU backend]\ntype = OPENVINO\n"
    with pytest.raises(ie.BackendUnavailableError, match="OpenVINO finds no NPU"):
        ie.load(case.model, device="npu", config=ini(text))
    with ie.load(
        case.model, device="npu", config=ini(f"{text}fallback = ONNXRUNTIME\n")
    ) as session:
        run_and_check(case, session)
        assert (session.route.runtime, session.route.device) == ("onnxruntime", "cpu")


def test_it_can_be_a_fallback_and_gets_external_data_inline(tmp_path, ini):
    from tests.onnx_files.test_running import X, dense

    path, right = dense(tmp_path, 300)
    config = ini("[TFLITE]\nfallback = OPENVINO\n[OPENVINO]\nverify = no\n")
    with ie.load(path, "tflite", config=config) as session:
        assert session.route.runtime == "openvino"
        np.testing.assert_allclose(session.run(X)[0], right)


def test_published_models_of_both_formats_give_their_known_results():
    known = np.load(shared("inputs/mnist_test_data_0.npz"))
    with ie.load(shared("models/mnist.onnx"), "openvino", verify="no") as session:
        (scores,) = session.run(known["inputs"][None])
    np.testing.assert_allclose(scores.ravel(), known["outputs"].ravel(), rtol=1e-4, atol=1e-3)
    with ie.load(shared("models/resnet8_float.tflite"), "openvino", verify="no") as session:
        (scores,) = session.run(session.preprocess(shared("inputs/cat.bmp"), std=1))
    assert scores[0, 3] == pytest.approx(0.945, abs=0.005)


@pytest.mark.slow
def test_compare_gives_it_a_row(case):
    done = cli("compare", case.model, "--json")
    assert done.returncode == 0, done.stderr
    rows = {(row["backend"], row["device"]): row for row in json.loads(done.stdout)["routes"]}
    assert rows["openvino", "cpu"]["status"] == "agrees"
    assert rows["openvino", "cpu"]["latency_ms"] > 0
