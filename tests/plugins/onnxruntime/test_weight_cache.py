"""An optimised model and its packed weights, shared through the cache."""

import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import inference_engine as ie
from inference_engine.cache import stamps
from tests.onnx_files.test_running import BRANCHES, save_apart
from tests.onnx_models import bare, bare_runtime, over, parse
from tests.support import shared

SHARED = "Its packed weights are shared through the cache."
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(1, 64)).astype("f")


def dense(columns=64):
    return over("h = MatMul(a, k); y = Relu(h)", [X], k=RANDOM.random((64, columns), "f"))


@pytest.fixture
def model(tmp_path):
    (tmp_path / "dense.onnx").write_bytes(dense())
    return tmp_path / "dense.onnx"


def answer(model, x=X, wanted="yes", **options):
    """The first output's bytes, and what the route says of the weights."""
    with ie.load(model, "onnxruntime", weight_cache=wanted, threads=1, **options) as session:
        said = [reason for reason in session.route.reasons if "weights" in reason]
        return session.run(x)[0].tobytes(), "".join(said)


def right(model, x=X):
    return bare(str(model), [x])[0].tobytes()


def entries(cache):
    return sorted(cache.glob("weights/*/*-*"))


def test_from_16_mib_it_is_made_once_and_no_app_keeps_a_copy_of_the_model(cache, model):
    assert answer(model, wanted="auto") == (right(model), "")
    model.write_bytes(dense(1 << 16))
    assert answer(model, wanted="no") == (right(model), "")
    assert not entries(cache)
    assert answer(model, wanted="auto") == (right(model), SHARED)
    with ie.load(model, "onnxruntime") as session:
        assert os.readlink(session.source.forms[0].mapped_path).startswith(str(cache / "models"))
    (entry,) = entries(cache)
    made = entry.stat().st_ctime_ns
    assert answer(model, wanted="auto") == (right(model), SHARED)
    assert (entries(cache), entry.stat().st_ctime_ns) == ([entry], made)
    assert entry.parent.parent.name == "weights"


@pytest.mark.parametrize("name", ["models/mnist.onnx", "vision/yolox_nano.onnx"])
def test_published_models_give_the_same_bits(cache, name):
    with ie.load(shared(name)) as session:
        x = RANDOM.random(session.inputs[0].shape, "f")
    assert answer(shared(name), x) == (right(shared(name), x), SHARED)


def test_external_data_is_shared_and_a_change_to_it_is_seen(cache, model):
    for _ in range(2):
        model.with_name("k").unlink(missing_ok=True)
        proto = onnx.load_model_from_string(dense())
        onnx.save(proto, model, save_as_external_data=True, location="k")
        assert answer(model) == (right(model), SHARED)
        assert len(entries(cache)) == 1


def test_a_branchs_weights_are_shared(cache, model):
    with ie.load(save_apart(parse(BRANCHES), model.parent), weight_cache="yes") as session:
        assert SHARED in session.route.reasons
        assert session.run([[1, 2, 3, 4]], False)[0].tolist() == [[2, 4, 6, 8]]


def test_a_default_input_can_still_be_given(cache, model):
    onnx.save(parse("g (float[1] a, float[1] k) => (float[1] y) <float[1] k = {2}> "
                    "{ y = Mul(a, k) }"), model)  # fmt: skip
    with ie.load(model, weight_cache="yes") as session:
        assert SHARED in session.route.reasons
        assert session.run([3])[0] == 6
        assert session.run({"a": [3], "k": [5]})[0] == 15


def test_workers_map_one_file_and_outlive_it_and_its_source(cache, model):
    expected = right(model)
    with ie.Pool(model, size=2, isolation="process", weight_cache="yes") as pool:
        (entry,) = entries(cache)
        for (pid,) in (member.session.worker_pids for member in pool.executor.members):
            assert Path(f"/proc/{pid}/maps").read_text().count(str(entry)) > 1
        model.write_bytes(b"")
        shutil.rmtree(cache)
        assert {y.tobytes() for (y,) in pool.map([X] * 8)} == {expected}


@pytest.mark.parametrize("place", [0, 20_000, -40, -1])
def test_a_damaged_entry_is_made_again(cache, model, place):
    answer(model)
    (entry,) = entries(cache)
    content = bytearray(entry.read_bytes())
    content[place] ^= 0x40
    entry.chmod(0o600)
    entry.write_bytes(content)
    assert answer(model) == (right(model), SHARED)


def test_an_intact_entry_that_is_no_model_costs_only_time(cache, model):
    answer(model)
    (entry,) = entries(cache)
    entry.unlink()
    entry.write_bytes(bytes(4096))
    with open(entry, "rb") as file:
        entry.rename(entry.with_name(f"{'0' * 64}-{stamps.fresh_checksum(file.fileno())}"))
    result, said = answer(model)
    assert result == right(model)
    assert "could not load what it had saved" in said


def test_another_cpu_release_or_level_gets_an_entry_of_its_own(cache, model, monkeypatch):
    answer(model)
    answer(model, optimization="basic")
    monkeypatch.setattr(stamps, "cpu_kind", lambda: "other")
    answer(model)
    monkeypatch.setattr(bare_runtime(), "__version__", "9.0")
    answer(model)
    assert len(entries(cache)) == 4


def test_an_entry_is_as_private_as_its_source_and_goes_with_it(cache, model, tmp_path):
    model.chmod(0o600)
    answer(model)
    (entry,) = entries(cache)
    assert not (entry.stat().st_mode | entry.parent.stat().st_mode) & 0o077
    model.unlink()
    ie.load(dense()).close()
    assert not entries(cache)


def test_without_a_cache_the_model_runs_and_the_route_says_why(cache, model, monkeypatch):
    not_shared = "Its packed weights are not shared, because "
    assert answer(model.read_bytes()) == (
        right(model),
        f"{not_shared}it was not loaded from a file.",
    )
    monkeypatch.setenv("INFERENCE_ENGINE_CACHE_MIB", "0")
    assert answer(model) == (right(model), f"{not_shared}the cache is read-only or has no room.")


def test_a_model_that_nearly_fills_memory_is_loaded_plainly(cache, model, monkeypatch):
    bare_runtime()
    monkeypatch.setattr("inference_engine_ort.weights.total_memory", lambda: 3 * len(dense()))
    result, said = answer(model)
    assert (result, "too little memory" in said, entries(cache)) == (right(model), True, [])


def test_a_model_that_does_not_load_gives_its_own_error_and_no_entry(cache, model):
    model.write_bytes(over("y = Mystery(a)", [X]))
    with pytest.raises(ie.ModelError, match=r"cannot load dense\.onnx.*Mystery"):
        answer(model)
    assert not list(cache.glob("weights/*"))


def test_closing_leaves_no_descriptor(cache, model):
    before = os.listdir("/proc/self/fd")
    answer(model)
    assert os.listdir("/proc/self/fd") == before
