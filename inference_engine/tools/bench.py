"""Times the phases of one request, as onert_run does."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from inference_engine.batch.inputs import read_inputs
from inference_engine.dispatch.loader import Loader
from inference_engine.dispatch.request import Request
from inference_engine.models.signatures import entry_for
from inference_engine.models.source import ModelPath
from inference_engine.session.profiler import Profiler, memory_kib


def bench(
    loader: Loader,
    model: ModelPath,
    request: Request,
    *,
    signature: str | None = None,
    inputs: Sequence[str] = (),
    runs: int,
    warmup: int,
    profiler: Profiler | None = None,
) -> dict[str, Any]:
    """Times in ms, warm-up left out, and peak resident memory in KiB."""
    start = time.perf_counter()
    with profiler.phase("read") if profiler else contextlib.nullcontext():
        source = loader.read(model, signature, request.options)
    read = time.perf_counter()
    with loader.load(request.on(source), profiler) as session:
        prepared = time.perf_counter()
        preprocess = source.descriptor.preprocess if source.descriptor else None
        entry = entry_for(source, session.inputs)
        arrays, notes = read_inputs(
            inputs,
            session.inputs,
            preprocess,
            names=entry.inputs if entry else (),
            metadata=session.metadata if inputs else None,
        )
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
        "model_load_ms": 1e3 * (read - start),
        "prepare_ms": 1e3 * (prepared - read),
        "execute_ms": {name: float(value) for name, value in execute.items()},
        "peak_memory_kib": memory,
    }
