"""What every decoder starts from: a model's outputs, and what else is known of the model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NoReturn

import numpy as np

from inference_engine._util.text import listing
from inference_engine.errors import InferenceError, ModelError
from inference_engine.models.decode import Decode
from inference_engine.models.labels import fit_labels, fits
from inference_engine.models.metadata import Metadata
from inference_engine.pictures.fitter import Origin
from inference_engine.pictures.fitting import Size
from inference_engine.runner import Model
from inference_engine.tensors import Array, TensorSpec, describe
from inference_engine.vision.results import Result


class Output:
    """One output. Its values are compared as they are stored, and only the few kept made real."""

    def __init__(self, index: int, spec: TensorSpec, shape: tuple[int, ...]) -> None:
        self.index, self.spec, self.shape = index, spec, shape
        #: The shape without a leading batch axis of 1.
        self.sample = shape[1:] if shape[:1] == (1,) else shape
        quantization = spec.quantization
        self._by_channel = quantization if quantization and quantization.axis is not None else None
        self._by_tensor = None if self._by_channel else quantization

    def stored(self, outputs: Sequence[Array]) -> Array:
        array = outputs[self.index]
        return self._by_channel.dequantize(array) if self._by_channel else array

    def real(self, stored: Array) -> Array:
        """A new float32 array."""
        values = stored.astype(np.float32)
        if self._by_tensor:
            values -= self._by_tensor.zero_point
            values *= self._by_tensor.scale
        return values

    def whole(self, outputs: Sequence[Array]) -> Array:
        return self.real(self.stored(outputs))

    def broken(self, fault: str = "holds NaN") -> NoReturn:
        raise InferenceError(
            f'Output "{self.spec.name}" {fault}, so it has no result.',
            advice="Check the preprocessing, and the route with `inference-engine compare`.",
        )

    def __str__(self) -> str:
        return f'"{self.spec.name}" {describe(self.spec.dtype, self.shape)}'


@dataclass(frozen=True, kw_only=True)
class Facts:
    outputs: tuple[Output, ...]
    #: The input's width and height, and whether its channels come before them.
    canvas: Size
    channels_first: bool
    labels: tuple[str, ...]
    metadata: Metadata
    #: None for a package.
    model: Model | None
    task: str | None
    decode: Decode
    #: The outputs for a blank picture. It runs the model at the first call.
    trial: Callable[[], Sequence[Array]]

    def has_labels_for(self, classes: int) -> bool:
        """A label file may be read in several ways, as when it counts from 1."""
        return bool(self.labels) and fits(self.labels, classes)

    def only(self, suits: Callable[[Output], object]) -> Output | None:
        """The one output that fits. Among several, it is the one with a size for each label."""
        found = [o for o in self.outputs if o.spec.dtype.kind in "biuf" and suits(o)]
        if len(found) > 1:
            found = [o for o in found if any(map(self.has_labels_for, o.shape))]
        return found[0] if len(found) == 1 else None

    def misfit(self, problem: str, advice: str) -> ModelError:
        outputs = listing(map(str, self.outputs))
        return ModelError(f"The model gives {outputs}: {problem}.", advice=advice)


class Decoder:
    """Reads one kind of output. It keeps nothing between calls, so threads may share it."""

    #: The outputs that it reads, for messages.
    needs: ClassVar[str]
    #: How it reads them, for the Predictor's description.
    steps: str
    #: How many classes the outputs have, where their shape says.
    classes: int | None = None
    #: Every class's name.
    names: tuple[str, ...] = ()

    def __init__(self, facts: Facts) -> None:
        raise NotImplementedError

    def name_classes(self, labels: Sequence[str]) -> None:
        self.names = fit_labels(labels, self.classes)

    @classmethod
    def fits(cls, facts: Facts) -> bool:
        """Whether the outputs have shapes that it can read."""
        raise NotImplementedError

    @classmethod
    def is_certain(cls, facts: Facts) -> bool:
        """Whether outputs that fit can be nothing else, so that no task needs to be named."""
        return len(facts.outputs) == 1

    def __call__(self, outputs: Sequence[Array], origin: Origin) -> Result:
        raise NotImplementedError

    def labels(self, class_ids: Sequence[int]) -> tuple[str, ...]:
        names, count = self.names, len(self.names)
        return tuple([(names[i] if 0 <= i < count else "") or f"class {i}" for i in class_ids])
