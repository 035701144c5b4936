"""What a model file holds, read without any runtime."""

from __future__ import annotations

import collections
from typing import Any

from inference_engine.models import onnx
from inference_engine.models.source import Source, models_of
from inference_engine.models.tflite.objects import operator_name
from inference_engine.models.tflite.read import read_outline
from inference_engine.runner import Model


def inspect(source: Source) -> list[dict[str, Any]]:
    """A report for each model file behind a path. What a format does not tell is None."""
    groups = map(models_of, source.forms)
    return [_report(model) for group in groups for model in group]


def _report(model: Model) -> dict[str, Any]:
    signature = model.signature.to_dict() if model.signature else {}
    types = _operator_types(model)
    return {
        "name": model.name,
        "format": model.format,
        "bytes": len(model.data),
        **{key: signature.get(key) for key in ("inputs", "outputs", "stateful")},
        "operators": None if types is None else dict(collections.Counter(types).most_common()),
    }


def _operator_types(model: Model) -> list[str] | None:
    if model.format in ("tflite", "circle"):
        operators = (op for graph in read_outline(model.data) for op in graph.operators)
        return [operator_name(op.code, op.custom, model.format) for op in operators]
    if model.format == "onnx" and model.signature and model.signature.operators is not None:
        return onnx.operator_types(model.data)
    return None
