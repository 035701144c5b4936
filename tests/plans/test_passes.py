import numpy as np
import pytest

import inference_engine as ie
from inference_engine.models.tflite.irregular import irregularities
from inference_engine.testing import GraphBuilder
from tests.plans.graphs import X, full, graph_of, half_weights
from tests.support import python, require, shared

THREES, NEGATED = full(3), -X


def three(builder):
    return builder.constant(THREES)


def x(builder):
    return builder.input("x", [1, 4])


def unused_first(builder):
    builder.input("unused", [1, 4])
    return [builder.op("NEG", [x(builder)])]


def idle_operator(builder):
    builder.op("ABS", [given := x(builder)])
    return [builder.op("NEG", [given])]


# How to build it, its inputs, its outputs, and what the scan finds.
CASES = {
    "constant output": (
        lambda b: [b.op("NEG", [x(b)]), three(b)],
        [X],
        [NEGATED, THREES],
        ["a constant output"],
    ),
    "constant output and operand": (
        lambda b: [c := three(b), b.op("ADD", [x(b), c])],
        [X],
        [THREES, X + 3],
        ["a constant output"],
    ),
    "output computed from constants": (
        lambda b: [b.op("NEG", [x(b)]), b.op("ABS", [b.op("NEG", [three(b)])])],
        [X],
        [NEGATED, THREES],
        ["a constant output"],
    ),
    "constant only": (
        lambda b: [three(b)],
        [],
        [THREES],
        ["no inputs", "no operators", "a constant output"],
    ),
    "no inputs": (
        lambda b: [b.op("MUL", [three(b), three(b)])],
        [],
        [full(9)],
        ["no inputs", "a constant output"],
    ),
    "passthrough only": (
        lambda b: [x(b)],
        [X],
        [X],
        ["no operators", "an input that is passed straight out"],
    ),
    "passthrough and operator": (
        lambda b: [given := x(b), b.op("NEG", [given])],
        [X],
        [X, NEGATED],
        ["an input that is passed straight out"],
    ),
    "duplicate": (
        lambda b: [b.op("NEG", [x(b)])] * 2,
        [X],
        [NEGATED, NEGATED],
        ["an output that is listed twice"],
    ),
    "unused input": (unused_first, [THREES, X], [NEGATED], ["an unused input"]),
    "idle operator": (idle_operator, [X], [NEGATED], ["an operator whose result is unused"]),
}


@pytest.mark.parametrize("case", CASES)
def test_an_irregular_graph_runs_on_a_backend_that_refuses_such_graphs(case, load, tmp_path):
    build, inputs, expected, found = CASES[case]
    builder = GraphBuilder()
    path = builder.save(tmp_path / "m.tflite", build(builder))
    assert irregularities(graph_of((tmp_path / "m.tflite").read_bytes()).model) == found
    session, plain = load(path), load(path, backend="tflite")
    assert (session.inputs, session.outputs) == (plain.inputs, plain.outputs)
    assert any(found[-1] in reason for reason in session.route.reasons)
    assert not any("plan" in reason.split() for reason in plain.route.reasons)
    for _ in range(2):
        given = [array.copy() for array in inputs]
        results = session.run(*given)
        for result, wanted in zip(results, expected, strict=True):
            np.testing.assert_array_equal(result, wanted, strict=True)
            result[...] = 99  # It is the caller's: no other output, input or later run sees this.
        np.testing.assert_array_equal(given, inputs)
    out = [np.empty_like(wanted) for wanted in expected]
    session.run(*inputs, out=out)
    np.testing.assert_array_equal(out, expected)


IRREGULAR = [
    "const_only", "const_output", "const_output_and_used", "const_shared", "no_inputs",
    "passthrough_and_op", "passthrough_only", "duplicate_output", "unused_input",
]  # fmt: skip


@pytest.mark.parametrize("backend", ["tflite", "one", "opencv", "armnn"])
@pytest.mark.parametrize("name", IRREGULAR)
def test_the_public_edge_graphs_are_right_with_no_setting(name, backend):
    case = np.load(shared(f"cases/graphs/{name}.npz"))
    require(backend)
    with ie.load(shared(f"cases/graphs/{name}.tflite"), backend) as session:
        assert [spec.name for spec in session.inputs] == list(case["inn"])
        assert [spec.name for spec in session.outputs] == list(case["outn"])
        results = session.run(*(case[f"x{i}"] for i in range(len(session.inputs))))
        assert set(session.route.shares) <= {backend}
    for number, result in enumerate(results):
        np.testing.assert_allclose(result, case[f"y{number}"], rtol=1e-6)


