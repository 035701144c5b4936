"""`auto` after `tune --write`, against the best of every route and thread count."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path

import inference_engine as ie
from benchmarks.harness import Row, interleave, model
from inference_engine.config.reader import Config
from inference_engine.config.registry import discover
from inference_engine.inputs.patterns import seeded_inputs

MODELS = ("resnet8_float", "mobilenet_v1_0.25_128_quant", "deeplabv3_257_mv_gpu")
#: A route that is this many times slower than the fastest is timed only roughly.
FAR = 4


def rows() -> Iterator[Row]:
    for name in MODELS:
        path = model(f"{name}.tflite")
        with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
            config = Path(scratch, "board.ini")
            command = [sys.executable, "-m", "inference_engine", "tune", path, "--write"]
            subprocess.run([*command, "--config", config], check=True, capture_output=True)
            auto = stack.enter_context(ie.load(path, config=config))
            best = _exhaustive(path, stack)
            # Timed afresh, so that the best is not merely the luckiest.
            ours, theirs = interleave(_call(auto), _call(best))
            yield Row(
                f"`auto` after `tune --write`, {name} ({_title(auto)})",
                f"the best of all routes ({_title(best)})",
                1e3 * ours,
                1e3 * theirs,
                "ms",
                at_most=1.10,
            )


def _exhaustive(path: str, stack: contextlib.ExitStack) -> ie.Session:
    rough = {}
    counts = range(1, len(os.sched_getaffinity(0)) + 1)
    for backend, device, threads in itertools.product(discover().names, ("cpu", "gpu"), counts):
        with contextlib.suppress(ie.InferenceEngineError):
            session = ie.load(path, backend, device, config=Config(), threads=threads, verify="no")
            call = _call(stack.enter_context(session))
            first = timeit.timeit(call, number=1)
            rough[session] = first if first > 2 else min(timeit.repeat(call, number=1, repeat=5))
    near = [session for session, seconds in rough.items() if seconds < FAR * min(rough.values())]
    times = interleave(*map(_call, near))
    return near[times.index(min(times))]


def _call(session: ie.Session) -> Callable[[], object]:
    return functools.partial(session.run, *seeded_inputs(session.inputs))


def _title(session: ie.Session) -> str:
    route = session.route
    return f"{route.backend}/{route.device}, threads = {route.options['threads']}"
