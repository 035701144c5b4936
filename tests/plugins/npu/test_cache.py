"""The driver's graph cache, against a double that believes any file that it finds there."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import inference_engine as ie
from tests.doubles.delegate import build_delegate, chain_model

X = np.array([[1, 2, 3, 4]], np.float32)
SUM, PRODUCT = [[4, 5, 6, 7]], [[3, 6, 9, 12]]
COMPILE = "compile on npu"


@pytest.fixture
def model(tmp_path):
    return chain_model(tmp_path / "m.tflite", "ADD")


@pytest.fixture
def answer(board, model):
    def load_and_run(delegate, isolation="none"):
        with ie.load(model, "vivante", config=board(delegate), isolation=isolation) as session:
            return session.run(X)[0].tolist()

    return load_and_run


def graphs(delegate):
    return delegate.calls("compile", "cached")


@pytest.mark.parametrize("isolation", ["none", "process"])
def test_a_second_load_does_not_compile(answer, tmp_path, isolation):
    delegate = build_delegate(tmp_path)
    assert [answer(delegate, isolation), answer(delegate, isolation)] == [SUM, SUM]
    assert graphs(delegate) == [COMPILE, "cached"]
    assert not delegate.calls("option")  # Above all, no cache_file_path.


def test_a_changed_model_never_meets_the_old_graph(answer, model, tmp_path):
    delegate = build_delegate(tmp_path)
    assert answer(delegate) == SUM
    before = os.stat(model)
    chain_model(model, "MUL")
    os.utime(model, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert answer(delegate) == PRODUCT


def test_the_cache_option_says_where_graphs_are_kept(board, model, tmp_path, cache):
    config = board(build_delegate(tmp_path), f"cache = {tmp_path / 'kept'}")
    ie.load(model, "vivante", config=config, isolation="none").close()
    assert list(tmp_path.glob("kept/compiled/*/*/*.nb")) and not (cache / "compiled").exists()


def test_an_updated_delegate_compiles_again(answer, tmp_path):
    delegate = build_delegate(tmp_path)
    answer(delegate)
    os.utime(delegate.path, (1, 1))
    answer(delegate)
    assert graphs(delegate) == [COMPILE, COMPILE]


@pytest.mark.parametrize("pattern", ["*.nb", "*.json"])
@pytest.mark.parametrize("damage", [b"", b"\xff" * 16])
def test_a_damaged_cache_costs_only_time(answer, cache, tmp_path, pattern, damage):
    delegate = build_delegate(tmp_path)
    answer(delegate)
    (file,) = cache.glob(f"compiled/*/*/{pattern}")
    file.write_bytes(damage)
    assert [answer(delegate), answer(delegate)] == [SUM, SUM]
    assert graphs(delegate) == [COMPILE, COMPILE, "cached"]


def test_a_compilation_that_was_killed_leaves_nothing_that_is_used(
    answer, board, model, cache, tmp_path
):
    delegate = build_delegate(tmp_path, compile_ms=1500)
    code = "import sys, inference_engine as ie; ie.load(sys.argv[1], 'vivante', config=sys.argv[2])"
    app = subprocess.Popen([sys.executable, "-c", code, model, board(delegate)])
    while not graphs(delegate) and app.poll() is None:
        time.sleep(0.01)
    app.kill()
    app.wait()
    assert len(list(cache.glob("compiled/*/*/*.nb"))) == 1
    assert answer(delegate) == SUM


def test_a_cached_graph_that_the_driver_rejects_is_compiled_again(answer, tmp_path):
    delegate = build_delegate(tmp_path, fault="cached")
    assert [answer(delegate), answer(delegate)] == [SUM, SUM]
    assert graphs(delegate) == [COMPILE, "cached", COMPILE]


def test_two_workers_that_load_at_once_compile_once(answer, tmp_path):
    delegate = build_delegate(tmp_path, compile_ms=700)
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(answer, [delegate] * 2, ["process"] * 2)) == [SUM, SUM]
    assert graphs(delegate) == [COMPILE, "cached"]


def test_a_cache_that_cannot_be_made_costs_only_time(board, model, cache, tmp_path):
    cache.write_text("Not even root can make a directory in a file.")
    with ie.load(model, "vivante", config=board(build_delegate(tmp_path))) as session:
        assert session.run(X)[0].tolist() == SUM
        assert "cannot be written, so each load compiles" in session.route.reasons[-1]


def test_a_read_only_cache_is_read_where_filled_and_else_left_alone(
    answer, model, cache, tmp_path, monkeypatch
):
    delegate = build_delegate(tmp_path)
    answer(delegate)
    access = os.access  # Modes mean nothing to root.
    monkeypatch.setattr(os, "access", lambda p, *a, **k: "cache/" not in p and access(p, *a, **k))
    assert answer(delegate) == SUM
    chain_model(model, "MUL")
    assert answer(delegate) == PRODUCT
    assert graphs(delegate) == [COMPILE, "cached", COMPILE]
    assert len(list(cache.glob("compiled/*/*/*.nb"))) == 1


def test_the_apps_own_cache_settings_are_neither_used_nor_lost(answer, tmp_path, monkeypatch):
    (tmp_path / "theirs").mkdir()
    monkeypatch.setenv("VIV_VX_CACHE_BINARY_GRAPH_DIR", str(tmp_path / "theirs"))
    monkeypatch.delenv("VIV_VX_ENABLE_CACHE_GRAPH_BINARY", raising=False)
    answer(build_delegate(tmp_path))
    assert not list((tmp_path / "theirs").iterdir())
    assert os.environ["VIV_VX_CACHE_BINARY_GRAPH_DIR"] == str(tmp_path / "theirs")
    assert "VIV_VX_ENABLE_CACHE_GRAPH_BINARY" not in os.environ
