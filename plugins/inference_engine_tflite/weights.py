"""Decides whether a model's packed weights are shared through the cache, and finds them there."""

from __future__ import annotations

import os
import sys
import zlib
from collections.abc import Callable, Mapping
from typing import Any

from inference_engine.runner import Model, cached_weights

#: Below this, packing takes a few milliseconds, and the first load's extra cost is not won back.
_WORTHWHILE = 16 << 20
_CPU_FACTS = (b"flags", b"model name", b"Features", b"CPU implementer", b"CPU part")


def packed_weights(
    model: Model, options: Mapping[str, Any], library: str | None, pack: Callable[[int], object]
) -> tuple[Any, str | None]:
    """The cache's file or None, and a note for the route. `pack` fills an empty descriptor."""
    from inference_engine_tflite.packing import packed_size

    least = _WORTHWHILE if options["weight_cache"] == "auto" else 0
    size = packed_size(model.buffer)
    if size is not None and size < least:
        return None, None
    if size is None:
        why = "its operators share or compute weights in a way that XNNPACK's cache gets wrong"
    elif library is None:
        why = "that needs LiteRT 2.4"
    else:
        try:
            file = cached_weights(model, _machine(library), size, pack, options.get("cache"))
        except (RuntimeError, ValueError, MemoryError):
            file, why = None, "XNNPACK could not pack them"
        else:
            why = "the cache is read-only or has no room"
            why = why if model.origins else "it was not loaded from a file"
        if file is not None:
            return file, "Its packed weights are shared through the cache."
    return None, f"Its packed weights are not shared, because {why}."


def _machine(library: str) -> str:
    """XNNPACK packs for the kernels that this build of it chooses on this CPU."""
    try:
        with open("/proc/cpuinfo", "rb") as file:
            cpu = b"".join(sorted({line for line in file if line.startswith(_CPU_FACTS)}))
    except OSError:
        cpu = b""
    # Under an emulator the process sees other features than the kernel lists.
    umath = sys.modules.get("numpy._core._multiarray_umath")
    cpu += repr(getattr(umath, "__cpu_features__", "")).encode()
    with open(library, "rb") as file:  # The build id lies in the first page.
        build = file.read(4096) + os.uname().machine.encode()
    return f"{zlib.crc32(cpu):08x}{zlib.crc32(build):08x}"
