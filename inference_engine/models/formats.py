"""Tells a model's format by its content, and reads its signature."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from inference_engine._util.contents import Contents
from inference_engine._util.text import decode, listing
from inference_engine.errors import InferenceEngineError, ModelError
from inference_engine.models.files import Opener, read_file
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

#: Formats whose second file holds only weights, so that it may be found beside the first: a
#: descriptor names only that one. A second file that is a library must be named by the app.
_WEIGHTS_BESIDE = {"ncnn": ".bin", "openvino": ".bin"}
#: What Ultralytics writes beside such files. It travels with the model, as one of its `external`.
ULTRALYTICS_METADATA = "metadata.yaml"

#: The `code` of the error for a file of one of the formats below.
NEEDS_PLUGIN = "needs-plugin"
#: Models that need someone else's plugin, by extension: the maker, and a magic number's place.
_NEED_A_PLUGIN = {
    ".rknn": ("Rockchip's RKNN", 0, b"RKNN"),
    ".hef": ("Hailo's HailoRT", 0, b"\x01HEF"),
    ".pte": ("ExecuTorch", 4, b"ET12"),
}
_NO_MODELS: dict[bytes | tuple[bytes, ...], str] = {
    b"\xff\xd8\xff": "a JPEG picture",
    b"\x89PNG": "a PNG picture",
    b"\x7fELF": "a program or library",
    (b"<!DOCTYPE", b"<!doctype", b"<html"): "a web page, perhaps from a failed download",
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
    _check_real(path, data)
    format = identify(path, data, formats)
    if format is None:
        raise _foreign(path, data, [*KNOWN_FORMATS, *formats])
    if opener and format.name in _WEIGHTS_BESIDE:
        external = _ultralytics_metadata(os.path.dirname(path))
        if len(paths) == 1:
            paths = [path, os.path.splitext(path)[0] + _WEIGHTS_BESIDE[format.name]]
            contents = [data, opener(paths[1])]
    if len(contents) != format.files:
        raise ModelError(
            f"{path} is in the {format.name} format, which takes {format.files} "
            f"file{'s' * (format.files > 1)}, but {len(contents)} given."
        )
    for other, content in zip(paths[1:], contents[1:], strict=True):
        if content or format.name not in _WEIGHTS_BESIDE:  # A model may have no weights.
            _check_real(other, content)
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
    if known := next((f for f in KNOWN_FORMATS if f.sniff and f.sniff(_view(data, f))), None):
        return known
    copy = data[:]
    for format in formats:
        with contextlib.suppress(Exception):  # One plugin's faulty test must not hide the others.
            if format.sniff is not None and format.sniff(copy):
                return format
    return next((f for f in formats if f.sniff is None and _named_for(path, f)), None)


def _view(data: Contents, format: Format) -> Any:
    """Our own readers take a mapped file as it is. A plugin's were promised bytes."""
    return data if format in KNOWN_FORMATS else data[:]


def _ultralytics_metadata(folder: str) -> dict[str, Contents]:
    path = os.path.join(folder, ULTRALYTICS_METADATA)
    data = read_file(path) if os.path.isfile(path) else b""
    is_theirs = re.search(r"""^author: ["']?Ultralytics""", decode(data, "replace"), re.MULTILINE)
    return {ULTRALYTICS_METADATA: data} if is_theirs else {}


def _named_for(path: str, format: Format) -> bool:
    return os.path.splitext(path)[1].lower() in format.extensions


def _check_real(path: str, data: Contents) -> None:
    if not data:
        raise ModelError(f"{path} is empty. Copy or download it again.")
    if data.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer, not the model. Fetch it with: git lfs pull")


def _foreign(path: str, data: Contents, formats: Sequence[Format]) -> ModelError:
    extension, head = os.path.splitext(path)[1].lower(), data[:64]
    kind = next((k for magic, k in _NO_MODELS.items() if head.lstrip().startswith(magic)), None)
    for own_extension, (runtime, offset, magic) in _NEED_A_PLUGIN.items():
        if head.startswith(magic, offset) or (extension == own_extension and kind is None):
            return ModelError(
                f"{path} is a model for {runtime}, which no installed plugin reads.",
                advice="Install a plugin for it, or write one with the plugin API: see "
                "docs/plugins.md. Or give the .onnx or .tflite model that it was made from.",
                code=NEEDS_PLUGIN,
            )
    if kind is None and len(data) < 8 and any(_named_for(path, format) for format in formats):
        return ModelError(f"{path} is truncated, at {len(data)} bytes. Copy or download it again.")
    names = listing(dict.fromkeys(format.name for format in formats))
    looks = f"it looks like {kind}" if kind else f"it starts with {data[:12]!r}"
    hint = " If it holds weights, name only the .param or .xml file." if extension == ".bin" else ""
    return ModelError(f"{path} is not a model in a known format ({names}): {looks}.{hint}")
