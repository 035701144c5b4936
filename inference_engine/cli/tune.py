"""`inference-engine tune`."""

from __future__ import annotations

import os
import sys
from typing import Annotated

import typer

from inference_engine._util.text import listing
from inference_engine.cli import common, reports
from inference_engine.cli.progress import progress
from inference_engine.config import writer
from inference_engine.config.options import spelled
from inference_engine.config.reader import SYSTEM_PATH
from inference_engine.config.settings import Config
from inference_engine.errors import ConfigError, printable
from inference_engine.routing.request import Request
from inference_engine.session.loader import Loader
from inference_engine.tools.routes import idle_backends
from inference_engine.tools.survey import Row
from inference_engine.tools.tune import (
    BUDGET,
    FastMath,
    Tuning,
    carried_safeguards,
    section_for,
    tune,
    wants_fast_math,
)
from inference_engine.verification.samples import Samples

_BAR_WIDTH = 30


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
    budget: Annotated[
        float,
        typer.Option(
            parser=reports.seconds, metavar="TIME", help="The most time to spend: 30 or 2min."
        ),
    ] = BUDGET,
    write: Annotated[
        bool, typer.Option("--write", help="Store the winner as the model's section of the INI.")
    ] = False,
    fast_math: Annotated[
        bool, typer.Option("--fast-math", help="Let a route with fast math win, and be stored.")
    ] = False,
    as_json: common.JsonOption = False,
) -> None:
    """Find the fastest route that gives the right answers.

    It tries each backend, device and thread count. After --write, an app that asks for "auto"
    gets the winner. It exits 1 if nothing qualifies.
    """
    new_file = write and config is not None and not os.path.exists(config)
    options = common.overrides(settings)
    loader = Loader(writer.with_drop_ins(config, config, "") if config and new_file else config)
    source = loader.read(
        common.model_paths(model), signature, Request(backend or "auto", device, options)
    )
    main = (config or loader.config.path) if write else None
    path = main and writer.home_of(loader.config, source.name, main)
    if write and path is None:
        raise ConfigError(
            f"There is no INI file to write to. Name one with --config, and it is made: apps read "
            f"{SYSTEM_PATH} unless told otherwise."
        )
    if path:  # Fail now, and not when the time has been spent.
        read = [*(inputs or ()), *Samples.of(source, loader.config, options).all_files]
        common.check_targets(source, Config(), read, {"--config": path})
        writer.store(path, source.name, {"backend": "AUTO"}, main=main, dry_run=True)
    had_fast_math = wants_fast_math(loader, source)
    fast_math = fast_math or had_fast_math
    preprocess = common.preprocessing(
        source, mean=mean, std=std, normalize=normalize, fit=fit, resample=resample, bits=bits
    )
    with progress() as show:
        report = tune(
            loader,
            source,
            inputs or (),
            backend=backend,
            device=device,
            options=options,
            preprocess=preprocess,
            budget=budget,
            fast_math=fast_math,
            progress=lambda doing, spent: show(f"Trying {doing}", spent, budget),
        )
    for note in report.notes:
        common.say(f"input {note}")
    if not as_json:
        idle = idle_backends(loader, source)
        report.rows = [r for r in report.rows if r.request.backend not in idle] or report.rows
        _print(report)
        print(printable(_fast_math(report.fast_math, fast_math)))
    winner = report.winner
    changed = False
    if path and winner:
        values = section_for(winner) | carried_safeguards(loader, source, winner.request)
        if winner.is_fast or had_fast_math or wants_fast_math(loader, source, winner.request):
            values["fast math"] = "yes" if winner.is_fast else "no"
        changed = writer.store(path, source.name, values, main=main)
    if as_json:
        common.print_json(report.to_dict() | {"config": path, "changed": changed})
    if winner is None:
        common.say(f"error: Nothing that was tried ran {source.name} correctly in the time.")
        raise typer.Exit(1)
    if path:
        if keys := [spelled(key) for key in options if key != "threads"]:
            common.say(
                f"warning: The winner was found with --set {listing(keys)}, which is not stored."
            )
        common.say(f"Stored in {path}." if changed else f"{path} already says so.")
    else:
        common.say('To give it to apps that ask for "auto", add --write.')


def _print(report: Tuning) -> None:
    print(f"{printable(report.model)}. Baseline: {report.baseline}.\n")
    longest = max((row.latency_ms or 0 for row in report.rows), default=0)
    cells = (_cells(row, longest, row is report.winner) for row in report.rows)
    common.print_table(["route", "latency", ""], cells)
    reports.print_details(
        (str(row), reports.first_line(row.detail))
        for row in report.rows
        if row.detail and (row.status != "unavailable" or not report.winner)
    )
    if report.winner:
        print(f"\nWinner: {report.winner}{'' if report.winner.verified else ', not compared'}")


def _fast_math(found: FastMath, allowed: bool) -> str:
    if found.gain is None:
        return f"Fast math could not be used. {found.detail}"
    agreement = "The best class is the same" if found.by_class else "The answers agree"
    inputs = "samples" if found.on_samples else "generated inputs; for real ones, name a folder"
    text = f"Fast math: {found.gain:.2f} times as fast ({found.route}). "
    text += f"{agreement} on {found.agreeing} of {found.compared} {inputs}."
    return text if allowed or found.gain <= 1 else f"{text} To use it, add --fast-math."


def _cells(row: Row, longest: float, won: bool) -> list[str]:
    if row.latency_ms is None:
        return [str(row), "", row.status]
    block = "█" if sys.stdout.encoding.lower().startswith("utf") else "#"
    bar = block * max(1, round(_BAR_WIDTH * row.latency_ms / longest))
    return [str(row), reports.milliseconds(row.latency_ms), bar + (" winner" if won else "")]
