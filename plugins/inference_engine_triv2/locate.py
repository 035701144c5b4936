"""Finds the driver's library and headers without loading or compiling anything."""

from __future__ import annotations

import glob
import os
import re

from inference_engine.errors import BackendUnavailableError

LIBRARY = "libnpu-engine.so"
HEADERS = ("libnpuhost.h", "typedef.h", "npubinfmt.h")
HEADER_DIRECTORY = "/usr/include/npu-engine"


def library(named: str | None) -> str:
    """What to hand to dlopen. Images without the development package have only a numbered name."""
    name = named or LIBRARY
    if os.sep in name:
        if os.path.isfile(name):
            return name
        raise BackendUnavailableError(
            f"The TRIV2 driver library {name} is missing. Correct the `library` option."
        )
    places = [*os.environ.get("LD_LIBRARY_PATH", "").split(":"), "/usr/lib64", "/usr/lib", "/lib"]
    for place in filter(None, places):
        if found := glob.glob(glob.escape(os.path.join(place, name)) + "*"):
            return os.path.basename(min(found))
    if os.access("/etc/ld.so.cache", os.R_OK):
        with open("/etc/ld.so.cache", "rb") as file:
            if match := re.search(b"/(%s[.0-9]*)\0" % re.escape(os.fsencode(name)), file.read()):
                return os.fsdecode(match[1])
    raise BackendUnavailableError(
        f"The TRIV2 driver library {name} is missing. If it lies outside the system's library "
        "directories, name it with the `library` option."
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
