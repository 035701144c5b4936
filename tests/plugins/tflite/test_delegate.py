"""[TFLITE] delegate, on the real LiteRT and a C double of a delegate."""

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.testing import GraphBuilder
from inference_engine_tflite.delegate import count_delegated
from tests.doubles.delegate import build_delegate, chain_model
from tests.support import compile_library, python, shared

X = np.array([[1, 2, 3, 4]], np.float32)


@pytest.fixture
def double(tmp_path):
    return lambda **behaviour: build_delegate(tmp_path, "libdouble.so", **behaviour)


@pytest.mark.parametrize("isolation", ["none", "process"])
def test_the_delegate_that_the_ini_names_computes(double, ini, tmp_path, isolation):
    delegate = double()
    config = ini(f"[TFLITE]\ndelegate = ./libdouble.so\nisolation = {isolation}\nverify = no")
    model = chain_model(tmp_path / "m.tflite", "ADD", "MUL")
    with ie.load(model, "tflite", config=config) as session:
        assert session.run(X)[0].tolist() == [[12, 15, 18, 21]]
    assert delegate.calls() == ["create", "init 2", "compile on npu", "invoke", "free", "destroy"]


@pytest.mark.parametrize(
    ("operators", "shares", "expected"),
    [
        (["ADD", "MUL", "ADD"], {"libdouble.so": 3}, (X + 3) * 3 + 3),
        (["ADD", "MUL", "SUB"], {"libdouble.so": 2, "tflite": 1}, (X + 3) * 3 - 3),
        (["SUB", "SUB", "MUL"], {"libdouble.so": 1, "tflite": 2}, (X - 6) * 3),
        (["ADD", "SUB", "MUL", "ADD"], {"libdouble.so": 3, "tflite": 1}, X * 3 + 3),
    ],
)
def test_the_route_counts_what_the_delegate_took(double, tmp_path, operators, shares, expected):
    model = chain_model(tmp_path / "m.tflite", *operators)
    with ie.load(model, "tflite", delegate=double().path) as session:
        np.testing.assert_array_equal(session.run(X)[0], expected)
        assert session.route.shares == shares
        note = f"took {shares['libdouble.so']} of {len(operators)} operators."
        assert any(reason.endswith(note) for reason in session.route.reasons)


def test_an_operator_that_feeds_two_branches_counts_once(double, tmp_path):
    graph = GraphBuilder()
    x = graph.input("x", [1, 4])
    twice = graph.op("ADD", [x, x])
    y = graph.op("ADD", [graph.op("MUL", [twice, twice]), graph.op("ADD", [twice, x])])
    model = graph.save(tmp_path / "m.tflite", [y, twice])
    with ie.load(model, "tflite", delegate=double().path) as session:
        assert session.route.shares == {"libdouble.so": 4}
        np.testing.assert_array_equal(session.run(X), [4 * X * X + 3 * X, 2 * X])


@pytest.mark.parametrize("first", [10, 70])
def test_the_count_is_exact_on_a_real_model(double, first):
    model = shared("models/deeplabv3_257_mv_gpu.tflite")
    with ie.load(model, "tflite", delegate=double(first=first).path, verify="no") as session:
        assert session.route.shares["libdouble.so"] == first
        assert sum(session.route.shares.values()) == 70


def test_a_delegate_may_provide_a_custom_operator(double, tmp_path):
    model = chain_model(tmp_path / "m.tflite", "edgetpu-custom-op")
    with ie.load(model, "tflite", delegate=double(first=1, flags=1).path) as session:
        assert session.route.shares == {"libdouble.so": 1}


def test_a_delegate_that_takes_nothing_is_refused_though_xnnpack_takes_all(double, tmp_path):
    delegate = double()
    model = chain_model(tmp_path / "m.tflite", "SUB", "SUB")
    with pytest.raises(ie.ModelError, match=r"took none of the 2 operators of m\.tflite"):
        ie.load(model, "tflite", delegate=delegate.path)
    assert not delegate.calls("invoke")


def test_options_reach_the_delegate(double, ini, add):
    delegate = double()
    config = ini("[TFLITE]\ndelegate = ./libdouble.so\ndelegate options = device_id:1, mode = a b")
    ie.load(add, "tflite", config=config).close()
    assert delegate.calls("option") == ["option device_id=1", "option mode=a b"]


def test_a_python_boolean_reaches_the_delegate_in_lower_case(double, add):
    delegate = double()
    options = {"allowed_cache_mode": True, "debug": False}
    ie.load(add, "tflite", delegate=delegate.path, delegate_options=options).close()
    assert delegate.calls("option") == ["option allowed_cache_mode=true", "option debug=false"]


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ("create", ie.BackendUnavailableError, "did not start: the double found no device"),
        ("silent", ie.BackendUnavailableError, "did not start: it gave no reason"),
        ("prepare", ie.ModelError, "the double cannot partition this graph"),
    ],
)
def test_a_fault_at_load_is_one_of_our_errors(double, add, fault, error, message):
    with pytest.raises(error, match=message):
        ie.load(add, "tflite", delegate=double(fault=fault).path)


def test_a_failed_invoke_gives_the_delegates_words(double, add):
    session = ie.load(add, "tflite", delegate=double(fault="invoke").path, verify="no")
    with session, pytest.raises(ie.InferenceError, match="the double cannot run its graph"):
        session.run(X)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "No such file"),
        ("int other;", "does not export tflite_plugin_create_delegate"),
        ("void tflite_plugin_create_delegate(void) {}", "export tflite_plugin_destroy_delegate"),
    ],
)
def test_a_library_that_is_no_delegate_is_refused_without_noise(tmp_path, add, source, message):
    library = tmp_path / "libother.so"
    if source:
        (tmp_path / "other.c").write_text(source)
        compile_library(library, tmp_path / "other.c")
    code = """if True:
        import sys, inference_engine as ie
        try:
            ie.load(sys.argv[1], "tflite", delegate=sys.argv[2])
        except ie.BackendUnavailableError as error:
            print(error)
    """
    result = python(code, add, library)
    assert message in result.stdout
    assert "Exception ignored" not in result.stderr


def test_a_runtime_that_cannot_list_its_operators_is_not_trusted():
    with pytest.raises(ie.BackendUnavailableError, match="cannot list its operators"):
        count_delegated(object())


def test_a_delegate_that_compiles_once_is_started_anew_for_each_size(double, tmp_path):
    delegate = double(fault="one-size")
    model = chain_model(tmp_path / "m.tflite", "ADD", shape=(-1, 4))
    with ie.load(model, "tflite", delegate=delegate.path, verify="no") as session:
        for rows in (1, 5, 5, 2):
            batch = np.arange(rows * 4, dtype=np.float32).reshape(rows, 4)
            np.testing.assert_array_equal(session.run(batch)[0], batch + 3)
    assert len(delegate.calls("create")) == len(delegate.calls("destroy")) == 3
