import asyncio
import concurrent.futures
import gc
import itertools
import os
import signal
import textwrap
import threading

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.pooling import crew
from inference_engine.tensors import Quantization
from inference_engine.testing import GraphBuilder
from tests import batches
from tests.batches import x
from tests.doubles.faulty_runner import trigger
from tests.support import (
    DIGITS,
    add_model,
    alive,
    counter_model,
    eventually,
    python,
    quantized_model,
    require,
)

gate = batches.gate
HELD = 1000


def first(outcome):
    return type(outcome) if isinstance(outcome, Exception) else outcome[0].flat[0]


def threads():
    return [thread for thread in threading.enumerate() if thread.name == "inference-engine-pool"]


def loaded_in(log):
    return [int(line.split()[1]) for line in log.read_text().splitlines() if "open" in line]


@pytest.fixture(autouse=True)
def _no_thread_is_left():
    yield
    eventually(lambda: not threads())


@pytest.fixture
def pool(add):
    with ie.Pool(add, size=2) as pool:
        yield pool


@pytest.fixture
def gated(add, gate, tmp_path):
    gate.shut(HELD)
    defaults = {"size": 1, "gate": gate.path, "log": tmp_path / "log"}
    return lambda **options: ie.Pool(add, "gated", **defaults | options)


def test_submit_takes_whatever_run_takes(pool):
    given = [x(1), {"x": x(2)}, [[3] * 4], x(4).astype(">f8"), np.full((1, 8), 5, "f")[:, ::2]]
    futures = [pool.submit(value) for value in given]
    assert [future.result()[0].tolist() for future in futures] == [[[n] * 4] for n in range(3, 8)]
    assert pool.inputs == (ie.TensorSpec("x", (1, 4), np.dtype("float32")),)


def test_map_takes_an_iterable_for_each_input_of_any_rank(tmp_path):
    graph = GraphBuilder()
    a, b = graph.input("a", [], "int32"), graph.input("b", [-1], "int32")
    with ie.Pool(graph.save(tmp_path / "m.tflite", [graph.op("SUB", [b, a])]), size=2) as pool:
        results = pool.map(itertools.count(1), [[10], [20, 30], [40]])
        assert [y.tolist() for (y,) in results] == [[9], [18, 28], [37]]


def test_a_descriptor_gives_labels_and_preprocessing():
    with ie.Pool(DIGITS / "digits.yaml", size=1) as pool:
        (scores,) = pool.submit(pool.preprocess(DIGITS / "seven.png")).result()
    assert (scores.argmax(), len(pool.labels)) == (7, 10)


def test_map_is_ordered_lazy_and_reads_a_bounded_way_ahead(pool):
    read = []
    results = pool.map(read.append(threading.get_ident()) or x(n) for n in itertools.count())
    assert read == []
    for n in range(1000):
        assert first(next(results)) == n + 2
        assert len(read) <= n + 64
    assert set(read) == {threading.get_ident()}


def test_map_holds_few_large_inputs(tmp_path):
    shape, counter = (1, 1 << 20), itertools.count()
    with ie.Pool(add_model(tmp_path / "large.tflite", shape), size=2) as pool:
        next(pool.map(np.full(shape, n, np.float32) for n in counter))
    assert next(counter) <= 4


def test_a_bad_input_fails_alone(pool):
    given = [x(1), "text", x(3)]
    assert list(map(first, pool.map(given, return_exceptions=True))) == [3, ie.InputError, 5]
    futures = list(map(pool.submit, given))
    assert [first(f.exception() or f.result()) for f in futures] == [3, ie.InputError, 5]
    results = pool.map(given)
    assert first(next(results)) == 3
    with pytest.raises(ie.InputError, match='input "x" needs float32'):
        next(results)


def test_a_plugin_that_raises_or_exits_in_process_fails_one_input(gated):
    with gated() as pool:
        outcomes = pool.map([trigger("sys.exit"), trigger("raise"), x(1)], return_exceptions=True)
        assert list(map(first, outcomes)) == [ie.InferenceError, ie.InferenceError, 3]


