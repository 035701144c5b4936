import numpy as np
import pytest

import inference_engine as ie
from inference_engine.testing import GraphBuilder
from tests.support import shared


@pytest.fixture(scope="module", params=["none", "process"])
def join(request):
    """Gives its input's items picked backwards, and the constant word that `index` picks."""
    graph = GraphBuilder()
    text, index = graph.input("text", [2], "string"), graph.input("index", [1], "int32")
    backwards = graph.op("GATHER", [text, graph.constant(np.int32([1, 0]))])
    word = graph.op("GATHER", [graph.constant(np.array(["cat", "hündin"])), index], [1])
    with ie.load(graph.build([backwards, word]), isolation=request.param) as session:
        yield session


@pytest.mark.parametrize(
    "text", [["é", ""], [b"\xc3\xa9", ""], np.array(["é", ""]), np.array([b"\xc3\xa9", b""])]
)
def test_text_goes_in_and_comes_out(join, text):
    backwards, word = join.run(text, [1])
    assert (backwards.dtype, backwards.tolist()) == (object, [b"", "é".encode()])
    assert word.tolist() == ["hündin".encode()]


def test_bytes_keep_their_nuls(join):
    assert join.run([b"\0a\0", b"\xff"], [0])[0].tolist() == [b"\xff", b"\0a\0"]


@pytest.mark.parametrize(
    ("text", "words"),
    [(["a", 1], "of type int"), (np.array(["a", None]), "NoneType"), ("ab", "in a list"),
     (["a"], r"needs string\[2\], got string\[1\]"), (["\ud800", ""], "not text")],
)  # fmt: skip
def test_what_is_not_text_is_refused(join, text, words):
    with pytest.raises(ie.InputError, match=words):
        join.run(text, [0])


@pytest.mark.parametrize("isolation", ["none", "process"])
def test_a_converters_string_models(isolation):
    with ie.load(shared("cases/field/strings/lookup.tflite"), isolation=isolation) as session:
        assert session.run(["a", "z", "b"])[0].tolist() == [1, -1, 2]
    with ie.load(shared("cases/field/strings/label.tflite"), isolation=isolation) as session:
        assert session.run([[0, 9, 1]])[0].tolist() == [b"dog"]
