import time

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.isolation.remote import RemoteRunner
from inference_engine.verification import spot_checks
from tests.batches import answers, read_rows, sums, write_samples, x
from tests.doubles.faulty_runner import trigger
from tests.onnx_models import bare, parse
from tests.session.helpers import HELD, first
from tests.support import add_model, counter_model, require

ROWS = "(float[n,4] a) => (float[] y)"


@pytest.fixture
def add(tmp_path):
    return add_model(tmp_path / "add.tflite", (-1, 4))


@pytest.fixture
def held(gated, gate):
    """The outcomes of calls that all waited behind another, and the pool's stats."""

    def run(calls, **options):
        with gated(**{"max_batch": 8} | options) as pool:
            pool.submit(x(HELD))
            gate.wait_until_held()
            futures = list(map(pool.submit, calls))
            gate.open()
        return [future.exception() or future.result() for future in futures], pool.stats

    return run


def onnx_pool(tmp_path, text, **options):
    require("onnxruntime")
    (tmp_path / "m.onnx").write_bytes(parse(f"g {text}").SerializeToString())
    return ie.Pool(tmp_path / "m.onnx", "onnxruntime", **{"size": 1, "max_batch": 8} | options)


@pytest.mark.parametrize("isolation", ["none", "process"])
def test_waiting_calls_share_runs_and_each_gets_its_own_rows(held, isolation):
    results, stats = held(map(x, range(17)), isolation=isolation)
    assert [y.tolist() for (y,) in results] == [[[n + 2] * 4] for n in range(17)]
    assert all(y.base is None for (y,) in results)
    assert (stats.runs, stats.errors, stats.batches) == (18, 0, 2)


def test_only_equal_shapes_join_and_no_run_has_more_rows_than_allowed(held):
    sizes = [3, 1, 3, 5, 3, 1, 5]
    calls = [np.full((rows, 4), n, np.float32) for n, rows in enumerate(sizes)]
    results, stats = held(calls)
    assert [y.tolist() for (y,) in results] == [(call + 2).tolist() for call in calls]
    assert stats.batches == 2  # Of 3 + 3 rows, and of 1 + 1.


def test_a_lone_call_runs_alone_and_the_trial_is_not_counted(add):
    with ie.Pool(add, size=2, max_batch=8) as pool:
        assert [first(pool.submit(x(n)).result()) for n in range(3)] == [2, 3, 4]
        assert all("joined, up to 8 rows" in route.reasons[-1] for route in pool.routes)
        assert (pool.stats.runs, pool.stats.batches) == (3, 0)


@pytest.mark.parametrize(
    ("fault", "error", "options"),
    [
        ("raise", ie.InferenceError, {}),
        ("sys.exit", ie.InferenceError, {}),
        ("segfault", ie.BackendCrashError, {"isolation": "process"}),
        ("segfault", ie.BackendCrashError, {"isolation": "process", "give_up_after": 1}),
        pytest.param("hang", ie.InferenceTimeoutError, {"timeout": 2}, marks=pytest.mark.slow),
    ],
)
def test_a_bad_input_fails_alone(held, fault, error, options):
    outcomes, stats = held([trigger(fault), x(1), "text", x(2)], **options)
    assert list(map(first, outcomes)) == [error, 3, ie.InputError, 4]
    assert stats.runs == 3


def test_several_inputs_join_only_where_they_have_as_many_rows(tmp_path):
    pairs = [(x(n), x(2 * n)) for n in range(200)] + [(np.ones((2, 4), "f"), x(5))] * 50
    pairs += [(np.ones((0, 4), "f"),) * 2] * 20
    text = "(float[n,4] a, float[m,4] b) => (float[] y, float[] z) { y = Sub(a, b); z = Neg(a) }"
    with onnx_pool(tmp_path, text) as pool:
        results = list(pool.map(*zip(*pairs, strict=True)))
    for (a, b), (y, z) in zip(pairs, results, strict=True):
        assert (y.tolist(), z.tolist()) == ((a - b).tolist(), (-a).tolist())
    assert pool.stats.batches


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("y = Softmax<axis = 0>(a)", "changed the result of another"),
        ("m = ReduceMean<axes = [0]>(a); y = Sub(a, m)", "changed the result of another"),
        ("m = ReduceMax(a); y = Div(a, m)", "changed the result of another"),
        ("k = Constant<value = int64 {0}>(); y = CumSum(a, k)", "changed the result of another"),
        (
            "m = ReduceMean<axes = [0]>(a); k = Constant<value = float {1e-6}>(); s = Mul(m, k);"
            "y = Add(a, s)",
            "changed the result of another",
        ),
        (
            "s = Shape<end = 1>(a); n = Cast<to = 1>(s); y = Mul(a, n)",
            "another result in a batch than alone",
        ),
        # Only NaN, only a great norm, and only a great negative value reach the other rows.
        ("s = ReduceSum(a); z = Sub(s, s); y = Add(a, z)", "changed the result of another"),
        (
            "k = Constant<value = float {5000}>(); s = ReduceL2(a); m = Max(s, k); y = Div(a, m)",
            "changed the result of another",
        ),
        (
            "k = Constant<value = float {-10}>(); s = ReduceMin(a); m = Min(s, k); y = Sub(a, m)",
            "changed the result of another",
        ),
        (  # It drops every row after the sixth.
            "k = Constant<value = float {6.5}>(); i = Constant<value = int64 {0}>(); s = Shape(a);"
            "o = ConstantOfShape<value = float[1] {1}>(s); p = CumSum(o, i); l = Less(p, k);"
            "f = Cast<to = 1>(l); y = Mul(a, f)",
            "another result in a batch than alone",
        ),
        ("y = ReduceMean<axes = [0]>(a)", "one row for each row"),
        ("y = ReduceSum<keepdims = 0>(a)", "one row for each row"),
        ("y = Transpose(a)", "one row for each row"),
        ("q, s, z = DynamicQuantizeLinear(a); y = DequantizeLinear(q, s, z)", "dynamically quant"),
        (
            "k = Constant<value = float {1000}>(); m = ReduceMax<axes = [0]>(a); s = Add(a, m);"
            "d = Sub(s, k); y = Relu(d)",
            "changed the result of another",
        ),
        ("y = Sub(a, a)", 'No trial input changes output "y"'),
    ],
)
def test_batching_stays_off_unless_rows_are_shown_to_be_independent(tmp_path, body, words):
    calls = list(np.random.default_rng(0).normal(0, 1000, (40, 1, 4)).astype(np.float32))
    with onnx_pool(tmp_path, f"{ROWS} {{ {body} }}") as pool:
        results = list(pool.map(calls))
        reason = pool.routes[0].reasons[-1]
    assert reason.startswith("Batching is off") and words in reason
    assert pool.stats.batches == 0
    np.testing.assert_array_equal(results[7], bare(str(tmp_path / "m.onnx"), [calls[7]]))


