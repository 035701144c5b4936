"""A pool's end: close, Ctrl-C, garbage collection, exit and fork."""

import concurrent.futures
import gc
import signal
import textwrap
import threading

import pytest

import inference_engine as ie
from inference_engine.session import executor
from tests.batches import x
from tests.session.helpers import HELD, first, loaded_in, threads
from tests.support import (
    alive,
    eventually,
    python,
)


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
        eventually(lambda: pool.executor._refusal)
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
    monkeypatch.setattr(executor, "_PATIENCE", 0.05)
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
