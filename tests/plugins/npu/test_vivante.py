"""VIVANTE from the app's side, on a C double of the delegate."""

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.runner import Model, RunnerSpec, open_runner
from inference_engine.testing import GraphBuilder
from tests.doubles.delegate import build_delegate, chain_model
from tests.support import ROOT, shared

X = np.array([[1, 2, 3, 4]], np.float32)


def test_an_npu_request_is_computed_by_the_delegate(board, tmp_path):
    delegate = build_delegate(tmp_path)
    model = chain_model(tmp_path / "m.tflite", "ADD", "MUL", "SUB")
    with ie.load(model, device="npu", config=board(delegate)) as session:
        assert session.run(X)[0].tolist() == [[9, 12, 15, 18]]
        route = session.route
    assert (route.runtime, route.framework, route.isolation) == ("vivante", "mlapi", "process")
    assert route.version.startswith("libvx_delegate.so on LiteRT ")
    assert route.shares == {"libvx_delegate.so": 2, "tflite": 1}
    assert "The delegate libvx_delegate.so took 2 of 3 operators." in route.reasons
    assert "LiteRT runs the other 1 on the CPU." in route.reasons
    assert delegate.calls("invoke", "free", "destroy") == ["invoke", "invoke", "free", "destroy"]


def test_by_default_a_delegate_that_computes_wrongly_is_refused(board, tmp_path):
    config = board(build_delegate(tmp_path, first=1), verify=None)  # It gives zeros for a SUB.
    with ie.load(chain_model(tmp_path / "add.tflite", "ADD"), "vivante", config=config) as session:
        assert any(reason.startswith("Verified") for reason in session.route.reasons)
    with pytest.raises(ie.ModelError, match="tflite"):
        ie.load(chain_model(tmp_path / "sub.tflite", "SUB"), "vivante", config=config)


@pytest.mark.parametrize(
    ("defect", "served"),
    [("", "tflite_runtime 2.11.1"), ("def Interpreter(**_): raise SystemError", "LiteRT")],
)
def test_the_boards_own_runtime_is_preferred_where_it_works(
    board, tmp_path, monkeypatch, add, defect, served
):
    (package := tmp_path / "board" / "tflite_runtime").mkdir(parents=True)
    (package / "__init__.py").write_text("__version__ = '2.11.1'")
    (package / "interpreter.py").write_text(f"from ai_edge_litert.interpreter import *\n{defect}")
    monkeypatch.setenv("PYTHONPATH", str(package.parent))
    monkeypatch.syspath_prepend(package.parent)
    config = board(build_delegate(tmp_path))
    with ie.load(add, "vivante", config=config) as npu, ie.load(add, config=config) as cpu:
        assert npu.route.version.startswith(f"libvx_delegate.so on {served}")
        assert ("does not work with NumPy" in " ".join(npu.route.reasons)) == bool(defect)
        assert cpu.route.version.startswith("LiteRT")
        assert npu.run(X)[0].tolist() == [[3, 4, 5, 6]]


def test_a_cpu_request_never_meets_the_delegate(board, tmp_path, add):
    delegate = build_delegate(tmp_path)
    with ie.load(add, config=board(delegate)) as session:
        assert session.run(X)[0].tolist() == [[3, 4, 5, 6]]
    assert delegate.calls() == []


@pytest.mark.parametrize(
    ("present", "chosen"),
    [
        (["libteflon.so"], "libteflon.so"),
        (["libteflon.so", "libvx_delegate.so"], "libvx_delegate.so"),
    ],
)
def test_the_library_is_found_without_being_named(
    board, tmp_path, monkeypatch, add, present, chosen
):
    for name in present:
        build_delegate(tmp_path / "lib [x]", name)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "lib [x]"))
    with ie.load(add, "vivante", config=board(None), isolation="none") as session:
        assert session.route.shares == {chosen: 1}


def test_the_example_ini_serves_an_npu_request(tmp_path, add):
    delegate = build_delegate(tmp_path)
    config = ROOT / "etc" / "imx8m-plus.ini"
    options = {"delegate": delegate.path, "device_node": delegate.log}
    with ie.load(add, device="npu", config=config, **options) as session:
        assert session.run(X)[0].tolist() == [[3, 4, 5, 6]]
        assert session.route.runtime == "vivante"


def test_a_model_that_the_npu_takes_none_of_runs_on_the_cpu_only_if_asked(board, tmp_path):
    config = board(build_delegate(tmp_path))
    model = chain_model(tmp_path / "m.tflite", "SUB")
    with pytest.raises(ie.ModelError, match="took none of the 1 operators"):
        ie.load(model, device="npu", config=config)
    with ie.load(model, device="npu,cpu", config=config) as session:
        assert (session.route.runtime, session.route.device) == ("tflite", "cpu")


