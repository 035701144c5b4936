"""Imports LiteRT or tflite_runtime, hands it a model, and reads what their errors mean."""

from __future__ import annotations

import contextlib
import errno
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


def screen(api: Any, model: Model) -> tuple[Model, list[tuple[int, list[int]]], bool]:
    """What `schema.mended` gives, and whether XNNPACK may run the model.

    The runtime's own list of operators clears most models, at less cost than reading the file.
    """
    suspect, xnnpack = True, True
    with contextlib.suppress(AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        native = api.Interpreter(**source(model))._interpreter
        names = list(map(native.NodeName, range(native.NumNodes())))
        xnnpack = not _gives_weights(native, names)
        dense = (node for node, name in enumerate(names) if name == "FULLY_CONNECTED")
        suspect = (
            native.NumSubgraphs() > 1
            or "TFLite_Detection_PostProcess" in names
            or np.int16 in (native.TensorType(native.NodeOutputs(node)[0], 0) for node in dense)
        )
    if not suspect:
        return model, [], xnnpack
    from inference_engine.models.schema import mended

    return *mended(model, zeroes_rows=True), xnnpack


def _gives_weights(native: Any, names: list[str]) -> bool:
    """Whether an output is unpacked from a constant. XNNPACK takes that over, and writes zeros."""
    if "DENSIFY" not in names and "DEQUANTIZE" not in names:
        return False
    variable, unpacked = set(native.InputIndices()), set[int]()
    for node, name in enumerate(names):
        constant = name in ("DENSIFY", "DEQUANTIZE") and variable.isdisjoint(
            native.NodeInputs(node)
        )
        (unpacked if constant else variable).update(native.NodeOutputs(node))
    return not unpacked.isdisjoint(native.OutputIndices())


def words(error: Exception) -> str:
    """One of LiteRT's errors on one line. It has no words where its arena cannot be had."""
    return " ".join(str(error).split()) or "it failed to allocate memory for the tensors."


def fields(error: Exception) -> dict[str, Any]:
    """The fields of our error for one of LiteRT's, which has only its words."""
    damaged, short = (re.search(pattern, words(error)) for pattern in (_DAMAGED, _SHORT))
    return {"code": "damaged" if damaged else None, "transient": bool(short)}


def _lacked_memory() -> bool:
    """XNNPACK has the same words for a failed allocation as for a graph that it refuses."""
    import ctypes

    location = ctypes.PyDLL(None)["__errno_location"]
    location.restype = ctypes.POINTER(ctypes.c_int)
    return bool(location()[0] == errno.ENOMEM)


def refusal(model: Model, error: Exception, dynamic: bool) -> ModelError:
    reason = words(error)
    if custom := re.search(r"unresolved custom op: (\S+?)\.?(?:\s|$)", reason):
        return ModelError(
            f'{model.name} needs the custom operator "{custom[1]}", which LiteRT does not have.',
            advice="Name the library that provides it with `delegate`, or use a model without it.",
        )
    if "XNNPACK" in reason and _lacked_memory():
        return ModelError(
            f"{model.name} needs more memory than is free: {reason}",
            advice="Free some, or use a smaller model.",
            transient=True,
        )
    found = fields(error)
    if not dynamic and "are not broadcastable" in reason:
        found["code"] = "damaged"
    return ModelError(f"LiteRT cannot load {model.name}: {reason}", **found)
