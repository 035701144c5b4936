import errno
import gc
import os
import signal
import threading

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.tensors import Quantization, TensorSpec
from tests.doubles.stand_in import PIXELS, SCORES, write_model
from tests.support import ROOT, python

APP = """
import sys, numpy as np, inference_engine as ie
with ie.load(sys.argv[1], device="npu") as session:
    print(session.route.runtime, session.run(np.arange(6).reshape(1, 2, 3, 1))[0].ravel().tolist())
"""


def batch(count):
    """Sample k starts with the byte k."""
    return np.add.outer(np.arange(count), np.arange(6)).astype(np.uint8).reshape(count, 2, 3, 1)


def expected(samples):
    return (2 * samples + 1).reshape(-1, 1, 1, 6)


def pool_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("triv2")]


def test_one_script_runs_on_either_driver_by_editing_only_the_ini(engine, tvn, ini):
    result = python(APP, tvn, env={**os.environ, "INFERENCE_ENGINE_CONFIG": str(ini(engine.ini))})
    assert (result.stdout, result.stderr) == ("triv2 [1, 3, 5, 7, 9, 11]\n", "")


def test_both_drivers_share_one_process(engines, tvn, ini):
    configs = [ini(engine.ini + "isolation = none") for engine in engines.values()]
    with ie.load(tvn, config=configs[0]) as first, ie.load(tvn, config=configs[1]) as second:
        for session in (first, second, first):
            assert np.array_equal(session.run(batch(3))[0], expected(batch(3)))


def test_npu_type_does_not_affect_cpu_requests(engines, driver, add, ini):
    with ie.load(add, config=ini(engines[1].ini)) as session:
        assert session.run([[1, 2, 3, 4]])[0].tolist() == [[3, 4, 5, 6]]
        assert (session.route.runtime, session.route.framework) == ("tflite", "internal")
    assert driver.calls() == []


def test_the_example_ini_routes_to_triv2():
    route = ie.route(device="npu", config=ROOT / "etc" / "triv2.ini")
    assert (route.runtime, route.options["priority"], route.options["timeout"]) == (
        "triv2",
        "mid",
        3,
    )


def test_the_signature_and_quantisation_come_from_the_metadata(load):
    with load() as session:
        assert session.inputs == (
            TensorSpec("tvn_input0", (-1, 2, 3, 1), np.uint8, Quantization(0.5, 3)),
        )
        assert session.outputs == (
            TensorSpec("tvn_out0", (-1, 1, 1, 6), np.uint8, Quantization(0.25, 1)),
        )
    with load(float_io=True) as session:
        # 2.0 is stored as 7, which the model makes 15, which stands for 3.5.
        assert session.run(np.full((1, 2, 3, 1), 2.0))[0].ravel().tolist() == [3.5] * 6


def test_several_inputs_and_outputs_of_both_types_are_batched(load, tmp_path):
    wide = TensorSpec("wide", (1, 1, 2, 3), np.int16, Quantization(0.125))
    model = write_model(tmp_path / "two.tvn", [PIXELS, wide], [wide, wide])
    a, b = batch(3), np.arange(-900, 900, 100, dtype=np.int16).reshape(3, 1, 2, 3)
    with load(model) as session:
        first, second = session.run(a, b)
        total = a.reshape(b.shape) + b
        assert np.array_equal(first, 2 * total + 1) and np.array_equal(second, 3 * total + 1)
        with pytest.raises(ie.InputError, match="same number of samples, got 3, 2"):
            session.run(a, b[:2])


def test_a_model_compiled_for_a_batch_keeps_its_size(load, driver, tmp_path):
    pair = TensorSpec("pair", (2, 2, 3, 1), np.uint8)
    with load(write_model(tmp_path / "pair.tvn", [pair], [pair])) as session:
        assert session.inputs == (TensorSpec("tvn_input0", pair.shape, np.uint8),)
        assert np.array_equal(session.run(batch(2))[0], 2 * batch(2) + 1)
    assert len(driver.calls("runNPU_model")) == 1


