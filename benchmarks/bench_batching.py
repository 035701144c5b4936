"""`max batch = 8` with eight callers, against ONNX Runtime by hand on one call at a time.

Each caller is a thread that waits for its answer before it calls again. One session on one thread
computes. Where $BENCHMARK_MODELS holds minilm.onnx (Xenova/all-MiniLM-L6-v2), that gets rows too.
"""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from onnx import numpy_helper

import inference_engine as ie
from benchmarks.harness import Row, interleave, model
from tests.onnx_models import bare_runtime, parse
from tests.service.helpers import Service

_CALLERS, _CALLS_EACH = 8, 25
_OPTIONS = {"backend": "onnxruntime", "threads": 1}


def rows() -> Iterator[Row]:
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(Service()) as service:
        service.start()
        x = random.random((1, 1024), np.float32)
        path = Path(scratch, "dense.onnx")
        path.write_bytes(_dense(random))
        yield from _rows("a dense model of 24 MiB", str(path), [x], service, 2.0)
        with contextlib.suppress(FileNotFoundError):
            ids = random.integers(1000, 20_000, (1, 8))
            tokens = [ids, np.ones_like(ids), np.zeros_like(ids)]
            yield from _rows("MiniLM-L6 at 8 tokens", model("minilm.onnx"), tokens, service, 1.8)


def _dense(random: np.random.Generator) -> bytes:
    """Six layers of 1024 by 1024."""
    layers = "; ".join(f"m{n} = MatMul(h{n}, w{n}); h{n + 1} = Relu(m{n})" for n in range(6))
    dense = parse(f"dense (float[n,1024] h0) => (float[n,1024] h6) {{ {layers} }}")
    for n in range(6):
        weights = random.normal(0, 0.04, (1024, 1024)).astype(np.float32)
        dense.graph.initializer.append(numpy_helper.from_array(weights, f"w{n}"))
    return dense.SerializeToString()


def _rows(
    name: str, path: str, inputs: list[np.ndarray], service: Service, target: float
) -> Iterator[Row]:
    with contextlib.ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor(_CALLERS))

        def pool(**options: int) -> Callable[[], object]:
            made = ie.Pool(path, size=1, config=ie.Config(), **_OPTIONS, **options)
            stack.enter_context(made)
            return lambda: made.submit(*inputs).result()

        def app(**options: int) -> Callable[[], object]:
            session = stack.enter_context(service.load(path, **_OPTIONS, **options))
            return partial(session.run, *inputs)

        def at_once(callers: Sequence[Callable[[], object]]) -> None:
            list(threads.map(lambda call: [call() for _ in range(_CALLS_EACH)], callers))

        by_hand = _by_hand(path, inputs)
        ways = {
            "a pool": ([pool(max_batch=8)] * _CALLERS, pool()),
            "the service": ([app(max_batch=8) for _ in range(_CALLERS)], app()),
        }
        for way, (callers, unbatched) in ways.items():
            np.testing.assert_allclose(callers[0]()[0], by_hand()[0], atol=1e-4)
            in_turn = partial(at_once, [lambda: [by_hand() for _ in range(_CALLERS)]])
            theirs, ours = interleave(in_turn, partial(at_once, callers), seconds=8)
            rates = (_CALLERS * _CALLS_EACH / seconds for seconds in (ours, theirs))
            what = f"eight callers with `max batch = 8` through {way}, {name}"
            yield Row(what, "ONNX Runtime by hand", *rates, "calls/s", at_least=target)
            right = by_hand()[0]
            answers = threads.map(lambda call: call()[0], callers * _CALLS_EACH)
            largest = max(np.abs(given - right).max() for given in answers) / np.abs(right).max()
            yield Row("its largest difference", "the largest value", 1e6 * largest, 1e6, "ppm")
            theirs, ours = interleave(unbatched, callers[0])
            what = f"a lone call with `max batch` through {way}, {name}"
            yield Row(what, "without", ours * 1e6, theirs * 1e6, "µs", at_most=1.05)


def _by_hand(path: str, inputs: list[np.ndarray]) -> Callable[[], list[np.ndarray]]:
    onnxruntime = bare_runtime()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, settings)
    feed = {each.name: array for each, array in zip(session.get_inputs(), inputs, strict=True)}
    return partial(session.run, None, feed)
