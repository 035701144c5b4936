"""Reads whatever an app names as its model."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace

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
    if source.descriptor and source.descriptor.labels:
        labels = fitted_labels(source.descriptor.labels, source)
        return source._replace(descriptor=replace(source.descriptor, labels=labels))
    return source


def fitted_labels(labels: Sequence[str], source: Source) -> tuple[str, ...]:
    """Labels from a file, read so that they fit this model's scores where they can."""
    from inference_engine.models.labels import class_count, fit_labels

    known = (form.signature for form in source.forms if isinstance(form, Model) and form.signature)
    return fit_labels(labels, next((class_count(each.outputs) for each in known), None))


def read_files(
    model: ModelPath, formats: Sequence[Format] = (), opener: Opener = hold_file
) -> Source:
    """The model as it is stored, with no signature chosen."""
    if isinstance(model, bytes | bytearray | memoryview):
        return Source(UNNAMED, (_from_bytes(bytes(model), formats),))
    paths = as_paths(model)
    name = os.path.basename(os.path.normpath(paths[0]))
    if len(paths) == 1 and paths[0].lower().endswith((".yaml", ".yml")):
        from inference_engine.models.descriptor import read_described

        return read_described(paths[0], formats, opener)
    return Source(name, (read_form(paths, formats, opener),))


def _from_bytes(data: bytes, formats: Sequence[Format]) -> Model | Package:
    if data.startswith(b"PK\x03\x04"):
        from inference_engine.models.nnpackage import read_package

        return read_package(UNNAMED, data, formats)
    return make_model([], [data], formats)