def test_one_sample_is_one_call_on_the_callers_thread(load, driver):
    with load() as session:
        before = len(driver.calls())
        assert np.array_equal(session.run(batch(1))[0], expected(batch(1)))
        me = threading.get_native_id()
        calls = [
            (call.thread, call.function, call.arguments[0]) for call in driver.calls()[before:]
        ]
        assert calls == [(me, "runNPU_model", "0"), (me, "finished", "0")]
        assert pool_threads() == []


@pytest.mark.parametrize("isolation", ["none", "process"])
def test_a_batch_keeps_its_order_with_one_call_a_sample(load, driver, isolation):
    with load(isolation=isolation) as session:
        for count in (5, 0, 1, 2, 33):
            assert np.array_equal(session.run(batch(count))[0], expected(batch(count)))
    assert len(driver.calls("runNPU_model")) == 41


def test_a_batch_is_sliced_in_place(load, driver):
    samples, out = batch(4), np.zeros((4, 1, 1, 6), np.uint8)
    with load() as session:
        session._runner.run([samples], [out])  # A session gives dynamic outputs no `out`.
    seen = sorted(tuple(int(a, 16) for a in c.arguments[1:]) for c in driver.calls("runNPU_model"))
    assert seen == [(samples.ctypes.data + 6 * k, out.ctypes.data + 6 * k) for k in range(4)]
    assert np.array_equal(out, expected(samples))


def test_each_device_keeps_one_thread_across_batches(load, driver):
    driver.set(devices=3, sleep_us=5000)
    with load() as session:
        for _ in range(3):
            session.run(batch(12))
        threads = {thread.native_id: thread.name for thread in pool_threads()}
    assert len(threads) == 3 and pool_threads() == []
    calls = driver.calls("runNPU_model")
    assert all(threads[call.thread] == f"triv2-{call.arguments[0]}" for call in calls)
    assert len({call.arguments[0] for call in calls}) > 1


def test_an_app_may_load_and_run_a_batch_after_its_main_thread_returns(engine, driver, tvn, ini):
    app = """
import sys, threading, numpy as np, inference_engine as ie
def serve():
    global session
    threading.main_thread().join()
    session = ie.load(sys.argv[1], device="npu", config=sys.argv[2], isolation="none")
    print(session.run(np.ones((4, 2, 3, 1), np.uint8))[0].sum())
threading.Thread(target=serve).start()
"""
    result = python(app, tvn, ini(engine.ini), timeout=60)
    assert (result.returncode, result.stdout, result.stderr) == (0, "72\n", "")


def test_a_batch_reports_its_first_error_after_all_slices_end(load, driver):
    samples = batch(8)
    samples[5] = samples[1]
    driver.set(sleep_us=3000)
    driver.fail("runNPU_model", -errno.EIO, 1)
    with load() as session:
        with pytest.raises(
            ie.InferenceError, match=r"sample 1 of model\.tvn .* Input/output error"
        ):
            session.run(samples)
        assert (len(driver.calls("runNPU_model")), len(driver.calls("finished"))) == (8, 6)
        driver.mend()
        assert np.array_equal(session.run(samples)[0], expected(samples))


def test_an_interrupted_batch_leaves_no_device_running(load, driver):
    def interrupt(*_):
        raise KeyboardInterrupt

    def once_it_runs():
        while not driver.calls("finished"):
            pass
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    driver.set(sleep_us=50_000)
    previous = signal.signal(signal.SIGUSR1, interrupt)
    try:
        with load() as session:
            with pytest.raises(KeyboardInterrupt):
                threading.Thread(target=once_it_runs, daemon=True).start()
                session.run(batch(1000))
            assert len(driver.calls("runNPU_model")) == len(driver.calls("finished")) < 1000
            assert np.array_equal(session.run(batch(2))[0], expected(batch(2)))
    finally:
        signal.signal(signal.SIGUSR1, previous)


