"""What the openvino and ncnn backends cost over their runtimes driven by hand, on one thread.

ncnn's model is made by its converter, `pnnx`. Where $BENCHMARK_MODELS also holds resnet50.onnx (an
export of microsoft/resnet-50) and minilm.onnx (Xenova/all-MiniLM-L6-v2), they get rows too.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import inference_engine as ie
from benchmarks.harness import Row, interleave, model
from tests.plugins.ncnn.converting import convert, describe

_Call = Callable[[list[Any]], object]
_load = partial(ie.load, config=ie.Config(), threads=1)


def _openvino(path: str) -> _Call:
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    settings["ENABLE_CPU_PINNING"] = False  # Or it would pin the thread that times ours too.
    return openvino.Core().compile_model(path, "CPU", settings).create_infer_request().infer


def _ncnn(param: Path) -> _Call:
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads = 1
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
    net.load_param(str(param))
    net.load_model(str(param.with_suffix(".bin")))

    def run(inputs: list[Any]) -> object:
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(inputs[0][0]).clone())
            return np.array(extractor.extract("out0")[1])

    return run


def _inputs(path: str) -> list[Any]:
    """A picture of noise, or 16 tokens."""
    with _load(path) as session:
        return [
            np.random.default_rng(0).random(spec.smallest_shape, np.float32)
            if spec.dtype.kind == "f"
            else np.ones((1, 16), spec.dtype)
            for spec in session.inputs
        ]


def _against(
    backend: str, path: Any, by_hand: Callable[[], _Call], title: str, inputs: list[Any]
) -> Iterator[Row]:
    baseline, bare = f"{backend} by hand", by_hand()
    for place, isolation in ("in process", "none"), ("in a worker", "auto"):
        load = partial(_load, path, backend, isolation=isolation)
        with load() as session:
            theirs, ours = interleave(partial(bare, inputs), partial(session.run, *inputs))
        yield Row(f"`session.run`, {title}, {place}", baseline, 1e6 * ours, 1e6 * theirs, "µs")

        def first_result(load: Callable[[], ie.Session] = load) -> None:
            with load() as session:
                session.run(*inputs)

        theirs, ours = interleave(lambda: by_hand()(inputs), first_result, seconds=2)
        yield Row(f"load and first run, {title}, {place}", baseline, 1e3 * ours, 1e3 * theirs, "ms")


def _half_precision(path: str, title: str, inputs: list[Any]) -> Row:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    bare = onnxruntime.InferenceSession(path, settings)
    feed = {each.name: array for each, array in zip(bare.get_inputs(), inputs, strict=True)}
    with _load(path, "openvino", allow_fp16=True, verify="no") as session:
        theirs, ours = interleave(partial(bare.run, None, feed), partial(session.run, *inputs))
    what = f"calls a second, {title}, openvino with `allow fp16`"
    return Row(what, "ONNX Runtime by hand", 1 / ours, 1 / theirs, "/s")


def rows() -> Iterator[Row]:
    os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")
    paths = [model("mnist.onnx")]
    for name in ("resnet50.onnx", "minilm.onnx"):
        with contextlib.suppress(FileNotFoundError):
            paths.append(model(name))
    for path in paths:
        title, inputs = Path(path).name, _inputs(path)
        yield from _against("openvino", path, partial(_openvino, path), title, inputs)
        if path != paths[0]:
            yield _half_precision(path, title, inputs)
        if inputs[0].dtype.kind == "f":
            with tempfile.TemporaryDirectory() as folder, _load(path) as own:
                param = convert(shutil.copyfile(path, Path(folder, title)))
                described = describe(param, own.inputs, own.outputs)
                yield from _against("ncnn", described, partial(_ncnn, param), title, inputs)
