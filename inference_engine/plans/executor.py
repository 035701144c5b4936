"""Runs a plan: its segments in order, with the tensors between them in one arena."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from inference_engine.errors import (
    BackendCrashError,
    InferenceError,
    InferenceTimeoutError,
    InputError,
    RouteGivenUpError,
)
from inference_engine.plans.hosts import Hosts
from inference_engine.plans.memory import Arena, Lifetime, plan_arena
from inference_engine.plans.plan import Plan, Step
from inference_engine.runner import Runner, deliver
from inference_engine.tensors import Array, describe


class PlanRunner(Runner):
    """A plan as a Runner. It owns `hosts`, if given, and ends their workers when closed.

    With a `timeout`, every step must be in a worker.
    """

    arena: Arena

    def __init__(
        self, plan: Plan, hosts: Hosts | None = None, timeout: float | None = None
    ) -> None:
        self.plan, self._hosts, self._timeout = plan, hosts, timeout
        self.inputs = tuple(plan.specs[slot] for slot in plan.inputs)
        self.outputs = tuple(plan.specs[slot] for slot in plan.outputs)
        if plan.output_names:
            named = zip(self.outputs, plan.output_names, strict=True)
            self.outputs = tuple(replace(spec, name=name) for spec, name in named)
        self.stateful = any(step.runner.stateful for step in plan.steps)
        self._remote = [step for step in plan.steps if step.runner.isolated]
        self._failed = False
        self._lost: str | None = None
        self._spans = plan.lifetimes()
        self._shapes = {slot: plan.specs[slot].smallest_shape for slot in self._spans}
        self._lay_out()

        # A shape is known beforehand only if none upstream can vary. An empty one may mean that
        # the file does not tell it.
        varying = {slot for slot, spec in enumerate(plan.specs) if spec.dynamic}
        self._steps: list[tuple[Step, bool, bool]] = []
        for step in plan.steps:
            unsure = not varying.isdisjoint(step.inputs)
            if unsure or not all(plan.specs[slot].shape for slot in step.outputs):
                varying.update(step.outputs)
            in_place = varying.isdisjoint(step.outputs) and any(
                slot in self._spans for slot in step.outputs
            )
            fits = [plan.specs[slot].shape for slot in step.inputs] == [
                spec.shape for spec in step.runner.inputs
            ]
            self._steps.append((step, unsure or not fits, in_place))
        # The caller owns each output, so only the first mention of a step's result is not copied.
        fresh = {slot for step in plan.steps for slot in step.outputs}
        self._results = []
        for slot in plan.outputs:
            self._results.append((slot, slot not in fresh))
            fresh.discard(slot)

    def run(self, inputs: Sequence[Array], out: Sequence[Array] | None = None) -> list[Array]:
        if self._lost is not None:
            raise InferenceError(
                f"{self.plan.name} lost its state when {self._lost}. Call reset(), and start the "
                "sequence again."
            )
        values = self._values.copy()
        for slot, array in zip(self.plan.inputs, inputs, strict=True):
            values[slot] = array
        observer, reshaped, advanced = self.observer, False, False
        try:
            # Loading again after a crash comes under `load timeout`, so before the clock starts.
            for step in self._remote:
                step.runner.ready()
            deadline = self._timeout and time.monotonic() + self._timeout
            for step, unsure, in_place in self._steps:
                runner = step.runner
                start = time.perf_counter() if observer else 0.0
                given = [values[slot] for slot in step.inputs]
                if unsure:
                    self._check_shapes(step, given)
                if in_place:
                    for slot in step.outputs:
                        if values[slot] is None:
                            spec = self.plan.specs[slot]
                            values[slot] = np.empty(spec.shape, spec.dtype)
                places = [values[slot] for slot in step.outputs] if in_place else None
                if deadline:
                    results = runner.run_until(deadline, given, places)
                else:
                    results = runner.run(given, places)
                if not in_place:
                    reshaped |= self._keep(step, results, values)
                advanced |= runner.stateful
                if observer:
                    observer(step.backend, start, time.perf_counter())
        except BaseException as error:
            self._note_failure(error, advanced)
            raise
        if self._failed and self._hosts:
            self._failed = False
            self._hosts.succeeded()
        if reshaped:
            self._lay_out()
        results = [values[slot].copy() if copy else values[slot] for slot, copy in self._results]
        return deliver(results, out)

    def reset(self) -> None:
        if self.stateful:
            self._lost = "a reset failed"
            for step in self.plan.steps:
                step.runner.reset()
            self._lost = None

    def interrupt(self) -> None:
        for step in self.plan.steps:
            step.runner.interrupt()

    def close(self) -> None:
        self._values: list[Any] = []
        self.plan.close(self._hosts)

    @property
    def pids(self) -> tuple[int, ...]:  # type: ignore[override]
        return tuple(dict.fromkeys(pid for step in self._remote for pid in step.runner.pids))

    @property
    def reporter(self) -> Callable[[str, str], object] | None:
        return self.plan.steps[0].runner.reporter if self.plan.steps else None

    @reporter.setter
    def reporter(self, reporter: Callable[[str, str], object] | None) -> None:
        for step in self.plan.steps:
            step.runner.reporter = reporter

    def _lay_out(self) -> None:
        specs = self.plan.specs
        sizes = {s: math.prod(shape) * specs[s].dtype.itemsize for s, shape in self._shapes.items()}
        arena = plan_arena([Lifetime(sizes[slot], *span) for slot, span in self._spans.items()])
        block = arena.allocate()
        values: list[Any] = [self.plan.constants.get(slot) for slot in range(len(specs))]
        for slot, offset in zip(self._spans, arena.offsets, strict=True):
            view = block[offset : offset + sizes[slot]].view(specs[slot].dtype)
            values[slot] = view.reshape(self._shapes[slot])
        self.arena, self._values = arena, values

    def _keep(self, step: Step, results: Sequence[Array], values: list[Any]) -> bool:
        """Store a step's results, and say whether the arena has to be planned again for them."""
        reshaped = False
        for slot, result in zip(step.outputs, results, strict=True):
            place = values[slot]
            if place is not None and place.shape == result.shape:
                np.copyto(place, result, casting="no")
                continue
            values[slot] = np.require(result, requirements=("C", "A"))
            if place is not None:
                self._shapes[slot], reshaped = result.shape, True
        return reshaped

    def _check_shapes(self, step: Step, given: Sequence[Array]) -> None:
        for spec, array in zip(step.runner.inputs, given, strict=True):
            if not spec.accepts(array.shape):
                raise InputError(
                    f'{step.backend} takes "{spec.name}" of {step.model} only as {spec}, but these '
                    f"inputs make it {describe(array.dtype, array.shape)}. Run one sample at a "
                    "time, or mark that size as dynamic in the model and use a backend that can "
                    "resize."
                )

    def _note_failure(self, error: BaseException, advanced: bool) -> None:
        self._failed = True
        if isinstance(error, RouteGivenUpError):
            return
        ended = isinstance(error, BackendCrashError | InferenceTimeoutError)
        if self.stateful and (advanced or not isinstance(error, InputError)):
            self._lost = "one of its workers ended" if ended else "a run failed part-way"
