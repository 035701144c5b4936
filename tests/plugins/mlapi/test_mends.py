"""What the real filters get wrong, which the double does too, is made right."""

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.models.formats import make_model
from inference_engine.testing import GraphBuilder
from inference_engine_mlapi import capi, filters
from inference_engine_mlapi.library import Library
from inference_engine_mlapi.single import SingleRunner
from tests.support import python

X, FIVES = np.float32([[1, 2, 3, 4]]), np.full((1, 4), 5, np.float32)
VALUES = {"x": X, "c": FIVES, "y": 2 * X + 1}
IRREGULAR = ["x", "c", "xy", "yc", "yy", "cyxcy"]


@pytest.fixture
def giving(tmp_path):
    """Writes a model whose outputs are these keys of VALUES. Its y uses the constant c."""

    def write(names):
        graph = GraphBuilder()
        x, c = graph.input("x", X.shape), graph.constant(FIVES, "c")
        more = graph.op("ADD", [graph.op("ADD", [x, x]), c])
        y = graph.op("SUB", [more, graph.constant(FIVES - 1)], name="y")
        return graph.save(tmp_path / "m.tflite", [{"x": x, "c": c, "y": y}[n] for n in names])

    return write


@pytest.mark.parametrize("provider", ["auto", "platform"])
@pytest.mark.parametrize("names", IRREGULAR)
def test_outputs_that_no_operator_writes_are_right(load, platform, giving, names, provider):
    with load(giving(names), provider=provider) as session:
        assert session.route.provider == ("builtin" if provider == "auto" else "platform")
        assert "".join(spec.name for spec in session.outputs) == names
        for _ in range(2):
            results = session.run(X)
            np.testing.assert_array_equal(results, [VALUES[name] for name in names], strict=True)
            for result in results:
                result += 1  # Each is the caller's own.
    assert X[0, 0] == 1 and platform.live() == {}


def test_left_alone_the_filter_does_not_write_them(libraries, generation, giving):
    with open(giving("yxcy"), "rb") as file:
        model = make_model(["m.tflite"], [file.read()], [])
    library, filter = Library(str(libraries[generation])), filters.FILTERS["tflite"]
    with SingleRunner(library, filter, model, capi.HW_CPU, "") as runner:
        written = [bool(result.any()) for result in runner.run([X])]
    assert written == [generation == "rank16", False, False, True]


def test_an_output_that_tflite_may_compute_only_once_is_builtin_or_refused(load, tmp_path):
    graph = GraphBuilder()
    sizes = graph.op("SHAPE", [graph.input("x", [1, 4])], [2], "int32", outType=2)
    path = graph.save(tmp_path / "m.tflite", [graph.op("NEG", [sizes])])
    with load(path) as session:
        assert session.run(X)[0].tolist() == [-1, -4]
    with pytest.raises(ie.ModelError, match="output 0, which never varies"):
        load(path, provider="platform")


@pytest.mark.parametrize("generation", ["rank16"])
def test_rows_past_a_detectors_count_are_zero(load, tmp_path):
    graph = GraphBuilder()
    shapes = [1, 8, 4], [1, 8], [1, 8], [1]
    outputs = [graph.tensor(None, shape) for shape in shapes]
    graph.operator("TFLite_Detection_PostProcess", [graph.input("x", [1])], outputs)
    with load(graph.save(tmp_path / "m.tflite", outputs), provider="platform") as session:
        boxes, classes, scores, count = session.run([1.0])  # The double gives 3, 4, 5 and 6.
    assert count.tolist() == [6] and boxes.tolist() == [[[3] * 4] * 6 + [[0] * 4] * 2]
    assert (classes.tolist(), scores.tolist()) == ([[4] * 6 + [0] * 2], [[5] * 6 + [0] * 2])


@pytest.mark.parametrize("fails", [0, 1])
def test_xnnpack_is_asked_for_and_done_without_where_it_fails(load, platform, affine, fails):
    platform.set(xnnpack_fails=fails)
    with load(affine(), provider="platform", threads=2) as session:
        assert session.run(X)[0].tolist() == [[3, 5, 7, 9]]
        assert ("does not open with XNNPACK" in " ".join(session.route.reasons)) == fails
    asked = [call.arguments[-1] for call in platform.calls("open")]
    assert asked == ["Delegate:XNNPACK,NumThreads:2", "NumThreads:2"][: 1 + fails]


def test_nnfw_takes_a_dynamic_batch(load, generation, affine):
    with load(affine((-1, 4)), "one", provider="platform", isolation="process") as session:
        for count in (1, 3, 17, 2) if generation == "rank16" else (1,):
            x = X.repeat(count, 0)
            np.testing.assert_array_equal(session.run(x)[0], 2 * x + 1, strict=True)


def test_left_alone_nnfw_dies_of_a_dynamic_batch(libraries, affine):
    code = """if True:
        import sys, inference_engine as ie
        from inference_engine_mlapi import mends
        mends.without_dynamic_sizes = lambda model: model
        ie.load(sys.argv[1], "one", mlapi_library=sys.argv[2], isolation="none", verify="no")
    """
    assert python(code, affine((-1, 4)), libraries["rank16"]).returncode == -5


def test_strings_are_builtin_or_refused(load, tmp_path):
    graph = GraphBuilder()
    words = graph.constant(np.array([b"cat", b"dog"], object))
    y = graph.op("GATHER", [words, graph.input("n", [1], "int32")], [1], "string", name="word")
    path = graph.save(tmp_path / "m.tflite", [y])
    with load(path) as session:
        assert session.run([1])[0].tolist() == [b"dog"]
    with pytest.raises(ie.ModelError, match='no string tensors, and output "word"'):
        load(path, provider="platform")
