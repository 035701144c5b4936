"""Ctrl-C is raised before each line of a call in turn, and the calls after it must be right."""

import contextlib
import itertools
import sys

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.testing import GraphBuilder
from tests.support import add_model, counter_model, require


def interrupted(call, step):
    """Whether the call got as far as its line of this number, among the product's."""
    lines = itertools.count()

    def trace(frame, event, argument):
        if not frame.f_globals.get("__name__", "").startswith("inference_engine"):
            return None
        if event == "line" and next(lines) == step:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


def check_shape_changes(session, steps):
    def run(rows, value):
        (y,) = session.run(np.full((rows, 4), value, np.float32))
        assert y.tolist() == [[value + 2] * 4] * rows

    for step in steps:
        run(1, step)
        if not interrupted(lambda: run(3, -1), step):
            break
        for rows in (1, 3) if step % 2 else (3, 1):
            run(rows, step + 0.5)
    assert step > 30


@pytest.mark.parametrize("options", [{}, {"float_io": True, "spot_check": 1000}], ids=str)
def test_in_process(tmp_path, options):
    with ie.load(add_model(tmp_path / "m.tflite", (-1, 4)), "tflite", **options) as session:
        check_shape_changes(session, itertools.count())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("tflite", {"isolation": "process"}),
        ("one", {"isolation": "none", "verify": "no"}),
        ("opencv", {"isolation": "none", "verify": "no"}),
        ("tflite", {"op_backends": "0:one", "verify": "no"}),
    ],
    ids=str,
)
def test_on_other_routes(tmp_path, backend, options):
    require(backend, "one")
    graph = GraphBuilder()
    one = graph.constant(np.ones((1, 1), np.float32))
    half_way = graph.op("ADD", [graph.input("x", (-1, 4)), one])
    model = graph.save(tmp_path / "m.tflite", [graph.op("ADD", [half_way, one], name="y")])
    with ie.load(model, backend, **options) as session:
        # Each interrupt costs a new worker or a new compilation, so the steps thin out.
        check_shape_changes(session, (2 * n + int(1.06**n) for n in itertools.count()))


def test_a_stateful_model_is_never_a_step_ahead_in_silence(tmp_path):
    x = np.ones((1, 4), np.float32)
    with ie.load(counter_model(tmp_path / "m.tflite"), "tflite") as session:
        refusals = 0
        for step in itertools.count():
            session.reset()
            session.run(x)
            runs = session.stats.runs
            if not interrupted(lambda: session.run(x), step):
                break
            with contextlib.suppress(ie.InferenceError):
                refusals += 1
                assert session.run(x)[0][0, 0] == 1 + session.stats.runs - runs
                refusals -= 1
    assert refusals > 5
