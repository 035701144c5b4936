"""`op backends`: which operators the integrator has put on which backend."""

from __future__ import annotations

import difflib
from collections.abc import Sequence

from inference_engine.errors import ConfigError
from inference_engine.models.tflite.graph import Graph
from inference_engine.models.tflite.objects import schema


def resolve_pins(graph: Graph, pins: Sequence[tuple[str, str]]) -> dict[int, tuple[str, str]]:
    """For each pinned operation, its backend's label and the pin that says so.

    `pins` pair a type or an index with a label. An index wins over a type. A pin carries along all
    that must stay with its operator.
    """
    by_key = {str(int(key)) if key.isdecimal() else key: label for key, label in pins}
    types = {operation.type.upper() for operation in graph.operations}
    for key in by_key:
        _check(graph, key, types)
    placed: dict[int, tuple[str, str]] = {}
    for unit in graph.units:
        keys = [str(index) for index in unit if str(index) in by_key]
        keys = keys or [k for i in unit if (k := graph.operations[i].type.upper()) in by_key]
        if len({by_key[key] for key in keys}) > 1:
            raise ConfigError(
                f"op backends puts {graph.describe(unit)} of {graph.model.name} on different "
                "backends, but they share state and must stay together. Pin them to one."
            )
        if keys:
            label = by_key[keys[0]]
            placed |= dict.fromkeys(unit, (label, f"{keys[0]}:{label.upper()}"))
    return placed


def _check(graph: Graph, key: str, types: set[str]) -> None:
    if key.lstrip("-").isdecimal():
        if not 0 <= int(key) < len(graph.operations):
            raise ConfigError(
                f"op backends pins operator {key}, but {graph.model.name} has "
                f"{len(graph.operations)}, numbered from 0. Pin by index only in that model's own "
                "[model …] section."
            )
    elif key not in types:
        # A section serves many models, so a type that this one lacks is no fault. A slip is.
        builtins = [name for name in vars(schema("circle").BuiltinOperator) if name.isupper()]
        builtins += vars(schema("tflite").BuiltinOperator)
        near = difflib.get_close_matches(key, {*builtins, *types}, n=1, cutoff=0.75)
        if near and key not in builtins:
            raise ConfigError(
                f"op backends pins {key}, which is not a type of operator. Did you mean {near[0]}?"
            )
