"""Reads an nnpackage: a directory or a zip with `metadata/MANIFEST` and the models that it lists.

A package is not trusted. Only the manifest and the models are read, and nothing is unpacked to
disk, so its `configs` and `custom_op` libraries never reach a runtime.
"""

from __future__ import annotations

import graphlib
import json
import math
import os
import posixpath
import re
import stat
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from inference_engine._util.contents import Contents
from inference_engine._util.text import listing
from inference_engine.contract import is_convertible, with_quantization
from inference_engine.errors import ModelError
from inference_engine.models.files import Opener, check_fits, hold_file, read_file
from inference_engine.models.formats import make_model
from inference_engine.models.source import MANIFEST, Package, Port
from inference_engine.plugin import Format
from inference_engine.runner import Model
from inference_engine.tensors import Signature, TensorSpec

MAX_MANIFEST_BYTES = 1 << 20
MAX_MODELS = 256
#: A zip may unpack to this much, or to MAX_EXPANSION times its own size where that is more.
ALWAYS_UNPACKED_BYTES = 64 << 20
MAX_EXPANSION = 100

_Reader = Callable[[str], Contents]


def read_package(
    path: str, archive: bytes | None, formats: Sequence[Format], opener: Opener = hold_file
) -> Model | Package:
    """The package in the directory `path`, or in `archive`, the bytes of the zip at `path`.

    One model with its own inputs and outputs is returned as that model.
    """
    read = _directory(path, opener) if archive is None else _archive(path, archive)
    manifest = _parse(path, read(MANIFEST)[:])
    names = _model_names(path, manifest)

    def load(name: str) -> Model:
        return make_model([os.path.join(path, name)], [read(name)], formats)

    if not any(manifest.get(key) for key in ("pkg-inputs", "pkg-outputs", "model-connect")):
        return load(names[0])  # The first is the package's default model.
    loaded = {name: load(name) for name in dict.fromkeys(names)}
    models = tuple(loaded[name] for name in names)
    package = _connect(path, manifest, models)
    check_wiring(package, [model.signature for model in models])
    model_order(package)
    if len(models) == 1 and (signature := models[0].signature):
        own = _all_ports([signature], "inputs"), _all_ports([signature], "outputs")
        if (package.inputs, package.outputs) == own:
            return models[0]
    return package


def model_order(package: Package) -> list[int]:
    """The models' positions, each after those that feed it."""
    feeders: dict[int, set[int]] = {index: set() for index in range(len(package.models))}
    for source, target in package.edges:
        feeders[target.model].add(source.model)
    try:
        return list(graphlib.TopologicalSorter(feeders).static_order())
    except graphlib.CycleError as error:
        cycle = " -> ".join(f"{i} ({package.models[i].name})" for i in error.args[1])
        raise _faulty(package.name, f"model-connect has the cycle {cycle}") from None


def check_wiring(package: Package, signatures: Sequence[Signature | None]) -> None:
    """Refuse dangling and mismatched edges. A model without a signature is passed over."""

    def spec(port: Port, side: str) -> TensorSpec | None:
        if (signature := signatures[port.model]) is None:
            return None
        specs: tuple[TensorSpec, ...] = getattr(signature, side)
        if port.index >= len(specs):
            raise _faulty(
                package.name,
                f"{_text(port)} names {side[:-1]} {port.index} of "
                f"{package.models[port.model].name}, which has {len(specs)}",
            )
        return specs[port.index]

    fed: set[Port] = set()
    for port in (*package.inputs, *(target for _, target in package.edges)):
        spec(port, "inputs")
        if port in fed:
            raise _faulty(package.name, f"the input {_text(port)} is fed twice")
        fed.add(port)
    for port in package.outputs:
        spec(port, "outputs")
    for source, target in package.edges:
        given, wanted = spec(source, "outputs"), spec(target, "inputs")
        if given and wanted and not _fits(given, wanted):
            raise _faulty(
                package.name,
                f"the output {_text(source)} is {with_quantization(given)}, but it feeds the input "
                f"{_text(target)}, which is {with_quantization(wanted)}",
            )
    for port in _all_ports(signatures, "inputs"):
        if port not in fed:
            raise _faulty(
                package.name,
                f"the input {_text(port)} of {package.models[port.model].name} is in neither "
                "pkg-inputs nor model-connect",
            )


