"""The entry point: gathers the commands, and turns our errors into plain lines and exit codes."""

from __future__ import annotations

import gc
import importlib
import io
import logging
import os
import sys
import warnings
from typing import Annotated

import typer

from inference_engine._util.version import VERSION
from inference_engine.errors import InferenceEngineError, printable

_COMMANDS = (
    "run",
    "predict",
    "explain",
    "inspect",
    "bench",
    "doctor",
    "compare",
    "plan",
    "tune",
    "serve",
    "status",
    "cache",
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"inference-engine {VERSION}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Run models on any backend, routed by one INI file.

    Exit status: 0 success, 1 a failure or a failed check, 2 a wrong call.
    """
    gc.freeze()
    gc.enable()


def main() -> None:
    gc.disable()  # Until `_root`. Imports leave no garbage, and searching for it takes long.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy would start threads that spin.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A label or a path must not end the run.
            stream.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="warning: %(message)s", level=logging.WARNING)
    # Pillow would warn of a huge picture just before we refuse it.
    warnings.filterwarnings("ignore", module="PIL")
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    # Only the command that was asked for is imported, unless all are needed for the help.
    for name in [name for name in _COMMANDS if [name] == sys.argv[1:2]] or _COMMANDS:
        app.command(name)(importlib.import_module(f"inference_engine.cli.{name}").command)
    try:
        app(prog_name="inference-engine")
    except (InferenceEngineError, OSError) as error:  # The latter from a full disk, say.
        print("error:", printable(str(error), keep="\n"), file=sys.stderr)
        sys.exit(1)
    finally:
        gc.enable()
