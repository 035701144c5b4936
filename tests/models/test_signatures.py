import numpy as np
import pytest

import inference_engine as ie
from inference_engine.models.reader import read_source
from inference_engine.models.schema import pack, unpack
from inference_engine.testing import GraphBuilder
from tests.models.handmade import two_signatures
from tests.support import require, shared

LEFT, RIGHT, GAP = [[5, 7]], [[1, 2]], [[14, 15]]


@pytest.mark.parametrize(
    ("backend", "format"),
    [("tflite", "tflite"), ("mlapi", "tflite"), ("one", "tflite"), ("one", "circle"),
     ("opencv", "tflite")],
)  # fmt: skip
def test_any_backend_runs_the_signature_that_is_named(backend, format):
    require(backend)
    with ie.load(two_signatures(format=format).build(), backend, signature="subtract") as session:
        assert session.infer({"left": LEFT, "right": RIGHT})["gap"].tolist() == GAP
        assert session.run(RIGHT, LEFT)[0].tolist() == GAP


def test_the_default_is_serving_default_wherever_it_lies(caplog):
    with ie.load(two_signatures(second="serving_default").build()) as session:
        assert list(session.signatures) == ["negate", "serving_default"]
        assert session.run(RIGHT, LEFT)[0].tolist() == GAP
    assert not caplog.records


@pytest.mark.parametrize("kind", [ie.load, ie.Pool])
def test_without_a_default_running_needs_a_choice(kind):
    with kind(two_signatures().build()) as model:
        (name,) = model.signatures["negate"].inputs
        given = {name: np.ones(model.inputs[0].shape, np.float32)}
        for _ in range(2):
            with pytest.raises(ie.InputError, match=r'"negate" and "subtract".* signature='):
                model.run(*given.values()) if kind is ie.load else model.submit(
                    *given.values()
                ).result()
            (negated,) = model.infer(given, signature="negate").values()
            assert (negated == -1).all()


def test_an_unknown_signature_is_refused_with_the_known_ones(add):
    with pytest.raises(ie.ModelError, match=r'Did you mean subtract\? It has "negate" and'):
        ie.load(two_signatures().build(), signature="substract")
    with pytest.raises(ie.ModelError, match="has no named signatures"):
        ie.load(add, signature="encode")


def test_a_dict_takes_either_kind_of_name():
    with ie.load(two_signatures().build(), signature="subtract") as session:
        for left, right in [("left", "right"), ("second_left:0", "second_right:0"),
                            ("left", "second_right:0")]:  # fmt: skip
            assert session.run({left: LEFT, right: RIGHT})[0].tolist() == GAP
        for names, words in [(["left", "second_left:0"], '"left" is given twice'),
                             (["left"], '"right" is missing'),
                             (["left", "rihgt"], "Did you mean right")]:  # fmt: skip
            with pytest.raises(ie.InputError, match=words):
                session.run(dict.fromkeys(names, LEFT))


def test_weights_after_the_flatbuffer_move_with_a_chosen_signature():
    graph = two_signatures()
    buffer = graph.model.buffers[-1]
    weights, buffer.data, buffer.offset, buffer.size = buffer.data.tobytes(), None, 4096, 8
    data = pack(graph.model, "tflite").ljust(4096, b"\0") + weights
    with ie.load(data, "tflite", signature="subtract") as session:
        assert session.run(RIGHT, LEFT)[0].tolist() == GAP


def test_a_chosen_graph_can_still_be_called_by_another():
    graph = GraphBuilder()
    flag, x = graph.input("flag", [1], "bool"), graph.input("x", [1])
    y = graph.op("IF", [flag, x], [1], "float32", thenSubgraphIndex=1, elseSubgraphIndex=1)
    graph.signature("outer", {"flag": flag, "x": x}, {"y": y})
    graph.subgraph("inner")
    x = graph.input("x", [1])
    graph.signature("inner", {"x": x}, {"y": graph.op("NEG", [x])})
    with ie.load(graph.build(), "tflite", signature="inner") as session:
        assert session.run([2])[0] == -2
        assert session.infer({"flag": [True], "x": [3]}, signature="outer")["y"] == -3


def test_a_converters_names():
    a, b, c = (np.full((1, 4), value, np.float32) for value in (1, 20, 300))
    with ie.load(shared("cases/field/converter-signatures/named.tflite")) as session:
        found = session.infer({"a": a, "b": b, "c": c})
    wanted = {"boxes": -19, "classes": 10, "scores": 320, "count": 900}
    assert {name: array[0, 0] for name, array in found.items()} == wanted


@pytest.mark.parametrize("isolation", ["none", "process"])
def test_a_converters_entry_points_share_a_variable(isolation):
    model = shared("cases/field/converter-signatures/shared-state.tflite")
    with ie.load(model, signature="step", isolation=isolation) as session:
        session.infer({"x": [40]}, signature="restore")
        assert session.infer({"x": [2]})["total"] == 42


@pytest.mark.parametrize(
    ("case", "name"), [("signature-names", None), ("two-signatures", "encode")]
)
def test_field_cases(case, name):
    data = np.load(shared(f"cases/field/{case}/data.npz"))
    with ie.load(shared(f"cases/field/{case}/model.tflite"), signature=name) as session:
        found = session.infer({key[3:]: data[key] for key in data if key.startswith("in_")})
    assert {f"out_{key}" for key in found} == {key for key in data if key.startswith("out_")}
    for key, array in found.items():
        np.testing.assert_allclose(array, data[f"out_{key}"], rtol=1e-5)


def test_large_weights_stay_aligned_when_packed_and_when_a_signature_is_chosen(tmp_path):
    graph, ramp = two_signatures(), np.arange(300_001, dtype=np.float32)
    graph.subgraph("large")
    y = graph.op("ADD", [graph.constant(ramp), x := graph.input("x", [1])])
    graph.signature("large", {"x": x}, {"y": graph.op("SUB", [y, graph.constant(-2 * ramp)])})
    (tmp_path / "m.tflite").write_bytes(pack(unpack(graph.build(), "tflite"), "tflite"))
    source = read_source(tmp_path / "m.tflite", signature="large")
    for form in (*source.files, *source.forms):
        data = bytes(form.buffer)
        assert [data.index(weights.tobytes()) % 16 for weights in (ramp, -2 * ramp)] == [0, 0]
    with ie.load(source) as session:
        np.testing.assert_array_equal(session.run([1])[0], 3 * ramp + 1)
