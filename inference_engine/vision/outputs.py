"""What every decoder starts from: a model's outputs, and what else is known of the model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from inference_engine._util.text import listing
from inference_engine.errors import InferenceError, ModelError
from inference_engine.models.decode import Decode
from inference_engine.models.labels import Labels, fit_labels, fits, is_background
from inference_engine.models.metadata import Metadata
from inference_engine.pictures.fitting import Size
from inference_engine.runner import Model
from inference_engine.tensors import Array, TensorSpec, describe

_CHECK = "Check the preprocessing, and the route with `inference-engine compare`."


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

    def broken(self, fault: str = "holds NaN", advice: str = _CHECK) -> NoReturn:
        raise InferenceError(f'Output "{self.spec.name}" {fault}.', advice=advice)

    def __str__(self) -> str:
        return f'"{self.spec.name}" {describe(self.spec.dtype, self.shape)}'


@dataclass(frozen=True, kw_only=True)
class Facts:
    """All that is known of a model. It holds the model's file, so a decoder should not keep it."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[Output, ...]
    #: The picture input's width and height, and whether its channels come before them.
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

    @property
    def labels_start_at_one(self) -> bool:
        """Whether they are numbered, and from 1."""
        return isinstance(self.labels, Labels) and self.labels.from_one

    @property
    def starts_with_background(self) -> bool:
        """Whether the first label names no object."""
        return bool(self.labels) and is_background(self.labels[0])

    def has_labels_for(self, classes: int) -> bool:
        """A label file may be read in several ways, as when it counts from 1."""
        return bool(self.labels) and fits(self.labels, classes)

    def names(self, classes: int | None) -> tuple[str, ...]:
        """The labels for so many classes, or a ModelError. None is a number that is unknown."""
        return fit_labels(self.labels, classes)

    def only(self, suits: Callable[[Output], object]) -> Output | None:
        """The one output that fits. Among several, it is the one with a size for each label."""
        found = [o for o in self.outputs if o.spec.dtype.kind in "biuf" and suits(o)]
        if len(found) > 1:
            found = [o for o in found if any(map(self.has_labels_for, o.shape))]
        return found[0] if len(found) == 1 else None

    def misfit(self, problem: str, advice: str, details: Iterable[str] = ()) -> ModelError:
        outputs = listing(map(str, self.outputs))
        return ModelError(f"The model gives {outputs}: {problem}.", advice=advice, details=details)
