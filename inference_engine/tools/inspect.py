"""What a model file holds, read without any runtime."""

from __future__ import annotations

import collections
from typing import Any

from inference_engine.models import onnx
from inference_engine.models.metadata import read_metadata
from inference_engine.models.source import Source, models_of
from inference_engine.models.tflite.objects import operator_name
from inference_engine.models.tflite.read import read_outline
from inference_engine.runner import Model


def inspect(source: Source) -> list[dict[str, Any]]:
    """A report for each model file behind a path. What a format does not tell is None."""
    return [
        _report(model, file)
        for form, stored in zip(source.forms, source.files or source.forms, strict=True)
        for model, file in zip(models_of(form), models_of(stored), strict=True)
    ]


def _report(model: Model, file: Model) -> dict[str, Any]:
    signature = model.signature.to_dict() if model.signature else {}
    types = _operator_types(file)
    metadata = read_metadata(model).to_dict()
    return {
        "name": model.name,
        "format": model.format,
        "bytes": len(file.buffer),
        **{key: signature.get(key) for key in ("inputs", "outputs", "stateful")},
        "operators": None if types is None else dict(collections.Counter(types).most_common()),
        "signature": signature.get("entry"),
        "signatures": {
            entry["name"]: {side: entry[side] for side in ("inputs", "outputs")}
            for entry in signature.get("entry_points", ())
        },
        "metadata": metadata if any(metadata.values()) else None,
    }


def _operator_types(model: Model) -> list[str] | None:
    if model.format in ("tflite", "circle"):
        operators = (op for graph in read_outline(model.buffer) for op in graph.operators)
        return [operator_name(op.code, op.custom, model.format) for op in operators]
    return onnx.operator_types(model.buffer) if model.format == "onnx" else None
