"""`load(signature=…)` works on each runtime, and one without strings says so."""

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.testing import GraphBuilder
from tests.doubles.delegate import build_delegate
from tests.doubles.ml_api import build_ml_api
from tests.support import require, shared

X = np.float32([[1, 2, 3, 4]])


@pytest.fixture
def model(tmp_path):
    """Its first graph has an operator that none of these runtimes takes."""
    graph = GraphBuilder()
    x = graph.input("a", [2])
    graph.signature("other", {"in": x}, {"out": graph.op("Mystery", [x])})
    graph.subgraph("second")
    x = graph.input("b", [1, 4])
    y = graph.op("ADD", [graph.op("ADD", [x, x]), graph.constant(np.ones((1, 4), "f"))])
    graph.signature("affine", {"x": x}, {"y": y})
    return graph.save(tmp_path / "two.tflite")


@pytest.mark.parametrize("backend", ["one", "armnn"])
def test_a_signature_runs_whatever_the_others_hold(model, backend):
    require(backend)
    with ie.load(model, backend, signature="affine") as session:
        assert session.infer({"x": X})["y"].tolist() == [[3, 5, 7, 9]]
        with pytest.raises(ie.ModelError, match="signature='other'"):
            session.infer({"in": [1, 2]}, signature="other")


@pytest.mark.parametrize("backend", ["one", "armnn", "vivante", "armnn delegate", "platform"])
def test_each_signature_of_a_file_gives_its_own_answer(tmp_path, ini, backend):
    graph = GraphBuilder()
    for name, shape, factor in [("triple", [2], 2), ("affine", [1, 4], 1)]:
        if name == "affine":
            graph.subgraph(name)
        x = graph.input(f"{name}_x", shape)
        twice = graph.op("ADD", [x, x])
        y = graph.op("ADD", [twice, x if factor == 2 else graph.constant(np.ones(shape, "f"))])
        graph.signature(name, {"x": x}, {"y": y})
    path, options = graph.save(tmp_path / "two.tflite"), {}
    if backend == "platform":  # The double computes 2x + 1 on the tensors of the first graph.
        backend, options = "mlapi", {"provider": backend, "mlapi_library": build_ml_api(tmp_path)}
    elif backend in ("one", "armnn"):
        require(backend)
    else:
        backend = backend.split()[0]
        options["delegate"] = build_delegate(tmp_path, backends="CpuAcc").path
        options["config"] = ini("[NPU backend]\ntype = VIVANTE")
    with ie.load(path, backend, signature="affine", **options) as session:
        assert session.infer({"x": X})["y"].tolist() == [[3, 5, 7, 9]]
    with ie.load(path, backend, signature="triple", **options) as session:
        assert session.infer({"x": [1, 1]})["y"].tolist() == [3, 3]


@pytest.mark.parametrize("backend", ["one", "armnn"])
def test_a_converters_signatures(backend):
    require(backend)
    case = shared("cases/field/two-signatures")
    with np.load(case / "data.npz") as data:
        x, code = data["in_x"], data["out_code"]
    with ie.load(case / "model.tflite", backend, signature="encode") as session:
        np.testing.assert_allclose(session.run(x)[0], code, atol=1e-5)


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("backend", ["one", "armnn"])
def test_strings_are_refused_by_name(backend, inside):
    require(backend)
    graph = GraphBuilder()
    words = graph.constant(np.array([b"cat", b"dog"], object))
    y = graph.op("GATHER", [words, graph.input("n", [1], "int32")], [1], "string")
    if inside:
        y = graph.op("EQUAL", [y, words], [2], "bool")
    with pytest.raises(ie.ModelError, match="string tensor"):
        ie.load(graph.build([y]), backend)
