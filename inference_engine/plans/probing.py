"""Tries parts of a graph on backends, in workers, against the reference."""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self

from inference_engine.config.options import WORKER_TIMEOUT
from inference_engine.errors import (
    BackendCrashError,
    BackendUnavailableError,
    InferenceEngineError,
    InferenceTimeoutError,
)
from inference_engine.inputs.patterns import Size, seeded_inputs
from inference_engine.isolation.binding import Binding
from inference_engine.models.tflite.graph import Graph
from inference_engine.models.tflite.irregular import irregularities
from inference_engine.plans import passes
from inference_engine.plans.assembly import Assembly, input_specs
from inference_engine.plans.executor import PlanRunner
from inference_engine.plans.hosts import Hosts
from inference_engine.runner import Runner
from inference_engine.tensors import Array, TensorSpec
from inference_engine.verification.faults import is_passing, lifetime
from inference_engine.verification.judge import Verdict, judge
from inference_engine.verification.reference import Reference, check_room, error_like
from inference_engine.verification.search import SIZES
from inference_engine.verification.tolerance import Tolerance, tolerance_for
from inference_engine.verification.trials import Trial, answer, shapes_of
from inference_engine.verification.verify import Finding, agreement, allows_fp16, uncompared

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
        reference: Reference,
        inputs: Sequence[Array] | None = None,
    ) -> None:
        if signature := graph.model.signature:
            check_room(graph.model, (*signature.inputs, *signature.outputs))
        self.graph, self.units = graph, passes.live_units(graph)
        #: Why the reference has no answer for the whole model, or None where it has.
        self.uncompared: str | None = None
        #: For how many seconds what was found may be reused: all of it, and the reference's part.
        self.lifetime = self.reference_lifetime = math.inf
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
        self._fp16 = any(allows_fp16(t.route.device, t.route.options) for t in bindings.values())
        self._tolerance = tolerance_for(graph.model, fp16=self._fp16)
        self._reference = reference = reference.beside(chosen.route)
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
        self._passed: Sequence[Trial] = ()
        self._trials = self._whole_trials(inputs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.hosts.close()

    @property
    def finding(self) -> Finding:
        """What can be said of the plan that last passed `check`."""
        if self.uncompared:
            return uncompared(self.uncompared, " as a whole")
        model = self.graph.model
        specs = model.signature.outputs if model.signature else ()
        return agreement(self._reference.name(model.format), specs, self._passed)

    def walk(self, chain: Callable[[range], Sequence[str]]) -> Iterator[Tried]:
        """Try each unit alone on the backends of its chain, until one is right.

        A unit gets the reference's own intermediate values, so no error is handed on. Where the
        reference lacks an operator, the first backend that runs it supplies them. The walk ends
        early at a unit that nobody can run.
        """
        graph, size = self.graph, shapes_of(self._trials[0].inputs)
        alike = [trial for trial in self._trials if shapes_of(trial.inputs) == size]
        # The last has the large values.
        alike = alike[:_UNIT_TRIALS] + [t for t in alike[_UNIT_TRIALS:] if t.optional]
        sequence = [dict(zip(graph.inputs, trial.inputs, strict=True)) for trial in alike]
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
        part, trials = self._whole, self._trials
        if count is not None:
            operations = [index for unit in self.units[:count] for index in unit]
            outputs = passes.frontier(graph, operations, self._live, graph.outputs)
            part = _Part(self.units[:count], part.inputs, outputs, {})
            answers = self._answers(part, [trial.inputs for trial in trials], self._tolerance)
            pairs = zip(trials, answers, strict=True)
            trials = [old._replace(expected=new.expected, noise=new.noise) for old, new in pairs]
        limit = self._plan_limit
        try:
            with self._opened(part, backends, limit or self._limit) as runner:
                verdict = self._judged(part, runner, trials, self._tolerance)
        except InferenceEngineError as error:
            if isinstance(error, BackendUnavailableError):
                raise
            return self._fault(error, limit)
        self._passed = verdict.trials
        return Fault(WRONG, verdict.fault) if verdict.fault else None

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

    def _whole_trials(self, inputs: Sequence[Array] | None) -> list[Trial]:
        model, reference = self.graph.model, self._reference
        try:
            if inputs is None:
                return reference.trials(model, self._tolerance)
            return reference.answer(model, [list(inputs)], self._tolerance)
        except InferenceEngineError as error:
            self.uncompared = reference.excuse(model, error)
            self.lifetime = self.reference_lifetime = lifetime(error)
        if inputs is not None:
            return [Trial(list(inputs))]
        sizes = [*[SIZES[0]] * _UNIT_TRIALS, Size()]
        return [
            Trial(seeded_inputs(input_specs(model), n, size), optional=n >= _UNIT_TRIALS)
            for n, size in enumerate(sizes)
        ]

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
        trials = self._answers(part, sequence, None)
        faults: dict[str, Fault] = {}
        results = None
        with_noise = functools.cache(lambda: self._answers(part, sequence, tolerance))
        for label in chain:
            try:
                with self._opened(part, dict.fromkeys(unit, label), self._unit_limit) as runner:
                    _, outputs, wrong = self._judged(part, runner, trials, tolerance, with_noise)
                fault = Fault(WRONG, wrong) if wrong else None
            except InferenceEngineError as error:
                if isinstance(error, BackendUnavailableError) and label == chain[0]:
                    raise
                fault = self._fault(error, self._unit_limit)
            if fault is None:
                results = list(outputs) if len(outputs) == len(trials) else None
                break
            faults[label] = fault
        expected = [trial.expected for trial in trials if trial.expected is not None]
        return Tried(unit, faults), expected or results

    def _judged(
        self,
        part: _Part,
        runner: Runner,
        trials: Sequence[Trial],
        tolerance: Tolerance,
        with_noise: Callable[[], Sequence[Trial]] | None = None,
    ) -> Verdict:
        signature = self.graph.model.signature
        specs = signature.outputs if signature and part.outputs is self.graph.outputs else None
        return judge(runner, trials, tolerance, specs=specs, with_noise=with_noise)

    def _answers(
        self, part: _Part, sequence: list[list[Array]], tolerance: Tolerance | None
    ) -> list[Trial]:
        """The reference's results, where it has any; with a `tolerance`, their noise too."""
        if _REFERENCE in self.hosts.bindings:
            backends = {index: _REFERENCE for unit in part.units for index in unit}
            try:
                with self._opened(part, backends, self._limit) as runner:
                    return answer(runner, sequence, tolerance)
            except InferenceEngineError as error:
                # A part that it finds damaged is of our own cutting.
                self._reference.excuse(self.graph.model, error.reworded(error.reason, code=None))
        return [Trial(inputs) for inputs in sequence]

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
