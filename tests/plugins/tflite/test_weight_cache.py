"""Packed weights, shared through the cache."""

import os
import resource
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.cache import Cache
from inference_engine.cache import entries as store
from inference_engine.tensors import Quantization
from inference_engine.testing import GraphBuilder
from inference_engine_tflite import interpreter, weights, xnnpack
from tests.support import python, shared, shared_names

SHARED = "Its packed weights are shared through the cache."
RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.normal(size=shape).astype("f")


def dense(g, x, w, **more):
    return g.op("FULLY_CONNECTED", [x, w, -1], **more)


def dense_model(size=64):
    g = GraphBuilder()
    return g.build([dense(g, g.input("x", [-1, size]), g.constant(floats(size, size)))])


MODEL = dense_model()


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(model):
    """An entry stays only as long as its source does, so it needs one."""
    if not isinstance(model, bytes):
        return model
    if not (path := Path(f"{zlib.crc32(model)}.tflite")).exists():
        path.write_bytes(model)
    return path


def answer(model, wanted="yes", batches=(1,), **options):
    """The outputs' bytes for seeded inputs, and whether the weights were shared."""
    random, results = np.random.default_rng(1), []
    with ie.load(saved(model), "tflite", weight_cache=wanted, **options) as session:
        for batch in batches:
            shapes = ([batch if n == -1 else n for n in spec.shape] for spec in session.inputs)
            inputs = [
                (random.random(shape) * 100).astype(spec.dtype)
                for shape, spec in zip(shapes, session.inputs, strict=True)
            ]
            results += [y.tobytes() for y in session.run(*inputs)]
        return results, SHARED in session.route.reasons


def entries(cache):
    return sorted(cache.glob("weights/*/*-*"))


def half(g, x):
    return [dense(g, x, g.op("DEQUANTIZE", [g.constant(floats(64, 64).astype("e"))], dtype="f"))]


def eight_bits(g):
    return g.constant(RANDOM.integers(-9, 9, (64, 64), "int8"), quantization=Quantization(0.01))


def tied(g, x):
    w = g.constant(floats(64, 64))
    return [dense(g, dense(g, x, w), w)]


def tied_with_other_scales(g, x):
    w = eight_bits(g)
    inputs = [g.op("QUANTIZE", [x], dtype="int8", quantization=Quantization(s, -s)) for s in (1, 3)]
    return [dense(g, each, w, quantization=Quantization(1, 0)) for each in inputs]


def convolutions(g, x):
    image = g.op("RESHAPE", [x, g.constant(np.int32([-1, 4, 4, 4]))], [-1, 4, 4, 4])
    steps, bias = {"strideH": 1, "strideW": 1}, g.constant(floats(4))
    y = g.op("CONV_2D", [image, g.constant(floats(4, 3, 3, 4)), bias], **steps)
    y = g.op("PRELU", [y, g.constant(floats(4))])
    steps["depthMultiplier"] = 1
    return [g.op("DEPTHWISE_CONV_2D", [y, g.constant(floats(1, 3, 3, 4)), bias], **steps)]


def sized_by_values(g, x):
    positive = g.op("GREATER", [dense(g, x, g.constant(floats(64, 64))), x], dtype="bool")
    return [g.op("WHERE", [positive], [-1, 2], "int64")]


