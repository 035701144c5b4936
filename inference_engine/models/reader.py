"""Reads whatever an app names as its model."""

from __future__ import annotations

import os
from collections.abc import Sequence

from inference_engine.errors import printable
from inference_engine.models.files import Opener, hold_file
from inference_engine.models.formats import make_model
from inference_engine.models.forms import read_form
from inference_engine.models.signatures import choose
from inference_engine.models.source import ModelPath, Package, Source, as_paths
from inference_engine.plugin import Format
from inference_engine.runner import Model

#: What messages, and the INI's [model …] sections, call a model that was given as bytes.
UNNAMED = "the model"


def read_source(
    model: ModelPath,
    formats: Sequence[Format] = (),
    signature: str | None = None,
    opener: Opener = hold_file,
) -> Source:
    """The model as it is now, with `signature`, or the default one, as its main graph."""
    source = choose(read_files(model, formats, opener), signature)
    check_labels(source)
    return source


def check_labels(source: Source) -> None:
    """Refuse a classifier whose descriptor has too many labels, or too few."""
    descriptor = source.descriptor
    if descriptor is None or not descriptor.labels or not descriptor.may_classify:
        return
    from inference_engine.models.labels import fit_labels
    from inference_engine.models.scores import class_count

    for form in source.forms:
        tensors = form.signature if isinstance(form, Model) else None
        if tensors and (count := class_count(tensors.inputs, tensors.outputs)):
            fit_labels(descriptor.labels, count)


def name_of(model: ModelPath) -> str:
    """What messages, and the INI's [model …] sections, call it."""
    if isinstance(model, bytes | bytearray | memoryview):
        return UNNAMED
    return printable(os.path.basename(os.path.normpath(as_paths(model)[0])))


def read_files(
    model: ModelPath, formats: Sequence[Format] = (), opener: Opener = hold_file
) -> Source:
    """The model as it is stored, with no signature chosen."""
    if isinstance(model, bytes | bytearray | memoryview):
        return Source(UNNAMED, (_from_bytes(bytes(model), formats),))
    paths = as_paths(model)
    if len(paths) == 1 and paths[0].lower().endswith((".yaml", ".yml")):
        from inference_engine.models.descriptor import read_described

        return read_described(paths[0], formats, opener)
    return Source(name_of(model), (read_form(paths, formats, opener),))


def _from_bytes(data: bytes, formats: Sequence[Format]) -> Model | Package:
    if data.startswith(b"PK\x03\x04"):
        from inference_engine.models.nnpackage import read_package

        return read_package(UNNAMED, data, formats)
    return make_model([], [data], formats)
