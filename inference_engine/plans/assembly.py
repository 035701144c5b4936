"""Builds a plan: cuts graphs into segments, opens each on its backend, and joins them by slots."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from inference_engine.config import table
from inference_engine.contract import refine
from inference_engine.errors import BackendCrashError, ModelError
from inference_engine.models.tflite.cut import write_part
from inference_engine.models.tflite.graph import Graph
from inference_engine.models.tflite.irregular import GRAPH_FORMATS
from inference_engine.plans import passes
from inference_engine.plans.hosts import Hosts
from inference_engine.plans.partition import Segment, partition
from inference_engine.plans.plan import Plan, Step
from inference_engine.runner import Model, Runner
from inference_engine.tensors import Array, Signature, TensorSpec


class Assembly:
    """A plan under construction. Whoever gives up on it closes `plan`.

    An error says which segment it concerns, unless the caller knows that and asks for `terse`.
    """

    def __init__(self, name: str, hosts: Hosts, terse: bool = False) -> None:
        self.plan = Plan(name)
        self._hosts, self._terse = hosts, terse

    def slot(self, spec: TensorSpec) -> int:
        self.plan.specs.append(spec)
        return len(self.plan.specs) - 1

    def signature(self, model: Model, label: str) -> Signature:
        """A model's tensors, asked of its runtime where the file does not tell them."""
        if model.signature is not None:
            return model.signature
        with self._hosts.open(label, model) as runner:
            return Signature(inputs=tuple(runner.inputs), outputs=tuple(runner.outputs))

    def add_model(self, model: Model, label: str, inputs: Sequence[int]) -> list[int]:
        """Append a whole model that reads these slots, and return those of its outputs."""
        runner = self._hosts.open(label, model)
        count = model.signature.operators if model.signature else None
        return self.append(label, runner, inputs, model.name, range(count or 0))

    def add_graph(
        self,
        graph: Graph,
        units: Sequence[range],
        backends: Mapping[int, str],
        inputs: Mapping[int, int],
        outputs: Sequence[int],
        constants: Mapping[int, Array],
        fold: Collection[int],
    ) -> list[int]:
        """Append these units, and return the slots of the operands `outputs`.

        `inputs` has a slot for each operand that comes from outside, and `constants` a value for
        each that was computed beforehand. The operations in `fold` are run now, once.
        """
        name, slots, known = graph.model.name, dict(inputs), dict(constants)
        live, wanted = {index for unit in units for index in unit}, set(outputs)
        for segment in partition(graph, [u for u in units if u[0] in fold], backends):
            results = passes.frontier(graph, segment.operations, live, wanted)
            runner, fed = self._open(graph, segment, [], results, slots, known)
            with runner:
                deadline = time.monotonic() + self._hosts.load_timeout(segment.backend)
                values = runner.run_until(deadline, list(fed.values()), limit="load timeout")
            known |= zip(results, values, strict=True)
            self.plan.folded.append(Step(segment.backend, runner, [], [], name, segment.operations))
        for segment in partition(graph, [u for u in units if u[0] not in fold], backends):
            given = passes.reads(graph, segment.operations, slots)
            results = passes.frontier(graph, segment.operations, live, wanted)
            runner, fed = self._open(graph, segment, given, results, slots, known)
            sources = [slots[index] for index in given]
            sources += [self._constant(graph, index, value) for index, value in fed.items()]
            written = self.append(segment.backend, runner, sources, name, segment.operations)
            slots |= zip(results, written, strict=True)
        for index in outputs:
            if index not in slots:
                slots[index] = self._constant(graph, index, _value(graph, index, known))
        return [slots[index] for index in outputs]

    def append(
        self,
        label: str,
        runner: Runner,
        inputs: Sequence[int],
        model: str,
        operations: Sequence[int],
    ) -> list[int]:
        """Append a step that reads these slots, and return those that it writes."""
        plan = self.plan
        outputs = [self.slot(spec) for spec in runner.outputs]
        plan.steps.append(Step(label, runner, list(inputs), outputs, model, operations))
        for slot, spec in zip(inputs, runner.inputs, strict=True):
            if slot in plan.inputs:  # A runtime that cannot resize has fixed it.
                plan.specs[slot] = refine(plan.specs[slot], spec)
        return outputs

    def _constant(self, graph: Graph, index: int, value: Array) -> int:
        slot = self.slot(TensorSpec(graph.operands[index].name, value.shape, value.dtype))
        self.plan.constants[slot] = value
        return slot

    def _open(
        self,
        graph: Graph,
        segment: Segment,
        inputs: list[int],
        outputs: list[int],
        slots: Mapping[int, int],
        known: Mapping[int, Array],
    ) -> tuple[Runner, dict[int, Array]]:
        """A segment's runner, and the constants that it takes as further inputs."""
        (label, operations), name = segment, graph.model.name
        backend = self._hosts.bindings[label].backend
        # For every backend: even LiteRT fails where an output is a DEQUANTIZE of a constant.
        chosen = passes.constants_to_feed(graph, operations, inputs, outputs, known)
        fed = {index: _value(graph, index, known) for index in chosen}
        readable = sorted(backend.format_names & GRAPH_FORMATS)
        if not readable:
            raise ModelError(f"{label} reads neither tflite nor circle, so it can take no part.")
        model = write_part(
            graph,
            operations,
            [*inputs, *fed],
            outputs,
            format=graph.model.format if graph.model.format in readable else readable[0],
            shapes={
                i: spec.shape
                for i in inputs
                if _misstated(graph.operands[i].shape, spec := self.plan.specs[slots[i]])
            },
            constants=known,
        )
        try:
            return self._hosts.open(label, model), fed
        except (ModelError, BackendCrashError) as error:
            if self._terse:
                raise
            raise error.reworded(
                f"{label} cannot load {graph.describe(operations)} of {name}: {error.reason}",
                advice=error.advice or f"To move them, set {table.OP_FALLBACK_HINT}.",
            ) from None


def input_specs(model: Model) -> tuple[TensorSpec, ...]:
    assert model.signature is not None
    return model.signature.inputs


def _misstated(shape: tuple[int, ...], actual: TensorSpec) -> bool:
    """A file leaves out the shapes of a custom operator's results, and may hold outdated ones."""
    return not shape or not (actual.dynamic or replace(actual, shape=shape).accepts(actual.shape))


def _value(graph: Graph, index: int, known: Mapping[int, Array]) -> Array:
    value = known[index] if index in known else graph.value(index)
    if value is None:
        raise ModelError(
            f'{graph.model.name} has an output, "{graph.operands[index].name}", that no operator '
            "computes and that holds no plain value. Export the model again."
        )
    return value