def test_an_iterables_own_error_comes_after_the_results_before_it(pool):
    results = pool.map((x(6 // n) for n in (3, 2, 0)), return_exceptions=True)
    assert [first(next(results)) for _ in range(2)] == [4, 5]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_threads_share_a_pool(pool):
    def work(base):
        return list(map(first, pool.map(x(base + n) for n in range(300))))

    with concurrent.futures.ThreadPoolExecutor(4) as callers:
        results = itertools.chain(*callers.map(work, range(0, 1200, 300)))
        assert list(results) == list(range(2, 1202))


def test_a_stateful_model_is_reset_for_each_input(tmp_path):
    with ie.Pool(counter_model(tmp_path / "sum.tflite"), size=2) as pool:
        assert list(map(first, pool.map(map(x, range(20))))) == list(range(20))


def test_changing_an_array_after_handing_it_over_changes_no_result(gated, gate):
    with gated() as pool:
        pool.submit(x(HELD))
        array = x(1)
        futures, awaitable = [pool.submit(array), pool.submit({"x": array})], pool.run_async(array)
        array[...] = 50
        gate.open()
        assert [first(future.result()) for future in futures] == [3, 3]
        assert first(asyncio.run(awaitable)) == 3
        frames = (array.fill(n) or array for n in range(100))
        assert list(map(first, pool.map(frames))) == list(range(2, 102))


def test_whichever_member_is_free_takes_the_next_input(add, gate, ini):
    gate.shut(HELD)
    members = [{}, {"config": ini("[GATED]\nAPI framework = MLAPI")}]
    with ie.Pool(add, "gated", members=members, gate=gate.path) as pool:
        assert [route.framework for route in pool.routes] == ["internal", "mlapi"]
        slow = pool.submit(x(HELD))
        assert list(map(first, pool.map(map(x, range(50))))) == list(range(2, 52))
        assert not slow.done()
        gate.open()
    assert first(slow.result(0)) == HELD + 2


def test_members_on_two_runtimes_give_one_answer(add):
    require("one")
    with ie.Pool(add, members=[{"backend": "one"}, {"backend": "tflite"}]) as pool:
        assert [route.runtime for route in pool.routes] == ["one", "tflite"]
        assert list(map(first, pool.map(map(x, range(500))))) == list(range(2, 502))


def test_members_whose_tensors_differ_are_refused(tmp_path):
    with pytest.raises(ie.ModelError, match=r'(?s)same tensors.*"x" int8\[1,4\].*"x" float32'):
        ie.Pool(quantized_model(tmp_path / "q.tflite"), members=[{}, {"float_io": True}])


NPU = """
from inference_engine.plugin import Backend, hookimpl
from inference_engine.runner import Runner

class Echo(Runner):
    def __init__(self, model, device, options):
        self.inputs, self.outputs = model.signature.inputs, model.signature.outputs

    def run(self, inputs, out=None):
        return [inputs[0].copy()]

@hookimpl
def inference_engine_backends():
    return [Backend(name="echo", runner=f"{__name__}:Echo", formats={"tvn"})]
"""


def test_a_descriptors_scale_need_not_be_typed_to_the_last_bit(tmp_path, install_plugin):
    install_plugin("echo", source=NPU)
    graph = GraphBuilder()
    graph.save(tmp_path / "m.tflite", [graph.input("x", [1], "uint8", Quantization(1 / 255))])
    (tmp_path / "m.tvn").write_bytes(bytes(4096))

    def pool(scale):
        tensor = f"{{name: x, shape: 1, dtype: uint8, scale: {scale}}}"
        text = f"model: [m.tvn, m.tflite]\ninputs: {tensor}\noutputs: {tensor}"
        (tmp_path / "m.yaml").write_text(text)
        return ie.Pool(tmp_path / "m.yaml", members=[{"backend": "echo"}, {"backend": "tflite"}])

    with pool("1/255") as both:
        assert list(map(first, both.map([n] for n in range(50)))) == list(range(50))
    with pytest.raises(ie.ModelError, match=r"(?s)scale 0\.00390625.*scale 0\.00392157"):
        pool("1/256")


def test_a_member_that_cannot_load_ends_those_that_have(gated, tmp_path):
    with pytest.raises(ie.ConfigError, match="Did you mean threads"):
        gated(size=2, members=[{"isolation": "process"}, {"treads": 1}])
    assert list(map(alive, loaded_in(tmp_path / "log"))) == [False]


@pytest.mark.parametrize(
    "arguments",
    [
        {"size": 0},
        {"size": "2"},
        {"members": []},
        {"members": ["cpu"]},
        {"members": [{}], "size": 2},
    ],
)
def test_a_wrong_size_is_refused(add, arguments):
    with pytest.raises(ie.ConfigError, match=r"^(size|members) "):
        ie.Pool(add, **arguments)


@pytest.mark.parametrize(("size", "device"), [(1, "cpu"), (2, "cpu"), (1, "npu,cpu")])
def test_crashes_that_give_up_a_route_fail_alone(gated, add, size, device):
    with gated(size=size, device=device, isolation="process", give_up_after=1) as pool:
        os.remove(add)  # The model was read once.
        given = [*[trigger("segfault")] * 3, x(1), x(2)]
        outcomes = list(pool.map(given, return_exceptions=True))
    assert list(map(first, outcomes)) == [*[ie.BackendCrashError] * 3, 3, 4]
    assert all("died of SIGSEGV" in str(e) and "given up" not in str(e) for e in outcomes[:3])


def test_a_member_that_crashes_on_everything_leaves_the_work_to_the_others(gated, caplog):
    broken = {"isolation": "process", "plant": "crash", "give_up_after": 1}
    with gated(size=2, members=[broken, {}]) as pool:
        outcomes = []
        while len(pool.routes) == 2 or "goes on without" not in caplog.text:
            outcomes += map(first, pool.map([x(1)] * 50, return_exceptions=True))
        assert [route.isolation for route in pool.routes] == ["none"]
    assert [outcome for outcome in outcomes if outcome != 3] == [ie.BackendCrashError]


def test_the_last_member_fails_inputs_while_its_device_is_gone_and_then_recovers(gated, gate):
    with gated(isolation="process") as pool:
        gate.unplug()
        assert first(pool.submit(trigger("abort")).exception()) is ie.BackendCrashError
        with pytest.raises(ie.BackendUnavailableError, match="unplugged"):
            pool.submit(x(1)).result()
        gate.plug_in()
        assert first(pool.submit(x(1)).result()) == 3


def test_awaiting_leaves_the_event_loop_free_and_can_be_cancelled(gated, gate, tmp_path):
    async def main(pool):
        calls = [asyncio.create_task(pool.run_async(v)) for v in (x(HELD), x(1), x(2), "text")]
        await asyncio.sleep(0)
        calls[1].cancel()
        await asyncio.wait([calls.pop(1)])
        gate.open()
        return await asyncio.gather(*calls, return_exceptions=True)

    with gated() as pool:
        assert list(map(first, asyncio.run(main(pool)))) == [HELD + 2, 4, ie.InputError]
    assert (tmp_path / "log").read_text().count("run") == 2


def test_an_abandoned_map_runs_no_more_inputs(gated, gate, tmp_path):
    with gated() as pool:
        results = pool.map(x(n * HELD) for n in itertools.count())
        next(results)
        results.close()
        gate.open()
    assert (tmp_path / "log").read_text().count("run") <= 2


def test_close_finishes_what_was_submitted_and_refuses_more(gated, tmp_path):
    pool = gated(size=2, isolation="process")
    futures = [pool.submit(x(n)) for n in range(50)]
    pool.close()
    pool.close()
    assert [first(future.result(0)) for future in futures] == list(range(2, 52))
    assert not threads()
    assert list(map(alive, loaded_in(tmp_path / "log"))) == [False, False]
    for call in (pool.submit, pool.map):
        with pytest.raises(ie.InferenceError, match="pool is closed"):
            call(x(1))


def test_every_input_that_races_with_close_is_refused_or_finished(add):
    def feed(pool, futures):
        with pytest.raises(ie.InferenceError, match="pool is closed"):
            while True:
                futures.append(pool.submit(x(1)))

    for cancel in [False, True] * 5:
        pool, futures = ie.Pool(add, size=2), []
        feeder = threading.Thread(target=feed, args=(pool, futures))
        feeder.start()
        eventually(futures.__len__)
        pool.close(cancel=cancel)
        feeder.join()
        assert all(future.done() for future in futures)


def test_ctrl_c_in_close_ends_a_hung_worker_and_cancels_the_rest(gated, gate, tmp_path):
    pool = gated(isolation="process")
    running, waiting = pool.submit(x(HELD)), pool.submit(x(1))
    gate.wait_until_held()

    def interrupt():
        eventually(lambda: pool._crew._refusal)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        pool.close()
    signal.signal(signal.SIGINT, before)
    assert not concurrent.futures.wait([running, waiting], 0).not_done
    assert waiting.cancelled()
    assert "pool is closed" in str(running.exception())
    assert list(map(alive, loaded_in(tmp_path / "log"))) == [False]


def test_an_exception_leaves_the_block_though_a_run_in_process_hangs(gated, gate, monkeypatch):
    monkeypatch.setattr(crew, "_PATIENCE", 0.05)
    with pytest.raises(KeyError), gated() as pool:
        running = pool.submit(x(HELD))
        gate.wait_until_held()
        raise KeyError
    assert "pool is closed" in str(running.exception(0))
    gate.open()


def test_a_callback_may_close_the_pool(gated, gate):
    pool = gated(size=2)
    futures = [pool.submit(x(HELD)) for _ in range(4)]
    for future in futures:
        future.add_done_callback(lambda future: pool.close())
    gate.open()
    assert [first(future.result(60)) for future in futures] == [HELD + 2] * 4


def test_a_forgotten_pool_finishes_its_work_and_goes(gated, gate, tmp_path):
    futures = list(map(gated(isolation="process").submit, [x(HELD), x(1)]))
    gc.collect()
    gate.open()
    assert [first(future.result()) for future in futures] == [HELD + 2, 3]
    eventually(lambda: not any(map(alive, loaded_in(tmp_path / "log"))))


def test_a_pool_goes_with_its_last_reference_after_a_map(add):
    gc.disable()
    try:
        assert list(map(first, ie.Pool(add, size=1).map([x(1)]))) == [3]
        eventually(lambda: not threads())
    finally:
        gc.enable()


def script(body, add, gate):
    start = f"""
        import os, numpy as np, inference_engine as ie
        from tests.support import eventually
        def make(**options):
            return ie.Pool({add!r}, "gated", gate="{gate.path}", log="{gate.path}/log", **options)
        x = lambda value: np.full((1, 4), value, "f")
        wait_until_held = lambda: eventually(lambda: os.path.exists("{gate.path}/held"), 60)
    """
    gate.shut(HELD)
    result = python(textwrap.dedent(start) + textwrap.dedent(body), timeout=120)
    assert (result.returncode, "Traceback" in result.stderr) == (0, False), result.stderr
    return result.stdout.splitlines()


def test_the_interpreter_exits_with_work_under_way(add, gate):
    body = f"""
        hung, busy = make(size=1, isolation="process"), make(size=2)
        hung.submit(x({HELD}))
        wait_until_held()
        futures = [busy.submit(x(1)) for _ in range(5000)]
    """
    script(body, add, gate)
    assert list(map(alive, loaded_in(gate.path / "log"))) == [False] * 3


def test_a_fork_gets_errors_and_leaves_the_parents_pool_alone(add, gate):
    body = f"""
        pool = make(size=1, isolation="process")
        results = pool.map([x(1), x({HELD})])
        next(results)
        future = pool.submit(x(5))
        if not os.fork():
            for call in (future.result, lambda: next(results), lambda: pool.submit(x(1))):
                try:
                    call()
                except ie.InferenceError as error:
                    print("fork of" in str(error))
            pool.close()
            raise SystemExit
        assert os.wait()[1] == 0
        os.remove("{gate.path}/shut")
        print(next(results)[0].max(), future.result()[0].max())
    """
    assert script(body, add, gate) == ["True"] * 3 + ["1002.0 7.0"]
