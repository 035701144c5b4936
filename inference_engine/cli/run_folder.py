"""`inference-engine run MODEL DIR`."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import typer

from inference_engine.batch.folders import Tally, run_folder
from inference_engine.cli import common
from inference_engine.errors import InferenceEngineError
from inference_engine.models.source import Source

_LOG_INTERVAL = 10.0


def run(source: Source, directory: str, output: str | None, **arguments: Any) -> None:
    # Dask logs tracebacks for what we then report in a line.
    for name in ("distributed", "tornado", "asyncio"):
        logging.getLogger(name).addHandler(logging.NullHandler())
        logging.getLogger(name).propagate = False
    os.environ.setdefault("DASK_LOGGING__DISTRIBUTED", "critical")
    # Rows that scroll past on the terminal would tear the bar apart.
    bar = sys.stderr.isatty() and (output is not None or not sys.stdout.isatty())
    try:
        with _bar() if bar else contextlib.nullcontext(_log_lines()) as progress:
            tally = run_folder(
                source, directory, output or sys.stdout, progress=progress, **arguments
            )
    except KeyboardInterrupt:
        common.say("interrupted" + "; run the same command again to resume" * bool(output))
        raise typer.Exit(128 + signal.SIGINT) from None
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InferenceEngineError(f"The rows cannot be written: {error.strerror}.") from None
    common.say(_summary(tally) + (f"; rows are in {output}" if output else ""))
    if tally.failed:
        raise typer.Exit(1)


def _summary(tally: Tally) -> str:
    text = f"{tally.resumed + tally.written:,} of {tally.total:,} samples"
    text += f" ({tally.resumed:,} from before)" if tally.resumed else ""
    return f"{text}, {tally.failed:,} failed"


def _log_lines() -> Callable[[Tally], None]:
    latest = time.monotonic()

    def show(tally: Tally) -> None:
        nonlocal latest
        if time.monotonic() > latest + _LOG_INTERVAL:
            latest = time.monotonic()
            common.say(_summary(tally))

    return show


@contextlib.contextmanager
def _bar() -> Iterator[Callable[[Tally], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeRemainingColumn

    columns = BarColumn(), "{task.description}", TimeRemainingColumn()
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("reading the folder", total=None)

        def show(tally: Tally) -> None:
            done = tally.resumed + tally.written
            update = bar.update if tally.written else bar.reset  # Old rows are no sign of speed.
            update(task, total=tally.total, completed=done, description=_summary(tally))

        yield show
