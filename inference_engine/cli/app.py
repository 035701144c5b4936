"""Gathers the commands."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from inference_engine._util.text import is_url, without_secrets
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


class _Command(TyperCommand):
    """A usage error quotes its argument, which may be a camera's URL with a password."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        urls = list(filter(is_url, args))
        try:
            return super().parse_args(ctx, args)
        except Exception as error:  # Its class differs between typer's releases.
            if hasattr(error, "message"):
                for url in urls:
                    error.message = error.message.replace(url, without_secrets(url))
            raise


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
        module = importlib.import_module(f"inference_engine.cli.{name}")
        app.command(name, cls=_Command)(module.command)
    return app
