"""What a call through a worker costs, and how late a timeout is raised."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import inference_engine as ie
from benchmarks import bare
from benchmarks.harness import Row, interleave, median_pair, model
from inference_engine.inputs.patterns import seeded_inputs
from inference_engine.testing import GraphBuilder

_SPAWN = multiprocessing.get_context("spawn")
_TIMEOUT = 0.2


def _worker(path: str, timeout: float = 5) -> ie.Session:
    return ie.load(path, "mlapi", config=ie.Config(), threads=1, timeout=timeout)


@contextlib.contextmanager
def _pickled(path: str, x: Any) -> Iterator[Callable[[], Any]]:
    ours, theirs = _SPAWN.Pipe()
    child = _SPAWN.Process(target=bare.serve_pickled, args=(path, theirs))
    child.start()

    def call() -> Any:
        ours.send(x)
        return ours.recv()

    try:
        yield call
    finally:
        ours.send(None)
        child.join()


@contextlib.contextmanager
def _shared(path: str, x: Any) -> Iterator[Callable[[], Any]]:
    (asked, ask), (answered, answer) = _SPAWN.Pipe(duplex=False), _SPAWN.Pipe(duplex=False)
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        file.truncate(2 * x.nbytes)
        given, result = bare.shared_views(file.name, x.shape)
        arguments = (path, file.name, x.shape, asked, answer)
        child = _SPAWN.Process(target=bare.serve_shared, args=arguments)
        child.start()
        requests, replies = ask.fileno(), answered.fileno()

        def call() -> Any:
            given[...] = x
            os.write(requests, b".")
            os.read(replies, 1)
            return result.copy()

        try:
            yield call
        finally:
            ask.close()
            child.join()


def _against(what: str, path: str, name: str, baseline: Any, target: float) -> Row:
    def pair() -> list[float]:
        with _worker(path) as session:
            (x,) = seeded_inputs(session.inputs)
            with baseline(path, x) as call:
                np.testing.assert_array_equal(session.run(x)[0], call())
                return interleave(call, lambda: session.run(x), seconds=1)

    theirs, ours = median_pair(pair)
    return Row(f"worker call with a timeout, {what}", name, 1e6 * ours, 1e6 * theirs, "µs", target)


@contextlib.contextmanager
def _in_process(path: str, x: Any) -> Iterator[Callable[[], Any]]:
    with ie.load(path, "tflite", config=ie.Config(), threads=1) as session:
        yield lambda: session.run(x)[0]


def _unharmed(what: str, path: str, **options: Any) -> Row:
    """Against workers that are never moved to the caller's core, as none is where `cpus` is set."""
    everywhere = ",".join(map(str, os.sched_getaffinity(0)))

    def call(stack: contextlib.ExitStack, **more: Any) -> Callable[[], Any]:
        make = ie.Pool if "size" in options else ie.load
        loaded = stack.enter_context(make(path, "mlapi", config=ie.Config(), **options, **more))
        (x,) = seeded_inputs(loaded.inputs)
        if isinstance(loaded, ie.Pool):
            return lambda: list(loaded.map([x] * 32))
        return lambda: loaded.run(x)

    def pair() -> list[float]:
        with contextlib.ExitStack() as stack:
            return interleave(call(stack, cpus=everywhere), call(stack), seconds=0.6)

    theirs, ours = median_pair(pair)
    name = "the same, never on the caller's core"
    return Row(f"worker calls, {what}", name, 1e6 * ours, 1e6 * theirs, "µs", 1.03)


def _lateness(path: str) -> Row:
    worst = 0.0
    with _worker(path, _TIMEOUT) as session:
        for _ in range(10):
            session.run([1.0])
            os.kill(session.worker_pids[0], signal.SIGSTOP)
            start = time.perf_counter()
            with contextlib.suppress(ie.InferenceTimeoutError):
                session.run([1.0])
            worst = max(worst, time.perf_counter() - start - _TIMEOUT)
    return Row("a timeout's lateness, worst of 10", "the limit", 1e3 * worst, 100, "ms", 1)


def rows() -> Iterator[Row]:
    add, mobilenet = model("nnpkg_add/add.tflite"), model("mobilenet_v1_0.25_128_quant.tflite")
    shared = "bare shared memory and pipe"
    yield _against("4 B", add, "pickled `multiprocessing.Pipe`", _pickled, 0.3)
    yield _against("4 B", add, shared, _shared, 1.3)
    with tempfile.NamedTemporaryFile(suffix=".tflite") as file:
        graph = GraphBuilder()
        x = graph.input("x", [1, 37_500])
        large = graph.save(file.name, [graph.op("ADD", [x, graph.constant(np.float32([2]))])])
        yield _against("150 KB each way", large, shared, _shared, 1.3)
    yield _against("MobileNet", mobilenet, "the same in process", _in_process, 1.12)
    yield _unharmed("MobileNet, two threads", mobilenet, threads=2)
    yield _unharmed("MobileNet, a pool of two", mobilenet, threads=1, size=2)
    yield _lateness(add)
