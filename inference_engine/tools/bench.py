"""Times the phases of one request, as onert_run does."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from inference_engine.inputs.files import read_inputs
from inference_engine.pictures.preprocess import Preprocess
from inference_engine.routing.request import Request
from inference_engine.session.loader import Loader
from inference_engine.session.profiler import Profiler, memory_kib


def bench(
    loader: Loader,
    request: Request,
    read_seconds: float,
    *,
    preprocess: Preprocess | None = None,
    inputs: Sequence[str] = (),
    runs: int,
    warmup: int,
    profiler: Profiler | None = None,
) -> dict[str, Any]:
    """Times in ms, warm-up left out, and peak resident memory in KiB."""
    read = time.perf_counter()
    with loader.load(request, profiler) as session:
        prepared = time.perf_counter()
        given = read_inputs(inputs, session, preprocess)
        arrays, notes = given.arguments(session), given.notes
        session.profiler = None
        for _ in range(warmup):
            session.run(*arrays)
        session.profiler = profiler
        times = np.empty(runs)
        for index in range(runs):
            before = time.perf_counter()
            session.run(*arrays)
            times[index] = 1e3 * (time.perf_counter() - before)
        processes = {"app": [os.getpid()], "workers": session.worker_pids}
        memory = {name: memory_kib(pids, "VmHWM") for name, pids in processes.items()}
    execute = {"mean": times.mean(), "max": times.max(), "min": times.min()}
    execute["geomean"] = np.exp(np.log(times).mean())
    execute |= {f"p{share}": np.percentile(times, share) for share in (50, 90, 99)}
    return {
        "route": session.route.to_dict(),
        "summary": str(session.route),
        "preprocessing": notes,
        "runs": runs,
        "warmup": warmup,
        "model_load_ms": 1e3 * read_seconds,
        "prepare_ms": 1e3 * (prepared - read),
        "execute_ms": {name: float(value) for name, value in execute.items()},
        "peak_memory_kib": memory,
    }