@pytest.mark.parametrize(
    ("options", "sent"),
    [
        ({"timeout": "70 ms", "priority": "HIGH"}, ["70", "high"]),
        ({"timeout": "10 us", "priority": "low"}, ["1", "low"]),
        ({}, ["4000", "mid"]),
        ({"timeout": "none"}, ["4000", "mid"]),
        ({"timeout": "1e9"}, ["86400000", "mid"]),
        ({"isolation": "process"}, ["4000", "mid"]),
        ({"isolation": "process", "timeout": 60}, ["60000", "mid"]),
    ],
)
def test_timeout_and_priority_reach_every_device(load, driver, options, sent):
    load(**options).close()
    assert [c.arguments for c in driver.calls("setNPU_constraint")] == [["0", *sent], ["1", *sent]]


@pytest.mark.parametrize("code", [-errno.ECANCELED, -errno.ETIMEDOUT, -errno.EIO])
def test_the_drivers_deadline_is_a_timeout_whatever_its_code(load, driver, code):
    driver.set(sleep_us=10**7, late_code=code)
    with load(timeout="20 ms") as session:
        with pytest.raises(ie.InferenceTimeoutError, match=r"driver gave up .* 0\.02 s"):
            session.run(batch(1))
        driver.set(sleep_us=0)
        assert np.array_equal(session.run(batch(1))[0], expected(batch(1)))


def test_a_run_that_is_cancelled_early_is_a_fault_and_no_timeout(load, driver):
    driver.fail("runNPU_model", -errno.ECANCELED)
    with load() as session, pytest.raises(ie.InferenceError, match="canceled") as caught:
        session.run(batch(1))
    assert type(caught.value) is ie.InferenceError


def test_the_drivers_usual_timeout_holds_for_a_sample_and_not_for_a_batch(
    load, driver, monkeypatch
):
    monkeypatch.setattr("inference_engine_triv2.context._USUAL_TIMEOUT", 0.02)
    driver.set(sleep_us=5000)
    with load() as session:
        assert np.array_equal(session.run(batch(20))[0], expected(batch(20)))
        driver.set(sleep_us=10**7)
        with pytest.raises(ie.InferenceTimeoutError, match=r"0\.02 s.* longer `timeout`"):
            session.run(batch(1))


def test_the_cache_option_says_where_the_binding_is_kept(engines, tvn, ini, tmp_path):
    config = ini(f"{engines[1].ini}cache = {tmp_path / 'kept'}")
    ie.load(tvn, config=config, isolation="none").close()
    assert len(list((tmp_path / "kept" / "triv2").iterdir())) == 1


def test_the_timeout_covers_a_whole_batch(load, driver):
    driver.set(sleep_us=20_000)
    with load(timeout="50 ms") as session, pytest.raises(ie.InferenceTimeoutError, match="begun"):
        session.run(batch(100))
    assert len(driver.calls("runNPU_model")) <= 6


def test_a_driver_that_hangs_is_ended_by_the_worker(load, driver):
    driver.set(sleep_us=10**9, deaf=1)
    with load(isolation="process", timeout="50 ms") as session:
        with pytest.raises(ie.InferenceTimeoutError, match="worker was killed"):
            session.run(batch(1))
        assert session.worker_pids == ()


@pytest.mark.parametrize("isolation", ["none", "process"])
def test_close_releases_models_then_devices(load, driver, isolation):
    with load(isolation=isolation) as session:
        session.run(batch(4))
        assert driver.live() == {"device": 2, "model": 2}
    ending = [(c.function, *c.arguments) for c in driver.calls() if c.function not in "+-"][-4:]
    assert ending == [(f, n) for f in ("unregisterNPUmodel", "putNPUdevice") for n in "10"]
    assert driver.live() == {}
    assert not os.path.exists(driver.calls("getNPUmodel_metadata")[0].arguments[0])


