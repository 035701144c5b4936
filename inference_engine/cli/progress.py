"""How far a long command has got."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from inference_engine._util.libraries import needed_for
from inference_engine.cli import common
from inference_engine.errors import printable

_LOG_INTERVAL = 10.0
#: Takes what is under way, and where they are known, how much is done and of how much.
Show = Callable[..., None]


def progress(*, rows_on_stdout: bool = False) -> contextlib.AbstractContextManager[Show]:
    """A bar on a terminal's stderr, and otherwise a line now and then."""
    # Rows that scroll past on the terminal would tear the bar apart.
    if sys.stderr.isatty() and not (rows_on_stdout and sys.stdout.isatty()):
        return _bar()
    latest = time.monotonic()

    def show(text: str, done: float | None = None, total: float | None = None) -> None:
        nonlocal latest
        if time.monotonic() > latest + _LOG_INTERVAL:
            latest = time.monotonic()
            common.say(text)

    return contextlib.nullcontext(show)


@contextlib.contextmanager
def _bar() -> Iterator[Show]:
    with needed_for("A progress bar"):
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    columns = BarColumn(), TextColumn("{task.description}", markup=False), TimeRemainingColumn()
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task, begun = bar.add_task("starting", total=None), False

        def show(text: str, done: float | None = None, total: float | None = None) -> None:
            nonlocal begun
            update = bar.update if begun else bar.reset  # Old rows are no sign of speed.
            update(task, total=total, completed=int(done or 0), description=printable(text))
            begun = True

        yield show
