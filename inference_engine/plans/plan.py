"""What a plan is made of."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from inference_engine.plans.hosts import Hosts
from inference_engine.runner import Runner
from inference_engine.tensors import Array, TensorSpec


class Move(NamedTuple):
    """An operator that the chosen backend does not run, or was pinned to. `why` is a clause."""

    index: int  # type: ignore[assignment]
    type: str
    backend: str
    why: str
    #: The runtime's own words, or what differed. It is empty for a pin.
    detail: str = ""


class Step(NamedTuple):
    """A segment, opened. `inputs` and `outputs` are slots, and `operations` are `model`'s."""

    backend: str
    runner: Runner
    inputs: list[int]
    outputs: list[int]
    model: str
    operations: Sequence[int]


@dataclass
class Plan:
    """Steps joined by slots. A slot holds an input, a constant, or what one step writes."""

    name: str
    specs: list[TensorSpec] = field(default_factory=list)
    constants: dict[int, Array] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    #: For a package, whose outputs may share a slot with a tensor of another name.
    output_names: list[str] = field(default_factory=list)
    #: Segments that ran once, at load. Their results are constants of the others.
    folded: list[Step] = field(default_factory=list)
    #: Why operators are where they are, each with its model's name.
    moves: list[tuple[str, Move]] = field(default_factory=list)

    def lifetimes(self) -> dict[int, tuple[int, int]]:
        """The first and last step of each slot that belongs in the arena.

        Inputs, constants and outputs do not, so nothing can overwrite them. Nor do strings.
        """
        spans: dict[int, tuple[int, int]] = {}
        apart = {*self.outputs, *(slot for slot, spec in enumerate(self.specs) if spec.is_string)}
        for number, step in enumerate(self.steps):
            spans |= {slot: (spans[slot][0], number) for slot in step.inputs if slot in spans}
            spans |= {slot: (number, number) for slot in step.outputs if slot not in apart}
        return spans

    def close(self, hosts: Hosts | None = None) -> None:
        """Close every step, even if one fails to, and the hosts if they are the plan's own."""
        with contextlib.ExitStack() as stack:
            for step in self.steps:
                stack.callback(step.runner.close)
            if hosts is not None:
                stack.callback(hosts.close)  # First, since a worker's end closes all that it holds.
