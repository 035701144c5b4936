"""`fast math = yes` against the runtime by hand, on one thread.

The uint8 models are in ../shared. Where $BENCHMARK_MODELS holds resnet50.onnx (an export of
microsoft/resnet-50) and minilm.onnx (Xenova/all-MiniLM-L6-v2), `auto` is timed on them after
`tune --fast-math --write`. Their target is for a CPU with bfloat16.

How far the answers move is measured on seeded crops of the photographs in ../shared.
"""

from __future__ import annotations

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import inference_engine as ie
from benchmarks import vision_by_hand
from benchmarks.harness import Row, interleave, median_pair, model
from inference_engine.vision import Predictor, Segmentation
from tests.support import SHARED

#: Each model with a picture for it, and the target.
_UINT8 = (
    ("models/mobilenet_v1_0.25_128_quant.tflite", "inputs/parrot.jpg", 1.8),
    ("vision/coco_ssd_metadata.tflite", "vision/cats_and_dogs.jpg", 2.2),
    ("vision/deeplab_quant.tflite", "vision/bird_segmentation.bmp", 1.5),
)
_PHOTOGRAPHS = (
    *(picture for _, picture, _ in _UINT8),
    *("vision/burger.jpg", "vision/cat_1080p.jpg", "vision/squat.bmp"),
)
_CROPS_OF_EACH = 20


def rows() -> Iterator[Row]:
    for name, picture, target in _UINT8:
        theirs, ours = median_pair(partial(_signed, SHARED / name, SHARED / picture))
        what = f"calls a second with fast math, {Path(name).stem}"
        yield Row(what, "LiteRT by hand", 1 / ours, 1 / theirs, "/s", at_least=target)
        yield _agreement(SHARED / name)
    random = np.random.default_rng(0)
    with contextlib.suppress(FileNotFoundError):
        path = model("resnet50.onnx")
        yield from _tuned(path, [[random.random((1, 3, 224, 224), np.float32)]])
        yield _agreement(Path(path), "openvino", normalize="imagenet", size="224x224")
    with contextlib.suppress(FileNotFoundError):
        texts = (random.integers(1000, 20_000, (1, length)) for length in (16, 128))
        calls = [[ids, np.ones_like(ids), np.zeros_like(ids)] for ids in texts]
        yield from _tuned(model("minilm.onnx"), calls)


def _crops() -> Iterator[np.ndarray]:
    random = np.random.default_rng(0)
    for name in _PHOTOGRAPHS:
        pixels = np.asarray(Image.open(SHARED / name).convert("RGB"))
        height, width = pixels.shape[:2]
        for top, bottom, left, right in random.uniform(0, 0.15, (_CROPS_OF_EACH, 4)):
            rows = slice(int(top * height), int((1 - bottom) * height))
            yield pixels[rows, int(left * width) : int((1 - right) * width)]


def _agreement(path: Path, backend: str = "auto", **settings: Any) -> Row:
    """How often the best class stays: of a picture, of its best box, or of each pixel."""
    with (
        ie.load(path, config=ie.Config()) as usual,
        ie.load(path, backend, config=ie.Config(), fast_math=True) as fast,
    ):
        predictors = [Predictor(session, **settings) for session in (usual, fast)]
        shares = []
        for crop in _crops():
            right, given = (predict(crop) for predict in predictors)
            if isinstance(right, Segmentation):
                shares.append(np.mean(right.mask == given.mask))
            else:
                shares.append(np.array_equal(right.class_ids[:1], given.class_ids[:1]))
    what = f"best classes that stay with fast math, {path.stem}"
    return Row(what, f"all, in {len(shares)} crops", 100 * np.mean(shares), 100, "%")


def _signed(path: Path, picture: Path) -> list[float]:
    with ie.load(path, config=ie.Config(), threads=1, fast_math=True) as session:
        x, by_hand = session.preprocess(picture), vision_by_hand.runner(str(path))
        return interleave(partial(by_hand, x), partial(session.run, x), seconds=1)


def _tuned(path: str, calls: list[list[Any]]) -> Iterator[Row]:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    bare = onnxruntime.InferenceSession(path, settings)
    with tempfile.TemporaryDirectory() as scratch:
        config = Path(scratch, "board.ini")
        command = [sys.executable, "-m", "inference_engine", "tune", path, "-s", "threads=1"]
        flags = ["--fast-math", "--write", "--config", str(config)]
        subprocess.run([*command, *flags], check=True, capture_output=True)
        with ie.load(path, config=config) as session:
            route = session.route.label + ", fast math" * session.route.fast_math
            for inputs in calls:
                feed = {spec.name: x for spec, x in zip(session.inputs, inputs, strict=True)}
                run = partial(session.run, *inputs)
                theirs, ours = interleave(partial(bare.run, None, feed), run)
                title = f"{Path(path).stem} on {list(inputs[0].shape)} ({route})"
                what = f"calls a second, `auto` after `tune --fast-math --write`, {title}"
                yield Row(what, "ONNX Runtime by hand", 1 / ours, 1 / theirs, "/s", at_least=1.8)
                right, given = bare.run(None, feed)[0], run()[0]
                largest = 100 * np.abs(given - right).max() / np.abs(right).max()
                yield Row("its largest difference", "the largest value", largest, 100, "%")
