"""Tells which NPU a model was compiled for, by the markers that backends declare."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping

from inference_engine.models.source import Package, models_of
from inference_engine.models.tflite import slots
from inference_engine.models.tflite.flatbuffer import Table
from inference_engine.models.tflite.read import read_outline
from inference_engine.plugin import Backend
from inference_engine.runner import Model

#: As protobuf writes them: a node's type, and an attribute's name followed by its text.
_EP_CONTEXT, _SOURCE = rb'"\x09EPContext', rb'\n\x06source".(\w+)'


def built_for(forms: Iterable[Model | Package], backends: Mapping[str, Backend]) -> dict[str, str]:
    """What `compiled_for` gives for each form, or nothing if any of them is plain."""
    found = [compiled_for(form, backends) for form in forms]
    return dict(filter(None, found)) if all(found) else {}


def compiled_for(form: Model | Package, backends: Mapping[str, Backend]) -> tuple[str, str] | None:
    """The name of the NPU's backend, and what shows it, in words. None for a plain model."""
    owners = {marker: name for name, backend in backends.items() for marker in backend.markers}
    for model in (model for model in models_of(form) if model.signature is not None):
        if model.format == "tflite" and (marker := _custom_operator(model, owners)):
            return owners[marker], f'custom operator "{marker}"'
        if model.format == "onnx" and (marker := _context_source(model, owners)):
            return owners[marker], f"EPContext node from {marker}"
    return None


def _custom_operator(model: Model, wanted: Collection[str]) -> str | None:
    # Every load asks, and the list of types is far quicker to read than the graph.
    listed = Table.root(model.contents[0]).tables(slots.Model.OPERATOR_CODES)
    if not any(code.text(slots.OperatorCode.CUSTOM_CODE) in wanted for code in listed):
        return None
    used = (op.custom for graph in read_outline(model.contents[0]) for op in graph.operators)
    return next((name for name in used if name in wanted), None)


def _context_source(model: Model, wanted: Collection[str]) -> str | None:
    from inference_engine.models.onnx.wire import Message, read_model

    is_context = re.compile(_EP_CONTEXT).search
    for node in filter(is_context, read_model(model.buffer).one("graph").raw("node")):
        for attribute in Message("node", [node]).raw("attribute"):
            if (found := re.match(_SOURCE, attribute, re.DOTALL)) and found[1].decode() in wanted:
                return found[1].decode()
    return None
