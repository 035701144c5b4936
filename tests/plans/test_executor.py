import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.errors import RouteGivenUpError
from inference_engine.testing import GraphBuilder
from tests.plans.graphs import FOUR, X, accumulator, chain, full
from tests.support import alive

ALTERNATE = {"op_backends": "MUL:beta, SUB:beta"}


def test_one_worker_a_backend_serves_all_its_segments_and_ends_with_the_session(load, four):
    session = load(four, isolation="process", **ALTERNATE)
    assert len(session._runner.serving.runner.plan.steps) == 4
    assert session.run(X)[0].tolist() == FOUR
    pids = session.worker_pids
    assert len(pids) == 2
    session.close()
    assert not any(map(alive, pids))


@pytest.mark.parametrize(
    ("text", "workers"),
    [("", 0), ("[BETA]\nisolation = process", 1), ("[ALPHA]\ntimeout = 30", 2)],
)
def test_segments_are_in_workers_where_their_route_or_the_deadline_needs(load, four, text, workers):
    session = load(four, text, **ALTERNATE)
    assert len(session.worker_pids) == workers
    assert session.run(X)[0].tolist() == FOUR


def test_a_plan_that_fails_to_open_leaves_no_worker(load, four):
    def children():
        with open(f"/proc/self/task/{threading.get_native_id()}/children") as file:
            return set(file.read().split())

    before = children()
    with pytest.raises(ie.ModelError, match="no such kernel"):
        load(four, "[BETA]\nrefuses = SUB", isolation="process", **ALTERNATE)
    assert children() <= before


def test_one_deadline_covers_all_segments(load, four):
    session = load(four, "[ALPHA]\ndelay = 0.4\n[BETA]\ndelay = 0.4", timeout=1, **ALTERNATE)
    with pytest.raises(ie.InferenceTimeoutError, match="timeout of 1 s"):
        session.run(X)


def test_the_call_after_a_crash_reloads_every_segment_of_that_worker(load, four, tmp_path):
    session = load(four, "[BETA]\ncrashes = SUB\ntrigger = ./on", isolation="process", **ALTERNATE)
    alpha, beta = session.worker_pids
    (tmp_path / "on").touch()
    with pytest.raises(ie.BackendCrashError, match="beta worker"):
        session.run(X)
    (tmp_path / "on").unlink()
    assert session.run(X)[0].tolist() == FOUR
    assert session.worker_pids[0] == alpha
    assert session.worker_pids[1] != beta


def test_a_late_segment_that_keeps_crashing_gives_the_route_up(load, four):
    options = {"isolation": "process", "give_up_after": 2, **ALTERNATE}
    alone = load(four, "[BETA]\ncrashes = SUB", **options)
    backed = load(four, "[BETA]\ncrashes = SUB", fallback="tflite", **options)
    for session in (alone, backed) * 2:
        with pytest.raises(ie.BackendCrashError, match="beta worker"):
            session.run(X)
    with pytest.raises(RouteGivenUpError, match="after 2 failures in a row"):
        alone.run(X)
    assert backed.run(X)[0].tolist() == FOUR
    assert backed.route.shares == {"tflite": 4}


def test_close_ends_a_run_that_hangs_in_any_segment(load, four):
    session = load(four, "[BETA]\nhangs = SUB", isolation="process", **ALTERNATE)
    reached = threading.Semaphore(0)
    session._runner.observer = lambda *_: reached.release()
    with ThreadPoolExecutor(1) as threads:
        call = threads.submit(session.run, X)
        assert all(reached.acquire(timeout=60) for _ in range(3))
        session.close()
        with pytest.raises(ie.InferenceError, match="closed"):
            call.result()


def test_state_carries_over_until_reset_and_probing_leaves_none(load, tmp_path):
    text = "[ALPHA]\nrefuses = READ_VARIABLE\nop fallback = TFLITE"
    session = load(accumulator(tmp_path / "m.tflite"), text)
    assert session.stateful
    assert session.route.shares == {"alpha": 2, "tflite": 5}
    assert [session.run(full(1))[0][0, 0] for _ in range(3)] == [1, 2, 3]
    session.reset()
    assert session.run(full(1))[0][0, 0] == 1