def test_spot_checks_skip_the_trial_and_keep_a_joined_runs_limit(gated, gate, monkeypatch):
    checked, limits, run_until = [], [], RemoteRunner.run_until
    monkeypatch.setattr(spot_checks._Checker, "submit", lambda self, *call: checked.append(call))
    monkeypatch.setattr(
        RemoteRunner, "run_until", lambda *a, **k: limits.append(a[1]) or run_until(*a, **k)
    )
    with gated(max_batch=8, spot_check=1, timeout=100) as pool:
        assert "are joined" in pool.routes[0].reasons[-1] and not checked
        pool.submit(x(HELD))
        gate.wait_until_held()
        futures = [pool.submit(x(n)) for n in range(3)]
        gate.open()
        assert [first(future.result()) for future in futures] == [2, 3, 4]
    assert len(checked) == 2 and limits[0] <= time.monotonic() + 50


def test_a_fixed_first_axis_and_state_keep_batching_off(tmp_path):
    fixed, counter = add_model(tmp_path / "a.tflite"), counter_model(tmp_path / "c.tflite")
    for model, words in ((fixed, "no dynamic first axis"), (counter, "is stateful")):
        with ie.Pool(model, size=1, max_batch=8) as pool:
            assert words in pool.routes[0].reasons[-1]
            assert len(list(pool.map([x(1)] * 50))) == 50
            assert pool.stats.batches == 0


def test_samples_serve_the_trial_of_a_model_that_refuses_made_up_inputs(tmp_path):
    text = """(int64[n,1] a) => (float[] y) { k = Constant<value = int64 {500}>(); i = Sub(a, k);
        t = Constant<value = float[3] {5, 6, 7}>(); y = Gather(t, i) }"""
    with onnx_pool(tmp_path, text) as pool:
        assert "Name real inputs in `samples`" in pool.routes[0].reasons[-1]
    (tmp_path / "samples").mkdir()
    for n in range(3):
        np.save(tmp_path / "samples" / f"{n}.npy", [[500 + n]])
    with onnx_pool(tmp_path, text, samples=tmp_path / "samples") as pool:
        calls = [[[500 + n % 4]] for n in range(200)]
        outcomes = list(pool.map(calls, return_exceptions=True))
        assert "are joined" in pool.routes[0].reasons[-1]
    assert [isinstance(each, Exception) or each[0].item() for each in outcomes] == [
        5,
        6,
        7,
        True,
    ] * 50


def test_a_fallback_that_had_no_trial_joins_nothing(gated, gate):
    options = {"isolation": "process", "give_up_after": 1, "fallback": "tflite", "max_batch": 8}
    with gated(**options) as pool:
        pool.submit(trigger("segfault")).exception()
        assert list(map(first, pool.map([x(1)] * 100))) == [3] * 100
        assert pool.routes[0].reasons[-1] == "Batching is off, since its trial was on gated."
        assert pool.stats.batches == 0


def test_a_folder_run_joins_its_samples(add, gate, tmp_path):
    folder, log = write_samples(tmp_path / "in", range(200)), tmp_path / "log"
    (folder / "0100.npy").write_bytes(b"damaged")
    ie.run_folder(add, folder, tmp_path / "out", "gated", gate=gate.path, log=log, max_batch=8)
    expected = sums(range(200))
    expected[100] = "0100.npy", "InputError"
    assert answers(read_rows(tmp_path / "out")) == expected
    assert log.read_text().count("run") < 150
