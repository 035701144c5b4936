import os
import sys
import types

import numpy as np
import pytest
from ai_edge_litert import interpreter as litert

import inference_engine as ie
from inference_engine.testing import GraphBuilder
from inference_engine_tflite import interpreter as ours
from tests.support import DIGITS, add_model, python


@pytest.mark.parametrize("private", [True, False])
def test_the_private_and_the_public_calls_both_work(tmp_path, monkeypatch, private):
    public_calls = []
    invoke = litert.Interpreter.invoke
    monkeypatch.setattr(
        litert.Interpreter, "invoke", lambda self: public_calls.append(invoke(self))
    )
    if not private:
        monkeypatch.setattr(ours, "_private_calls", lambda interpreter: None)
    with ie.load(add_model(tmp_path / "m.tflite", (-1,)), "tflite") as session:
        assert [session.run(x)[0].tolist() for x in ([1], [2, 3], [4])] == [[3], [4, 5], [6]]
    assert len(public_calls) == (0 if private else 3)


def test_an_unfamiliar_wrapper_is_left_alone():
    changed = types.SimpleNamespace(SetTensor=print, Invoke=print, GetTensor=print)
    assert ours._private_calls(types.SimpleNamespace(_interpreter=changed)) is None
    assert ours._private_calls(object()) is None


def test_tflite_runtime_serves_where_litert_is_absent(add, monkeypatch):
    older = types.SimpleNamespace(__version__="2.14.0")
    monkeypatch.setitem(sys.modules, "tflite_runtime", older)
    monkeypatch.setitem(sys.modules, "tflite_runtime.interpreter", litert)
    monkeypatch.setitem(sys.modules, "ai_edge_litert.interpreter", None)
    with ie.load(add, "tflite") as session:
        assert session.route.version == "tflite_runtime 2.14.0"
        assert session.run([[1, 2, 3, 4]])[0].tolist() == [[3, 4, 5, 6]]


def test_without_either_runtime_the_error_says_what_to_install(add):
    code = "import sys; sys.modules['ai_edge_litert'] = None\n"
    result = python(code + "import inference_engine as ie; ie.load(sys.argv[1], 'tflite')", add)
    assert "BackendUnavailableError" in result.stderr
    assert "pip install ai-edge-litert" in result.stderr


def test_threads_reach_the_runtime():
    def count(threads):
        with ie.load(DIGITS / "digits.tflite", "mlapi", threads=threads) as session:
            return len(os.listdir(f"/proc/{session.worker_pids[0]}/task"))

    assert count(4) == count(1) + 3


def test_an_unresolved_custom_operator_is_named(tmp_path):
    graph = GraphBuilder()
    model = graph.save(tmp_path / "m.tflite", [graph.op("Acme.Warp", [graph.input("x", [1])])])
    with pytest.raises(ie.ModelError, match=r'custom operator "Acme\.Warp"'):
        ie.load(model, "tflite")


def test_reset_also_clears_resource_variables(tmp_path):
    graph = GraphBuilder()
    x, handle, value = graph.input("x", [1]), graph.tensor("h", []), graph.tensor("v", [1])
    graph.graph.tensors[handle].type = graph.schema.TensorType.RESOURCE
    start = GraphBuilder()  # The subgraph that CALL_ONCE runs, sharing the main one's tables.
    start.model = graph.model
    start_handle = start.tensor("h", [])
    start.graph.tensors[start_handle].type = graph.schema.TensorType.RESOURCE
    start.operator("VAR_HANDLE", [], [start_handle], sharedName="total")
    start.operator("ASSIGN_VARIABLE", [start_handle, start.constant(np.zeros(1, "f"))], [])
    start.graph.outputs = []
    graph.model.subgraphs.append(start.graph)
    graph.operator("CALL_ONCE", [], [], initSubgraphIndex=1)
    graph.operator("VAR_HANDLE", [], [handle], sharedName="total")
    graph.operator("READ_VARIABLE", [handle], [value])
    total = graph.op("ADD", [x, value])
    graph.operator("ASSIGN_VARIABLE", [handle, total], [])
    with ie.load(graph.save(tmp_path / "m.tflite", [total]), "tflite") as session:
        assert [session.run([2])[0].item() for _ in range(2)] == [2, 4]
        session.reset()
        assert session.run([2])[0].item() == 2


@pytest.mark.parametrize("kernel", [3, 65])
def test_a_dynamic_image_loads_though_its_stated_size_is_below_the_kernels(tmp_path, kernel):
    g = GraphBuilder()
    weights, bias = np.ones((1, kernel, kernel, 1), np.float32), np.zeros(1, np.float32)
    inputs = [g.input("x", [-1, -1, -1, 1]), g.constant(weights), g.constant(bias)]
    y = g.op("CONV_2D", inputs, strideH=1, strideW=1, padding=1)
    with ie.load(g.save(tmp_path / "m.tflite", [y]), "tflite") as session:
        with pytest.raises(ie.InputError, match="cannot take inputs of the shapes"):
            session.run(np.ones((1, 1, 1, 1)))
        (result,) = session.run(np.ones((1, kernel, kernel + 1, 1)))
    assert result.tolist() == [[[[kernel**2]] * 2]]


@pytest.mark.parametrize("others", [0, 1])
def test_an_output_may_be_empty(tmp_path, others):
    g = GraphBuilder()
    x = g.input("x", [3], "bool")
    outputs = [g.op("WHERE", [x], [-1, 1], "int64"), *[g.op("LOGICAL_NOT", [x])] * others]
    with ie.load(g.save(tmp_path / "m.tflite", outputs), "tflite") as session:
        found, *rest = session.run([False] * 3)
        assert (found.shape, found.dtype) == ((0, 1), np.int64)
        assert [y.tolist() for y in rest] == [[True] * 3] * others
        assert session.run([False, True, False])[0].tolist() == [[1]]


def test_a_lack_of_memory_is_named_and_may_pass(tmp_path):
    g = GraphBuilder()
    model = g.save(tmp_path / "m.tflite", [g.op("RELU", [g.input("x", [1, 8000, 8000, 1])])])
    code = """if True:
        import resource, sys, ai_edge_litert.interpreter, inference_engine as ie
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (100 << 20),) * 2)
        try:
            ie.load(sys.argv[1], "tflite")
        except ie.ModelError as error:
            print(error.transient, error)
    """
    printed = python(code, model).stdout
    assert printed.startswith("True") and "allocate memory" in printed
