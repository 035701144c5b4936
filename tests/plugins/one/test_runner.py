"""onert's library, settings, devices and handles."""

import ctypes
import gc
import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.testing import GraphBuilder
from inference_engine_one import locate, runner
from tests.plugins.opencv.reference import alone
from tests.support import DOUBLES, compile_library, python

X, Y = [[1, 2, 3, 4]], [[3, 4, 5, 6]]
WATCHED = ("NUM_THREADS", "FP16_ENABLE", "BACKENDS", "OP_BACKEND_Conv2D")


def c_environment():
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    return {name: value.decode() for name in WATCHED if (value := getenv(name.encode()))}


@pytest.fixture
def calls(monkeypatch):
    """Each call to the real library, with what it could read. Its CPU stands in for acl_cl."""
    made, load = [], runner.load_library

    def watch(api, name):
        real = getattr(api, name)

        def call(*arguments):
            made.append((name, arguments, c_environment()))
            return real(*(b"cpu" if given == b"acl_cl" else given for given in arguments))

        setattr(api, name, call)

    def load_watched(path):
        api = load(path)
        for step in ("create_session", "set_available_backends", "prepare", "close_session"):
            watch(api, f"nnfw_{step}")
        return api

    monkeypatch.setattr(runner, "load_library", load_watched)
    return made


def seen(calls, step):
    return [environment for name, _, environment in calls if name == f"nnfw_{step}"]


def test_settings_reach_only_their_own_session(add, calls, monkeypatch):
    monkeypatch.setenv("NUM_THREADS", "7")
    monkeypatch.setenv("OP_BACKEND_Conv2D", "ruy")
    before = dict(os.environ)
    for options in ({"threads": 3}, {}, {"threads": 1, "allow_fp16": True}):
        alone(add, "one", **options).close()
    wanted = [{"NUM_THREADS": "3"}, {}, {"NUM_THREADS": "1"}]
    assert seen(calls, "create_session") == seen(calls, "prepare") == wanted
    assert c_environment() == {"NUM_THREADS": "7", "OP_BACKEND_Conv2D": "ruy"}
    assert dict(os.environ) == before


@pytest.mark.parametrize("isolation", ["none", "process"])
def test_the_apps_variables_change_nothing(add, tmp_path, monkeypatch, isolation):
    stray = {"BACKENDS": "ruy", "EXECUTOR": "Mystery", "OP_BACKEND_ALLOPS": "ruy"}
    stray |= {"OP_BACKEND_MAP": "0=ruy", "USE_SCHEDULER": "1", "TRACING_MODE": "1"}
    stray |= {"GRAPH_DOT_DUMP": "1", "MINMAX_DUMP": "1", "INTERNAL_OUTPUT_ALLOC": "1"}
    for name, value in stray.items():
        monkeypatch.setenv(name, value)
    (home := tmp_path / "cwd").mkdir()
    monkeypatch.chdir(home)
    with alone(add, "one", isolation=isolation) as session:
        assert session.run(X)[0].tolist() == Y
    assert os.listdir(home) == []


def test_a_packages_configuration_breaks_no_later_session(add, tmp_path):
    (metadata := tmp_path / "package" / "metadata").mkdir(parents=True)
    shutil.copy(add, metadata.parent)
    manifest = {"models": ["add.tflite"], "model-types": ["tflite"], "configs": ["config.cfg"]}
    (metadata / "MANIFEST").write_text(json.dumps(manifest))
    (metadata / "config.cfg").write_text("BACKENDS=ruy\nEXECUTOR=Mystery\n")
    for path in (metadata.parent, add):
        with alone(path, "one") as session:
            assert session.run(X)[0].tolist() == Y


def test_threads_of_the_app_may_load_and_run_at_once(add, calls):
    def work(n):
        with alone(add, "one", threads=n) as own:
            return own.run([[n] * 4])[0][0, 0] + common.run([[n] * 4])[0][0, 0]

    common = alone(add, "one", threads=41)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(1, 41))) == [2 * n + 4 for n in range(1, 41)]
    assert sorted(int(e["NUM_THREADS"]) for e in seen(calls, "prepare")) == list(range(1, 42))
    assert c_environment() == {}


def test_a_worker_shares_a_large_models_weights(tmp_path):
    graph = GraphBuilder()
    inputs = [graph.input("x", [1, 4096]), graph.constant(np.ones((2048, 4096), "f")), -1]
    path = graph.save(tmp_path / "32MiB.tflite", [graph.op("FULLY_CONNECTED", inputs, [1, 2048])])
    with ie.load(path, "one", verify="no") as session:
        os.truncate(path, 0)
        assert session.run(np.ones((1, 4096)))[0].tolist() == [[4096] * 2048]
        status = Path(f"/proc/{session.worker_pids[0]}/status").read_text()
    assert int(re.search(r"RssAnon:\s*(\d+)", status)[1]) < 32 << 10


