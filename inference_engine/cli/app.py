"""Gathers the commands."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Annotated

import typer

from inference_engine._util.version import VERSION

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
    "template",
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


def app_for(arguments: Sequence[str]) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    # Only the command that was asked for is imported, unless all are needed for the help.
    for name in [name for name in _COMMANDS if name in arguments[:1]] or _COMMANDS:
        app.command(name)(importlib.import_module(f"inference_engine.cli.{name}").command)
    return app
