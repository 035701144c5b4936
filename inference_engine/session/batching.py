"""`max batch`: joins calls into one run, once a trial has shown that rows do not affect each other.

Which calls are waiting is the business of the pool and of the service.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from inference_engine import contract
from inference_engine.errors import InferenceEngineError, ModelError
from inference_engine.inputs.patterns import seeded_inputs
from inference_engine.models.onnx import operator_types
from inference_engine.models.signatures import check_chosen
from inference_engine.models.source import models_of
from inference_engine.routing.route import Route, with_reasons
from inference_engine.runner import Runner
from inference_engine.session.failover import Opened
from inference_engine.tensors import Array, TensorSpec
from inference_engine.verification.faults import is_refusal
from inference_engine.verification.samples import Samples
from inference_engine.verification.spot_checks import unwatched
from inference_engine.verification.tolerance import (
    Tolerance,
    largest_difference,
    measure,
    tolerance_for,
)
from inference_engine.verification.trials import shapes_of

#: The inputs of each call, or the outputs.
Calls = Sequence[Sequence[Array]]
Run = Callable[..., list[Array]]

#: A joined run is planned for this share of the timeout, and ended at that one. If it hangs, its
#: calls still have time to run alone.
_PLANNED, _ALLOWED = 0.25, 0.5
#: Larger inputs gain nothing by being joined, and copying them takes time and memory.
_MOST_BYTES = 16 << 20
_TRIAL_ROWS, _SEEDS = 4, 16
#: Far past any real input, though its square is still finite.
_HUGE = 1e12
_SAMPLES = "Name real inputs in `samples`."


class _Call(Protocol):
    #: What it would pass to `Session.run`.
    inputs: Sequence[Any]


Waiting = TypeVar("Waiting", bound=_Call)


class _Row(NamedTuple):
    """One row of a trial, and what it gave alone."""

    inputs: list[Array]
    outputs: list[Array]


class Batcher:
    """What the trial of one route found. It holds for every session on a route like that."""

    def __init__(self, opened: Opened) -> None:
        self._tried = route = opened.route
        self._timeout: float = route.options["timeout"] or math.inf
        #: How many rows a run may have. It is 1 where the trial failed.
        self.most: int = route.options["max_batch"]
        self._seconds_a_byte = 0.0
        self._note = f"Waiting calls are joined, up to {self.most} rows, on {route.label}."
        try:
            self._try(opened)
        except Exception as error:  # The model still serves its calls one by one.
            reason = error.reason if isinstance(error, InferenceEngineError) else repr(error)
            self.most, self._note = 1, f"Batching is off, despite `max batch`. {reason}"
        self._noted = route, with_reasons(route, after=[self._note])

    def covers(self, route: Route) -> bool:
        """A fallback has had no trial, and may run another file."""
        return (route.label, route.options) == (self._tried.label, self._tried.options)

    def noted(self, route: Route) -> Route:
        """The route, with a reason that says whether calls are joined."""
        plain, noted = self._noted
        if route is not plain:
            untried = f"Batching is off, since its trial was on {self._tried.label}."
            note = self._note if self.covers(route) else untried
            noted = route if note in route.reasons else with_reasons(route, after=[note])
            self._noted = route, noted
        return noted

    def companions(
        self, first: Waiting, others: Sequence[Waiting], timeout: float
    ) -> list[Waiting]:
        kinds = _kinds(first.inputs)
        alike = (call for call in others if _kinds(call.inputs) == kinds)
        return list(itertools.islice(alike, self._room(first.inputs, timeout) - 1))

    def run(
        self, opened: Opened, calls: Calls, profiled: Callable[[Run], Run]
    ) -> list[list[Array]]:
        """It calls the route itself, since a fallback must not take over in mid-batch."""
        runner = opened.runner
        run: Run = partial(runner.run_until, time.monotonic() + _ALLOWED * self._timeout)
        specs = runner.inputs
        if opened.route.options["float_io"]:
            run = contract.with_float_io(run, specs, runner.outputs)
            specs = tuple(map(contract.as_float, specs))
        return _run_joined(
            lambda joined: profiled(run)(contract.check_inputs(joined, specs)), calls
        )

    def _room(self, inputs: Sequence[Any], timeout: float = math.inf) -> int:
        """How many calls like this one a run may serve."""
        if not all(isinstance(array, np.ndarray) and array.ndim for array in inputs):
            return 1
        nbytes = sum(array.nbytes for array in inputs)
        if not nbytes or len({len(array) for array in inputs}) > 1:
            return 1
        in_time = _PLANNED * min(timeout, self._timeout) / (self._seconds_a_byte * nbytes)
        return max(1, int(min(self.most // len(inputs[0]), _MOST_BYTES // nbytes, in_time)))

    def _try(self, opened: Opened) -> None:
        """A ModelError says why calls may not be joined."""
        _check_model(opened)
        runner = unwatched(opened.runner)
        rows, seconds = _rows_alone(runner, opened.samples())
        self._seconds_a_byte = seconds / sum(array.nbytes for array in rows[0].inputs)
        if (size := self._room(rows[0].inputs)) == 1:
            raise ModelError("One row is too large to join, or takes too much of `timeout`.")
        _check_neighbours(runner, rows)
        tolerance = tolerance_for(models_of(opened.form), opened.route)
        _check_full_run(runner, list(itertools.islice(itertools.cycle(rows), size)), tolerance)
        for position, spec in enumerate(runner.outputs):
            first, *others = ([row.outputs[position]] for row in rows)
            if not any(largest_difference(first, other) for other in others):
                raise ModelError(
                    f'No trial input changes output "{spec.name}", so nothing shows that rows do '
                    f"not affect each other. {_SAMPLES}"
                )


def _check_neighbours(runner: Runner, rows: Sequence[_Row]) -> None:
    """The same kernels run on the same shapes, so no neighbour may change a row's last bit."""
    for number, row in enumerate(rows):
        neighbours = [rows[number - 1].inputs]
        if row is rows[0]:
            neighbours += _outliers(row.inputs, runner.inputs)
        among_copies = _run_joined(runner.run, [row.inputs] * 3)[1]
        for neighbour in neighbours:
            try:
                among_others = _run_joined(runner.run, [neighbour, row.inputs, neighbour])[1]
            except InferenceEngineError as error:
                if neighbour is neighbours[0] or not is_refusal(error):
                    raise
                continue  # Calls that are refused together are run alone.
            if largest_difference(among_copies, among_others):
                raise ModelError("In a trial, one row changed the result of another.")


