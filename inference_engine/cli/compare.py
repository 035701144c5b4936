"""`inference-engine compare`."""

from __future__ import annotations

from typing import Annotated

import typer

from inference_engine.cli import common, reports
from inference_engine.cli.progress import progress
from inference_engine.config.options import WORKER_TIMEOUT
from inference_engine.errors import printable
from inference_engine.models.labels import read_labels
from inference_engine.routing.request import Request
from inference_engine.session.loader import Loader
from inference_engine.tools.compare import Comparison, compare
from inference_engine.tools.routes import idle_backends
from inference_engine.tools.survey import Row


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
    truth: Annotated[
        str | None,
        typer.Option(
            metavar="folders|FILE",
            help="Measure accuracy: by the folders' names, or by a CSV of file and label.",
        ),
    ] = None,
    labels: Annotated[
        str | None, typer.Option(metavar="FILE", help="The classes' names, for --truth.")
    ] = None,
    min_accuracy: Annotated[
        float | None,
        typer.Option(min=0, max=1, metavar="SHARE", help="Fail a route that is below this: 0.9."),
    ] = None,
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

    INPUT may also be a folder of samples. It exits 1 if a route disagrees with the baseline or is
    below --min-accuracy, or if none runs.
    """
    if not truth and (labels or min_accuracy is not None):
        raise typer.BadParameter("--labels and --min-accuracy need --truth.")
    options = common.overrides(settings)
    loader = Loader(config)
    source = loader.read(
        common.model_paths(model), signature, Request(backend or "auto", device, options)
    )
    preprocess = common.preprocessing(
        source, mean=mean, std=std, normalize=normalize, fit=fit, resample=resample, bits=bits
    )
    with progress() as show:
        report = compare(
            loader,
            source,
            inputs or (),
            backend=backend,
            device=device,
            options=options,
            preprocess=preprocess,
            truth=truth,
            labels=read_labels(labels) if labels else (),
            min_accuracy=min_accuracy,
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
        report.rows = [row for row in report.rows if row.request.backend not in idle] or report.rows
        _print(report, real=bool(inputs or truth))
    for row in report.inaccurate:
        common.say(f"error: {row} is below the accuracy of {min_accuracy:.1%}.")
    if not report.passed:
        raise typer.Exit(1)


def _print(report: Comparison, real: bool) -> None:
    print(f"{printable(report.model)} on {report.inputs} input(s). Baseline: {report.baseline}.\n")
    rows = [_cells(row, report.inputs) for row in report.rows]
    unused = {
        title
        for title in ("top-1 agreement", "accuracy")
        if not (real and any(r[title] for r in rows))
    }
    header = [title for title in (rows[0] if rows else ()) if title not in unused]
    common.print_table(header, ([cells[title] for title in header] for cells in rows))
    details = [
        # What an absent runtime printed is for doctor to show.
        (str(row), reports.first_line(row.detail) if row.status == "unavailable" else text)
        for row in report.rows
        if (text := "\n".join(filter(None, [row.detail, row.more["located"]])))
    ]
    reports.print_details(details)


def _cells(row: Row, inputs: int) -> dict[str, str]:
    result = row.status
    if row.wrong and inputs > 1:
        result += f" on {row.wrong} of {row.compared}"
    elif row.status == "agrees" and row.compared < inputs:
        result += f" on the {row.compared} that it ran"
    return {
        "route": reports.route_title(row),
        "version": (row.route and row.route.version) or "",
        "result": result,
        "max diff": "" if row.largest_difference is None else f"{row.largest_difference:.2g}",
        "top-1 agreement": _share(row.same_top1, row.compared),
        "accuracy": _share(row.correct, inputs),
        "load": reports.milliseconds(row.load_ms),
        "latency": reports.milliseconds(row.latency_ms),
    }


def _share(count: int | None, total: int) -> str:
    return "" if count is None else f"{count / total:.1%} ({count}/{total})"
