"""Weights that an ONNX model keeps in other files, which must lie in the model's own folder."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from inference_engine.errors import ModelError
from inference_engine.models.files import Opener
from inference_engine.models.onnx.wire import Message, damaged, read_model
from inference_engine.runner import Model

_EXTERNAL = 1
#: A tensor of fewer bytes may be a shape, which ONNX Runtime reads only from the model itself.
_SMALL = 1024
#: Protobuf's limit on one message.
_LARGEST_FILE = 2**31 - 1


class _Place(NamedTuple):
    file: str
    offset: int
    #: None means to the end of the file.
    length: int | None


def with_external_data(model: Model, opener: Opener | None) -> Model:
    """The model with every file that it names. Without an `opener`, it must have them already."""
    files, any_small = dict(model.external), False
    try:
        root = read_model(model.buffer)
        for place in (*filter(None, map(_place, root.tensors())), *_compiled_graphs(root)):
            if place.file not in files:
                if opener is None or not model.paths:
                    raise ModelError(
                        f"keeps weights in {place.file!r}, which did not come with it. "
                        "Load it by its path."
                    )
                files[place.file] = opener(_beside(model.paths[0], place.file))
            size, needed = len(files[place.file]), place.offset + (place.length or 0)
            any_small |= (place.length or size - place.offset) < _SMALL
            if size < needed:
                raise ModelError(
                    f"needs {needed:,} bytes of {place.file!r}, which has {size:,}. Copy or "
                    "download that file again; with Git LFS, run: git lfs pull"
                )
    except ModelError as error:
        title = model.paths[0] if model.paths else "The model"
        raise error.reworded(f"{title} {error.reason}") from None
    model = replace(model, external=files) if files else model
    return replace(model, data=b"".join(_with_inline(model, _SMALL))) if any_small else model


def inlined(model: Model) -> Model:
    """The model as one file. Given less, a runtime would look in the working directory."""
    pieces = _with_inline(model, math.inf)
    if sum(map(len, pieces)) > _LARGEST_FILE:
        raise ModelError(
            f"{model.name} is over 2 GB with its external data, and this backend takes a model "
            "only as one file.",
            advice="Use another backend.",
        )
    return replace(model, data=b"".join(pieces), external={})


def _with_inline(model: Model, below: float) -> list[Any]:
    def inline(tensor: Message) -> list[Any]:
        if place := _place(tensor):
            data = memoryview(model.external[place.file])[place.offset :][: place.length]
            if len(data) < below:
                return tensor.replaced(raw_data=[[data]], external_data=[], data_location=[])
        return tensor.replaced()

    return read_model(model.buffer).packed(inline)


def _compiled_graphs(root: Message) -> Iterator[_Place]:
    """The files in which EPContext nodes keep what a provider has compiled."""
    for data in filter(re.compile(b"EPContext").search, root.one("graph").raw("node")):
        attributes = {each.text("name"): each for each in Message("node", [data]).each("attribute")}
        mode, context = attributes.get("embed_mode"), attributes.get("ep_cache_context")
        if mode and not mode.integer("i") and context and (file := context.text("s")):
            yield _Place(_inside(file), 0, None)


def _place(tensor: Message) -> _Place | None:
    if tensor.integer("data_location") != _EXTERNAL:
        return None
    keys = tensor.pairs("external_data")
    file, offset, length = keys.get("location"), keys.get("offset", "0"), keys.get("length")
    numbers = (offset, length or "0")
    if not file or not all(n.isdecimal() and len(n) < 20 for n in numbers):
        raise damaged(f"it does not say where the tensor {tensor.text('name')!r} is kept")
    return _Place(_inside(file), int(offset), int(length or 0) or None)


def _inside(name: str) -> str:
    if "\0" in name:
        raise damaged("the name of a file that it needs has a null character")
    if os.path.isabs(name) or os.pardir in name.split("/"):
        raise _outside(name)
    return name


def _beside(model: str, name: str) -> str:
    """A model that is a link, as in Hugging Face's cache, has its target's folder too."""
    folders = [os.path.realpath(os.path.dirname(model)), os.path.dirname(os.path.realpath(model))]
    for folder in folders:
        path = os.path.realpath(os.path.join(folder, name))
        if not any(os.path.commonpath([path, each]) == each for each in folders):
            raise _outside(name)
        if os.path.isfile(path):
            return path
    raise ModelError(f"keeps weights in {name!r}, which is not beside it. Copy that file too.")


def _outside(name: str) -> ModelError:
    return ModelError(
        f"keeps weights in {name!r}, which leads out of its folder. Save the model again with "
        "that file beside it."
    )
