"""What a request's plan is: its segments, moves, transfers and arena."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from inference_engine.errors import printable
from inference_engine.models.tflite.graph import ranges
from inference_engine.plans.executor import PlanRunner
from inference_engine.plans.plan import Move
from inference_engine.routing.request import Request
from inference_engine.routing.route import Route
from inference_engine.runner import Runner
from inference_engine.session.loader import Loader
from inference_engine.tensors import TensorSpec

_COLOURS = ("lightblue", "khaki", "palegreen", "lightpink", "plum", "lightgrey")


class Segment(NamedTuple):
    """`inputs` and `outputs` are positions in the report's `tensors`."""

    backend: str
    model: str
    operators: Sequence[int]
    inputs: Sequence[int]
    outputs: Sequence[int]


class Transfer(NamedTuple):
    """A tensor that goes from one backend to another, once, however many segments read it."""

    tensor: str
    type: str
    nbytes: int
    source: str
    target: str


class Report(NamedTuple):
    """A model that needs no plan is not `planned`, and shows as one segment.

    Sizes count each dynamic dimension as 1. `folded` segments ran once, at load.
    """

    route: Route
    planned: bool
    tensors: Sequence[TensorSpec]
    inputs: Sequence[int]
    outputs: Sequence[int]
    segments: Sequence[Segment]
    folded: Sequence[Segment] = ()
    moves: Sequence[tuple[str, Move]] = ()
    arena_bytes: int = 0
    peak_live_bytes: int = 0

    @property
    def transfers(self) -> list[Transfer]:
        makers = {slot: each.backend for each in self.segments for slot in each.outputs}
        reads = ((slot, each.backend) for each in self.segments for slot in each.inputs)
        return [
            Transfer((spec := self.tensors[slot]).name, str(spec), spec.nbytes, makers[slot], to)
            for slot, to in dict.fromkeys(reads)
            if makers.get(slot, to) != to
        ]

    def to_dict(self) -> dict[str, Any]:
        """Plain data, fit for JSON."""

        def segments(items: Sequence[Segment]) -> list[dict[str, Any]]:
            return [each._asdict() | {"operators": list(each.operators)} for each in items]

        return self._asdict() | {
            "route": self.route.to_dict(),
            "tensors": [spec.to_dict() for spec in self.tensors],
            "segments": segments(self.segments),
            "folded": segments(self.folded),
            "moves": [{"model": model, **move._asdict()} for model, move in self.moves],
            "transfers": [transfer._asdict() for transfer in self.transfers],
        }


def plan(loader: Loader, request: Request) -> Report:
    """Load the model as `load` would, probing if that is due, and say what was built."""
    with loader.open(request) as failover:
        runner, route = failover.serving.runner, failover.route
        if not isinstance(runner, PlanRunner):
            return _whole(runner, route, request.source.name if request.source else "")
        built = runner.plan
        segments, folded = (
            [Segment(s.backend, s.model, s.operations, s.inputs, s.outputs) for s in steps]
            for steps in (built.steps, built.folded)
        )
        tensors = list(built.specs)
        for slot, spec in zip(built.outputs, runner.outputs, strict=True):
            if slot not in built.inputs:
                tensors[slot] = spec
        return Report(
            route,
            True,
            tensors,
            built.inputs,
            built.outputs,
            segments,
            folded,
            built.moves,
            runner.arena.size,
            runner.arena.peak,
        )


def dot(report: Report) -> str:
    """The plan in Graphviz's language. A transfer is a bold red edge."""
    return "\n".join(["digraph plan {", *(f"  {line}" for line in _statements(report)), "}"])


def _whole(runner: Runner, route: Route, name: str) -> Report:
    tensors = [*runner.inputs, *runner.outputs]
    slots = list(range(len(tensors)))
    inputs, outputs = slots[: len(runner.inputs)], slots[len(runner.inputs) :]
    segment = Segment(route.label, name, range(sum(route.shares.values())), inputs, outputs)
    return Report(route, False, tensors, inputs, outputs, [segment])


def _statements(report: Report) -> Iterator[str]:
    def text(*lines: str) -> str:
        return json.dumps("\n".join(map(printable, lines)), ensure_ascii=False)

    yield "node [shape=box, style=filled, fillcolor=white];"
    nodes: dict[int, str] = {}
    makers: dict[int, str] = {}
    backends = list(dict.fromkeys(segment.backend for segment in report.segments))
    for number, segment in enumerate(report.segments):
        operators = [f"operators {ranges(segment.operators)}"] if segment.operators else []
        label = text(f"{number}: {segment.backend}", segment.model, *operators)
        colour = _COLOURS[backends.index(segment.backend) % len(_COLOURS)]
        yield f"segment{number} [label={label}, fillcolor={colour}];"
        nodes |= dict.fromkeys(segment.outputs, f"segment{number}")
        makers |= dict.fromkeys(segment.outputs, segment.backend)
    for slot, spec in enumerate(report.tensors):
        if slot not in nodes:
            kind, shape = ("input", "ellipse") if slot in report.inputs else ("constant", "note")
            nodes[slot] = f"{kind}{slot}"
            yield f"{nodes[slot]} [label={text(spec.name)}, shape={shape}];"
    for number, segment in enumerate(report.segments):
        for slot in segment.inputs:
            crosses = makers.get(slot, segment.backend) != segment.backend
            style = ", color=red, style=bold" if crosses else ""
            label = text(str(report.tensors[slot]))
            yield f"{nodes[slot]} -> segment{number} [label={label}{style}];"
    for number, slot in enumerate(report.outputs):
        spec = report.tensors[slot]
        yield f"output{number} [label={text(spec.name)}, shape=ellipse];"
        yield f"{nodes[slot]} -> output{number} [label={text(str(spec))}];"
