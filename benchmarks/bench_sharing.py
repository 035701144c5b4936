"""Time, memory and disk for large models, against their runtime by hand, from a path.

Where $BENCHMARK_MODELS holds resnet50.onnx (an export of microsoft/resnet-50) and minilm.onnx
(Xenova/all-MiniLM-L6-v2), they get rows too.

Every figure comes from new processes. PSS divides each shared page among those who map it, so its
sum over several processes is what they really cost the machine.
"""

from __future__ import annotations

import compileall
import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.harness import Row
from benchmarks.harness import model as public_model
from inference_engine.testing import GraphBuilder

_WIDTH, _LAYERS = 4096, 4
_ROWS, _COLUMNS = 390_625, 256
_START = """
import json, sys, time, numpy as np
inputs = {
    "dense.tflite": [np.ones((1, 4096), "f")],
    "table.tflite": [np.arange(8, dtype="i") * 40_000],
    "resnet50.onnx": [np.ones((1, 3, 224, 224), "f")],
    "minilm.onnx": [np.ones((1, 16), "q")] * 3,
}[sys.argv[1]]
begun = time.perf_counter()
"""
_LITERT = """
from ai_edge_litert.interpreter import Interpreter
start = time.perf_counter()
interpreter = Interpreter(model_path=sys.argv[1], num_threads=1)
interpreter.allocate_tensors()
interpreter.set_tensor(interpreter.get_input_details()[0]["index"], *inputs)
interpreter.invoke()
y = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
"""
_ONNX_RUNTIME = """
import onnxruntime
start = time.perf_counter()
settings = onnxruntime.SessionOptions()
settings.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(sys.argv[1], settings)
(y,) = session.run(None, {each.name: x for each, x in zip(session.get_inputs(), inputs)})
"""
_BY_HAND = {".tflite": _LITERT, ".onnx": _ONNX_RUNTIME}
_SESSION = """
from inference_engine import load
if sys.argv[1].endswith(".onnx"):
    import onnxruntime
start = time.perf_counter()
session = load(sys.argv[1], threads=1)
(y,) = session.run(*inputs)
"""
_POOL = """
from inference_engine import Pool
start = time.perf_counter()
pool = Pool(sys.argv[1], "tflite", size=4, threads=1, isolation="process")
(y,) = list(pool.map(inputs * 32))[0]
"""
_END = """
end = time.perf_counter()
print(json.dumps([end - start, end - begun, y.tobytes().hex()]), flush=True)
sys.stdin.read()
"""


class _Result(NamedTuple):
    ms: float
    ms_with_imports: float
    mib: float
    #: Files in memory that are open but not mapped, which PSS leaves out.
    unmapped_mib: float
    answers: set[str]


def _dense(path: Path) -> None:
    graph, random = GraphBuilder(), np.random.default_rng(0)
    y = graph.input("x", [1, _WIDTH])
    for _ in range(_LAYERS):
        weights = graph.constant((random.random((_WIDTH, _WIDTH), np.float32) - 0.5) / 16)
        y = graph.op("FULLY_CONNECTED", [y, weights, -1])
    graph.save(path, [y])


def _table(path: Path) -> None:
    graph = GraphBuilder()
    table = graph.constant(np.random.default_rng(0).random((_ROWS, _COLUMNS), np.float32))
    graph.save(path, [graph.op("GATHER", [table, graph.input("ids", [8], "int32")], [8, _COLUMNS])])


def _children(parent: int) -> Iterator[int]:
    for status in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(status.read_text().rpartition(")")[2].split()[1]) == parent:
                yield int(status.parent.name)


def _mib(pids: list[int], field: str) -> float:
    texts = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    return sum(int(text.split(f"\n{field}:")[1].split()[0]) for text in texts) / 1024


def _unmapped_mib(pids: list[int]) -> float:
    links = [link for pid in pids for link in Path(f"/proc/{pid}/fd").iterdir()]
    files = [link.stat() for link in links if os.readlink(link).startswith("/memfd:")]
    blocks = sum({file.st_ino: file.st_blocks for file in files}.values())
    return blocks / 2048 - _mib(pids, "Pss_Shmem")


