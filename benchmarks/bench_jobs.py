"""Whole commands against a script with OpenCV and LiteRT, each from its start to its exit."""

from __future__ import annotations

import compileall
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np

from benchmarks.harness import Row, model

_FRAMES, _PICTURES = 300, 500
_BASELINE = "a script with OpenCV and LiteRT"
_START = """
import json, os, sys, cv2
from benchmarks import vision_by_hand as by_hand
run, given = by_hand.runner(sys.argv[1]), sys.argv[2]
"""
_VIDEO = """
video = cv2.VideoCapture(given)
while (frame := video.read()[1]) is not None:
    print(json.dumps([each.tolist() for each in by_hand.ssd(run, frame)]))
"""
_PICTURE = """
for row in zip(*by_hand.scores(run, cv2.imread(given))):
    print(*row)
"""
_FOLDER = """
for name in sorted(os.listdir(given)):
    best, scores, _ = by_hand.scores(run, cv2.imread(os.path.join(given, name)))
    print(json.dumps([name, best.tolist(), scores.tolist()]))
"""


def _film(path: str, picture: Any) -> None:
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 30, {"preset": "veryfast"})
        stream.width, stream.height = picture.shape[1::-1]
        for number in range(_FRAMES):
            frame = av.VideoFrame.from_ndarray(np.roll(picture, 3 * number, 1), "bgr24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


def _photographs(folder: Path, picture: Any) -> None:
    folder.mkdir()
    for number in range(_PICTURES):
        cv2.imwrite(str(folder / f"{number:03}.jpg"), np.roll(picture, number, 1))


def _seconds(arguments: Sequence[str], least_lines: int) -> float:
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    assert done.stdout.count(b"\n") >= least_lines
    return time.perf_counter() - start


def _row(
    what: str, command: Sequence[str], script: str, lines: int, rounds: int, target: float | None
) -> Row:
    """`command` is a name, a model, an input and any flags. The row has the middle ratio."""
    ours, theirs = ["-m", "inference_engine", *command], ["-c", _START + script, *command[1:3]]
    pairs = [(_seconds(ours, lines), _seconds(theirs, lines)) for _ in range(rounds)]
    seconds = sorted(pairs, key=lambda pair: pair[0] / pair[1])[rounds // 2]
    return Row(what, _BASELINE, 1e3 * seconds[0], 1e3 * seconds[1], "ms", target)


def rows() -> Iterator[Row]:
    for package in ("inference_engine", "plugins"):  # As pip does when it installs.
        compileall.compile_dir(Path(__file__).parent.parent / package, quiet=1)
    mobilenet, parrot = model("mobilenet_v1_0.25_128_quant.tflite"), model("../inputs/parrot.jpg")
    ssd, cat = model("../vision/coco_ssd_metadata.tflite"), model("../vision/cat_1080p.jpg")
    what = "`predict` on one small picture, MobileNet"
    yield _row(what, ["predict", mobilenet, parrot], _PICTURE, 5, 21, 2.5)
    with tempfile.TemporaryDirectory() as scratch:
        for size, target in ((640, 480), 1.0), ((1920, 1080), None):
            folder = Path(scratch, str(size[0]))
            _photographs(folder, cv2.resize(cv2.imread(cat), size))
            what = "`run` on {} pictures of {}x{}, MobileNet".format(_PICTURES, *size)
            command = ["run", mobilenet, str(folder), "--top", "5"]
            yield _row(what, command, _FOLDER, _PICTURES, 5, target)
        _film(video := f"{scratch}/cat.mp4", cv2.imread(cat))
        what = f"`predict` on {_FRAMES} frames of 1080p H.264, SSD"
        command = ["predict", ssd, video, "--json"]
        yield _row(what, command, _VIDEO, _FRAMES, 3, 0.8)
        command += ["--set", "fast math=yes"]
        yield _row("the same, with `fast math`", command, _VIDEO, _FRAMES, 3, 0.45)
