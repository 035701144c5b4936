"""`inference-engine plan`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

import typer

from inference_engine.cli import common
from inference_engine.errors import printable
from inference_engine.models.tflite.graph import ranges
from inference_engine.plans.package import EDGE
from inference_engine.routing.request import Request
from inference_engine.session.loader import Loader
from inference_engine.tools import plan as tool


def command(
    model: common.ModelArgument,
    backend: common.BackendOption = "auto",
    device: common.DeviceOption = None,
    config: common.ConfigOption = None,
    settings: common.SetOption = None,
    signature: common.SignatureOption = None,
    dot: Annotated[bool, typer.Option("--dot", help="Print the plan for Graphviz.")] = False,
    as_json: common.JsonOption = False,
) -> None:
    """Show how a model is split over backends, and why.

    Try: plan MODEL -b one -s op_fallback=tflite
    """
    if dot and as_json:
        raise typer.BadParameter("Give --dot or --json, not both.")
    options = common.overrides(settings)
    loader = Loader(config)
    source = loader.read(common.model_paths(model), signature, Request(backend, device, options))
    report = tool.plan(loader, Request(backend, device, options, source))
    if as_json:
        common.print_json(report.to_dict())
    elif dot:
        print(tool.dot(report))
    else:
        _show(report, source.name)


def _show(report: tool.Report, name: str) -> None:
    print(printable(report.route))
    for reason in report.route.reasons:
        print(printable(f"  - {reason}"))
    if not report.planned:
        print(f"\n{printable(name)} needs no plan: {report.segments[0].backend} takes it whole.")
        return
    numbered = [("at load", segment) for segment in report.folded]
    numbered += [(str(number), segment) for number, segment in enumerate(report.segments)]
    _table(
        ("segment", "backend", "model", "operators"),
        [
            (title, s.backend, s.model, "" if s.backend == EDGE else ranges(s.operators) or "all")
            for title, s in numbered
        ],
    )
    several = len({segment.model for _, segment in numbered}) > 1
    _table(
        ("operator", "type", "runs on", "because"),
        [
            (
                f"{model} {move.index}" if several else move.index,
                move.type,
                move.backend,
                ": ".join(filter(None, (move.why, move.detail))),
            )
            for model, move in report.moves
        ],
    )
    _table(
        ("transfer", "type", "bytes", "tensor"),
        [
            (f"{t.source} -> {t.target}", t.type, f"{t.nbytes:,}", t.tensor)
            for t in report.transfers
        ],
    )
    print(f"\nArena: {report.arena_bytes:,} bytes; at most {report.peak_live_bytes:,} are live.")


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    if rows:
        print()
        common.print_table(header, rows)