def _outliers(inputs: Sequence[Array], specs: Sequence[TensorSpec]) -> list[list[Array]]:
    """Rows that a faulty caller could send. A model may mix rows only past some threshold."""
    extremes = list(map(_extremes, specs))
    return [
        [
            np.full_like(array, values[turn]) if turn < len(values) else array
            for array, values in zip(inputs, extremes, strict=True)
        ]
        for turn in range(max(map(len, extremes)))
    ]


def _extremes(spec: TensorSpec) -> list[float]:
    if spec.dtype.kind == "f":
        largest = min(_HUGE, float(np.finfo(spec.dtype).max))
        return [largest, -largest, 0, math.nan]
    if spec.quantization or spec.dtype == np.uint8:
        return [np.iinfo(spec.dtype).max, np.iinfo(spec.dtype).min]
    return []  # A wild size or index can end a runtime.


def _check_full_run(runner: Runner, rows: Sequence[_Row], tolerance: Tolerance) -> None:
    """A row's result may depend on its place, or on how many rows there are."""
    together = _run_joined(runner.run, [row.inputs for row in rows])
    for row, outputs in zip(rows, together, strict=True):
        compared = zip(runner.outputs, row.outputs, outputs, strict=True)
        if any(measure(*each, tolerance).largest > 1 for each in compared):
            raise ModelError("In a trial, a row gave another result in a batch than alone.")


def _run_joined(run: Run, calls: Calls) -> list[list[Array]]:
    """Each call's outputs from one run. They are copies, since a view leads to all the rows."""
    outputs = run([np.concatenate(arrays) for arrays in zip(*calls, strict=True)])
    rows = len(calls[0][0])
    if any(output.shape[:1] != (rows * len(calls),) for output in outputs):
        raise ModelError("An output does not have one row for each row of the inputs.")
    starts = range(0, rows * len(calls), rows)
    return [[output[start : start + rows].copy() for output in outputs] for start in starts]


def _kinds(inputs: Sequence[Any]) -> list[object]:
    return [(each.shape, each.dtype) if isinstance(each, np.ndarray) else None for each in inputs]


def _check_model(opened: Opened) -> None:
    check_chosen(opened.samples().source)
    if opened.runner.stateful:
        raise ModelError("The model is stateful.")
    if not opened.runner.inputs:
        raise ModelError("The model has no input.")
    for spec in opened.runner.inputs:
        if spec.unknown_rank or spec.shape[:1] != (-1,):
            raise ModelError(f'Input "{spec.name}" is {spec}, with no dynamic first axis.')
    # A trial could miss it where the only output is a class.
    for model in (model for model in models_of(opened.form) if model.format == "onnx"):
        if any(name.startswith("DynamicQuantize") for name in operator_types(model.buffer)):
            raise ModelError("The model is dynamically quantised, so one row changes another.")


def _rows_alone(runner: Runner, own: Samples) -> tuple[list[_Row], float]:
    """The trial's rows, and the time of the quickest.

    Half are from the model's samples, if it has any. Seeded ones reach ranges that those may not.
    """
    _, real = own.read(runner)
    samples = [[array[:1] for array in each.inputs] for each in real[0].trials] if real else []
    shapes = shapes_of(samples[0]) if samples else [(1, *s.shape[1:]) for s in runner.inputs]
    specs = [replace(spec, shape=shape) for spec, shape in zip(runner.inputs, shapes, strict=True)]
    half = _TRIAL_ROWS // 2
    seeded = (seeded_inputs(specs, seed) for seed in range(_SEEDS))
    rows, quickest = list[_Row](), math.inf
    for inputs in itertools.chain(samples[:half], seeded, samples[half:]):
        start = time.perf_counter()
        try:
            (outputs,) = _run_joined(runner.run, [inputs])
        except InferenceEngineError as error:
            if not is_refusal(error):
                raise
            continue
        quickest = min(quickest, time.perf_counter() - start)
        rows.append(_Row(inputs, outputs))
        if len(rows) == _TRIAL_ROWS:
            break
    if len(rows) < 2:
        raise ModelError(f"The model refuses the trial's inputs. {_SAMPLES}")
    return rows, quickest
