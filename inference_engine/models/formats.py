"""Tells a model's format by its content, and reads its signature."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from inference_engine._util.contents import Contents
from inference_engine._util.text import listing
from inference_engine.errors import InferenceEngineError, ModelError
from inference_engine.models.files import Opener
from inference_engine.models.tflite import read as tflite
from inference_engine.plugin import Format
from inference_engine.runner import Model


def _onnx() -> ModuleType:
    """Its reader is no part of a .tflite model's start-up."""
    from inference_engine.models import onnx

    return onnx


KNOWN_FORMATS = (
    Format(
        name="tflite",
        sniff=lambda data: data[4:8] == b"TFL3",
        extensions=[".tflite"],
        signature=tflite.read_signature,
    ),
    Format(
        name="circle",
        sniff=lambda data: data[4:8] == b"CIR0",
        extensions=[".circle"],
        signature=tflite.read_signature,
    ),
    Format(
        name="onnx",
        sniff=lambda data: _onnx().sniff(data),
        extensions=[".onnx"],
        signature=lambda data: _onnx().read_signature(data),
    ),
)

_FOREIGN = {
    b"\xff\xd8\xff": "a JPEG picture",
    b"\x89PNG": "a PNG picture",
    b"\x93NUMPY": "a NumPy array",
    b"\x89HDF": "an HDF5 (Keras) file",
    b"\x1f\x8b": "a gzip archive",
    b"PK\x03\x04": "a zip archive",
    b"\x7fELF": "a program or library",
    b"GGUF": "a GGUF file",
    b"<!DOCTYPE": "a web page, perhaps from a failed download",
    b"<!doctype": "a web page, perhaps from a failed download",
    b"<html": "a web page, perhaps from a failed download",
}


def make_model(
    paths: Sequence[str],
    contents: Sequence[Contents],
    formats: Sequence[Format],
    opener: Opener | None = None,
    external: Mapping[str, Contents] | None = None,
) -> Model:
    """The model in these files, or with no `paths` in these bytes. Plugins add the `formats`.

    A file that the model itself names must be among `external`, unless an `opener` may read it.
    """
    path, data = paths[0] if paths else "The model", contents[0]
    for each, content in zip(paths or [path], contents, strict=True):
        _check_real(each, content)
    format = identify(path, data, formats)
    if format is None:
        raise _foreign(path, data, [*KNOWN_FORMATS, *formats])
    if len(contents) != format.files:
        raise ModelError(
            f"{path} is in the {format.name} format, which takes {format.files} "
            f"file{'s' * (format.files > 1)}, but {len(contents)} given."
        )
    try:
        signature = format.signature(_view(data, format)) if format.signature else None
    except ModelError as error:
        raise ModelError(f"{path} {error}") from None
    except InferenceEngineError:
        raise
    except Exception as error:
        raise ModelError(f"{path} is not a sound {format.name} file: {error}") from error
    model = Model(
        format=format.name,
        data=data,
        paths=tuple(paths),
        signature=signature,
        companions=tuple(contents[1:]),
        external=external or {},
    )
    return _onnx().with_external_data(model, opener) if format.name == "onnx" else model


def identify(path: str, data: Contents, formats: Sequence[Format]) -> Format | None:
    """By content first, and by extension only among formats that have no known magic."""
    candidates = [*KNOWN_FORMATS, *formats]
    for format in candidates:
        try:
            if format.sniff is not None and format.sniff(_view(data, format)):
                return format
        except Exception:  # One plugin's faulty test must not hide every format after it.
            continue
    return next((f for f in candidates if f.sniff is None and _named_for(path, f)), None)


def _view(data: Contents, format: Format) -> Any:
    """Our own readers take a mapped file as it is. A plugin's were promised bytes."""
    return data if any(format is known for known in KNOWN_FORMATS) else data[:]


def _named_for(path: str, format: Format) -> bool:
    return os.path.splitext(path)[1].lower() in format.extensions


def _check_real(path: str, data: Contents) -> None:
    if not data:
        raise ModelError(f"{path} is empty. Copy or download it again.")
    if data.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer, not the model. Fetch it with: git lfs pull")


def _foreign(path: str, data: Contents, formats: Sequence[Format]) -> ModelError:
    kind = next((k for magic, k in _FOREIGN.items() if data[:64].lstrip().startswith(magic)), None)
    if kind is None and len(data) < 8 and any(_named_for(path, format) for format in formats):
        return ModelError(f"{path} is truncated, at {len(data)} bytes. Copy or download it again.")
    names = listing(dict.fromkeys(format.name for format in formats))
    looks = f"it looks like {kind}" if kind else f"it starts with {data[:12]!r}"
    return ModelError(f"{path} is not a model in a known format ({names}): {looks}.")
