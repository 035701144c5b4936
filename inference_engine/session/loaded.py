"""What a session and a pool both say of their model. Most of it is read when first asked for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from inference_engine._util.frozen import FrozenDict
from inference_engine._util.log import warn
from inference_engine.errors import InferenceError, InputError
from inference_engine.models.signatures import entry_points, find_entry
from inference_engine.models.source import Source, models_of
from inference_engine.runner import Model
from inference_engine.session import checks
from inference_engine.tensors import Array, EntryPoint, TensorSpec

if TYPE_CHECKING:
    from inference_engine.models.metadata import Metadata

#: A closed session keeps a model up to this size, so that it can still answer about it.
_KEPT_BYTES = 1 << 20


class Loaded:
    """`source` has the one form that was loaded."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    #: The inputs as the model has them, which with float_io are not those that the app passes.
    stored_inputs: tuple[TensorSpec, ...]

    def __init__(self, source: Source, float_io: bool) -> None:
        self._name, self._float_io, self._source = source.name, float_io, source
        #: The YAML descriptor that the model came from, or None.
        self.descriptor = source.descriptor
        form = source.forms[0]
        self._entries = entry_points(form)
        self._main = form.signature.main if isinstance(form, Model) and form.signature else None
        self._input_names = tuple(self._main.inputs) if self._main else ()
        self._warned_of_metadata = False

    @cached_property
    def signatures(self) -> Mapping[str, EntryPoint]:
        """The file's entry points by name, each with its `inputs` and `outputs` by name."""
        if not self._float_io:
            return FrozenDict(self._entries)
        return FrozenDict({name: _as_float(entry) for name, entry in self._entries.items()})

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the model, in hex. For a package of several, that of their digests."""
        if not (forms := self._source.files or self._source.forms):
            raise InferenceError("This model is closed. Ask for its digest before closing it.")
        digests = [model.digest for model in models_of(forms[0])]
        if len(digests) == 1:
            return digests[0]
        import hashlib

        return hashlib.sha256("".join(digests).encode()).hexdigest()

    @cached_property
    def metadata(self) -> Metadata:
        """What the file says of its normalisation, labels and outputs. It may be empty."""
        from inference_engine.models.metadata import read_metadata

        return read_metadata(self._source.forms[0])

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """The classes' names, from the descriptor, else from the model's metadata."""
        labels = (self.descriptor and self.descriptor.labels) or self.metadata.labels
        if labels:
            from inference_engine.models.labels import label_mismatch

            if mismatch := label_mismatch(labels, self.outputs):
                warn(f"{self._name}: {mismatch}")
        return labels

    def preprocess(self, picture: Any, input: int = 0, *, metadata: bool = False) -> Array:
        """A picture as the array for one input, made as the model's descriptor says.

        `picture` is a path, encoded bytes, a PIL image, or RGB uint8 pixels. Where no descriptor
        gives a normalisation, pixel values are left as they are, or with `metadata` normalised as
        the model's metadata says.
        """
        from inference_engine.vision.preprocess import Preprocess

        if input not in range(len(self.inputs)):
            raise InputError(f"input is a position below {len(self.inputs)}, not {input!r}.")
        spec = self.stored_inputs[input]
        steps = self.descriptor.preprocess if self.descriptor else Preprocess()
        normalizing = self.metadata.normalizing(steps, input, spec)
        if normalizing is not steps and not (metadata or self._warned_of_metadata):
            self._warned_of_metadata = True
            warn(
                f"The metadata of {self._name} gives a normalisation, but preprocess leaves pixel "
                "values as they are. Pass metadata=True to apply it."
            )
        array, _ = (normalizing if metadata else steps).apply(picture, spec)
        return checks.dequantize(array, spec) if self._float_io else array

    def _other_entry(self, signature: str | None) -> EntryPoint | None:
        """The entry point of this name, or None for the one that was loaded."""
        if signature is None:
            return None
        entry = find_entry(self._entries, signature, self._name)
        return None if self._main and entry.name == self._main.name else entry

    def _by_name(self, outputs: list[Array]) -> dict[str, Array]:
        names = checks.output_names(self.outputs, self._main.outputs if self._main else ())
        return dict(zip(names, outputs, strict=True))

    def _check_labels(self) -> None:
        """An app may never read the labels of its descriptor, and so is warned of them at load."""
        if self.descriptor and self.descriptor.labels:
            _ = self.labels

    def _free_model(self) -> None:
        models = [model for form in self._source.forms for model in models_of(form)]
        parts = (part for m in models for part in (*m.contents, *m.external.values()))
        if sum(map(len, parts)) > _KEPT_BYTES:
            _ = self.metadata
            self._source = Source(self._name, ())


def _as_float(entry: EntryPoint) -> EntryPoint:
    inputs, outputs = (
        {name: checks.as_float(spec) for name, spec in side.items()}
        for side in (entry.inputs, entry.outputs)
    )
    return replace(entry, inputs=inputs, outputs=outputs)
