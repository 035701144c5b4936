"""Reads one form of a model: its files, or an nnpackage."""

from __future__ import annotations

import os
from collections.abc import Sequence

from inference_engine.models.files import Opener, hold_file
from inference_engine.models.formats import make_model
from inference_engine.models.source import Package
from inference_engine.plugin import Format
from inference_engine.runner import Model


def read_form(
    paths: Sequence[str], formats: Sequence[Format], opener: Opener = hold_file
) -> Model | Package:
    """The model, or the nnpackage directory or zip, at these paths."""
    directory = len(paths) == 1 and os.path.isdir(paths[0])
    contents = [] if directory else [opener(path) for path in paths]
    if directory or (len(paths) == 1 and contents[0].startswith(b"PK\x03\x04")):
        from inference_engine.models.nnpackage import read_package

        return read_package(paths[0], contents[0][:] if contents else None, formats, opener)
    return make_model(paths, contents, formats, opener)
