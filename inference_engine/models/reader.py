"""Reads whatever an app names as its model."""

from __future__ import annotations

import os
from collections.abc import Sequence

from inference_engine.models.forms import read_form
from inference_engine.models.source import ModelPath, Source, as_paths
from inference_engine.plugin import Format


def read_source(model: ModelPath, formats: Sequence[Format] = ()) -> Source:
    """Read every byte now, so that later changes to the files cannot matter."""
    paths = as_paths(model)
    name = os.path.basename(os.path.normpath(paths[0]))
    if len(paths) == 1 and paths[0].lower().endswith((".yaml", ".yml")):
        from inference_engine.models.descriptor import read_described

        return read_described(paths[0], formats)
    return Source(name, (read_form(paths, formats),))