def test_a_gpu_request_never_lands_on_the_cpu(add):
    if os.path.exists(
        locate.find_library(None).replace("libonert", "nnfw/backend/libbackend_acl_cl")
    ):
        pytest.skip("this onert has acl_cl")
    with pytest.raises(ie.BackendUnavailableError, match="cannot start its acl_cl backend"):
        ie.load(add, "one", "gpu")


@pytest.mark.parametrize(("allowed", "settings"), [(False, {}), (True, {"FP16_ENABLE": "1"})])
def test_the_gpu_is_fp32_unless_fp16_is_allowed(add, calls, monkeypatch, allowed, settings):
    monkeypatch.setenv("FP16_ENABLE", "stray")
    with alone(add, "one", device="gpu", allow_fp16=allowed) as session:
        assert f"onert computes on acl_cl, in fp{16 if allowed else 32}." in session.route.reasons
    assert [given[1] for name, given, _ in calls if "backends" in name] == [b"acl_cl"]
    assert seen(calls, "create_session") == [settings]


def test_every_handle_is_freed_once(add, calls):
    closed, dropped = alone(add, "one"), alone(add, "one")
    closed.close()
    closed.close()
    assert len(seen(calls, "close_session")) == 1
    del closed, dropped
    gc.collect()
    assert len(seen(calls, "close_session")) == len(seen(calls, "create_session")) == 2


def test_a_fork_is_refused_where_it_would_hang(add):
    code = """if True:
        import os, sys, inference_engine as ie
        def run(isolation):
            with ie.load(sys.argv[1], "one", isolation=isolation, verify="no") as session:
                print(session.run([[1, 2, 3, 4]])[0], flush=True)
        run("none")
        if not os.fork():
            run("process")
            try:
                run("none")
            except ie.BackendUnavailableError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        print("onert" in sys.modules)
    """
    first, second, refusal, imported = python(code, add).stdout.splitlines()
    assert first == second == "[[3. 4. 5. 6.]]"
    assert "forked" in refusal
    assert imported == "False"


def test_the_ini_names_a_library(add, ini, tmp_path):
    (tmp_path / "board").symlink_to(os.path.dirname(locate.find_library(None)))
    config = ini("[ONE]\nlibrary = board/libonert.so")
    with ie.load(add, "one", config=config, verify="no") as session:
        assert session.run(X)[0].tolist() == Y


@pytest.mark.parametrize("format", ["tflite", "circle"])
def test_an_onert_that_loads_only_directories_serves(tmp_path, format):
    real = locate.find_library(None)
    flags = [f'-DREAL="{real}"', "-Wl,--no-as-needed", real, f"-Wl,-rpath,{os.path.dirname(real)}"]
    old = compile_library(tmp_path / "libnnfw-dev.so", DOUBLES / "old_onert.c", *flags, "-ldl")
    graph = GraphBuilder(format)
    path = graph.save(tmp_path / f"m.{format}", [graph.op("NEG", [graph.input("x", [-1])])])
    assert ctypes.CDLL(str(old)).nnfw_load_model_from_file(None, path.encode()) == 1
    with ie.load(path, "one", library=old) as session:
        assert session.run([1, 2])[0].tolist() == [-1, -2]


@pytest.mark.parametrize(("exists", "cause"), [(False, "is not there"), (True, "not a usable")])
def test_a_wrong_library_is_not_replaced_by_the_wheels(add, tmp_path, exists, cause):
    if exists:
        (tmp_path / "libonert.so").write_text("text")
    with pytest.raises(ie.BackendUnavailableError, match=cause):
        alone(add, "one", library=tmp_path / "libonert.so")


def test_without_the_wheel_the_systems_library_serves(add, tmp_path, monkeypatch):
    monkeypatch.setattr(locate, "_in_wheel", list)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    with pytest.raises(ie.BackendUnavailableError, match=r"libnnfw-dev.so.*pip install onert"):
        alone(add, "one")
    for name in ("libnnfw-dev.so", "libonert.so"):
        (tmp_path / name).touch()
        assert locate.find_library(None) == str(tmp_path / name)
    assert locate.find_library("libnnfw-dev.so") == str(tmp_path / "libnnfw-dev.so")


def test_reset_compiles_a_stateful_model_afresh(tmp_path, calls):
    graph = GraphBuilder()
    graph.graph.tensors[graph.tensor("state", [1])].isVariable = True
    path = graph.save(tmp_path / "m.tflite", [graph.op("NEG", [graph.input("x", [1])])])
    with alone(path, "one", threads=2) as session:
        session.reset()
        assert session.run([3])[0].tolist() == [-3]
        assert seen(calls, "prepare") == [{"NUM_THREADS": "2"}] * 2
        assert len(seen(calls, "close_session")) == 1
