"""From a 1080p frame or JPEG to an answer, against the same written by hand."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import cv2
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from PIL import Image, ImageOps

import inference_engine as ie
from benchmarks import bare
from benchmarks.harness import Row, interleave, median_pair, model
from inference_engine.vision import Predictor

_BY_HAND = "OpenCV, LiteRT and NumPy by hand"


def _classifier(path: str) -> Callable[[Any], Any]:
    run, names = bare.by_hand(path), [f"class {i}" for i in range(1001)]

    def classify(frame: Any) -> Any:
        scores = run(cv2.cvtColor(cv2.resize(frame, (128, 128)), cv2.COLOR_BGR2RGB)[None])[0]
        best = np.argsort(scores)[::-1][:5]
        return best, scores[best] / 256, [names[i] for i in best]

    return classify


def _detector(path: str) -> Callable[[Any], Any]:
    interpreter = Interpreter(model_path=path, num_threads=1)
    interpreter.allocate_tensors()
    first = interpreter.get_input_details()[0]["index"]
    outputs = [detail["index"] for detail in interpreter.get_output_details()]

    def detect(frame: Any) -> Any:
        pixels = cv2.cvtColor(cv2.resize(frame, (300, 300)), cv2.COLOR_BGR2RGB)
        interpreter.set_tensor(first, pixels[None])
        interpreter.invoke()
        boxes, classes, scores, _ = (interpreter.get_tensor(index)[0] for index in outputs)
        kept = scores >= 0.4
        corners = boxes[kept][:, [1, 0, 3, 2]] * (frame.shape[1::-1] * 2)
        return classes[kept].astype(int), scores[kept], corners

    return detect


def _released_preprocess(frame: Any) -> Any:
    """The calls that release 0.1.0 made for a uint8 input of 128x128."""
    image = ImageOps.exif_transpose(Image.fromarray(frame)).convert("RGB")
    return np.asarray(image.resize((128, 128), Image.Resampling.BILINEAR))[None].astype(np.uint8)


def _pair(path: str, by_hand: Any, read: Any, picture: Any, color: str) -> list[float]:
    def measure() -> list[float]:
        theirs = by_hand(path)
        with ie.load(path, "tflite", threads=1) as session:
            ours = Predictor(session)
            assert ours(picture, color).class_ids[0] == theirs(read(picture))[0][0]
            calls = lambda: theirs(read(picture)), lambda: ours(picture, color)
            return [1e3 * each for each in interleave(*calls, seconds=0.6)]

    return median_pair(measure)[::-1]


def rows() -> Iterator[Row]:
    cv2.setNumThreads(1)
    mobilenet = model("mobilenet_v1_0.25_128_quant.tflite")
    ssd, jpeg = model("../vision/coco_ssd_metadata.tflite"), model("../vision/cat_1080p.jpg")
    frame = cv2.imread(jpeg)
    for name, path, by_hand in (
        ("MobileNet 0.25", mobilenet, _classifier),
        ("SSD", ssd, _detector),
    ):
        times = _pair(path, by_hand, lambda same: same, frame, "bgr")
        yield Row(f"a 1080p BGR frame to a result, {name}", _BY_HAND, *times, "ms", at_most=1.1)

    planar = cv2.cvtColor(frame, cv2.COLOR_BGR2YUV_I420)
    nv12 = np.vstack([planar[:1080], planar[1080:].reshape(2, -1).T.reshape(540, 1920)])
    times = _pair(
        mobilenet, _classifier, lambda f: cv2.cvtColor(f, cv2.COLOR_YUV2BGR_NV12), nv12, "nv12"
    )
    yield Row("a 1080p NV12 frame to a label", "`cv2.cvtColor` and the same", *times, "ms")

    times = _pair(mobilenet, _classifier, cv2.imread, jpeg, "rgb")
    yield Row("a 1080p JPEG to a label", "`cv2.imread` and the same", *times, "ms", at_most=0.8)

    with ie.load(mobilenet, "tflite", threads=1) as session:
        assert np.array_equal(session.preprocess(frame), _released_preprocess(frame))
        old, new = interleave(
            lambda: _released_preprocess(frame), lambda: session.preprocess(frame)
        )
    what = "`session.preprocess` on a 1080p frame"
    yield Row(what, "release 0.1.0's calls", 1e3 * new, 1e3 * old, "ms", at_most=0.6)
