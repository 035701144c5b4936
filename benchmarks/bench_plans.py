"""What plans cost: their memory, their loading and planning, and nothing where none is needed."""

from __future__ import annotations

import logging
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from unittest import mock

import numpy as np

import inference_engine as ie
from benchmarks.harness import Row, interleave, model
from inference_engine.plans.hosts import Hosts
from inference_engine.plans.probing import Prober
from inference_engine.routing.request import Request
from inference_engine.runner import Runner
from inference_engine.session.loader import Loader
from inference_engine.testing import GraphBuilder
from inference_engine.tools.plan import plan


def rows() -> Iterator[Row]:
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.dict(os.environ, INFERENCE_ENGINE_CACHE=directory),
        mock.patch.object(logging.getLogger("inference_engine"), "disabled", True),
    ):
        yield from _deeplab()
        yield from _growth(directory)
        yield _no_plan()


def _deeplab() -> Iterator[Row]:
    path = model("deeplabv3_257_mv_gpu.tflite")

    def load() -> None:
        ie.load(path, "opencv", op_fallback="tflite").close()

    first = _seconds(load)
    with mock.patch.object(Prober, "__init__", side_effect=AssertionError("it probed again")):
        cached = min(_seconds(load) for _ in range(3))
    what = "DeepLab on OPENCV and TFLITE"
    yield Row(f"{what}: a cached load", "the first, which probes", cached, first, "s", at_most=0.5)
    yield _arena(what, path, "opencv", op_fallback="tflite")


def _growth(directory: str) -> Iterator[Row]:
    """Everything from reading the file to the arena. The backends' own loading is left out."""
    paths = [_tangle(os.path.join(directory, f"{n}.tflite"), n) for n in (500, 5000)]
    options = {"op_backends": "SUB:one, MUL:opencv", "verify": "no", "isolation": "none"}

    def planning(path: str) -> float:
        return _seconds(lambda: ie.load(path, "tflite", **options).close())

    with mock.patch.object(Hosts, "open", lambda hosts, label, part: Runner(part, "cpu", {})):
        rounds = [[planning(path) for path in paths] for _ in range(5)]
        small, large = map(min, zip(*rounds, strict=True))
        yield Row(
            "planning 5,000 operators on three backends, each",
            "planning 500, each",
            large / 5000 * 1e6,
            small / 500 * 1e6,
            "µs",
            at_most=1.5,
        )
        yield _arena("5,000 operators on three backends", paths[1], "tflite", **options)


def _no_plan() -> Row:
    path = model("nnpkg_add/add.tflite")
    x = np.ones(1, np.float32)
    with ie.load(path, "tflite") as plain, ie.load(path, "tflite", op_fallback="one") as guarded:
        theirs, ours = interleave(lambda: plain.run(x), lambda: guarded.run(x))
    what = "a call with op fallback, where nothing moves"
    return Row(what, "without the setting", ours * 1e6, theirs * 1e6, "µs", at_most=1.05)


def _arena(what: str, path: str, backend: str, **options: str) -> Row:
    loader = Loader()
    report = plan(loader, Request(backend, None, options, loader.read(path)))
    sizes = report.arena_bytes / 1024, report.peak_live_bytes / 1024
    return Row(f"{what}: the arena", "the peak of live bytes", *sizes, "KiB", at_most=1.25)


def _tangle(path: str, count: int) -> str:
    """Operators that each read their predecessor and another recent tensor, of changing width."""
    choose = random.Random(0).choice
    builder = GraphBuilder()
    tensors = [builder.input("x", [1, 256])]
    for number in range(count):
        if number % 25 == 24:
            shape = [1, choose([64, 256, 1024])]
            tensors = [
                builder.op("Resample", [tensors[-1], builder.constant(np.int32(shape))], shape)
            ]
        else:
            inputs = [tensors[-1], choose(tensors[-12:])]
            tensors.append(builder.op(choose(["ADD", "SUB", "MUL"]), inputs))
    return builder.save(path, tensors[-1:])


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
