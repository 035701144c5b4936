"""Plans of models with sparse weights, strings, signatures and outputs of unknown shape."""

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.testing import GraphBuilder
from tests.plans.graphs import X
from tests.support import require, shared


def sparse_model(path, dtype):
    """y = -(x @ w.T), where w has 1, 2, 3 and 4 on its antidiagonal."""
    graph = GraphBuilder()
    schema, x = graph.schema, graph.input("x", [1, 4])
    weights = graph.constant(np.array([1, 2, 3, 4], dtype))
    rows, columns = schema.DimensionMetadataT(), schema.DimensionMetadataT()
    rows.denseSize, columns.format = 4, schema.DimensionType.SPARSE_CSR
    columns.arraySegmentsType = columns.arrayIndicesType = schema.SparseIndexVector.Int32Vector
    columns.arraySegments, columns.arrayIndices = schema.Int32VectorT(), schema.Int32VectorT()
    columns.arraySegments.values, columns.arrayIndices.values = [0, 1, 2, 3, 4], [3, 2, 1, 0]
    tensor = graph.graph.tensors[weights]
    tensor.shape, tensor.sparsity = [4, 4], schema.SparsityParametersT()
    tensor.sparsity.traversalOrder, tensor.sparsity.dimMetadata = [0, 1], [rows, columns]
    dense = graph.op("DENSIFY", [weights])
    if dtype == "float16":
        dense = graph.op("DEQUANTIZE", [dense], dtype="float32")
    return graph.save(path, [graph.op("NEG", [graph.op("FULLY_CONNECTED", [x, dense, -1])])])


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float16", marks=pytest.mark.slow)])
@pytest.mark.parametrize("backend", ["one", pytest.param("opencv", marks=pytest.mark.slow)])
def test_op_fallback_unpacks_sparse_weights_once(tmp_path, backend, dtype):
    require(backend)
    model = sparse_model(tmp_path / "m.tflite", dtype)
    with ie.load(model, backend, op_fallback="tflite") as session:
        assert session.run([[1, 2, 3, 5]])[0].tolist() == [[-5, -6, -6, -4]]
        assert session.route.shares[backend] >= 1
        assert 0 in session._runner.serving.runner.plan.folded[0].operations


def test_strings_enter_and_leave_a_plan(load, tmp_path):
    graph = GraphBuilder()
    words, scores = graph.input("words", [3], "string"), graph.input("scores", [1, 3])
    axis = graph.constant(np.int32([1]))
    best = graph.op("ARG_MAX", [graph.op("NEG", [scores]), axis], [1], "int32", outputType=2)
    model = graph.save(tmp_path / "m.tflite", [graph.op("GATHER", [words, best], [1], "string")])
    session = load(model, "[ALPHA]\nrefuses = GATHER", op_fallback="tflite")
    assert session.route.shares == {"alpha": 2, "tflite": 1}
    assert "Verified" in session.route.reasons[-1]
    assert session.run(["a", "bé", "c"], [[3, 1, 2]])[0].tolist() == ["bé".encode()]


def test_a_plan_runs_the_chosen_signature_by_its_names_and_refuses_another(load, tmp_path):
    graph = GraphBuilder()
    x = graph.input("t", [1, 4])
    graph.signature("serving_default", {"x": x}, {"y": graph.op("ABS", [x])})
    graph.subgraph("second")
    a, b = graph.input("t0", [1, 4]), graph.input("t1", [1, 4])
    gap = graph.op("NEG", [graph.op("SUB", [a, b])])
    graph.signature("gap", {"right": b, "left": a}, {"gap": gap})
    session = load(graph.save(tmp_path / "m.tflite"), signature="gap", op_backends="NEG:beta")
    assert session.route.shares == {"alpha": 1, "beta": 1}
    assert session.infer({"right": X * 3, "left": X})["gap"].tolist() == (X * 2).tolist()
    with pytest.raises(ie.ModelError, match="signature='serving_default'"):
        session.infer({"x": X}, signature="serving_default")


def test_a_plan_tells_the_outputs_that_the_file_leaves_unknown(load):
    model = shared("models/ssd_traffic_postprocess.tflite")
    with ie.load(model, "tflite") as whole:
        assert load(model, backend="tflite", op_backends="0:beta").outputs == whole.outputs
        assert not any(spec.unknown_rank for spec in whole.outputs)