def test_a_forgotten_session_releases_the_devices(load, driver):
    load().run(batch(4))
    gc.collect()
    assert driver.live() == {} and pool_threads() == []


@pytest.mark.parametrize(
    ("function", "where", "kind"),
    [
        ("getnumNPUdeviceByType", 0, ie.BackendUnavailableError),
        ("getNPUmodel_metadata", 0, ie.ModelError),
        *[("getNPUdeviceByType", n, ie.BackendUnavailableError) for n in (0, 1)],
        *[("registerNPUmodel", n, ie.ModelError) for n in (0, 1)],
        *[("setNPU_dataInfo", n, ie.ModelError) for n in (0, 1)],
        *[("setNPU_constraint", n, ie.ModelError) for n in (0, 1)],
        *[("runNPU_model", n, ie.InferenceError) for n in (0, 3)],
    ],
)
def test_nothing_stays_registered_after_a_fault_at_any_call(load, driver, function, where, kind):
    driver.fail(function, -errno.EIO, where)
    with pytest.raises(kind) as caught, load() as session:
        session.run(batch(4))
    assert type(caught.value) is kind and driver.calls(function)
    assert driver.live() == {} and pool_threads() == []


def test_a_failed_unregister_still_frees_the_model(load, driver):
    driver.fail("unregisterNPUmodel", -errno.EBUSY, 1)
    load().close()
    assert [call.arguments for call in driver.calls("unregisterNPUmodel_all")] == [["1"]]
    assert driver.live() == {}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"version": 2}, "version 2 of the .tvn format"),
        ({"size": 5000}, r"truncated: it has \d+ of 5000 bytes"),
        ({"inputs": []}, "count of tensors is impossible"),
        ({"outputs": [SCORES] * 17}, "count of tensors is impossible"),
        ({"inputs": [TensorSpec("x", (1, 1, 1, 1), np.float32)]}, "tvn_input0 .* neither QASYMM8"),
        ({"outputs": [TensorSpec("y", (1, 0, 1, 1), np.uint8)]}, r"tvn_out0 as uint8\[1,0,1,1\]"),
        ({"outputs": [TensorSpec("y", (1, 2**31, 9, 9), np.uint8)]}, "damaged"),
    ],
)
def test_a_bad_model_never_reaches_a_device(load, driver, tmp_path, fields, message):
    with pytest.raises(ie.ModelError, match=message):
        load(write_model(tmp_path / "bad.tvn", **fields))
    assert driver.calls("registerNPUmodel") == [] and driver.live() == {}


def test_a_descriptor_names_the_tensors_but_cannot_contradict_them(load, tvn):
    descriptor = tvn.with_suffix(".yaml")
    text = """
        model: model.tvn
        inputs: [{name: image, shape: [1, 2, 3, 1], dtype: uint8}]
        outputs: [{name: scores, shape: [1, 1, 1, 6], dtype: uint8}]
    """
    descriptor.write_text(text)
    with load(descriptor) as session:
        assert np.array_equal(session.run({"image": batch(2)})[0], expected(batch(2)))
        assert session.outputs[0].quantization == SCORES.quantization
    descriptor.write_text(text.replace("2, 3", "3, 2"))
    with pytest.raises(ie.ModelError, match=r"has uint8\[1,2,3,1\] where .* uint8\[1,3,2,1\]"):
        load(descriptor)


@pytest.mark.parametrize("isolation", ["none", "process"])
def test_a_pool_joins_waiting_calls_into_batches(engine, driver, tvn, ini, isolation):
    driver.set(sleep_us=2000)
    options = {"config": ini(engine.ini), "isolation": isolation, "max_batch": 4}
    with ie.Pool(tvn, device="npu", size=1, **options) as pool:
        results = list(pool.map([np.full((1, 2, 3, 1), n, np.uint8) for n in range(40)]))
    assert [y.tolist() for (y,) in results] == [[[[[2 * n + 1] * 6]]] for n in range(40)]
    assert pool.stats.batches >= 5