@pytest.mark.parametrize("isolation", ["none", "process"])
def test_the_graph_is_compiled_at_load_and_never_for_the_gpu(board, tmp_path, add, isolation):
    delegate = build_delegate(tmp_path)
    with ie.load(add, "vivante", config=board(delegate), isolation=isolation) as session:
        assert delegate.calls() == ["create", "init 1", "compile on npu", "invoke"]
        session.run(X)
        assert delegate.calls()[4:] == ["invoke"]


def test_compiling_is_not_held_to_the_timeout_of_a_run(board, tmp_path, add):
    config = board(build_delegate(tmp_path, compile_ms=2500), "timeout = 2 s")
    with ie.load(add, "vivante", config=config) as session:
        assert session.run(X)[0].tolist() == [[3, 4, 5, 6]]


def test_compiling_is_held_to_the_load_timeout(board, tmp_path, add):
    config = board(build_delegate(tmp_path, compile_ms=600_000), "load timeout = 1 s")
    with pytest.raises(ie.InferenceTimeoutError):
        ie.load(add, "vivante", config=config)


def test_the_warm_up_leaves_no_state_behind(board, tmp_path):
    graph = GraphBuilder()
    one = graph.constant(np.ones([1, 1], np.float32))
    x = graph.op("ADD", [graph.input("x", [1, 1]), one])
    state = graph.tensor("state", [1, 1])
    graph.graph.tensors[state].isVariable = True
    no_bias = graph.constant(np.zeros([1], np.float32))
    total = graph.tensor("total", [1, 1])
    graph.operator("RNN", [x, one, one, no_bias, state], [total])
    model = graph.save(tmp_path / "sum.tflite", [total])
    with ie.load(model, "vivante", config=board(build_delegate(tmp_path))) as session:
        assert [session.run([[4.0]])[0].item() for _ in range(2)] == [5, 10]


def test_a_model_that_divides_by_its_input_can_be_warmed_up(board, tmp_path):
    graph = GraphBuilder()
    x, n = graph.input("x", [1]), graph.input("n", [1], "int32")
    outputs = [graph.op("ADD", [x, x]), graph.op("FLOOR_DIV", [graph.constant(np.int32([12])), n])]
    model = graph.save(tmp_path / "m.tflite", outputs)
    with ie.load(model, "vivante", config=board(build_delegate(tmp_path))) as session:
        assert [y.item() for y in session.run([1.5], [4])] == [3, 3]


def test_a_dynamic_dimension_loads_as_1_and_other_sizes_are_refused(board, tmp_path):
    model = chain_model(tmp_path / "m.tflite", "ADD", shape=[-1, 4])
    with ie.load(model, "vivante", config=board(build_delegate(tmp_path))) as session:
        assert session.inputs[0].shape == (1, 4)
        with pytest.raises(ie.InputError, match=r"needs float32\[1,4\], got float32\[2,4\]"):
            session.run(np.ones([2, 4], np.float32))
        assert session.run(X)[0].tolist() == [[4, 5, 6, 7]]


def test_a_public_case_gives_its_published_outputs(board, tmp_path):
    graph_path = shared("cases/graphs/control_add_const.tflite")
    case = np.load(graph_path.with_suffix(".npz"))
    with ie.load(graph_path, "vivante", config=board(build_delegate(tmp_path))) as session:
        np.testing.assert_array_equal(session.run(case["x0"])[0], case["y0"])


@pytest.mark.parametrize("installed", [True, False])
def test_a_compiled_network_without_the_ml_api_is_refused(board, tmp_path, installed):
    paths = [tmp_path / "net.nb", tmp_path / "libnet.so"]
    for path in paths:
        path.write_bytes(b"VPMN")
    config = board(build_delegate(tmp_path) if installed else None, "provider = builtin")
    with pytest.raises(ie.BackendUnavailableError, match="needs the platform ML API"):
        ie.load(paths, device="npu", config=config)


def test_a_compiled_network_needs_both_its_files(board, tmp_path):
    (tmp_path / "net.nb").write_bytes(b"VPMN")
    with pytest.raises(ie.ModelError, match="takes 2 files"):
        ie.load(tmp_path / "net.nb", device="npu", config=board(None))


def test_the_runner_alone_says_that_its_library_is_missing():
    runner = "inference_engine_npu.runner:vivante"
    with pytest.raises(ie.BackendUnavailableError, match="library is missing"):
        open_runner(RunnerSpec(runner=runner, model=Model(format="tflite"), device="npu"))
