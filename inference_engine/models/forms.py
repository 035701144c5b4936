"""Reads one form of a model: its files, or an nnpackage."""

from __future__ import annotations

import os
from collections.abc import Sequence

from inference_engine._util.contents import MOST_MAPPED, Contents, Mapped
from inference_engine.models.files import (
    Opener,
    hold_file,
    peek_file,
    peek_weights,
    read_file,
    read_head,
)
from inference_engine.models.formats import identify, make_model
from inference_engine.models.source import Package
from inference_engine.plugin import Format
from inference_engine.runner import Model


def read_form(
    paths: Sequence[str], formats: Sequence[Format], opener: Opener = hold_file
) -> Model | Package:
    """The model, or the nnpackage directory or zip, at these paths."""
    peeking, opener = opener is peek_file, _sparing(opener)
    directory = len(paths) == 1 and os.path.isdir(paths[0])
    head = b"" if directory else read_head(paths[0])
    if directory or (len(paths) == 1 and head.startswith(b"PK\x03\x04")):
        from inference_engine.models.nnpackage import read_package

        archive = None if directory else read_file(paths[0])
        return read_package(paths[0], archive, formats, opener)
    # What is no model at all is refused without a copy of it in the cache.
    if not identify(paths[0], head, ()):
        data = read_file(paths[0])
        if not identify(paths[0], data, formats):
            return make_model(paths[:1], [data], formats)
        del data
    contents = [opener(path) for path in paths]
    return make_model(paths, contents, formats, peek_weights if peeking else opener)


def _sparing(opener: Opener) -> Opener:
    """An ONNX model may have a file for every weight, which are too many to keep open."""
    mapped = 0

    def open_next(path: str) -> Contents:
        nonlocal mapped
        contents = opener(path) if mapped < MOST_MAPPED else read_file(path)
        mapped += isinstance(contents, Mapped)
        return contents

    return open_next
