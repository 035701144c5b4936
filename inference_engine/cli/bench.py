"""`inference-engine bench`."""

from __future__ import annotations

import contextlib
import time
from typing import Annotated, Any

import typer

from inference_engine.cli import common
from inference_engine.inputs.files import split_argument
from inference_engine.routing.request import Request
from inference_engine.session.loader import Loader
from inference_engine.session.profiler import Profiler
from inference_engine.tools.bench import bench

_RULE = "=" * 35


def command(
    model: common.ModelArgument,
    inputs: common.InputsArgument = None,
    backend: common.BackendOption = "auto",
    device: common.DeviceOption = None,
    config: common.ConfigOption = None,
    settings: common.SetOption = None,
    signature: common.SignatureOption = None,
    mean: common.MeanOption = None,
    std: common.StdOption = None,
    normalize: common.NormalizeOption = None,
    fit: common.FitOption = None,
    resample: common.ResampleOption = None,
    bits: common.BitsOption = None,
    runs: Annotated[
        int, typer.Option("--runs", "-r", min=1, max=10**8, metavar="N", help="Timed runs.")
    ] = 50,
    warmup: Annotated[
        int, typer.Option("--warmup", "-w", min=0, metavar="N", help="Untimed runs before them.")
    ] = 5,
    trace: Annotated[
        str | None, typer.Option(metavar="FILE", help="Save a Chrome trace, for Perfetto.")
    ] = None,
    as_json: common.JsonOption = False,
) -> None:
    """Time a model: onert_run's report, percentiles and peak memory."""
    common.check_extension("--trace", trace, (".json", ".trace", ""))
    request, loader = Request(backend, device, common.overrides(settings)), Loader(config)
    profiler, start = Profiler() if trace else None, time.perf_counter()
    with profiler.phase("read") if profiler else contextlib.nullcontext():
        source = loader.read(common.model_paths(model), signature, request)
    read_seconds = time.perf_counter() - start
    read = [*common.model_paths(model), *(split_argument(each)[1] for each in inputs or ())]
    common.check_targets(source, loader.config, read, {"--trace": trace}, request.options)
    report = bench(
        loader,
        request.on(source),
        read_seconds,
        preprocess=common.preprocessing(
            source, mean=mean, std=std, normalize=normalize, fit=fit, resample=resample, bits=bits
        ),
        inputs=inputs or (),
        runs=runs,
        warmup=warmup,
        profiler=profiler,
    )
    common.say(f"route: {report.pop('summary')}")
    for note in report["preprocessing"]:
        common.say(f"input {note}")
    if as_json:
        common.print_json(report)
    else:
        _print(report)
    if profiler and trace:
        profiler.save(trace, "trace")
        common.say(f"saved {trace}")


def _print(report: dict[str, Any]) -> None:
    execute = report["execute_ms"]

    def figures(*names: str) -> list[str]:
        return [f"- {name.upper():<9}:  {execute[name]:.3f} ms" for name in names]

    phases = {
        "MODEL_LOAD": report["model_load_ms"],
        "PREPARE": report["prepare_ms"],
        "EXECUTE": execute["mean"],
    }
    lines = [_RULE, *(f"{name:<12} takes {value:.3f} ms" for name, value in phases.items())]
    lines += [*figures("mean", "max", "min", "geomean"), _RULE]
    lines += ["Percentiles", *figures("p50", "p90", "p99"), "Peak memory"]
    memory = report["peak_memory_kib"]
    lines += [f"- {name.upper():<9}:  {kib} kb" for name, kib in memory.items() if kib]
    print("\n".join([*lines, _RULE]))
