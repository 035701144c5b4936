"""`inference-engine tune`."""

from __future__ import annotations

import math
import os
import sys
from typing import Annotated

import typer

from inference_engine.cli import common, reports
from inference_engine.config import writer
from inference_engine.config.reader import SYSTEM_PATH, Config
from inference_engine.dispatch.loader import Loader
from inference_engine.errors import ConfigError
from inference_engine.tools.tune import BUDGET, Entry, Tuning, tune

_BAR_WIDTH = 30


def command(
    model: common.ModelArgument,
    inputs: common.InputsArgument = None,
    backend: common.OptionalBackendOption = None,
    device: common.DeviceOption = None,
    config: common.ConfigOption = None,
    mean: common.MeanOption = None,
    std: common.StdOption = None,
    budget: Annotated[
        float,
        typer.Option(
            parser=reports.seconds, metavar="TIME", help="The most time to spend: 30 or 2min."
        ),
    ] = BUDGET,
    write: Annotated[
        bool, typer.Option("--write", help="Store the winner as the model's section of the INI.")
    ] = False,
    as_json: common.JsonOption = False,
) -> None:
    """Find the fastest route that gives the right answers.

    It tries each backend, device and thread count. After --write, an app that asks for "auto"
    gets the winner. It exits 1 if nothing qualifies.
    """
    new_file = write and config is not None and not os.path.exists(config)
    loader = Loader(Config() if new_file else config)
    source = loader.read(common.model_paths(model))
    path = (config or loader.config.path) if write else None
    if write and path is None:
        raise ConfigError(
            f"There is no INI file to write to. Name one with --config, and it is made: apps read "
            f"{SYSTEM_PATH} unless told otherwise."
        )
    if path:  # Fail now, and not when the time has been spent.
        writer.store(path, source.name, {"backend": "AUTO"}, dry_run=True)
    with reports.progress("Trying", budget) as progress:
        report = tune(
            loader,
            source,
            inputs or (),
            backend=backend,
            device=device,
            preprocess=common.preprocessing(source, mean, std),
            budget=budget,
            progress=progress,
        )
    for note in report.notes:
        common.say(f"input {note}")
    if not as_json:
        _print(report)
    winner = report.winner
    changed = bool(path and winner and writer.store(path, source.name, winner.values))
    if as_json:
        common.print_json(report.to_dict() | {"config": path, "changed": changed})
    if winner is None:
        common.say(f"error: Nothing that was tried ran {source.name} correctly in the time.")
        raise typer.Exit(1)
    if path:
        common.say(f"Stored in {path}." if changed else f"{path} already says so.")
    else:
        common.say('To give it to apps that ask for "auto", add --write.')


def _print(report: Tuning) -> None:
    print(f"{report.model}. Baseline: {report.baseline}.\n")
    # Bars are to the scale of those that came near, which one crawling route would flatten.
    times = [entry.seconds for entry in report.entries if entry.seconds < math.inf]
    longest = max((seconds for seconds in times if seconds <= 10 * min(times)), default=1.0)
    rows = (_cells(entry, longest, entry is report.winner) for entry in report.entries)
    common.print_table(["route", "latency", ""], rows)
    reports.print_details(
        (str(entry), reports.first_line(entry.detail))
        for entry in report.entries
        if entry.detail and (entry.status != "unavailable" or not report.winner)
    )
    if report.winner:
        print(f"\nWinner: {report.winner}")


def _cells(entry: Entry, longest: float, won: bool) -> list[str]:
    if entry.seconds == math.inf or entry.status not in ("ok", "slower"):
        return [str(entry), "", entry.status]
    block = "█" if sys.stdout.encoding.lower().startswith("utf") else "#"
    bar = block * max(1, round(_BAR_WIDTH * min(entry.seconds / longest, 1)))
    remark = " winner" if won else ">" if entry.seconds > longest else ""
    return [str(entry), reports.milliseconds(1e3 * entry.seconds), bar + remark]
