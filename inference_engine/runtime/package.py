"""Joins the models of an nnpackage into one plan."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from dataclasses import replace

from inference_engine.models.nnpackage import check_wiring, model_order
from inference_engine.models.source import Package, Port
from inference_engine.runtime.assembly import Assembly
from inference_engine.runtime.plan import Plan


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
    _name_apart(plan, plan.inputs, package.inputs)
    _name_apart(plan, plan.outputs, package.outputs)


def _name_apart(plan: Plan, slots: Sequence[int], ports: Sequence[Port]) -> None:
    """Two models may use one name, and an app may give its inputs by name."""
    owners = dict(zip(slots, ports, strict=True))
    names = collections.Counter(plan.specs[slot].name for slot in owners)
    for slot, port in owners.items():
        if names[(spec := plan.specs[slot]).name] > 1:
            plan.specs[slot] = replace(spec, name=f"{port.model}:{spec.name}")
