"""Tries parts of a graph on backends, in workers, against the reference."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

from inference_engine.config.options import WORKER_TIMEOUT
from inference_engine.errors import (
    BackendCrashError,
    BackendUnavailableError,
    InferenceEngineError,
    InferenceTimeoutError,
)
from inference_engine.inputs.patterns import USUAL_SIZE, Size, seeded_inputs
from inference_engine.isolation.binding import Binding
from inference_engine.models.tflite.graph import Graph
from inference_engine.models.tflite.irregular import irregularities
from inference_engine.plans import passes
from inference_engine.plans.assembly import Assembly, input_specs
from inference_engine.plans.executor import PlanRunner
from inference_engine.plans.hosts import Hosts
from inference_engine.tensors import Array, TensorSpec
from inference_engine.verification.faults import is_passing, lifetime
from inference_engine.verification.judge import Judge
from inference_engine.verification.reference import Exam, error_like
from inference_engine.verification.tolerance import Tolerance, tolerance_for
from inference_engine.verification.trials import GENERATED, KNOWN, REAL, Oracle, Series, Trial
from inference_engine.verification.verify import Finding, Standard, finding_of, within_patience

REFUSES, CRASHES, HANGS, WRONG = "refuses", "crashes on", "hangs on", "miscomputes"

_REFERENCE = "the reference"
#: An operator alone is tried on this many of the trials: two, so that its state is tried too.
_UNIT_TRIALS = 2
#: However short `timeout` is, a probe gets this long: a first run may compile or warm up.
_LEAST_PATIENCE = 5.0
_HUNG_RATIO = 10
_DETAIL = 240


class Fault(NamedTuple):
    """What a backend did to a part. `kind` is the verb: one refuses it."""

    kind: str
    detail: str

    @property
    def conclusive(self) -> bool:
        """A runtime may take among its neighbours an operator that it fails on alone."""
        return self.kind in (HANGS, WRONG)


class Tried(NamedTuple):
    """The faults of the backends that were tried on a unit before one ran it rightly."""

    unit: range
    faults: dict[str, Fault]


class _Part(NamedTuple):
    units: Sequence[range]
    #: Pairs, since a model may list an input twice.
    inputs: Sequence[tuple[int, TensorSpec]]
    outputs: Sequence[int]
    constants: Mapping[int, Array]


class Prober:
    """Probes one graph. The first of `bindings` is the chosen backend, whose limits hold.

    `inputs` take the place of the seeded trial inputs. A passing fault is never put down to an
    operator: it ends the probing with an error.
    """

    def __init__(
        self,
        graph: Graph,
        bindings: Mapping[str, Binding],
        standard: Standard,
        inputs: Sequence[Array] | None = None,
    ) -> None:
        self.graph, self.units = graph, passes.live_units(graph)
        self._live = {index for unit in self.units for index in unit}
        self._foldable = passes.foldable(graph)
        label, chosen = next(iter(bindings.items()))
        # Where nothing moves, a session gets the file itself, so that is what must be checked.
        regular = chosen.backend.takes_irregular_graphs or not irregularities(graph.model)
        self._takes_file = {label} if regular else None
        options = chosen.route.options
        self._limit: float | None = options["load_timeout"]
        self._unit_limit = patience(options)
        self._plan_limit: float | None = None
        routes = [binding.route for binding in bindings.values()]
        self._fp16 = any(route.half_precision for route in routes)
        self._tolerance = tolerance_for([graph.model], *routes)
        self._reference = reference = standard.reference.beside(chosen.route)
        trusted = reference.binding(graph.model.format)
        self.hosts = Hosts(
            {**bindings, _REFERENCE: trusted} if trusted else bindings,
            isolate=True,
            timeout=self._limit,
            load_timeout=self._limit,
            give_up_after=None,
        )
        given = list(zip(graph.inputs, input_specs(graph.model), strict=True))
        self._whole = _Part(self.units, given, graph.outputs, {})
        #: The libraries that the backends have loaded.
        self.libraries: set[str] = set()
        #: What can be said of the plan that last passed `check`.
        self.finding: Finding | None = None
        self.exam = self._exam(standard, inputs)
        #: For how many seconds what was found may be reused.
        self.lifetime = self.exam.lifetime

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.hosts.close()

    def walk(self, chain: Callable[[range], Sequence[str]]) -> Iterator[Tried]:
        """Try each unit alone on the backends of its chain, until one is right.

        A unit gets the reference's own intermediate values, so no error is handed on. Where the
        reference lacks an operator, the first backend that runs it supplies them. The walk ends
        early at a unit that nobody can run.
        """
        graph, every = self.graph, self.exam.series
        first = next((series for series in every if series.origin == GENERATED), every[0])
        sizes = [array.shape for array in first.trials[0].inputs]
        # An optional series of this size has the large values.
        alike = [*first.trials[:_UNIT_TRIALS], *(s.trials[0] for s in every[1:] if s.optional)]
        sequence = [
            dict(zip(graph.inputs, trial.inputs, strict=True))
            for trial in alike
            if [array.shape for array in trial.inputs] == sizes
        ]
        known: dict[int, Array] = {}
        spent = 0.0
        for unit in self.units:
            values = sequence[0]
            given = passes.reads(graph, unit, values)
            specs = [
                (i, TensorSpec(graph.operands[i].name, values[i].shape, values[i].dtype))
                for i in given
            ]
            outputs = passes.frontier(graph, unit, self._live, graph.outputs)
            inputs = [[each[index] for index in given] for each in sequence]
            start = time.monotonic()
            finding, results = self._place(
                _Part([unit], specs, outputs, known), inputs, chain(unit)
            )
            # Once its parts have been timed, a plan that takes many times as long has hung.
            spent += time.monotonic() - start
            self._plan_limit = min(self._unit_limit + _HUNG_RATIO * spent, self._limit or math.inf)
            yield finding
            if results is None:
                return
            for each, arrays in zip(sequence, results, strict=True):
                (known if unit[0] in self._foldable else each).update(
                    zip(outputs, arrays, strict=True)
                )
                for index in given:
                    if graph.operands[index].uses[-1] <= unit[-1]:
                        del each[index]

    def check(self, backends: Mapping[int, str], count: int | None = None) -> Fault | None:
        """What is wrong with the whole plan, or with that of the first `count` units."""
        graph = self.graph
        part, every, oracle = self._whole, self.exam.series, self.exam.oracle
        specs = graph.model.signature.outputs if graph.model.signature else None
        if count is not None:
            operations = [index for unit in self.units[:count] for index in unit]
            outputs = passes.frontier(graph, operations, self._live, graph.outputs)
            part, specs = _Part(self.units[:count], part.inputs, outputs, {}), None
            every, oracle = self._answered(part, [s for s in every if s.origin != KNOWN])
        limit = self._plan_limit
        try:
            with self._opened(part, backends, limit or self._limit) as runner:
                judge = Judge(runner, self._tolerance, oracle, specs)
                judge.run_all(every, within_patience())
        except InferenceEngineError as error:
            if isinstance(error, BackendUnavailableError):
                raise
            return self._fault(error, limit)
        if judge.fault:
            return Fault(WRONG, judge.fault)
        name = self._reference.name(graph.model.format)
        self.finding = finding_of(judge, name, self.exam.excuse)
        return None

    def blame(self, backends: Mapping[int, str], fault: Fault) -> tuple[range, Fault]:
        """For a plan that fails with `fault`, the unit whose addition makes it start to."""
        sound, faulty = 0, len(self.units)
        while faulty - sound > 1:
            middle = (sound + faulty) // 2
            if found := self.check(backends, middle):
                faulty, fault = middle, found
            else:
                sound = middle
        return self.units[faulty - 1], fault

    def _exam(self, standard: Standard, inputs: Sequence[Array] | None) -> Exam:
        model = self.graph.model
        assert model.signature is not None
        exam = self._reference.exam(model, standard.samples, self._tolerance, model.signature)
        if inputs is not None:
            given = Series([Trial("the input", list(inputs))], REAL)
            return exam._replace(series=self._answered(self._whole, [given])[0])
        if exam.series:
            return exam
        usual, smallest = (
            [Trial("", seeded_inputs(input_specs(model), n, size)) for n in range(_UNIT_TRIALS)]
            for size in (USUAL_SIZE, Size())
        )
        return exam._replace(series=[Series(usual), Series(smallest[:1], optional=True)])

    def _place(
        self, part: _Part, sequence: list[list[Array]], chain: Sequence[str]
    ) -> tuple[Tried, list[list[Array]] | None]:
        (unit,) = part.units
        operations = [self.graph.operations[index] for index in unit]
        # One float operator is held to float precision, even inside a quantised model.
        exact = all(
            (dtype := self.graph.operands[index].dtype) is not None and dtype.itemsize >= 4
            for operation in operations
            for index in operation.inputs + operation.outputs
        )
        tolerance = Tolerance() if exact and not self._fp16 else self._tolerance
        (series,), oracle = self._answered(part, [Series([Trial("", each) for each in sequence])])
        faults: dict[str, Fault] = {}
        results = None
        for label in chain:
            try:
                with self._opened(part, dict.fromkeys(unit, label), self._unit_limit) as runner:
                    # Only a fault matters here, and a proof of agreement takes most of the time.
                    judge = Judge(runner, tolerance, oracle, trusted=False)
                    outputs = judge.run(series)
                fault = Fault(WRONG, judge.fault) if judge.fault else None
            except InferenceEngineError as error:
                if isinstance(error, BackendUnavailableError) and label == chain[0]:
                    raise
                fault = self._fault(error, self._unit_limit)
            if fault is None:
                results = outputs if len(outputs) == len(sequence) else None
                break
            faults[label] = fault
        expected = [trial.expected for trial in series.trials if trial.expected is not None]
        return Tried(unit, faults), expected or results

    def _answered(self, part: _Part, every: list[Series]) -> tuple[list[Series], Oracle | None]:
        """With the reference's results for a part, where it has any."""
        backends = {index: _REFERENCE for unit in part.units for index in unit}
        oracle = Oracle(lambda: self._opened(part, backends, self._limit))
        try:
            if _REFERENCE in self.hosts.bindings:
                with oracle.open() as runner:
                    return [series.answered(runner) for series in every], oracle
        except InferenceEngineError as error:
            # A part that it finds damaged is of our own cutting.
            self._reference.excuse(self.graph.model, error.reworded(error.reason, code=None))
        unanswered = ([t._replace(expected=None) for t in series.trials] for series in every)
        return [replace(s, trials=t) for s, t in zip(every, unanswered, strict=True)], None

    @contextlib.contextmanager
    def _opened(
        self, part: _Part, backends: Mapping[int, str], limit: float | None
    ) -> Iterator[PlanRunner]:
        assembly = Assembly(self.graph.model.name, self.hosts, terse=True)
        plan = assembly.plan
        try:
            plan.inputs = [assembly.slot(spec) for _, spec in part.inputs]
            slots = dict(zip((index for index, _ in part.inputs), plan.inputs, strict=True))
            labels = set(backends.values())
            if part.units is self.units and labels == self._takes_file:
                plan.outputs = assembly.add_model(self.graph.model, labels.pop(), plan.inputs)
            else:
                fold = self._foldable if len(labels) > 1 else ()
                plan.outputs = assembly.add_graph(
                    self.graph, part.units, backends, slots, part.outputs, part.constants, fold
                )
            yield PlanRunner(plan, timeout=limit)
        finally:
            self.libraries |= self.hosts.libraries()
            plan.close()

    def _fault(self, error: InferenceEngineError, limit: float | None) -> Fault:
        """`limit` is the one that a run was under, if that is not `load timeout`."""
        late = isinstance(error, InferenceTimeoutError)
        if is_passing(error) or (late and not limit):
            reason = f"Trying the operators of {self.graph.model.name} failed: {error.reason}"
            raise error_like(error, reason, error.advice or "Load it again.") from None
        self.lifetime = min(self.lifetime, lifetime(error))
        if late:
            return Fault(HANGS, f"no result within {limit:.3g} s")
        # Advice is out of place once an operator has moved. Only its output explains a crash.
        crashed = isinstance(error, BackendCrashError)
        text = error.reason + error.printed if crashed else error.reason
        detail = " ".join(text.split())
        if len(detail) > _DETAIL:
            detail = detail[: _DETAIL - 1] + "…"
        return Fault(CRASHES if crashed else REFUSES, detail.rstrip("."))


def patience(options: Mapping[str, float | None]) -> float:
    """How long one operator may take in a probe before it counts as hung."""
    limit = max(options["timeout"] or WORKER_TIMEOUT, _LEAST_PATIENCE)
    return min(limit, options["load_timeout"] or limit)
