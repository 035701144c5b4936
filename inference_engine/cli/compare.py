"""`inference-engine compare`."""

from __future__ import annotations

from typing import Annotated

import typer

from inference_engine.cli import common, reports
from inference_engine.cli.progress import progress
from inference_engine.config.options import WORKER_TIMEOUT
from inference_engine.errors import printable
from inference_engine.routing.request import Request
from inference_engine.session.loader import Loader
from inference_engine.tools.compare import Comparison, Row, compare
from inference_engine.tools.routes import idle_backends, served_by


def command(
    model: common.ModelArgument,
    inputs: common.InputsArgument = None,
    backend: common.OptionalBackendOption = None,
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
    timeout: reports.TimeoutOption = WORKER_TIMEOUT,
    thorough: Annotated[
        bool, typer.Option("--thorough", help="Give even a slow route every input.")
    ] = False,
    locate: Annotated[
        bool, typer.Option("--locate", help="Find the first operator at fault on each bad route.")
    ] = False,
    as_json: common.JsonOption = False,
) -> None:
    """Run a model on every route: agreement, load time and latency.

    INPUT may also be a folder of samples. It exits 1 if a route disagrees with the baseline, or if
    none runs.
    """
    options = common.overrides(settings)
    loader = Loader(config)
    source = loader.read(
        common.model_paths(model), signature, Request(backend or "auto", device, options)
    )
    with progress() as show:
        report = compare(
            loader,
            source,
            inputs or (),
            backend=backend,
            device=device,
            options=options,
            preprocess=common.preprocessing(
                source,
                mean=mean,
                std=std,
                normalize=normalize,
                fit=fit,
                resample=resample,
                bits=bits,
            ),
            timeout=timeout,
            thorough=thorough,
            locate=locate,
            progress=lambda doing: show(f"Trying {doing}"),
        )
    for note in report.notes:
        common.say(f"input {note}")
    if report.skipped:
        common.say(f"warning: {report.skipped} file(s) skipped")
        for reason in report.skip_reasons:
            common.say(f"  {reason}")
    if as_json:
        common.print_json(report.to_dict())
    else:
        idle = idle_backends(loader, source)
        report.rows = [row for row in report.rows if row.backend not in idle] or report.rows
        _print(report, top1=bool(inputs) and any(r.same_top1 is not None for r in report.rows))
    if not report.passed:
        raise typer.Exit(1)


def _print(report: Comparison, top1: bool) -> None:
    print(f"{printable(report.model)} on {report.inputs} input(s). Baseline: {report.baseline}.\n")
    header = ["route", "version", "result", "max diff", *["top-1"] * top1, "load", "latency"]
    common.print_table(header, (_cells(row, report.inputs, top1) for row in report.rows))
    details = [
        # What an absent runtime printed is for doctor to show.
        (row.label, reports.first_line(row.detail) if row.status == "unavailable" else text)
        for row in report.rows
        if (text := "\n".join(filter(None, [row.detail, row.located])))
    ]
    reports.print_details(details)


def _cells(row: Row, inputs: int, top1: bool) -> list[str]:
    result = row.status
    if row.wrong and inputs > 1:
        result += f" on {row.wrong} of {row.compared}"
    elif row.status == "agrees" and row.compared < inputs:
        result += f" on the {row.compared} it had time for"
    same = row.same_top1
    server = served_by(Request(row.backend, row.device), row.route)
    return [
        f"{row.label} (served by {server})" if server else row.label,
        (row.route and row.route.version) or "",
        result,
        "" if row.largest_difference is None else f"{row.largest_difference:.2g}",
        *["" if same is None else f"{same / row.compared:.1%} ({same}/{row.compared})"] * top1,
        reports.milliseconds(row.load_ms),
        reports.milliseconds(row.latency_ms),
    ]
