"""Decides whether a model's packed weights are shared through the cache, and finds them there."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping
from typing import Any

from inference_engine.runner import WORTH_CACHING, Model, cached_weights


def packed_weights(
    model: Model, options: Mapping[str, Any], library: str | None, pack: Callable[[int], object]
) -> tuple[Any, str | None]:
    """The cache's file or None, and a note for the route. `pack` fills an empty descriptor."""
    from inference_engine_tflite.packing import packed_size

    least = WORTH_CACHING if options["weight_cache"] == "auto" else 0
    size = packed_size(model.buffer)
    if size is not None and size < least:
        return None, None
    if size is None:
        why = "its operators share or compute weights in a way that XNNPACK's cache gets wrong"
    elif library is None:
        why = "that needs LiteRT 2.4"
    else:
        try:
            file = cached_weights(model, _build(library), size, pack, options.get("cache"))
        except (RuntimeError, ValueError, MemoryError):
            file, why = None, "XNNPACK could not pack them"
        else:
            why = "the cache is read-only or has no room"
            why = why if model.origins else "it was not loaded from a file"
        if file is not None:
            return file, "Its packed weights are shared through the cache."
    return None, f"Its packed weights are not shared, because {why}."


def _build(library: str) -> str:
    """XNNPACK packs for its own kernels. The build id lies in the library's first page."""
    with open(library, "rb") as file:
        return f"xnnpack-{zlib.crc32(file.read(4096)):08x}"
