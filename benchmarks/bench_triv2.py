"""TRIV2's dispatch, on a test double whose runNPU_model sleeps for 2 ms. No NPU is measured."""

from __future__ import annotations

import os
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np

import inference_engine as ie
from benchmarks.harness import Row, interleave
from tests.doubles.npu_engine import build_npu_engine
from tests.doubles.stand_in import PIXELS, write_model


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        config = Path(scratch, "board.ini")
        config.write_text(build_npu_engine(scratch).ini)
        model = write_model(Path(scratch, "model.tvn"))

        def load(devices: int, **options: str) -> ie.Session:
            os.environ["DOUBLE_DEVICES"] = str(devices)
            return ie.load(model, device="npu", config=config, **options)

        with mock.patch.dict(os.environ, DOUBLE_SLEEP_US="2000", INFERENCE_ENGINE_CACHE=scratch):
            batch = np.ones((4, *PIXELS.shape[1:]), np.uint8)
            with load(2) as two, load(1) as one:
                times = interleave(lambda: two.run(batch), lambda: one.run(batch))
            what = "TRIV2 double, batch of 4 on two devices"
            yield Row(what, "on one device", times[0] * 1e3, times[1] * 1e3, "ms", at_most=0.6)

            sample = batch[:1]
            with load(1, isolation="none") as session:
                times = interleave(lambda: session.run(sample), lambda: _on_thread(session, sample))
            what = "TRIV2 double, one blocking call"
            yield Row(what, "a thread for each request", times[0] * 1e6, times[1] * 1e6, "µs")


def _on_thread(session: ie.Session, sample: np.ndarray) -> None:
    """As onert did before its blocking call: a new thread, waited for with a limit."""
    thread = threading.Thread(target=session.run, args=(sample,))
    thread.start()
    thread.join(60)
