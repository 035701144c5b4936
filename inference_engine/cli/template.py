"""`inference-engine template`."""

from __future__ import annotations

from importlib import resources
from typing import Annotated

import typer

from inference_engine._util.text import did_you_mean


def templates() -> dict[str, str]:
    """The text of each file in etc/, by its name: an INI's stem, or `service` for the unit."""
    files = resources.files("inference_engine.config").joinpath("templates").iterdir()
    return {
        file.name.removesuffix(".ini").rpartition(".")[2]: file.read_text("utf-8")
        for file in sorted(files, key=lambda file: file.name)
    }


def command(
    name: Annotated[
        str | None, typer.Argument(metavar="NAME", help="Without it, the names are listed.")
    ] = None,
) -> None:
    """Print a board's INI, or the service's systemd unit."""
    known = templates()
    if name is None:
        for each, text in known.items():
            print(f"{each:14}{text.splitlines()[0].lstrip(';# ')}")
    elif name.lower() in known:
        print(known[name.lower()], end="")
    else:
        hint = did_you_mean(name, known) or " Run it without a name to list them."
        raise typer.BadParameter(f"There is no such template.{hint}", param_hint="NAME")
