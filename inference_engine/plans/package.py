"""Joins the models of an nnpackage into one plan."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping
from dataclasses import replace

from inference_engine.models.nnpackage import check_wiring, model_order
from inference_engine.models.source import Package, Port
from inference_engine.plans.assembly import Assembly


def add_package(
    assembly: Assembly, package: Package, label: str, add: Callable[[int, list[int]], list[int]]
) -> None:
    """`add` appends the model at a position, reading some slots, and returns those it writes."""
    plan = assembly.plan
    signatures = [assembly.signature(model, label) for model in package.models]
    check_wiring(package, signatures)
    feeds = {p: assembly.slot(signatures[p.model].inputs[p.index]) for p in package.inputs}
    plan.inputs = list(feeds.values())
    sources = {target: source for source, target in package.edges}
    results: dict[Port, int] = {}
    for number in model_order(package):
        ports = (Port(number, index) for index in range(len(signatures[number].inputs)))
        written = add(number, [feeds[p] if p in feeds else results[sources[p]] for p in ports])
        results |= {Port(number, index): slot for index, slot in enumerate(written)}
    plan.outputs = [results[port] for port in package.outputs]
    names = _names({p: signatures[p.model].inputs[p.index].name for p in package.inputs})
    for port, slot in feeds.items():
        plan.specs[slot] = replace(plan.specs[slot], name=names[port])
    names = _names({p: signatures[p.model].outputs[p.index].name for p in package.outputs})
    plan.output_names = [names[port] for port in package.outputs]


def _names(own: Mapping[Port, str]) -> dict[Port, str]:
    """Two models may use one name, and an app may give its inputs by name."""
    users = collections.Counter(name for _, name in {(p.model, name) for p, name in own.items()})
    return {p: f"{p.model}:{name}" if users[name] > 1 else name for p, name in own.items()}