def _run(script: str, model: Path, count: int = 1) -> _Result:
    """Start so many copies of a script, and measure them while all are alive."""
    environment = os.environ | {
        "INFERENCE_ENGINE_CACHE": str(model.parent / "cache"),
        "INFERENCE_ENGINE_CONFIG": str(model.parent / "empty.ini"),
        "ORT_DISABLE_TELEMETRY": "1",
    }
    command = [sys.executable, "-c", _START + script + _END, model.name]
    with contextlib.ExitStack() as stack:
        pids, answers = [], set()
        for _ in range(count):
            pipe, silent = subprocess.PIPE, subprocess.DEVNULL
            app = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=silent, env=environment, cwd=model.parent
            )
            assert stack.enter_context(app) and app.stdout
            seconds, longer, answer = json.loads(app.stdout.readline())
            pids += [app.pid, *_children(app.pid)]
            answers.add(answer)
        return _Result(1e3 * seconds, 1e3 * longer, _mib(pids, "Pss"), _unmapped_mib(pids), answers)


def _timed(model: Path, rounds: int, without: str = "") -> Iterator[tuple[float, float]]:
    """Our time and theirs, and then the same with all imports but NumPy's.

    The folder `without` is removed before each round.
    """
    pairs = []
    for _ in range(rounds):
        if without:
            shutil.rmtree(model.parent / without, ignore_errors=True)
        pairs.append((_run(_SESSION, model), _run(_BY_HAND[model.suffix], model)))
    assert all(ours.answers == theirs.answers for ours, theirs in pairs), "the outputs differ"
    for times in (
        [(a.ms, b.ms) for a, b in pairs],
        [(a.ms_with_imports, b.ms_with_imports) for a, b in pairs],
    ):
        theirs = statistics.median(theirs for _, theirs in times)
        yield theirs * statistics.median(a / b for a, b in times), theirs


def _cold(model: Path, what: str) -> Iterator[Row]:
    times, _ = _timed(model, 3, without="cache")
    yield Row(f"the first load and run ever, {what}", "the runtime by hand", *times, "ms")
    kept = sum(file.stat().st_size for file in (model.parent / "cache").rglob("*"))
    yield Row("the cache after it", "the model", kept / 2**20, model.stat().st_size / 2**20, "MiB")


def _onnx(model: Path, what: str, target: float | None) -> Iterator[Row]:
    baseline = "ONNX Runtime by hand"
    yield from _cold(model, what)
    times, longer = _timed(model, 9)
    yield Row(f"load and first run, {what}", baseline, *times, "ms", target)
    yield Row("the same, with all imports but NumPy's", "the same", *longer, "ms")
    ours, theirs = _run(_SESSION, model, 4), _run(_ONNX_RUNTIME, model, 4)
    yield Row("PSS of four apps on it", "four such scripts", ours.mib, theirs.mib, "MiB", target)
    whole = ours.mib + ours.unmapped_mib
    yield Row("the same, with each app's copy of the file", "the same", whole, theirs.mib, "MiB")


def rows() -> Iterator[Row]:
    for folder in ("inference_engine", "plugins"):  # As pip does when it installs.
        compileall.compile_dir(Path(__file__).parent.parent / folder, quiet=1)
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "empty.ini").touch()
        model, what = Path(directory, "dense.tflite"), "256 MiB of dense weights"
        _dense(model)
        yield from _cold(model, what)
        times, longer = _timed(model, 9)
        yield Row(f"load and first run, {what}", "LiteRT from a path", *times, "ms", 0.3)
        yield Row("the same, with all imports but NumPy's", "the same", *longer, "ms")
        times, _ = _timed(model, 3, without="cache/digests")
        yield Row(
            "the first load and run from a warmed image", "LiteRT from a path", *times, "ms", 1.5
        )
        scripts = _run(_LITERT, model, 4)
        for title, script, count in (
            ("four apps", _SESSION, 4),
            ("a pool of four workers", _POOL, 1),
        ):
            ours = _run(script, model, count)
            assert ours.answers == scripts.answers, "the outputs differ"
            yield Row(
                f"PSS of {title} on it", "four such scripts", ours.mib, scripts.mib, "MiB", 0.5
            )
        model.unlink()
        model, what = Path(directory, "table.tflite"), "a 400 MB embedding table"
        _table(model)
        yield from _cold(model, what)
        ours, theirs = _run(_SESSION, model), _run(_LITERT, model)
        limit = theirs.mib + 20
        yield Row(f"PSS with {what}", "the script's, and 20 MiB", ours.mib, limit, "MiB", 1)
        for name, title, target in ("resnet50", "ResNet-50", 0.4), ("minilm", "MiniLM-L6", None):
            with contextlib.suppress(FileNotFoundError):
                copy = shutil.copy(public_model(f"{name}.onnx"), directory)
                yield from _onnx(Path(copy), f"{title} as ONNX", target)