def _fits(given: TensorSpec, wanted: TensorSpec) -> bool:
    """As onert does, an edge converts between float and quantised, and between ranks."""
    if not is_convertible(given, wanted):
        return False
    if len(given.shape) == len(wanted.shape):
        return all(a == b or -1 in (a, b) for a, b in zip(given.shape, wanted.shape, strict=True))
    return given.dynamic or wanted.dynamic or math.prod(given.shape) == math.prod(wanted.shape)


def _all_ports(signatures: Sequence[Signature | None], side: str) -> tuple[Port, ...]:
    return tuple(
        Port(model, index)
        for model, signature in enumerate(signatures)
        for index in range(len(getattr(signature, side, ())))
    )


def _connect(path: str, manifest: Mapping[str, Any], models: tuple[Model, ...]) -> Package:
    def port(text: Any) -> Port:
        match = isinstance(text, str) and re.fullmatch(r"(\d{1,6}):(\d{1,6}):(\d{1,6})", text)
        if not match:
            raise _faulty(path, f'{json.dumps(text)[:60]} is not of the form "model:subgraph:io"')
        model, subgraph, index = map(int, match.groups())
        if model >= len(models):
            raise _faulty(path, f"{text} names model {model}, but it lists {len(models)}")
        if subgraph:
            raise _faulty(path, f"{text} names subgraph {subgraph}; only 0 can be connected")
        return Port(model, index)

    edges = []
    for edge in _list(path, manifest, "model-connect"):
        if not isinstance(edge, dict) or "from" not in edge or not edge.get("to"):
            raise _faulty(path, 'each entry of model-connect needs a "from" and a "to"')
        edges += [(port(edge["from"]), port(target)) for target in _list(path, edge, "to")]

    def ends(side: str, connected: set[Port]) -> tuple[Port, ...]:
        if f"pkg-{side}" in manifest:
            return tuple(map(port, _list(path, manifest, f"pkg-{side}")))
        if unread := [model.name for model in models if model.signature is None]:
            raise _faulty(path, f"it needs pkg-{side}, since {unread[0]} does not list its own")
        ports = _all_ports([model.signature for model in models], side)
        return tuple(each for each in ports if each not in connected)

    inputs = ends("inputs", {target for _, target in edges})
    outputs = ends("outputs", {source for source, _ in edges})
    package = Package(
        os.path.basename(os.path.abspath(path)), models, inputs, outputs, tuple(edges)
    )
    if not outputs:
        model_order(package)  # A ring of models has no free output, and the ring is the cause.
        raise _faulty(path, "it gives the package no output")
    return package


def _parse(path: str, data: bytes) -> Mapping[str, Any]:
    if len(data) > MAX_MANIFEST_BYTES:
        raise _faulty(path, f"it is {len(data):,} bytes long, far more than a manifest needs")
    try:
        manifest = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise _faulty(path, f"it is not JSON ({error})") from None
    if not isinstance(manifest, dict):
        raise _faulty(path, "it is not a JSON object")
    return manifest


def _model_names(path: str, manifest: Mapping[str, Any]) -> list[str]:
    names = _list(path, manifest, "models")
    if not 1 <= len(names) <= MAX_MODELS or not all(isinstance(n, str) and n for n in names):
        raise _faulty(path, f'"models" must list from 1 to {MAX_MODELS} file names')
    types = _list(path, manifest, "model-types")
    if types and len(types) != len(names):
        raise _faulty(path, f"it has {len(types)} model-types for {len(names)} models")
    return [_inside(path, name) for name in names]