GRAPHS = {
    "half precision": (half, True),
    "dynamic range": (lambda g, x: [dense(g, x, eight_bits(g))], True),
    "dequantised": (
        lambda g, x: [dense(g, x, g.op("DEQUANTIZE", [eight_bits(g)], dtype="f"))],
        True,
    ),
    "matmul": (lambda g, x: [g.op("BATCH_MATMUL", [x, g.constant(floats(64, 64))])], True),
    "tied": (tied, True),
    "convolutions": (convolutions, True),
    "sized by values": (sized_by_values, True),
    "tied with other scales": (tied_with_other_scales, False),
    "computed": (lambda g, x: [dense(g, x, g.op("ABS", [g.constant(floats(64, 64))]))], False),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_outputs_equal_the_uncached_ones(cache, name):
    (make, cached), g = GRAPHS[name], GraphBuilder()
    model = g.build(make(g, g.input("x", [-1, 64])))
    plain, cold, warm = (answer(model, wanted, (1, 5, 2)) for wanted in ("no", "yes", "yes"))
    assert cold == warm == (plain[0], cached)
    assert not plain[1] and len(entries(cache)) == cached


@pytest.mark.slow
@pytest.mark.parametrize("name", shared_names("vision/*.tflite"))
def test_published_models_give_the_same_bits(cache, name):
    plain, cold, warm = (answer(shared(name), wanted, threads=2) for wanted in ("no", "yes", "yes"))
    assert cold == warm == (plain[0], True)


def test_auto_takes_large_weights_but_not_a_large_table(cache, monkeypatch):
    monkeypatch.setattr(weights, "WORTH_CACHING", 100_000)
    monkeypatch.setattr(interpreter, "_WORTH_A_LOOK", 25_000)
    g = GraphBuilder()
    table = g.op("GATHER", [g.constant(floats(1000, 64)), g.input("i", [1], "int32")], [1, 64])
    models = MODEL, g.build([table]), dense_model(200)
    assert [answer(model, "auto")[1] for model in models] == [False, False, True]


def test_a_small_model_imports_nothing_for_shared_weights_delegates_or_onnx(tmp_path, cache):
    (tmp_path / "m.tflite").write_bytes(MODEL)
    code = "import sys, inference_engine as ie; ie.load(sys.argv[1], 'tflite'); print(*sys.modules)"
    names = {
        name.rpartition("_tflite.")[2]
        for name in python(code, tmp_path / "m.tflite").stdout.split()
    }
    assert "interpreter" in names and not names & {"weights", "xnnpack", "delegate"}
    assert not names & {"inference_engine.models.onnx", "inference_engine.cache.entries"}


def test_workers_map_one_file(cache):
    sessions = [
        ie.load(saved(MODEL), "tflite", weight_cache="yes", isolation="process") for _ in "ab"
    ]
    with sessions[0], sessions[1]:
        (entry,) = entries(cache)
        for session in sessions:
            assert str(entry) in Path(f"/proc/{session.worker_pids[0]}/maps").read_text()


def flip(path):
    before = path.stat()
    with open(path, "r+b") as file:
        file.seek(before.st_size // 3)
        file.write(b"\x7f" * 8)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def swap(path):
    answer(dense_model())
    (other,) = set(entries(path.parents[2])) - {path}
    shutil.copyfile(other, path)


@pytest.mark.parametrize(
    "damage", [flip, swap, os.remove, lambda p: os.truncate(p, 0), lambda p: os.truncate(p, 9000)]
)
def test_a_damaged_entry_is_made_again(cache, damage):
    right = answer(MODEL)
    (entry,) = entries(cache)
    entry.chmod(0o600)
    damage(entry)
    assert answer(MODEL) == right


@pytest.mark.parametrize("spoil", ["version", "fingerprint"])
def test_an_intact_entry_that_xnnpack_rejects_is_neither_used_nor_truncated(cache, spoil):
    right = answer(MODEL)[0]
    (file,) = entries(cache)
    (entry,) = store.entries(Cache.at(), ["weights"])
    data = bytearray(file.read_bytes())
    # The header starts with its version. What kernels packed it is told at the end.
    place = slice(0, 8) if spoil == "version" else slice(-8, None)
    data[place] = b"\x01" * 8
    entry.remove()
    origins = ie.load(saved(MODEL)).source.forms[0].origins
    foreign = store.find_or_make(
        Cache.at(), "weights", entry.key, len(data), lambda fd: os.write(fd, data), origins
    )
    code = "import sys, inference_engine as ie; ie.load(sys.argv[1], weight_cache='yes').close()"
    assert python(code, saved(MODEL)).returncode == 0
    assert answer(MODEL)[0] == right
    assert foreign[:] == data


def test_another_cpu_gets_an_entry_of_its_own(cache, monkeypatch):
    right = answer(MODEL)
    monkeypatch.setattr("inference_engine.cache.stamps.cpu_kind", lambda: "other")
    assert answer(MODEL) == right
    assert len(entries(cache)) == 2


@pytest.mark.parametrize("lack", ["room", "directory", "release"])
def test_without_a_cache_the_model_runs_and_the_route_says_why(cache, monkeypatch, lack):
    if lack == "room":
        monkeypatch.setenv("INFERENCE_ENGINE_CACHE_MIB", "0")
    elif lack == "directory":
        cache.write_text("a file")
    else:
        monkeypatch.setattr(xnnpack, "_RELEASES", ())
    assert answer(MODEL) == answer(MODEL, "no")
    with ie.load(saved(MODEL), "tflite", weight_cache="yes") as session:
        assert any("not shared, because" in reason for reason in session.route.reasons)


def test_a_limit_on_file_size_does_not_abort_the_app(cache, tmp_path):
    (tmp_path / "m.tflite").write_bytes(MODEL)
    code = "import sys, inference_engine as ie; ie.load(sys.argv[1], weight_cache='yes').close()"
    limit = (resource.RLIMIT_FSIZE, (4096, 4096))
    result = python(code, tmp_path / "m.tflite", preexec_fn=lambda: resource.setrlimit(*limit))
    assert result.returncode == 0, result.stderr


def test_the_cache_option_says_where_and_closing_leaves_no_descriptor(cache, tmp_path):
    answer(MODEL)
    before = len(os.listdir("/proc/self/fd"))
    assert answer(MODEL, cache=tmp_path / "other")[1]
    assert len(entries(tmp_path / "other")) == 1
    assert len(os.listdir("/proc/self/fd")) <= before
