"""What `session.run` costs over LiteRT driven by hand, in process and on one thread."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import inference_engine as ie
from benchmarks.bare import by_hand
from benchmarks.harness import Row, interleave, median_pair, model
from inference_engine.inputs.patterns import seeded_inputs

_MODELS = {
    "add": ("nnpkg_add/add.tflite", 1.4),
    "ResNet-8": ("resnet8_float.tflite", 1.02),
    "MobileNet": ("mobilenet_v1_0.25_128_quant.tflite", 1.02),
    "DeepLab": ("deeplabv3_257_mv_gpu.tflite", 1.02),
}


def _pair(path: str) -> list[float]:
    with ie.load(path, "tflite", config=ie.Config(), threads=1) as session:
        (x,), bare = seeded_inputs(session.inputs), by_hand(path)
        return interleave(lambda: bare(x), lambda: session.run(x), seconds=1.5)


def rows() -> Iterator[Row]:
    for name, (file, target) in _MODELS.items():
        theirs, ours = median_pair(partial(_pair, model(file)))
        yield Row(
            f"`session.run`, {name}", "LiteRT by hand", 1e6 * ours, 1e6 * theirs, "µs", target
        )
