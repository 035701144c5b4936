"""For a model that no decoder reads: its outputs, and the way back to the picture."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from inference_engine.tensors import Array
from inference_engine.vision import Decoder, Facts, Origin, Result


@dataclass(kw_only=True, eq=False)
class Outputs(Result):
    task = "raw"
    #: Real values, where the model's are quantised.
    outputs: list[Array]
    origin: Origin = field(repr=False)


class Raw(Decoder):
    kind = task = "raw"

    def __init__(self, facts: Facts) -> None:
        self._outputs = facts.outputs

    def name_classes(self, facts: Facts) -> tuple[str, ...]:
        return tuple(facts.labels)

    def __call__(self, outputs: Sequence[Array], origin: Origin) -> Outputs:
        real = [
            o.whole(outputs) if o.spec.quantization else outputs[o.index] for o in self._outputs
        ]
        return Outputs(size=origin.size, outputs=real, origin=origin)
