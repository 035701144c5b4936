"""What compare, doctor and tune share: a time as a flag, and figures as text."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterable
from typing import Annotated

import typer

from inference_engine.config.options import duration
from inference_engine.errors import printable
from inference_engine.tools.routes import served_by
from inference_engine.tools.survey import Row


def seconds(text: str | float) -> float:
    """A flag's time, written as the INI writes one."""
    try:
        value = duration(str(text))
    except ValueError:
        value = None
    if value is None:
        raise typer.BadParameter(f'"{text}" is not a time above zero, such as 30, 500ms or 2min.')
    return value


TimeoutOption = Annotated[
    float,
    typer.Option(
        parser=seconds, metavar="TIME", help="The limit for each load and run: 30, 500ms or 2min."
    ),
]


def milliseconds(value: float | None) -> str:
    """Three significant digits, never in scientific notation."""
    if value is None:
        return ""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(max(value, 1e-4))))}f} ms"


def route_title(row: Row) -> str:
    """Its name, and whatever runs in the place of what that suggests."""
    remarks = [f"served by {server}"] if (server := served_by(row.request, row.route)) else []
    if row.route and row.route.compiled_tensors:
        remarks.append(f"from {row.route.file}")
    if row.route and row.route.fast_math:
        remarks.append("fast math")
    return f"{row} ({', '.join(remarks)})" if remarks else str(row)


def first_line(text: str | None) -> str:
    return (text or "").partition("\n")[0]


def print_details(details: Iterable[tuple[str, str]]) -> None:
    """Below a table, what is too long for its rows. Rows with the same text share it."""
    labels: dict[str, list[str]] = {}
    for label, text in details:
        labels.setdefault(text, []).append(label)
    for text, names in labels.items():
        print(f"\n{printable(', '.join(names))}:")
        print(textwrap.indent(printable(text, keep="\n"), "  "))
