"""Finds the first operator at which a backend departs from the reference."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from inference_engine import contract
from inference_engine.errors import ModelError
from inference_engine.models.tflite.graph import Graph
from inference_engine.models.tflite.irregular import GRAPH_FORMATS
from inference_engine.plans.assembly import input_specs
from inference_engine.plans.probing import Fault, Prober
from inference_engine.routing.request import Request
from inference_engine.runner import Model
from inference_engine.session.loader import Loader
from inference_engine.verification.reference import Reference
from inference_engine.verification.samples import Samples
from inference_engine.verification.verify import Standard


class Departure(NamedTuple):
    """`kind` is what the backend does to the operator: refuses, crashes on, hangs on, miscomputes.

    It is not `alone` where the operator is right by itself, and goes wrong after those before it.
    """

    backend: str
    operator: int
    type: str
    kind: str
    detail: str
    alone: bool

    def to_dict(self) -> dict[str, Any]:
        """Plain data, fit for JSON."""
        return self._asdict()

    def __str__(self) -> str:
        where = "" if self.alone else ", not alone but after those before it"
        return (
            f"{self.backend} {self.kind} operator {self.operator} ({self.type}){where}: "
            f"{self.detail}."
        )


def locate(
    loader: Loader, request: Request, inputs: Sequence[Any] | None = None
) -> Departure | None:
    """None where the backend agrees everywhere, on `inputs` or else on seeded trial inputs.

    The backend is tried by itself: no fallback, `op fallback` or pin applies.
    """
    source = request.source
    assert source is not None
    models = (f for f in source.forms if isinstance(f, Model) and f.format in GRAPH_FORMATS)
    if (model := next(models, None)) is None:
        raise ModelError(
            f"{source.name} is not one .tflite or .circle model, so its operators cannot be tried "
            "one by one."
        )
    binding = loader.bind(request.on(source._replace(forms=(model,))))
    if binding.route.options["compiled"]:
        raise ModelError("A compiled file's operators cannot be tried one by one.")
    label, graph = binding.label, Graph(model)
    arrays = None if inputs is None else contract.check_inputs(inputs, input_specs(model))

    def departure(unit: range, fault: Fault, alone: bool) -> Departure:
        return Departure(label, unit[0], graph.operations[unit[0]].type, *fault, alone)

    samples = Samples.of(source._replace(forms=(model,)), loader.config, binding.route.options)
    standard = Standard(Reference(loader.config, loader.registry), model, samples)
    with Prober(graph, {label: binding}, standard, arrays) as prober:
        if excuse := prober.exam.excuse:
            raise ModelError(f"{model.name} has no reference to compare with: {excuse}.")
        backends = dict.fromkeys(range(len(graph.operations)), label)
        failure = None
        for unit, faults in prober.walk(lambda unit: [label]):
            if label not in faults:
                continue
            if faults[label].conclusive or (failure is None and prober.check(backends)):
                return departure(unit, faults[label], alone=True)
            failure = faults[label]
        if failure is None and prober.units and (fault := prober.check(backends)):
            return departure(*prober.blame(backends, fault), alone=False)
    return None