def _list(path: str, holder: Mapping[str, Any], key: str) -> list[Any]:
    value = holder.get(key, [])
    if not isinstance(value, list):
        raise _faulty(path, f'"{key}" must be a list')
    return value


def _inside(path: str, name: str) -> str:
    normal = posixpath.normpath(name.replace("\\", "/"))
    if normal.startswith("/") or normal.split("/")[0] == "..":
        raise _leaves(path, name)
    if not normal.isprintable():
        raise ModelError(f"{path} names {name!r}, which is not a file name. Pack it again.")
    return normal


def _directory(path: str, opener: Opener) -> _Reader:
    root = os.path.realpath(path)
    if not os.path.lexists(os.path.join(root, MANIFEST)):
        raise ModelError(
            f"{path} is a directory without {MANIFEST}, so it is not an nnpackage. "
            "Give the path of the model file."
        )

    def read(name: str) -> Contents:
        file = os.path.join(path, name)
        if os.path.commonpath([root, os.path.realpath(file)]) != root:
            raise _leaves(path, name)
        return read_file(file) if name == MANIFEST else opener(file)

    return read


def _archive(path: str, data: bytes) -> _Reader:
    import io
    import zipfile

    try:
        archive = zipfile.ZipFile(io.BytesIO(data))
    except Exception as error:  # zipfile reports damage through half a dozen unrelated types.
        raise _damaged(path, error) from None
    entries = {_inside(path, entry.filename): entry for entry in archive.infolist()}
    # Zipping the directory, and not its contents, puts everything under one folder.
    tops = [n.removesuffix(MANIFEST) for n in entries if re.fullmatch(f"([^/]+/)?{MANIFEST}", n)]
    if not tops:
        held = [*list(entries)[:4], "more"] if len(entries) > 4 else entries
        raise ModelError(
            f"{path} is a zip archive without {MANIFEST}, so it is not an nnpackage. It holds "
            f"{listing(held)}. Give a model file in a format that a backend reads."
        )
    if len(tops) > 1 and "" not in tops:
        raise ModelError(f"{path} holds {len(tops)} nnpackages. Zip each one by itself.")
    top = min(tops)
    total = sum(entry.file_size for entry in archive.infolist())
    if total > max(ALWAYS_UNPACKED_BYTES, MAX_EXPANSION * len(data)):
        raise ModelError(
            f"{path} would unpack from {len(data):,} bytes to {total:,}, over {MAX_EXPANSION} "
            "times as many. If you trust it, unzip it and load the directory."
        )
    try:
        check_fits(total, "its contents")
    except ModelError as error:
        raise ModelError(f"{path} {error}") from None

    def read(name: str) -> bytes:
        if (entry := entries.get(top + name)) is None:
            raise _faulty(path, f"it lists {name}, which the archive does not hold")
        if stat.S_ISLNK(entry.external_attr >> 16):
            raise ModelError(f"{path} holds {name} as a symbolic link. Zip the file itself.")
        # The other methods cannot be made to stop at the size that the entry declares.
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ModelError(f"{path} uses a compression other than deflate. Zip it again.")
        try:
            with archive.open(entry) as file:
                return file.read(entry.file_size + 1)
        except Exception as error:
            raise _damaged(path, error) from None

    return read


def _text(port: Port) -> str:
    return f"{port.model}:0:{port.index}"


def _faulty(path: str, what: str) -> ModelError:
    return ModelError(f"{path} has a faulty {MANIFEST}: {what}. Correct it, or pack it again.")


def _leaves(path: str, name: str) -> ModelError:
    return ModelError(
        f"{path} names {name!r}, which leads outside the package. Put the file itself inside."
    )


def _damaged(path: str, error: Exception) -> ModelError:
    return ModelError(f"{path} is a damaged zip archive ({error}). Copy or download it again.")
