"""`inspect`, `explain` and `route` read a model without its weights, and never map it."""

import os

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.models import peek
from inference_engine.models.files import peek_file
from inference_engine.models.reader import read_source
from inference_engine.testing import GraphBuilder
from inference_engine.tools.inspect import inspect
from tests.support import python, require, shared, shared_names

WEIGHTS = np.ones(8 << 20, "f")


def tflite(folder):
    g = GraphBuilder()
    gathered = g.op("GATHER", [g.constant(WEIGHTS), g.input("i", [1], "int32")], [1])
    return str(g.save(folder / "m.tflite", [gathered]))


def onnx_file(folder, **saving):
    require("onnxruntime")
    import onnx

    from tests.onnx_models import over

    data = over("y = Gather(w, a)", [np.int32([0])], w=WEIGHTS)
    onnx.save(onnx.load_from_string(data), folder / "m.onnx", **saving)
    return str(folder / "m.onnx")


def external(folder):
    return onnx_file(folder, save_as_external_data=True)


def counter(file, key):
    with open(f"/proc/self/{file}") as lines:
        return int(lines.read().partition(key)[2].split()[0])


@pytest.mark.parametrize("make", [tflite, onnx_file, external])
def test_the_report_is_the_same_and_the_weights_are_not_read(tmp_path, make):
    path = make(tmp_path)
    expected, before = inspect(read_source(path)), counter("io", "rchar:")
    assert inspect(read_source(path, opener=peek_file)) == expected
    assert counter("io", "rchar:") - before < WEIGHTS.nbytes / 10


def test_the_weights_take_no_memory_and_truncation_afterwards_is_harmless(tmp_path):
    code = """if True:
        import os, sys, inference_engine.models.peek
        from inference_engine.models.files import peek_file
        def peak(): return int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
        before, data = peak(), peek_file(sys.argv[1])
        os.truncate(sys.argv[1], 0)
        print(data[4:8].decode(), len(data[-9:]), peak() - before < 8192)
    """
    assert python(code, tflite(tmp_path)).stdout.split() == ["TFL3", "9", "True"]


@pytest.mark.parametrize("make", [tflite, onnx_file])
@pytest.mark.parametrize("reads", range(8))
def test_truncation_at_any_moment_is_an_error(tmp_path, monkeypatch, make, reads):
    monkeypatch.setitem(globals(), "WEIGHTS", WEIGHTS[:8192])
    path, real, left = make(tmp_path), peek._Slices.__getitem__, iter(range(reads))

    def read(file, part):
        if next(left, None) is None and os.path.getsize(path) > 9:
            os.truncate(path, 9)
        return real(file, part)

    monkeypatch.setattr(peek._Slices, "__getitem__", read)
    with pytest.raises(ie.ModelError, match="truncated"):
        ie.route(model=path)


@pytest.mark.parametrize("name", shared_names("vision/*.tflite"))
def test_published_models(name):
    path = shared(name)
    assert inspect(read_source(path, opener=peek_file)) == inspect(read_source(path))
