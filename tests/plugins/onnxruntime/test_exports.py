"""Files that the bare runtime takes, and how it uses the machine."""

import os
import time
from pathlib import Path

import numpy as np
import pytest

import inference_engine as ie
from tests.support import cli, python, require, shared


@pytest.fixture(autouse=True)
def _runtime():
    require("onnxruntime")


def built(nodes, inputs, outputs, weights=()):
    from onnx import helper

    graph = helper.make_graph(nodes, "main", inputs, outputs, weights)
    opsets = [helper.make_opsetid("", 13), helper.make_opsetid("ai.onnx.ml", 1)]
    return helper.make_model(graph, ir_version=8, opset_imports=opsets).SerializeToString()


def floats(name, shape):
    from onnx import TensorProto, helper

    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def test_a_zipmap_gives_a_tensor_with_its_classes_as_labels():
    from onnx import TensorProto, helper

    row = helper.make_map_type_proto(TensorProto.STRING, floats("", []).type)
    output = helper.make_value_info("p", helper.make_sequence_type_proto(row))
    node = helper.make_node(
        "ZipMap", ["x"], ["p"], domain="ai.onnx.ml", classlabels_strings=["b", "a"]
    )
    with ie.load(built([node], [floats("x", [None, 2])], [output])) as session:
        assert session.run([[0.25, 0.75]])[0].tolist() == [[0.25, 0.75]]
        assert (session.labels, session.outputs[0].shape) == (("b", "a"), (-1, 2))


@pytest.mark.parametrize("isolation", ["none", "process"])
def test_an_input_with_a_default_may_be_given_by_name(tmp_path, isolation):
    from onnx import helper, numpy_helper

    default = numpy_helper.from_array(np.float32([1]), "offset")
    node = helper.make_node("Add", ["x", "offset"], ["y"])
    data = built([node], [floats("x", [1]), floats("offset", [1])], [floats("y", [1])], [default])
    for kind in (ie.load, ie.Pool):
        with kind(data, isolation=isolation) as model:
            assert [spec.name for spec in model.inputs] == ["x"]
            assert model.infer({"x": [2], "offset": [10]})["y"].tolist() == [12]
            assert model.infer({"x": [2]})["y"].tolist() == [3]
    (tmp_path / "m.onnx").write_bytes(data)
    np.savez(tmp_path / "in.npz", x=np.float32([2]), offset=np.float32([10]))
    assert cli("run", tmp_path / "m.onnx", tmp_path / "in.npz").stdout.endswith("[12.]\n")


@pytest.mark.parametrize("case", ["zipmap", "ort-format", "override-initializer", "bias-axis"])
def test_published_exports_run_as_on_the_bare_runtime(case):
    home = shared(f"cases/exports/{case}")
    data = dict(np.load(home / "data.npz"))
    expected = data.pop("y" if "y" in data else "probabilities")
    with ie.load(next(home.glob("model.*"))) as session:
        given = data if "offset" in data else data.get("x", data.get("X"))
        assert session.run(given)[-1] == pytest.approx(expected, abs=1e-6)


def product(path):
    from onnx import helper

    node = helper.make_node("MatMul", ["x", "x"], ["y"])
    path.write_bytes(built([node], [floats("x", [128, 128])], [floats("y", [128, 128])]))
    return path


def test_its_threads_stay_on_the_cpus_of_the_process(tmp_path):
    code = """if True:
        import os, sys
        os.sched_setaffinity(0, [int(sys.argv[2])])
        import inference_engine as ie
        session = ie.load(sys.argv[1])
        tasks = map(int, os.listdir("/proc/self/task"))
        print(set().union(*map(os.sched_getaffinity, tasks)))
    """
    cpu = min(os.sched_getaffinity(0))
    assert python(code, product(tmp_path / "m.onnx"), cpu).stdout == f"{{{cpu}}}\n"


def test_its_threads_sleep_between_calls(tmp_path):
    with ie.load(product(tmp_path / "m.onnx"), threads=2, isolation="process") as session:
        (pid,) = session.worker_pids
        running = 0
        for _ in range(20):
            session.run(np.ones((128, 128), np.float32))
            time.sleep(0.005)
            stats = Path(f"/proc/{pid}/task").glob("*/stat")
            states = (path.read_text().rpartition(")")[2].split()[0] for path in stats)
            running += "R" in states
    assert running < 10
