"""`inference-engine cache`."""

from __future__ import annotations

import contextlib
import os
from typing import Annotated, Any

import typer

from inference_engine.cache import Cache, entries
from inference_engine.cli import common
from inference_engine.errors import InferenceEngineError, printable
from inference_engine.routing.request import Request
from inference_engine.session.loader import Loader


def command(
    config: common.ConfigOption = None,
    settings: common.SetOption = None,
    prune: Annotated[
        bool, typer.Option("--prune", help="Remove entries whose model has gone or changed.")
    ] = False,
    clear: Annotated[bool, typer.Option("--clear", help="Remove everything.")] = False,
    as_json: common.JsonOption = False,
) -> None:
    """List what the cache holds, or prune or clear it. Running apps are not affected."""
    cache = Loader(config).cache(Request(options=common.overrides(settings)))
    before = entries.entries(cache)
    if clear:
        entries.clear(cache)
    elif prune:
        entries.prune(cache)
    after = entries.entries(cache)
    rows = [_described(cache, entry) for entry in after if not entry.is_draft]
    removed = len(set(before) - set(after))
    if as_json:
        common.print_json({"cache": cache.root, "entries": rows, "removed": removed})
    else:
        total = _mib(sum(row["bytes"] for row in rows))
        print(f"{printable(cache.root)}: {len(rows)} entries, {total}; {removed} removed")
        if rows:
            common.print_table(["kind", "size", "readers", "made from"], map(_cells, rows))
    if clear and rows:
        raise InferenceEngineError(
            f"{len(rows)} entries of {cache.root} cannot be removed.", advice="Run as their owner."
        )


def _described(cache: Cache, entry: entries.Entry) -> dict[str, Any]:
    sources = []
    with contextlib.suppress(OSError):  # It is another user's.
        sources = [file.located(cache) for files in entry.records().values() for file in files]
    kind = os.path.basename(os.path.dirname(entry.path))
    return {"kind": kind, "bytes": entry.size, "private": entry.is_private, "sources": sources}


def _cells(row: dict[str, Any]) -> list[str]:
    readers = "its owner" if row["private"] else "all"
    return [row["kind"], _mib(row["bytes"]), readers, ", ".join(row["sources"])]


def _mib(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.1f} MiB"
