"""A folder as the input of `run` or `predict`."""

from __future__ import annotations

import logging
import os
import signal
import sys

import typer

from inference_engine.batch.folders import Tally, write_rows
from inference_engine.batch.rows import Recipe
from inference_engine.cli import common
from inference_engine.cli.progress import progress
from inference_engine.errors import InferenceEngineError
from inference_engine.pictures.normalizing import shown
from inference_engine.session.loader import ConfigSource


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
        with progress(rows_on_stdout=output is None) as show:

            def count(tally: Tally) -> None:
                show(_summary(tally), tally.resumed + tally.written, tally.total)

            tally = write_rows(recipe, directory, output or sys.stdout, config, scheduler, count)
    except KeyboardInterrupt:
        common.say("interrupted; run the same command again to resume" if output else "interrupted")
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
