"""What a session, a pool and the tools all know of a model. Most of it is read on first use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from inference_engine import contract
from inference_engine._util.frozen import FrozenDict
from inference_engine.errors import InferenceError, InputError
from inference_engine.models.signatures import check_chosen, entry_points, find_entry
from inference_engine.models.source import Source, digest_of, models_of
from inference_engine.runner import Model
from inference_engine.tensors import Array, EntryPoint, Signature, TensorSpec

if TYPE_CHECKING:
    from inference_engine.models.metadata import Metadata
    from inference_engine.pictures.fitter import Fitter
    from inference_engine.pictures.preprocess import Preprocess

#: A closed session keeps a model up to this size, so that it can still answer about it.
_KEPT_BYTES = 1 << 20
_KEPT_FITTERS = 16


class ModelInfo:
    """`source` has the form that was loaded first. The tensors are those of its runner."""

    #: As the app sees them.
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    #: The inputs as the model has them, which with float_io are not those that the app passes.
    stored_inputs: tuple[TensorSpec, ...]

    def __init__(
        self,
        source: Source,
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
        float_io: bool = False,
    ) -> None:
        self.source, self.float_io = source, float_io
        #: The YAML descriptor that the model came from, or None.
        self.descriptor = source.descriptor
        form = source.forms[0]
        self._stated = form.signature if isinstance(form, Model) else None
        self._entries = entry_points(form)
        self._main = self._stated.main if self._stated else None
        #: The signature's names for the inputs and outputs. Empty where there is no signature.
        self.input_names = tuple(self._main.inputs) if self._main else ()
        self.output_names = tuple(self._main.outputs) if self._main else ()
        #: Inputs with a default value, which a call by name may replace.
        self.optional_inputs = {s.name: s for s in self._stated.optional} if self._stated else {}
        self._set_tensors(inputs, outputs)

    @cached_property
    def signatures(self) -> Mapping[str, EntryPoint]:
        """The file's entry points by name, each with its `inputs` and `outputs` by name."""
        if not self.float_io:
            return FrozenDict(self._entries)
        return FrozenDict({name: _as_float(entry) for name, entry in self._entries.items()})

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the model, in hex. For a package of several, that of their digests."""
        if not (forms := self.source.files or self.source.forms):
            raise InferenceError("This model is closed. Ask for its digest before closing it.")
        return digest_of(forms[0])

    @cached_property
    def metadata(self) -> Metadata:
        """What the file says of its normalisation, labels and outputs. It may be empty."""
        from inference_engine.models.metadata import read_metadata

        return read_metadata(self.source.forms[0])

    @property
    def given_labels(self) -> tuple[str, ...]:
        """The descriptor's labels, else the metadata's, before `fit_labels` has settled them."""
        return (self.descriptor and self.descriptor.labels) or self.metadata.labels

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """The classes' names. A number of them that does not fit the scores is a ModelError."""
        from inference_engine.models.labels import fit_labels
        from inference_engine.models.scores import class_count

        classifies = self.descriptor is None or self.descriptor.may_classify
        count = class_count(self.inputs, self.outputs) if classifies else None
        return fit_labels(self.given_labels, count)

    def preprocess(
        self,
        picture: Any,
        input: int | Preprocess = 0,
        *,
        color: str = "rgb",
        preprocess: Preprocess | None = None,
        metadata: bool = True,
        **settings: Any,
    ) -> Array:
        """A picture as the array for one input, made as the descriptor and the metadata say.

        `picture` is a path, encoded bytes, a PIL image, or uint8 pixels in this `color`. A
        Preprocess takes the place of the descriptor's, and `settings` are its keys, one by one.
        """
        from inference_engine.pictures.preprocess import Preprocess

        if isinstance(input, Preprocess):
            preprocess = input
            input = 0
        if input not in range(len(self.inputs)):
            raise InputError(f"input is a position below {len(self.inputs)}, not {input!r}.")
        if not isinstance(preprocess, Preprocess | None):
            raise InputError(f"preprocess must be an ie.Preprocess, not {preprocess!r:.60}.")
        if settings:
            preprocess = (preprocess or self.source.preprocess).updated(**settings)
        return self.fitter(input, preprocess, use_metadata=metadata)(picture, color)[0]

    def fitter(
        self, input: int = 0, steps: Preprocess | None = None, *, use_metadata: bool = True
    ) -> Fitter:
        """What makes pictures into one input. `steps` take the place of the descriptor's."""
        key = input, steps, steps and steps.states_color, use_metadata
        if (fitter := self._fitters.get(key)) is None:
            from inference_engine.pictures.fitter import Fitter

            steps = self.completed(input, steps, use_metadata=use_metadata)
            fitter = Fitter(steps, self.stored_inputs[input], real=self.float_io)
            if len(self._fitters) < _KEPT_FITTERS:
                self._fitters[key] = fitter
        return fitter

    def completed(
        self, input: int = 0, steps: Preprocess | None = None, *, use_metadata: bool = True
    ) -> Preprocess:
        """The steps that `fitter` applies, with every default chosen."""
        from inference_engine.models.metadata import Metadata
        from inference_engine.models.preprocessing import completed

        # The file's own outputs, so that the default filter is the same on every route.
        outputs = self._stated.outputs if self._stated else self.outputs
        tensors = Signature(inputs=self.stored_inputs, outputs=outputs)
        metadata = self.metadata if use_metadata else Metadata()
        return completed(steps or self.source.preprocess, input, tensors, metadata)

    def entry_point(self, name: str) -> EntryPoint:
        """A signature as the model has it, or the main graph with the optional inputs in `name`."""
        if not (self.optional_inputs and isinstance(name, str) and name.startswith("[")):
            return find_entry(self._entries, name, self.source.name)
        import json

        optional = [self.optional_inputs[each] for each in json.loads(name)]
        return EntryPoint(
            name=name,
            inputs={spec.name: spec for spec in (*self.stored_inputs, *optional)},
            outputs=dict(zip(contract.output_names(self.outputs), self.outputs, strict=True)),
        )

    def entry_for_call(self, given: Sequence[Any], signature: str | None = None) -> str | None:
        """The name of the entry point that a call needs, or None for the plain main one."""
        if signature is not None:
            entry = find_entry(self._entries, signature, self.source.name)
            return None if entry == self._main else entry.name
        check_chosen(self.source)
        if self.optional_inputs and contract.is_by_name(given):
            import json

            names = [name for name in self.optional_inputs if name in given[0]]
            return json.dumps(names) if names else None
        return None

    def by_name(self, outputs: Sequence[Array]) -> dict[str, Array]:
        names = contract.output_names(self.outputs, self.output_names)
        return dict(zip(names, outputs, strict=True))

    def _set_tensors(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> None:
        self._fitters: dict[object, Fitter] = {}
        self.stored_inputs = self.inputs = tuple(inputs)
        self.outputs = tuple(outputs)
        if self.float_io:
            self.inputs = tuple(map(contract.as_float, inputs))
            self.outputs = tuple(map(contract.as_float, outputs))

    def _free_model(self) -> None:
        models = [model for form in self.source.forms for model in models_of(form)]
        parts = (part for m in models for part in (*m.contents, *m.external.values()))
        if sum(map(len, parts)) > _KEPT_BYTES:
            _ = self.metadata
            self.source = self.source._replace(forms=(), files=())


def _as_float(entry: EntryPoint) -> EntryPoint:
    inputs = {name: contract.as_float(spec) for name, spec in entry.inputs.items()}
    outputs = {name: contract.as_float(spec) for name, spec in entry.outputs.items()}
    return replace(entry, inputs=inputs, outputs=outputs)
