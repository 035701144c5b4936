"""Lists the entry points of our group, in the order of `sys.path`.

importlib.metadata does the same, but importing and running it takes over 40% of the time that a
hand-written LiteRT script needs to reach its first result. So it is kept for zipped packages.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from inference_engine.errors import is_shortage

GROUP = "inference_engine"
_HYPHENS = str.maketrans("_.", "--")


class EntryPoint(NamedTuple):
    name: str
    value: str
    distribution: str


def scan(search_path: Sequence[str]) -> list[EntryPoint]:
    seen: set[str] = set()
    found = []
    for place in search_path:
        for distribution, text in _distributions(place or os.curdir):
            key = "-".join(filter(None, distribution.lower().translate(_HYPHENS).split("-")))
            if key not in seen:
                seen.add(key)
                found += [EntryPoint(name, value, key) for name, value in _group(text)]
    return found


def _distributions(place: str) -> Iterator[tuple[str, str]]:
    """Each distribution's name, and the text of its entry_points.txt."""
    if os.path.isfile(place) or place.endswith(".egg"):
        import importlib.metadata

        for distribution in importlib.metadata.distributions(path=[place]):
            yield distribution.name or "", distribution.read_text("entry_points.txt") or ""
        return
    try:
        entries = sorted(e for e in os.listdir(place) if e.endswith((".dist-info", ".egg-info")))
    except OSError as error:
        if is_shortage(error):
            raise
        return
    for entry in entries:
        path, text = f"{place}/{entry}/entry_points.txt", ""
        try:
            # Most have none, and an exception costs more than a look.
            if os.access(path, os.F_OK, effective_ids=True):
                with open(path, "rb", buffering=0) as file:
                    text = file.read().decode(errors="replace")
        except OSError as error:
            if is_shortage(error):
                raise
        yield entry.rpartition(".")[0].partition("-")[0], text


def _group(text: str) -> Iterator[tuple[str, str]]:
    for line in map(str.strip, text.partition(f"[{GROUP}]")[2].splitlines()):
        if line.startswith("["):
            break
        name, equals, value = line.partition("=")
        if equals and not line.startswith("#"):
            yield name.strip(), value.partition("[")[0].strip()