def test_losing_the_worker_that_holds_a_plans_state_is_said_until_reset(load, tmp_path):
    session = load(accumulator(tmp_path / "m.tflite"), op_backends="ADD:beta", isolation="process")
    session.run(full(1))
    os.kill(session.worker_pids[0], signal.SIGKILL)
    assert session.run(full(1))[0][0, 0] == 2
    assert (session.stats.crashes, session.stats.restarts) == (1, 1)
    os.kill(session.worker_pids[1], signal.SIGKILL)
    for _ in range(2):
        with pytest.raises(ie.InferenceError, match=r"lost its state .* Call reset\(\)"):
            session.run(full(1))
    session.reset()
    assert [session.run(full(1))[0][0, 0] for _ in range(2)] == [1, 2]


@pytest.mark.parametrize("isolation", ["none", "process"])
def test_the_arena_follows_a_dynamic_batch(load, tmp_path, isolation):
    model = chain(tmp_path / "m.tflite", "ADD", "MUL", "NEG", "SUB", shape=(-1, 4))
    session = load(model, isolation=isolation, **ALTERNATE)
    assert session.inputs[0].shape == session.outputs[0].shape == (-1, 4)
    for batch in (1, 40, 40, 4):
        x = np.arange(batch * 4, dtype=np.float32).reshape(batch, 4)
        np.testing.assert_array_equal(session.run(x)[0], -(x + 2) * 2 - 2)
        assert session._runner.serving.runner.arena.peak == 2 * x.nbytes


def test_a_batch_that_only_the_input_declares_passes_through_a_cut(load, tmp_path):
    builder = GraphBuilder()
    inner = builder.op("ABS", [builder.input("x", [-1, 4])], [1, 4])
    model = builder.save(tmp_path / "m.tflite", [builder.op("NEG", [inner], [-1, 4])])
    assert load(model, op_backends="NEG:beta").run(full(3, (5, 4)))[0].tolist() == [[-3] * 4] * 5


def test_a_length_that_only_the_input_declares_passes_through_a_cut(load, tmp_path):
    builder = GraphBuilder()
    inner = builder.op("ABS", [builder.input("x", [1, -1, 4])], [1, 1, 4])
    model = builder.save(tmp_path / "m.tflite", [builder.op("NEG", [inner], [1, -1, 4])])
    session = load(model, op_backends="NEG:beta")
    assert session.outputs[0].shape == (1, -1, 4)
    assert session.run(full(3, (1, 5, 4)))[0].tolist() == [[[-3] * 4] * 5]


def test_a_size_that_the_file_fixes_at_a_cut_is_not_blamed_on_the_backend_alone(load, tmp_path):
    builder = GraphBuilder()
    flat = builder.op(
        "RESHAPE", [builder.input("x", [-1, 4]), builder.constant(np.int32([-1]))], [4]
    )
    model = builder.save(tmp_path / "m.tflite", [builder.op("NEG", [flat], [-1])])
    session = load(model, op_backends="NEG:beta")
    with pytest.raises(ie.InputError, match=r"make it float32\[12\].* as dynamic in the model"):
        session.run(full(3, (3, 4)))
    assert session.run(X)[0].tolist() == [1, 0, -1, -2]


def test_a_backend_that_cannot_resize_refuses_a_batch_clearly(load, tmp_path):
    model = chain(tmp_path / "m.tflite", "ADD", "MUL", "NEG", "SUB", shape=(-1, 4))
    session = load(model, "[BETA]\nfixed = yes", **ALTERNATE)
    with pytest.raises(ie.InputError, match=r"beta takes .* float32\[1,4\], .* float32\[3,4\]"):
        session.run(full(0, (3, 4)))
    assert session.run(X)[0].tolist() == FOUR
    assert load(model, "[ALPHA]\nfixed = yes", **ALTERNATE).inputs[0].shape == (1, 4)


def test_a_shape_that_depends_on_the_data_passes_through_a_cut(load, tmp_path):
    builder = GraphBuilder()
    found = builder.op("WHERE", [builder.input("mask", [4], "bool")], [-1, 1], "int64")
    model = builder.save(tmp_path / "m.tflite", [builder.op("NEG", [found])])
    session = load(model, op_backends="NEG:beta")
    assert session.run([False, True, False, True])[0].tolist() == [[-1], [-3]]
    assert session.run([False, False, True, False])[0].tolist() == [[-2]]


def test_the_observer_is_told_of_each_segment(load, four):
    session, calls = load(four, **ALTERNATE), []
    session._runner.observer = lambda *call: calls.append(call)
    before = time.perf_counter()
    session.run(X)
    assert [label for label, *_ in calls] == ["alpha", "beta", "alpha", "beta"]
    times = [before, *(moment for _, *span in calls for moment in span), time.perf_counter()]
    assert times == sorted(times)
