"""Which of a model's files a route runs, and which one that is held to."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from inference_engine.config.registry import Registry
from inference_engine.errors import ModelError
from inference_engine.models.markers import built_for, compiled_for
from inference_engine.models.source import Package
from inference_engine.plugin import Backend
from inference_engine.routing.request import reads
from inference_engine.runner import Model

_PORTABLE_FORMATS = ("tflite", "circle", "onnx")


class Build(NamedTuple):
    """`file` is what the backend runs. If it was compiled, `original` is the plain model."""

    file: Model | Package
    original: Model | None = None
    #: Whether the app sees the original, with its tensors, in the file's place.
    stands_in: bool = False

    @property
    def shown(self) -> Model | Package:
        return self.original if self.original and self.stands_in else self.file


def builds_among(
    forms: Sequence[Model | Package], backend: Backend, takes_any: bool, registry: Registry
) -> list[Build]:
    """Those of a descriptor's files that it may run, with any that was compiled for it first.

    One that `takes_any` computes with a library of the INI's, which may know any NPU's models.
    """
    readable = [form for form in forms if reads(backend, form)]
    if len(forms) == 1:
        return list(map(Build, readable))
    plain = original_among(forms, registry)
    first, rest = [], []
    for form in readable:
        npu = compiled_for(form, registry.backends)
        is_suited = npu and (takes_any or npu[0] == backend.name.lower())
        if plain is None or isinstance(form, Package):
            rest += [Build(form)] if is_suited or not npu else []
        elif npu:
            first += [standing_in(form, plain, backend)] if is_suited else []
        elif form.format in _PORTABLE_FORMATS:
            rest.append(Build(form))
        elif backend.needs_signature and form.signature is None:
            rest.append(standing_in(form, plain, backend))
        else:  # It keeps its own tensors. If those are too unlike, the plain file is no reference.
            rest += [Build(form, plain), Build(form)]
    return first + rest or list(map(Build, readable))


def original_among(forms: Sequence[Model | Package], registry: Registry) -> Model | None:
    """The first file that any CPU can run."""
    models = (f for f in forms if isinstance(f, Model) and f.format in _PORTABLE_FORMATS)
    return next((model for model in models if not compiled_for(model, registry.backends)), None)


def standing_in(file: Model, original: Model, backend: Backend) -> Build:
    if backend.needs_signature and file.signature is None:
        file = replace(file, signature=original.signature)
    return Build(file, original, stands_in=True)


def foreign_kernels(backend: Backend, options: Mapping[str, Any]) -> list[str]:
    """The keys that are set, of those that name a library to compute in the runtime's place."""
    keys = (each.name for each in backend.options if each.replaces_kernels)
    return [key for key in keys if options.get(key)]


def check_built_for(
    forms: Sequence[Model | Package], backend: Backend, registry: Registry, board: str | None
) -> None:
    """Refuse what was compiled for other NPUs alone. `board` is this platform's."""
    readable = [form for form in forms if reads(backend, form)]
    npus = built_for(readable, registry.backends)
    if npus and backend.name.lower() not in npus:
        npu, marker = next(iter(npus.items()))
        advice = f"Use the model that it was compiled from, or [NPU backend] type = {npu.upper()}."
        raise ModelError(
            f"{readable[0].name} was compiled for the {npu.upper()} NPU, as its {marker} shows, so "
            f"{backend.name} cannot run it.",
            advice='Ask for device="npu".' if board == npu else advice,
        )
