"""Keeps a model in the cache as ONNX Runtime has optimised it, with weights that all apps map.

The entry is one file: the weights, then the graph, then the graph's length. Only the cache knows
that file's name, so the graph has a stand-in of the same length wherever it names the file.
"""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import onnxruntime as ort

from inference_engine.errors import ConfigError
from inference_engine.runner import WORTH_CACHING, Model, cached_weights, memory_file, total_memory

#: While it saves a model, memory holds that up to this many times.
_COPIES = 5
_NAME_LENGTH, _FOOTER = 120, 8
_STAND_IN = b"the file of the weights".ljust(_NAME_LENGTH, b"\xff")

#: Makes new SessionOptions.
Settings = Callable[[], Any]


class NotSharedError(Exception):
    """It says why, in words that follow "because"."""


def is_wanted(model: Model, options: Mapping[str, Any]) -> bool:
    wanted = options.get("weight_cache", "no") if model.format == "onnx" else "no"
    return wanted == "yes" or (wanted == "auto" and _size(model) >= WORTH_CACHING)


def optimised(
    model: Model,
    level: str,
    root: str | None,
    settings: Settings,
    load: Callable[[Settings], object],
) -> Any:
    """The cache's file. If there is none yet, `load` opens the model with settings that save it."""

    def make(weights: int) -> None:
        if _COPIES * _size(model) > total_memory():
            raise NotSharedError("there is too little memory to prepare them")
        with open(memory_file("graph"), "rb") as graph:
            name = _padded(str(weights))
            load(lambda: _saving(settings(), f"/proc/self/fd/{graph.fileno()}", name))
            saved = graph.read().replace(name.encode(), _STAND_IN)
        with open(weights, "ab", closefd=False) as file:
            file.write(saved + len(saved).to_bytes(_FOOTER, "little"))

    build = zlib.crc32(f"{ort.__version__} {ort.get_build_info()} {level}".encode())
    try:
        # A weight that it packs is saved both ways.
        file = cached_weights(model, f"onnxruntime-{build:08x}", 2 * _size(model), make, root)
    except (ConfigError, NotSharedError):
        raise
    except Exception as error:
        raise NotSharedError("ONNX Runtime could not save them") from error
    if file is None and model.origins:
        raise NotSharedError("the cache is read-only or has no room")
    if file is None:
        raise NotSharedError("it was not loaded from a file")
    return file


def start(file: Any, settings: Any, open_session: Callable[[bytes, Any], Any]) -> Any:
    """A session on what `optimised` gave, which must outlive it."""
    settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        # By its real name, since ONNX Runtime follows no link to weights.
        folder, name = os.path.split(os.readlink(file.path))
        settings.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", folder
        )
        length = int.from_bytes(file[-_FOOTER:], "little")
        graph = file[-_FOOTER - length : -_FOOTER]
        return open_session(graph.replace(_STAND_IN, _padded(name).encode()), settings)
    except Exception as error:
        raise NotSharedError("ONNX Runtime could not load what it had saved") from error


def _saving(settings: Any, graph: str, weights: str) -> Any:
    """`weights` is a name in the folder of `graph`."""
    settings.optimized_model_filepath = graph
    entries = {
        "optimized_model_external_initializers_file_name": weights,
        # A smaller tensor may be a shape, which it reads only from the graph.
        "optimized_model_external_initializers_min_size_in_bytes": "1024",
        "save_external_prepacked_constant_initializers": "1",
    }
    for key, value in entries.items():
        settings.add_session_config_entry(f"session.{key}", value)
    return settings


def _padded(name: str) -> str:
    """The same file's name at the stand-in's length, such as .////name."""
    return "." + name.rjust(_NAME_LENGTH - 1, "/")


def _size(model: Model) -> int:
    return sum(map(len, (*model.contents, *model.external.values())))
