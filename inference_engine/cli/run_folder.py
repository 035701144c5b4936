"""A folder as the input of `run` or `predict`, and the progress of any long run."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator

import typer

from inference_engine.batch.folders import Tally, write_rows
from inference_engine.batch.rows import Recipe
from inference_engine.cli import common
from inference_engine.errors import InferenceEngineError
from inference_engine.pictures.normalizing import shown
from inference_engine.session.loader import ConfigSource

_LOG_INTERVAL = 10.0
#: Takes how many are done, of how many if that is known, and those words.
Show = Callable[[int, int | None, str], None]


def follow(
    recipe: Recipe, directory: str, output: str | None, config: ConfigSource, scheduler: str | None
) -> None:
    steps = recipe.completed(recipe.preprocess)
    if steps.is_normalizing and not recipe.preprocess.is_normalizing:
        mean, std = shown(steps.mean or (0,)), shown(steps.std or (1,))
        common.say(f"pictures get mean {mean} and std {std}, from the model's metadata")
    config = config if scheduler is None else None  # Each machine routes by its own INI.
    # Dask logs tracebacks for what we then report in a line.
    for name in ("distributed", "tornado", "asyncio"):
        logging.getLogger(name).addHandler(logging.NullHandler())
        logging.getLogger(name).propagate = False
    os.environ.setdefault("DASK_LOGGING__DISTRIBUTED", "critical")
    try:
        with progress(output, "reading the folder") as show:

            def count(tally: Tally) -> None:
                show(tally.resumed + tally.written, tally.total, _summary(tally))

            tally = write_rows(recipe, directory, output or sys.stdout, config, scheduler, count)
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


def progress(output: str | None, title: str) -> contextlib.AbstractContextManager[Show]:
    """A bar on a terminal, and otherwise a line now and then."""
    # Rows that scroll past on the terminal would tear the bar apart.
    if sys.stderr.isatty() and (output is not None or not sys.stdout.isatty()):
        return _bar(title)
    latest = time.monotonic()

    def show(done: int, total: int | None, text: str) -> None:
        nonlocal latest
        if time.monotonic() > latest + _LOG_INTERVAL:
            latest = time.monotonic()
            common.say(text)

    return contextlib.nullcontext(show)


@contextlib.contextmanager
def _bar(title: str) -> Iterator[Show]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeRemainingColumn

    columns = BarColumn(), "{task.description}", TimeRemainingColumn()
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task, begun = bar.add_task(title, total=None), False

        def show(done: int, total: int | None, text: str) -> None:
            nonlocal begun
            update = bar.update if begun else bar.reset  # Old rows are no sign of speed.
            update(task, total=total, completed=done, description=text)
            begun = True

        yield show
