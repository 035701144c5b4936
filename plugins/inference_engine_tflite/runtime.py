"""Imports LiteRT or tflite_runtime, hands it a model, and reads what their errors mean."""

from __future__ import annotations

import contextlib
import importlib
import re
import sys
from typing import Any

import numpy as np

from inference_engine.errors import BackendUnavailableError, ModelError, is_shortage
from inference_engine.runner import Model

_PACKAGES = {"ai_edge_litert": "LiteRT", "tflite_runtime": "tflite_runtime"}
_DAMAGED = "invalidly specified in schema|Invalid tensor index|not a valid Flatbuffer|lacks data"
_SHORT = "[Ff]ailed to allocate|bad_alloc|Resource temporarily unavailable|Mmap of .* failed"


def import_runtime(preferred: str | None = None) -> tuple[Any, str]:
    """The `interpreter` module of the first package that imports, and its name and version."""
    failures = []
    for package in sorted(_PACKAGES, key=lambda name: name != preferred):
        try:
            api = importlib.import_module(f"{package}.interpreter")
        except Exception as error:  # One built for NumPy 1 fails in several ways under NumPy 2.
            if is_shortage(error):
                raise
            failures.append(str(error))
        else:
            version = getattr(importlib.import_module(package), "__version__", "")
            return api, f"{_PACKAGES[package]} {version}"
    raise BackendUnavailableError(
        f"LiteRT cannot be imported ({'; '.join(failures)}). "
        f"Run: {sys.executable} -m pip install ai-edge-litert"
    )


def source(model: Model) -> dict[str, Any]:
    """The Interpreter's argument. By path it maps the shared file."""
    return {"model_path": path} if (path := model.mapped_path) else {"model_content": model.data}


def mended(api: Any, model: Model) -> tuple[Model, list[tuple[int, list[int]]]]:
    """`schema.mended`, which the runtime's own list of operators spares most models."""
    with contextlib.suppress(AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        native = api.Interpreter(**source(model))._interpreter
        names = list(map(native.NodeName, range(native.NumNodes())))
        dense = (node for node, name in enumerate(names) if name == "FULLY_CONNECTED")
        if (
            native.NumSubgraphs() == 1
            and "TFLite_Detection_PostProcess" not in names
            and np.int16 not in (native.TensorType(native.NodeOutputs(n)[0], 0) for n in dense)
        ):
            return model, []
    from inference_engine.models.schema import mended as rewrite

    return rewrite(model, zeroes_rows=True)


def fields(error: Exception) -> dict[str, Any]:
    """The fields of our error for one of LiteRT's, which has only its words."""
    damaged, short = (re.search(words, str(error)) for words in (_DAMAGED, _SHORT))
    return {"code": "damaged" if damaged else None, "transient": bool(short)}


def refusal(model: Model, error: Exception, dynamic: bool) -> ModelError:
    reason = " ".join(str(error).split())
    if custom := re.search(r"unresolved custom op: (\S+?)\.?(?:\s|$)", reason):
        return ModelError(
            f'{model.name} needs the custom operator "{custom[1]}", which LiteRT does not have. '
            "Name the delegate that provides it with [TFLITE] delegate, or use a model without it."
        )
    found = fields(error)
    if not dynamic and "are not broadcastable" in reason:
        found["code"] = "damaged"
    return ModelError(f"LiteRT cannot load {model.name}: {reason}", **found)
