"""Finds the driver's library and headers without loading or compiling anything."""

from __future__ import annotations

import os

from inference_engine.errors import BackendUnavailableError
from inference_engine.runner import find_library

LIBRARY = "libnpu-engine.so"
HEADERS = ("libnpuhost.h", "typedef.h", "npubinfmt.h")
HEADER_DIRECTORY = "/usr/include/npu-engine"


def library(named: str | None) -> str:
    name = named or LIBRARY
    if found := find_library(name):
        return found
    way_out = "Correct" if named else "If it lies outside the system's directories, name it with"
    raise BackendUnavailableError(
        f"The TRIV2 driver library {name} is missing. {way_out} the `library` option."
    )


def headers(named: str | None) -> str:
    directory = named or HEADER_DIRECTORY
    for name in HEADERS:
        if not os.path.isfile(os.path.join(directory, name)):
            raise BackendUnavailableError(
                f"The TRIV2 driver's header {name} is not in {directory}. Name its directory with "
                "the `headers` option, or a binding built ahead of time with `binding`."
            )
    return os.path.abspath(directory)
