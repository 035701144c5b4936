"""A model's other signatures, and string tensors, at the runner."""

import numpy as np
import pytest

from inference_engine.errors import InputError
from inference_engine.models.reader import read_source
from inference_engine.testing import GraphBuilder
from inference_engine_tflite.runner import TFLiteRunner
from tests.doubles.delegate import build_delegate
from tests.support import shared


def runner_of(model, signature=None, **options):
    return TFLiteRunner(read_source(model, signature=signature).forms[0], "cpu", options)


@pytest.mark.parametrize("main", ["step", "restore"])
@pytest.mark.parametrize("cached", ["yes", "no"])
def test_signatures_share_their_variables_until_a_reset(main, cached):
    model = shared("cases/field/converter-signatures/shared-state.tflite")
    with runner_of(model, main, weight_cache=cached) as runner:
        calls = [("step", 2), ("step", 3), ("restore", 10), ("step", 1)]
        totals = [runner.run_entry(name, [np.float32([x])])[0].item() for name, x in calls]
        assert totals == [2, 5, 10, 11]
        runner.reset()
        assert runner.run_entry("step", [np.float32([4])])[0].item() == 4


def two_graphs():
    g = GraphBuilder()
    x = g.input("x", [1])
    g.signature("serving_default", {"x": x}, {"y": g.op("ADD", [x, x])})
    g.subgraph("other")
    a, b = g.input("a", [-1]), g.input("b", [-1])
    places = g.op("WHERE", [g.op("LESS", [a, b], dtype="bool")], [-1, 1], "int64")
    g.signature("other", {"z": a, "y": b}, {"where": places, "gap": g.op("SUB", [a, b])})
    return g.build()


def test_another_signature_takes_any_size_and_may_give_an_empty_output():
    with runner_of(two_graphs()) as runner:
        places, gap = runner.run_entry("other", [np.float32([1, 5]), np.float32([2, 3])])
        assert (places.tolist(), gap.tolist()) == ([[0]], [-1, 2])
        assert runner.run([np.float32([4])])[0].tolist() == [8]
        places, gap = runner.run_entry("other", [np.float32([9]), np.float32([2])])
        assert (places.shape, gap.tolist()) == ((0, 1), [7])


def test_under_a_delegate_another_signature_is_not_resized(tmp_path):
    runner = runner_of(two_graphs(), delegate=str(build_delegate(tmp_path).path))
    with runner, pytest.raises(InputError, match="only the shapes in its file"):
        runner.run_entry("other", [np.float32([1, 5]), np.float32([2, 3])])


@pytest.mark.parametrize(
    ("shape", "given", "expected"),
    [
        ([-1], ["é", b"a\0", ""], ["é".encode(), b"a\0", b""]),
        ([-1], [], []),
        ([], b"a\0", b"a\0"),
        ([], "é", "é".encode()),
        ([], "", b""),
    ],
)
def test_strings_come_back_whole_as_bytes(shape, given, expected):
    g = GraphBuilder()
    y = g.op("RESHAPE", [g.input("x", shape, "string"), g.constant(np.int32(shape))])
    with runner_of(g.build([y])) as runner:
        (result,) = runner.run([np.array(given, object)])
    assert (result.dtype, result.tolist()) == (object, expected)


def test_an_output_whose_shape_follows_a_dynamic_input_stays_unknown():
    with runner_of(shared("cases/field/strings/lookup.tflite")) as runner:
        assert runner.outputs[0].dynamic
        assert runner.run([np.array(["a", "z", "b"], object)])[0].tolist() == [1, -1, 2]