def test_a_constant_shared_across_backends_is_written_into_each_segment(load, four):
    session = load(four, op_backends="MUL:beta, SUB:gamma")
    assert [len(step.inputs) for step in session._runner.serving.runner.plan.steps] == [1, 1, 1, 1]
    assert session.run(X)[0].tolist() == [[-4, -6, -8, -10]]


def test_weights_unpacked_by_another_backend_stay_constants(load, tmp_path):
    session = load(
        half_weights(tmp_path / "m.tflite"), "[ALPHA]\nrefuses = DEQUANTIZE", op_fallback="tflite"
    )
    assert session.route.shares == {"alpha": 2, "tflite": 1}
    (step,) = session._runner.serving.runner.plan.steps
    assert (step.backend, len(step.inputs)) == ("alpha", 1)
    assert session.run(X)[0].tolist() == [[-2, -3, -4, -5]]


def test_unpacking_weights_comes_under_the_load_timeout_and_keeps_no_worker(load, tmp_path):
    model = half_weights(tmp_path / "m.tflite")
    session = load(model, "[BETA]\ndelay = 0.2", op_backends="DEQUANTIZE:beta", timeout=0.01)
    assert session.route.shares == {"alpha": 2, "beta": 1}
    assert len(session.worker_pids) == 1


@pytest.mark.parametrize("backend", ["alpha", "tflite"])
def test_an_input_that_is_listed_twice_takes_the_later_value(load, tmp_path, backend):
    builder = GraphBuilder()
    builder.graph.inputs.append(given := x(builder))
    model = builder.save(tmp_path / "m.tflite", [builder.op("NEG", [given])])
    session = load(model, backend=backend, op_fallback="beta")
    assert session.run(THREES, X)[0].tolist() == NEGATED.tolist()


def test_unpacked_weights_as_an_output_are_not_held_to_the_zeros_of_litert(load, tmp_path):
    builder = GraphBuilder()
    weights = builder.op("DEQUANTIZE", [builder.constant(full(3, dtype=np.float16))], None, "f4")
    model = builder.save(tmp_path / "m.tflite", [builder.op("ADD", [x(builder), weights]), weights])
    session = load(model, "[ALPHA]\nrefuses = DEQUANTIZE", op_fallback="tflite")
    assert [y.tolist() for y in session.run(X)] == [(X + 3).tolist(), THREES.tolist()]
    assert "Verified" in " ".join(session.route.reasons)


def test_an_output_that_nothing_computes_is_refused(load, tmp_path):
    builder = GraphBuilder()
    outputs = [builder.op("NEG", [x(builder)]), builder.tensor("orphan", [1, 4])]
    with pytest.raises(ie.ModelError, match='"orphan", that no operator computes'):
        load(builder.save(tmp_path / "m.tflite", outputs))


HEAVY = """
import sys, inference_engine as ie
ie.load(sys.argv[1], sys.argv[2], isolation="process", **eval(sys.argv[3])).close()
heavy = ("inference_engine.plans.", "inference_engine.models.tflite.irregular", "flatbuffers")
print(*sorted(m for m in sys.modules if m.startswith(heavy)))
"""


@pytest.mark.parametrize(
    ("backend", "imported"), [("tflite", ""), ("alpha", "inference_engine.models.tflite.irregular")]
)
def test_a_regular_model_imports_neither_the_schema_nor_the_stages(load, four, backend, imported):
    result = python(HEAVY, four, backend, {})
    assert (result.returncode, result.stdout.strip()) == (0, imported)


def test_a_model_remembered_to_need_no_plan_does_not_import_the_schema(load, four):
    first, second = (python(HEAVY, four, "alpha", {"op_fallback": "tflite"}) for _ in range(2))
    assert "flatbuffers" in first.stdout
    assert second.returncode == 0
    assert "flatbuffers" not in second.stdout
