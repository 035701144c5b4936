"""What spot checks add to a call, in process and on one thread."""

from __future__ import annotations

import time
from collections.abc import Iterator

import inference_engine as ie
from benchmarks.harness import Row, median_pair, model
from inference_engine.inputs.patterns import seeded_inputs

_EVERY, _ROUNDS, _TURN = 1000, 3, 20


def _pair() -> list[float]:
    """Totals, since a median of short batches would leave out the calls that are checked."""
    path, config = model("resnet8_float.tflite"), ie.Config()
    with (
        ie.load(path, "tflite", config=config, threads=1) as plain,
        ie.load(path, "tflite", config=config, threads=1, spot_check=_EVERY) as watched,
    ):
        (x,) = seeded_inputs(plain.inputs)
        while not watched.stats.spot_checks:  # The first check starts the reference's worker.
            watched.run(x)
        totals, turns = {plain: 0.0, watched: 0.0}, _EVERY * _ROUNDS // _TURN
        for turn in range(turns):
            for session in (plain, watched) if turn % 2 else (watched, plain):
                start = time.perf_counter()
                for _ in range(_TURN):
                    session.run(x)
                totals[session] += time.perf_counter() - start
        if watched.stats.spot_checks < _ROUNDS or watched.stats.disagreements:
            raise RuntimeError(f"The checks did not go as planned: {watched.stats}")
        return [total / (turns * _TURN) for total in totals.values()]


def rows() -> Iterator[Row]:
    theirs, ours = median_pair(_pair)
    what = f"`session.run` with `spot check = {_EVERY}`, ResNet-8"
    yield Row(what, "without", 1e6 * ours, 1e6 * theirs, "µs", 1.02)
