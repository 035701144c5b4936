"""Reads one form of a model: its files, or an nnpackage."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from inference_engine._util.contents import MOST_MAPPED, Contents, Mapped
from inference_engine.models.files import (
    Opener,
    hold_file,
    peek_file,
    peek_weights,
    read_file,
    read_head,
)
from inference_engine.models.formats import ULTRALYTICS_METADATA, make_model
from inference_engine.models.source import Package, models_of
from inference_engine.plugin import Format
from inference_engine.runner import Model


def read_form(
    paths: Sequence[str], formats: Sequence[Format], opener: Opener = hold_file
) -> Model | Package:
    """The model at these paths, which may be an nnpackage, or a folder that Ultralytics wrote."""
    if len(paths) == 1 and os.path.isfile(os.path.join(paths[0], ULTRALYTICS_METADATA)):
        names = [name for name in os.listdir(paths[0]) if name.endswith((".param", ".xml"))]
        paths = [os.path.join(paths[0], names[0])] if len(names) == 1 else paths
    origins: list[tuple[str, int]] = []
    mapped = 0

    def noted(path: str) -> str:
        with contextlib.suppress(OSError, ValueError):  # Reading it says what is wrong.
            origins.append((os.path.abspath(path), os.stat(path).st_ctime_ns))
        return path

    def open_file(path: str, opener: Opener = opener) -> Contents:
        # An ONNX model may have a file for every weight, which are too many to keep open.
        nonlocal mapped
        contents = (opener if mapped < MOST_MAPPED else read_file)(noted(path))
        mapped += isinstance(contents, Mapped)
        return contents

    directory = len(paths) == 1 and os.path.isdir(paths[0])
    head = b"" if directory else read_head(paths[0])
    form: Model | Package
    if directory or (len(paths) == 1 and head.startswith(b"PK\x03\x04")):
        from inference_engine.models.nnpackage import read_package

        archive = None if directory else read_file(noted(paths[0]))
        form = read_package(paths[0], archive, formats, open_file)
    else:
        open_weights = partial(open_file, opener=peek_weights) if opener is peek_file else open_file
        form = make_model(paths, list(map(open_file, paths)), formats, open_weights)
    models = tuple(replace(model, origins=tuple(origins)) for model in models_of(form))
    return form._replace(models=models) if isinstance(form, Package) else models[0]
