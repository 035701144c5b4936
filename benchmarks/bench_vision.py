"""From a 1080p frame or JPEG to an answer, against the same written by hand."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cv2
import numpy as np
from PIL import Image

import inference_engine as ie
from benchmarks import vision_by_hand as by_hand
from benchmarks import vision_models
from benchmarks.harness import Row, interleave, median_pair, model
from inference_engine.vision import Predictor

_BY_HAND = "OpenCV, the runtime and NumPy by hand"
_AS_YOLOX = {"std": 1, "color": "bgr", "fit": "letterbox", "align": "top-left"}
#: A model's path, what reads it by hand, and the Predictor's settings.
Kind = tuple[str, Callable[..., Any], dict[str, Any]]


def _kinds(folder: str) -> dict[str, Kind]:
    yolox = model("../vision/yolox_nano.onnx")

    def relaid(layout: str, **decode: Any) -> Kind:
        path = vision_models.from_yolox(yolox, layout, folder)
        return path, getattr(by_hand, layout), _AS_YOLOX | decode

    anchors = partial(by_hand.anchors, vision_models.PRIORS)
    return {
        "scores": (model("mobilenet_v1_0.25_128_quant.tflite"), by_hand.scores, {}),
        "ssd": (model("../vision/coco_ssd_metadata.tflite"), by_hand.ssd, {}),
        "mask": (model("../vision/deeplab_quant.tflite"), by_hand.mask, {}),
        "movenet": (model("../vision/movenet_lightning.tflite"), by_hand.movenet, {}),
        "yolox": (yolox, by_hand.yolox, {"kind": "yolox"}),
        "yolov5": relaid("yolov5", kind="yolov5"),
        "yolov8": relaid("yolov8"),
        "yolov10": relaid("rows", kind="yolov10", box_order="cxcywh"),
        "rows": relaid("rows", columns="cx cy w h score class"),
        "boxes": relaid("boxes", box_order="cxcywh"),
        "fomo": (vision_models.fomo(folder), by_hand.fomo, {"kind": "fomo", "std": 255}),
        "anchors": (vision_models.anchors(folder), anchors, {"std": 255}),
    }


def _colors(bgr: Any) -> dict[str, tuple[Any, int]]:
    """The frame in each colour, and OpenCV's conversion back."""
    planar = cv2.cvtColor(bgr, cv2.COLOR_BGR2YUV_I420)
    luma, chroma = planar[:1080], planar[1080:].reshape(2, -1)
    return {
        "rgb": (bgr[..., ::-1].copy(), cv2.COLOR_RGB2BGR),
        "bgra": (cv2.cvtColor(bgr, cv2.COLOR_BGR2BGRA), cv2.COLOR_BGRA2BGR),
        "grey": (luma, cv2.COLOR_GRAY2BGR),
        "nv12": (np.vstack([luma, chroma.T.reshape(540, 1920)]), cv2.COLOR_YUV2BGR_NV12),
        "nv21": (np.vstack([luma, chroma[::-1].T.reshape(540, 1920)]), cv2.COLOR_YUV2BGR_NV21),
        "i420": (planar, cv2.COLOR_YUV2BGR_I420),
        "yuyv": (cv2.cvtColor(bgr, cv2.COLOR_BGR2YUV_YUYV), cv2.COLOR_YUV2BGR_YUYV),
    }


def _times(kind: Kind, picture: Any, color: str, read: Callable[[Any], Any]) -> list[float]:
    """Ours and theirs in milliseconds. `read` makes a frame for the baseline of the picture."""
    path, theirs, settings = kind

    def measure() -> list[float]:
        run = by_hand.runner(path)
        with ie.load(path, threads=1) as session:
            ours = Predictor(session, **{"resample": "linear"} | settings)
            calls = lambda: theirs(run, read(picture)), lambda: ours(picture, color)
            if ours.task in ("classify", "detect"):
                assert calls[1]().class_ids[0] in calls[0]()[0][:3]
            return [1e3 * each for each in interleave(*calls, seconds=0.4)]

    return median_pair(measure)[::-1]


def rows() -> Iterator[Row]:
    cv2.setNumThreads(1)
    jpeg = model("../vision/cat_1080p.jpg")
    frame = cv2.imread(jpeg)
    with tempfile.TemporaryDirectory() as folder:
        kinds = _kinds(folder)
        for name, kind in kinds.items():
            times = _times(kind, frame, "bgr", lambda same: same)
            yield Row(f"a 1080p BGR frame to a result, `{name}`", _BY_HAND, *times, "ms", 1.1)

    # On the smallest model, where the colour matters most.
    mobilenet = kinds["scores"]
    for color, (pixels, code) in _colors(frame).items():
        read = partial(_as_bgr, code=code, shrinks_first=color in ("rgb", "bgra", "grey"))
        times = _times(mobilenet, pixels, color, read)
        yield Row(f"a 1080p {color} frame to a label", _BY_HAND, *times, "ms", at_most=1.1)

    smooth = (*mobilenet[:2], {"resample": "antialias"})
    times = _times(smooth, frame, "bgr", _antialiased)
    yield Row("the same from BGR with `antialias`", "Pillow's filter", *times, "ms", at_most=0.6)

    times = _times(mobilenet, jpeg, "rgb", cv2.imread)
    yield Row("a 1080p JPEG to a label", "`cv2.imread` and the same", *times, "ms", at_most=0.8)


def _as_bgr(pixels: Any, code: int, shrinks_first: bool) -> Any:
    return cv2.cvtColor(cv2.resize(pixels, (128, 128)) if shrinks_first else pixels, code)


def _antialiased(frame: Any) -> Any:
    return np.asarray(Image.fromarray(frame).resize((128, 128), Image.Resampling.BILINEAR))
