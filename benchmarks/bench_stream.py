"""How old a live source's results are."""

from __future__ import annotations

import http.server
import itertools
import multiprocessing
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np

import inference_engine as ie
from benchmarks.harness import Row, interleave, model
from inference_engine.vision import Predictor

_SECONDS = 30
#: A frame shows its number in binary, as squares of this side along its top.
_BITS, _SQUARE = 16, 16


def _camera(picture: Any, interval: float, sent: Any, port: Any) -> None:
    """Serves numbered frames as Motion JPEG, and notes when each was taken."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace\r\n\r\n")
            start = time.monotonic()
            for number in range(len(sent)):
                time.sleep(max(0, start + number * interval - time.monotonic()))
                bits = (number >> np.arange(_BITS) & 1).repeat(_SQUARE)
                picture[:_SQUARE, : len(bits)] = 255 * bits[:, None]
                jpeg = cv2.imencode(".jpg", picture)[1].tobytes()
                head = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n"
                sent[number] = time.monotonic()
                self.wfile.write(head % len(jpeg) + jpeg + b"\r\n")

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *hang_up: None
        port.put(server.server_port)
        server.handle_request()


def _resident_mib() -> float:
    return int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0]) / 1024


def _live(path: str, picture: Any) -> Iterator[Row]:
    context = multiprocessing.get_context("spawn")
    with ie.load(path, threads=1) as session:
        predict = Predictor(session)
        (run,) = interleave(lambda: predict(picture), seconds=1)
        sent, port = context.Array("d", 1 << _BITS, lock=False), context.SimpleQueue()
        camera = context.Process(target=_camera, args=(picture, run / 4, sent, port), daemon=True)
        camera.start()
        ages, memory, start = [], [], time.monotonic()
        with predict.stream(f"http://127.0.0.1:{port.get()}/") as stream:
            for frame, _ in itertools.takewhile(lambda _: stream.seconds < _SECONDS, stream):
                now = time.monotonic()
                bits = frame[_SQUARE // 2, _SQUARE // 2 :: _SQUARE, 0][:_BITS] > 128
                if now > start + 2:  # By then what came while it connected has gone.
                    ages.append(now - sent[int(bits @ (1 << np.arange(_BITS)))])
                    memory.append(_resident_mib())
        camera.join()
    what = "the age of a result at p99, from a URL four times faster than the model"
    yield Row(what, "one run", 1e3 * np.percentile(ages, 99), 1e3 * run, "ms", at_most=2.5)
    yield Row(
        f"memory after {_SECONDS} s of that", "at its start", memory[-1], memory[0], "MiB", 1.05
    )


def rows() -> Iterator[Row]:
    picture = cv2.imread(model("../vision/cat_1080p.jpg"))
    yield from _live(model("../vision/deeplab_quant.tflite"), cv2.resize(picture, (640, 360)))
