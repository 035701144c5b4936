"""ONNX files as they are published, on both backends that read them."""

import os

import numpy as np
import onnx
import pytest

import inference_engine as ie
from tests.onnx_models import over, parse
from tests.support import require, shared, shared_names

X = np.float32([[1, 2, 3, 4]])
BRANCHES = """g (float[1,4] x, bool c) => (float[1,4] y) { y = If(c) <
    then_branch = t () => (float[1,4] p) <float[4] a = {1, 1, 1, 1}> { p = Add(x, a) },
    else_branch = e () => (float[1,4] q) <float[100,4] b = {TWOS}> {
        m = Mul(x, b); q = ReduceMax<axes=[0]>(m) }> }""".replace("TWOS", ", ".join("2" * 400))


@pytest.fixture(params=["onnxruntime", "opencv"])
def load(request):
    require(request.param)
    return lambda model, **options: ie.load(
        model, request.param, **{"isolation": "none", "verify": "no"} | options
    )


def save_apart(model, folder, location="weights.bin"):
    """Save a model with every weight in another file."""
    (folder / location).parent.mkdir(parents=True, exist_ok=True)
    branches = [a.g for node in model.graph.node for a in node.attribute]
    for tensor in (t for graph in (model.graph, *branches) for t in graph.initializer):
        tensor.CopyFrom(
            onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor), tensor.name)
        )
    path = folder / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location=location, size_threshold=0)
    return path


def dense(folder, columns=3, location="weights.bin"):
    weights = np.arange(4 * columns, dtype=np.float32).reshape(4, columns) % 7
    model = over("p = MatMul(a, w); y = Softplus(p)", [X], w=weights + 9)
    return save_apart(onnx.load_from_string(model), folder, location), X @ (weights + 9)


@pytest.mark.parametrize(("columns", "location"), [(3, "./w/é.bin"), (100_000, "model.onnx_data")])
def test_external_data_is_taken_at_load(load, tmp_path, columns, location):
    path, right = dense(tmp_path, columns, location)
    with load(path) as session:
        os.truncate(tmp_path / location, 0)
        np.testing.assert_array_equal(session.run(X)[0], right)


def test_external_data_reaches_a_worker_and_its_reference(load, tmp_path):
    path, right = dense(tmp_path, 100_000)
    with load(path, isolation="process", verify="strict") as session:
        np.testing.assert_array_equal(session.run(X)[0], right)


def test_a_branch_takes_its_weights_from_the_models_folder(load, tmp_path, monkeypatch):
    path = save_apart(parse(BRANCHES), tmp_path / "model")
    (tmp_path / "weights.bin").write_bytes(bytes(8192))
    monkeypatch.chdir(tmp_path)
    with load(path) as session:
        assert session.run(X, True)[0].tolist() == [[2, 3, 4, 5]]
        assert session.run(X, False)[0].tolist() == [[2, 4, 6, 8]]


def test_a_shape_may_be_external_too(load, tmp_path):
    model = over("y = Reshape(a, k)", [X], k=np.int64([2, 2]))
    with load(save_apart(onnx.load_from_string(model), tmp_path)) as session:
        assert session.run(X)[0].tolist() == [[1, 2], [3, 4]]


def test_a_hub_cache_of_links_is_one_folder(load, tmp_path):
    _, right = dense(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name, blob in ("model.onnx", "1a"), ("weights.bin", "2b"):
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / blob)
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{blob}")
    with load(tmp_path / "snapshot" / "model.onnx") as session:
        np.testing.assert_array_equal(session.run(X)[0], right)


@pytest.mark.slow
def test_external_data_may_pass_two_gigabytes(tmp_path):
    rows, width = 2**19 + 8, 1024
    with open(tmp_path / "table.bin", "wb") as file:
        file.seek(4 * width * (rows - 1))
        file.write(np.arange(width, dtype=np.float32).tobytes())
    model = parse("g (int64[1] i) => (float[1,1024] y) { y = Gather(table, i) }")
    table = model.graph.initializer.add(name="table", data_type=1, dims=[rows, width])
    table.data_location = table.EXTERNAL
    table.external_data.add(key="location", value="table.bin")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with ie.load(tmp_path / "model.onnx") as session:
        assert session.run([rows - 1])[0].tolist() == [list(range(width))]


def test_an_input_of_unknown_rank_takes_any(load):
    with load(parse("g (float[] x) => (float[] y) { y = Neg(x) }").SerializeToString()) as session:
        for x in X, X[0], X.reshape(2, 1, 2), X[0, 0]:
            np.testing.assert_array_equal(session.run(x)[0], -x, strict=True)


@pytest.mark.parametrize("indices", [[1, 3], [[0, 1], [0, 3]]])
def test_a_sparse_weight_is_no_input(load, indices):
    model = parse("g (float[1,4] x, float[1,4] w) => (float[1,4] y) { y = Add(x, w) }")
    parts = onnx.numpy_helper.from_array(np.float32([10, 20]), "w")
    where = onnx.numpy_helper.from_array(np.int64(indices))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(parts, where, [1, 4]))
    with load(model.SerializeToString()) as session:
        assert session.run(X)[0].tolist() == [[1, 12, 3, 24]]


def test_an_input_may_be_empty(load):
    text = "g (float[p,4] past, float[t,4] x) => (float[?,4] y) { y = Concat<axis=0>(past, x) }"
    with load(parse(text).SerializeToString()) as session:
        (first,) = session.run(X[:0], X)
        assert session.run(first, X)[0].tolist() == 2 * X.tolist()


@pytest.mark.parametrize(
    ("given", "declared", "shown"), [("n,4", "1,4", (-1, 4)), ("n,m", "n,1", (-1, 1))]
)
def test_an_outdated_output_shape_does_not_bind(load, given, declared, shown):
    model = parse(f"g (float[{given}] x) => (float[{declared}] y) {{ y = Neg(x) }}")
    with load(model.SerializeToString()) as session:
        assert session.outputs[0].shape == shown
        assert session.run(X.repeat(3, 0))[0].tolist() == 3 * (-X).tolist()


def test_outputs_may_be_repeated_passed_through_and_constant(load):
    text = """g (float[1,4] x) => (float[1,4] y, float[1,4] x, float[1,4] y, float[2] w)
        <float[2] w = {5, 6}> { y = Neg(x) }"""
    with load(parse(text).SerializeToString()) as session:
        for _ in range(2):
            results = session.run(X)
            for result, right in zip(results, [-X, X, -X, [5, 6]], strict=True):
                np.testing.assert_array_equal(result, right)
                result[...] = 0


@pytest.mark.parametrize("name", shared_names("cases/field/onnx-*/data.npz"))
def test_field_cases_give_their_known_outputs(load, name):
    path = shared(name)
    with np.load(path) as data, load(path.with_name("model.onnx")) as session:
        results = session.run(*(data[f"in_{spec.name}"] for spec in session.inputs))
        for spec, result in zip(session.outputs, results, strict=True):
            np.testing.assert_allclose(result, data[f"out_{spec.name}"], 1e-3, 1e-3, strict=True)
