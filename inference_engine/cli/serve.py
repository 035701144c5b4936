"""`inference-engine serve`."""

from __future__ import annotations

import logging
from typing import Annotated

import typer

from inference_engine.cli import common
from inference_engine.errors import printable


class _Formatter(logging.Formatter):
    """Further lines are indented, so that a name from a client cannot pass for a record."""

    def format(self, record: logging.LogRecord) -> str:
        text = printable(super().format(record), keep="\n").replace("\n", "\n  ")
        return text if record.levelno < logging.WARNING else f"{record.levelname.lower()}: {text}"


def command(
    config: common.ConfigOption = None,
    check: Annotated[bool, typer.Option("--check", help="Only check the INI, and exit.")] = False,
) -> None:
    """Run the board's service, which holds models and devices for all apps.

    The INI's [service] section sets it up. SIGHUP loads everything again, and SIGTERM stops it
    once the calls under way are answered.
    """
    from inference_engine.service.daemon import Daemon, checked_config

    if check:
        checked_config(config)
        return
    for handler in logging.getLogger().handlers:
        handler.setFormatter(_Formatter())
    logging.getLogger("inference_engine.service").setLevel(logging.INFO)
    Daemon(config).run()
