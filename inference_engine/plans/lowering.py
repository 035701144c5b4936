"""Gives each operation a backend: by the pins, and with `op fallback` by what probing finds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from inference_engine.config import table
from inference_engine.errors import ModelError
from inference_engine.models.tflite.graph import Graph
from inference_engine.plans.passes import working_units
from inference_engine.plans.plan import Move
from inference_engine.plans.probing import Fault, Prober
from inference_engine.verification.verify import Finding

#: After this many repairs of one operator each, a repair moves all operators of the blamed type.
_SINGLE_REPAIRS = 4


class Lowering(NamedTuple):
    """Every operator without a move is on the chosen backend.

    A `refusal` says why there is no plan at all. `idle` says why the chosen backend has no share,
    which is a refusal too, unless another model of the package gives it one.
    """

    moves: Sequence[Move] = ()
    finding: Finding | None = None
    refusal: str = ""
    idle: str = ""

    def backends(self, graph: Graph, chosen: str) -> dict[int, str]:
        moved = {move.index: move.backend for move in self.moves}
        return {index: moved.get(index, chosen) for index in range(len(graph.operations))}

    @classmethod
    def from_json(cls, data: Sequence[Any]) -> Lowering:
        return cls([Move(*move) for move in data[0]], data[1] and Finding(*data[1]), *data[2:])


def pinned(graph: Graph, pins: Mapping[int, tuple[str, str]]) -> Lowering:
    """The lowering that the pins alone give."""
    return Lowering(
        [
            Move(index, graph.operations[index].type, label, f"op backends pins {pin}")
            for index, (label, pin) in pins.items()
        ]
    )


def lower(
    prober: Prober, start: Lowering, chosen: str, fallbacks: Sequence[str]
) -> tuple[Lowering, float]:
    """Move what needs it from where `start` has it to the fallbacks, and check the whole plan.

    With it comes for how many seconds it may be reused.
    """
    try:
        placement = _Placement(prober, start, chosen, fallbacks)
        placement.settle()
    except ModelError as error:
        if error.transient:
            raise
        return Lowering(refusal=str(error)), prober.lifetime
    idle = placement.idle()
    # A plan that works stays right, whatever made a run fail and its operator move.
    # Where the chosen backend keeps some operators, a move that a crash caused need not expire.
    settled = not idle and prober.lifetime > 0
    seconds = prober.exam.lifetime if settled else prober.lifetime
    return Lowering(placement.moves(), prober.finding, "", idle), seconds


class _Placement:
    def __init__(
        self, prober: Prober, start: Lowering, chosen: str, fallbacks: Sequence[str]
    ) -> None:
        self._prober, self._graph = prober, prober.graph
        self._chosen, self._fallbacks = chosen, fallbacks
        self._pins = {move.index: move for move in start.moves}
        self._first = start.backends(self._graph, chosen)
        self._faults: dict[range, dict[str, Fault]] = {unit: {} for unit in prober.units}

    def settle(self) -> None:
        prober = self._prober
        if self._fallbacks:
            for finding in prober.walk(self._chain):
                self._faults[finding.unit] = finding.faults
            found = [fault for faults in self._faults.values() for fault in faults.values()]
            if found and not any(f.conclusive for f in found) and not prober.check(self._first):
                self._faults = {unit: {} for unit in prober.units}
                return
            for unit in prober.units:
                if not self._left(unit):
                    raise self._untaken(unit)
        repairs = 0
        while True:
            backends = {index: self._left(unit)[0] for unit in prober.units for index in unit}
            if (fault := prober.check(backends)) is None:
                return
            repairs += 1
            self._repair(backends, fault, by_type=repairs > _SINGLE_REPAIRS)

    def moves(self) -> list[Move]:
        moves = []
        for unit, faults in self._faults.items():
            why = " and ".join(f"{label} {fault.kind} it" for label, fault in faults.items())
            detail = "; ".join(fault.detail for fault in faults.values())
            for index in unit:
                if faults:
                    type = self._graph.operations[index].type
                    moves.append(Move(index, type, self._left(unit)[0], why, detail))
                elif index in self._pins:
                    moves.append(self._pins[index])
        return moves

    def _chain(self, unit: range) -> list[str]:
        return list(dict.fromkeys([self._first[unit[0]], *self._fallbacks]))

    def _left(self, unit: range) -> list[str]:
        """The backends of a unit's chain that have not failed it."""
        return [label for label in self._chain(unit) if label not in self._faults[unit]]

    def _repair(self, backends: Mapping[int, str], fault: Fault, by_type: bool) -> None:
        movable = [unit for unit in self._prober.units if len(self._left(unit)) > 1]
        if not movable:
            labels = " with ".join(dict.fromkeys(backends.values()))
            moving = f", or move faulty operators with {table.OP_FALLBACK_HINT}"
            hint = "" if self._fallbacks else moving
            raise ModelError(
                f"{labels} {fault.kind} {self._graph.model.name} in its trial run: {fault.detail}."
                f" Ask for another backend{hint}."
            )
        blamed, fault = self._prober.blame(backends, fault)
        # An error can also build up, and pass the limit at an operator that is not to blame.
        culprit = next((unit for unit in reversed(movable) if unit[0] <= blamed[0]), movable[0])
        label, type = backends[culprit[0]], self._graph.operations[culprit[0]].type
        fault = fault._replace(detail=f"not alone, but within the plan: {fault.detail}")
        for unit in movable:
            alike = (backends[unit[0]], self._graph.operations[unit[0]].type) == (label, type)
            if unit == culprit or (by_type and alike):
                self._faults[unit][label] = fault

    def idle(self) -> str:
        units = working_units(self._graph)
        failed = [unit for unit in units if self._chosen in self._faults[unit]]
        if not failed or any(self._left(unit)[0] == self._chosen for unit in units):
            return ""
        fault = self._faults[failed[0]][self._chosen]
        return (
            f"{self._chosen} can take no operator of {self._graph.model.name}. For one, it "
            f"{fault.kind} {self._graph.describe(failed[0])}: {fault.detail}. "
            "Ask for another backend, or declare a fallback for the whole model."
        )

    def _untaken(self, unit: range) -> ModelError:
        causes = (f"- {label} {f.kind} it: {f.detail}." for label, f in self._faults[unit].items())
        what = f"{self._graph.describe(unit)} of {self._graph.model.name}"
        return ModelError(
            f"No backend can run {what}:", details=[*causes, "Add one that can to op fallback."]
        )
