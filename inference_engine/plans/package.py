"""Joins the models of an nnpackage into one plan."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from inference_engine.contract import convert
from inference_engine.errors import InputError
from inference_engine.models.nnpackage import check_wiring, model_order
from inference_engine.models.source import Package, Port
from inference_engine.plans.assembly import Assembly
from inference_engine.runner import Runner, deliver
from inference_engine.tensors import Array, TensorSpec, describe

#: What stands for a backend in a step that only converts a tensor.
EDGE = "edge"


def add_package(
    assembly: Assembly,
    package: Package,
    labels: Sequence[str],
    add: Callable[[int, list[int]], list[int]],
) -> None:
    """`add` appends the model at a position, reading some slots, and returns those it writes.

    `labels` has each model's backend.
    """
    plan = assembly.plan
    signatures = list(map(assembly.signature, package.models, labels))
    check_wiring(package, signatures)
    feeds = {p: assembly.slot(signatures[p.model].inputs[p.index]) for p in package.inputs}
    plan.inputs = list(feeds.values())
    sources = {target: source for source, target in package.edges}
    results: dict[Port, int] = {}

    def slot_for(port: Port) -> int:
        if port in feeds:
            return feeds[port]
        source, wanted = sources[port], signatures[port.model].inputs[port.index]
        given = signatures[source.model].outputs[source.index]
        if (given.dtype, len(given.shape)) == (wanted.dtype, len(wanted.shape)):
            return results[source]
        edge = _Edge(given, wanted)
        return assembly.append(EDGE, edge, [results[source]], package.name, ())[0]

    for number in model_order(package):
        count = len(signatures[number].inputs)
        written = add(number, [slot_for(Port(number, index)) for index in range(count)])
        results |= {Port(number, index): slot for index, slot in enumerate(written)}
    plan.outputs = [results[port] for port in package.outputs]
    names = _names({p: signatures[p.model].inputs[p.index].name for p in package.inputs})
    for port, slot in feeds.items():
        plan.specs[slot] = replace(plan.specs[slot], name=names[port])
    names = _names({p: signatures[p.model].outputs[p.index].name for p in package.outputs})
    plan.output_names = [names[port] for port in package.outputs]


class _Edge(Runner):
    """Converts between float and quantised, and between ranks, as onert does."""

    def __init__(self, given: TensorSpec, wanted: TensorSpec) -> None:
        self.inputs, self.outputs = (given,), (wanted,)

    def run(self, inputs: Sequence[Array], out: Sequence[Array] | None = None) -> list[Array]:
        (array,), (given,), (wanted,) = inputs, self.inputs, self.outputs
        if not wanted.accepts(array.shape):
            array = _reshaped(array, wanted)
        array = array.copy() if given.dtype == wanted.dtype else convert(array, given, wanted)
        return deliver([array], out)


def _reshaped(array: Array, wanted: TensorSpec) -> Array:
    """Axes of size 1 are added or dropped in front where that fits. Else the order is kept."""
    extra = array.ndim - len(wanted.shape)
    for shape in ((1,) * -extra + array.shape[max(extra, 0) :], wanted.shape):
        try:
            if wanted.accepts(shape):
                return array.reshape(shape)
        except ValueError:
            continue
    raise InputError(
        f'These inputs make "{wanted.name}" {describe(array.dtype, array.shape)}, but the next '
        f"model of the package takes only {wanted}."
    )


def _names(own: Mapping[Port, str]) -> dict[Port, str]:
    """Two models may use one name, and an app may give its inputs by name."""
    users = collections.Counter(name for _, name in {(p.model, name) for p, name in own.items()})
    return {p: f"{p.model}:{name}" if users[name] > 1 else name for p, name in own.items()}
