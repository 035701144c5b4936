"""Trials: inputs with their right answers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from inference_engine.runner import Runner
from inference_engine.tensors import Array

#: Where a series comes from. The answers of a KNOWN one were stored, and not computed.
GENERATED, REAL, KNOWN = "generated", "real", "known"
#: How many pictures are judged together.
SERIES_LENGTH = 12
Nudged = Callable[[np.random.Generator], AbstractContextManager[Runner]]


class Trial(NamedTuple):
    """`expected` is the right answer, if anything gives one."""

    name: str
    inputs: list[Array]
    expected: list[Array] | None = None
    #: Whether it is one of the user's files, unchanged.
    is_sample: bool = False


@dataclass
class Series:
    """Trials that are judged together. A model's state carries over only between generated ones."""

    trials: Sequence[Trial]
    origin: str = GENERATED
    #: A route may refuse this size or these values with an error. It may not get them wrong.
    optional: bool = False
    #: Where it tries large values, the `Tolerance.largest` that they were made for.
    largest: float = 0.0
    #: For a single generated trial, the outputs that other inputs of its size were seen to change.
    responsive: Collection[int] = ()
    #: The reference's Noise under each tolerance, kept for the next route that needs it.
    noise: dict[Any, Any] = field(default_factory=dict, init=False)

    def replay(self, runner: Runner) -> Iterator[Trial]:
        """The trials, with the runner reset where they call for it."""
        for number, trial in enumerate(self.trials):
            if runner.stateful and (not number or self.origin != GENERATED):
                runner.reset()
            yield trial

    def answered(self, reference: Runner) -> Series:
        trials = [t._replace(expected=reference.run(t.inputs)) for t in self.replay(reference)]
        return replace(self, trials=trials)


class Oracle(NamedTuple):
    """Opens again what gave the right answers. That is only needed where there is a doubt."""

    open: Callable[[], AbstractContextManager[Runner]]
    #: The same with its weights moved by a rounding error.
    open_nudged: Nudged | None = None

    @classmethod
    def of(cls, runner: Runner) -> Oracle:
        """For a runner that stays open."""
        return cls(lambda: nullcontext(runner))


def shapes_of(arrays: Iterable[Array]) -> list[tuple[int, ...]]:
    return [array.shape for array in arrays]
