"""Signatures and metadata, as an app meets them."""

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.testing import GraphBuilder
from tests.support import cli, quantized_model, require, shared

A, B = np.float32([[5, 6]]), np.float32([[1, 2]])


@pytest.fixture
def two(tmp_path):
    """`serving_default` gives left - right, from inputs stored in the other order. `flip` is -x."""
    graph = GraphBuilder()
    right, left = graph.input("r:0", [1, 2]), graph.input("l:0", [1, 2])
    gap = graph.op("SUB", [left, right], name="out:0")
    graph.signature("serving_default", {"left": left, "right": right}, {"gap": gap})
    graph.subgraph("flip")
    x = graph.input("x:0", [1, 2])
    graph.signature("flip", {"x": x}, {"minus": graph.op("NEG", [x])})
    return graph.save(tmp_path / "two.tflite")


def lists(outputs):
    return {name: array.tolist() for name, array in outputs.items()}


@pytest.mark.parametrize("isolation", ["none", "process"])
@pytest.mark.parametrize("make", [ie.load, ie.Pool])
def test_infer_goes_by_name_and_reaches_every_signature(two, make, isolation):
    with make(two, "tflite", isolation=isolation) as model:
        assert sorted(model.signatures) == ["flip", "serving_default"]
        assert lists(model.infer({"left": A, "right": B})) == {"gap": [[4, 4]]}
        assert lists(model.infer({"l:0": A, "r:0": B})) == {"gap": [[4, 4]]}
        assert lists(model.infer({"x": A}, signature="flip")) == {"minus": [[-5, -6]]}
        with pytest.raises(ie.ModelError, match=r'Did you mean "?flip'):
            model.infer({"x": A}, signature="flop")
        with pytest.raises(ie.InputError, match="takes a dict"):
            model.infer([A, B])
        assert model.stats.runs == 3


def test_positional_order_is_the_graphs(two):
    with ie.load(two) as session:
        assert session.run(A, B)[0].tolist() == [[-4, -4]]
        assert session.run({"left": A, "right": B})[0].tolist() == [[4, 4]]


@pytest.mark.parametrize("backend", ["tflite", "mlapi", "one"])
def test_a_signature_can_be_loaded_on_any_backend(two, backend):
    require(backend)
    with ie.load(two) as whole, ie.load(two, backend, signature="flip") as session:
        assert lists(session.infer({"x": A})) == {"minus": [[-5, -6]]}
        assert session.digest == whole.digest


def test_without_signatures_the_keys_are_the_tensors_names(tmp_path):
    with ie.load(quantized_model(tmp_path / "m.tflite"), float_io=True) as session:
        assert not session.signatures
        assert lists(session.infer({"x": [[1.0, 2, 3, 4]]})) == {"y": [[2, 4, 6, 8]]}


@pytest.mark.parametrize("isolation", ["none", "process"])
def test_entry_points_share_their_variables(isolation):
    model = shared("cases/field/converter-signatures/shared-state.tflite")
    with ie.load(model, signature="step", isolation=isolation) as session:
        (spec,) = session.inputs

        def call(signature, value):
            x = np.full(spec.shape, value, spec.dtype)
            (total,) = session.infer({"x": x}, signature=signature).values()
            return total.flat[0]

        call("restore", 10)
        assert [call("step", 1), call(None, 2)] == [11, 13]


def test_preprocess_applies_the_metadata():
    with ie.load(shared("vision/mobilenet_float_metadata.tflite")) as session:
        (scores,) = session.run(session.preprocess(shared("vision/burger.jpg")))
    assert session.labels[scores.argmax()] == "cheeseburger"


def test_a_descriptors_labels_that_do_not_fit_are_refused_at_load(add, tmp_path):
    (tmp_path / "labels.txt").write_text("a\nb\nc\n")
    (tmp_path / "m.yaml").write_text("model: add.tflite\nlabels: labels.txt\n")
    for load in (ie.load, ie.Pool):
        with pytest.raises(ie.ModelError, match="3 labels for 4 scores"):
            load(tmp_path / "m.yaml")
    assert cli("doctor", "--models", tmp_path, "-b", "tflite", "-d", "cpu").returncode == 1
