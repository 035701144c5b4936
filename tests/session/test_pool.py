import asyncio
import concurrent.futures
import gc
import itertools
import os
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.tensors import Quantization
from inference_engine.testing import GraphBuilder
from tests.batches import x
from tests.doubles.faulty_runner import trigger
from tests.session.helpers import HELD, first, loaded_in
from tests.support import (
    DIGITS,
    add_model,
    alive,
    counter_model,
    eventually,
    quantized_model,
    require,
)


@pytest.fixture
def pool(add):
    with ie.Pool(add, size=2) as pool:
        yield pool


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


def test_a_result_does_not_wait_for_the_next_input(pool):
    delivered = threading.Event()

    def camera():
        yield np.zeros((1, 4), np.float32)
        assert delivered.wait(20), "the first result was held back"
        yield np.ones((1, 4), np.float32)

    results = pool.map(camera())
    assert next(results)[0][0, 0] == 2
    delivered.set()
    assert [y[0, 0] for (y,) in results] == [3]


def test_a_closed_pool_frees_its_model(tmp_path):
    graph = GraphBuilder()
    table = graph.constant(np.arange(1 << 20, dtype=np.float32))
    path = graph.save(
        tmp_path / "m.tflite", [graph.op("GATHER", [table, graph.input("i", [1], "int32")], [1])]
    )

    def mappings():
        return Path("/proc/self/maps").read_text().count("memfd:model")

    gc.collect()
    before, pool = mappings(), ie.Pool(path, size=2)
    assert mappings() > before
    pool.close()
    assert mappings() == before


def test_a_member_of_a_model_that_needs_a_large_input_comes_back(tmp_path):
    graph = GraphBuilder()
    operands = [graph.constant(np.ones(shape, np.float32)) for shape in ((1, 3, 3, 1), (1,))]
    x, y = graph.input("x", [1, -1, -1, 1]), graph.tensor("y", [1, -1, -1, 1])
    steps = dict.fromkeys(["strideW", "strideH", "dilationWFactor", "dilationHFactor"], 1)
    graph.operator("CONV_2D", [x, *operands], [y], padding=1, **steps)
    options = {"timeout": 0.3, "give_up_after": 1, "retry_after": "never"}
    with ie.Pool(graph.save(tmp_path / "m.tflite", [y]), "tflite", size=2, **options) as pool:
        frozen = pool.executor.members[0].session.worker_pids[0]
        os.kill(frozen, signal.SIGSTOP)
        frames = [np.ones((1, 5, 5, 1), np.float32)] * 8

        def has_loaded_again():
            list(pool.map(frames, return_exceptions=True))
            return pool.executor.members[0].session.worker_pids not in ((), (frozen,))

        eventually(has_loaded_again)
        eventually(lambda: len(pool.routes) == 2)
