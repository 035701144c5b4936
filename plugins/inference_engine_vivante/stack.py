"""Finds the delegate library and looks at the device node, without loading or driving either."""

from __future__ import annotations

import glob
import os
import stat
from collections.abc import Mapping
from typing import Any

from inference_engine.runner import find_library

_VENDOR, _MESA = "libvx_delegate.so", "libteflon.so"


def find_delegate(options: Mapping[str, Any]) -> str | None:
    """The library that the INI names, else the vendor's, else Mesa's."""
    if named := options.get("delegate"):
        return str(named)
    return find_library(_VENDOR) or find_library(_MESA, ["/usr/lib/teflon"])


def library_fault(library: str | None) -> str | None:
    """It is said before the model's format is known, so it speaks of both."""
    if library is None:
        missing = f"{_VENDOR} or {_MESA}, and neither is found"
    elif os.sep in library and not os.path.exists(library):
        missing = f"{library}, which does not exist"
    else:
        return None
    return (
        f"its library is missing. A .tflite model needs {missing} (see [NPU backend] delegate); "
        "a .nb model needs the platform ML API instead"
    )


def is_mesa(library: str) -> bool:
    return "teflon" in os.path.basename(library)


def device_fault(library: str, named: str | None) -> str | None:
    """Why this process cannot use the NPU's node, or None where it can."""
    pattern = named or ("/dev/dri/renderD*" if is_mesa(library) else "/dev/galcore")
    nodes = [named] if named else sorted(glob.glob(pattern))
    faults = [_node_fault(node, library) for node in nodes or [pattern]]
    return faults[0] if all(faults) else None


def _node_fault(node: str, library: str) -> str | None:
    try:
        status = os.stat(node)
    except PermissionError:
        return f"Permission to reach {node} is denied. Let this user search its directory."
    except OSError:
        driver = "etnaviv" if is_mesa(library) else "galcore"
        return (
            f"The NPU device is missing: there is no {node}. Load its driver (sudo modprobe "
            f"{driver}), pass the node into the container, or set [NPU backend] device node."
        )
    if os.access(node, os.R_OK | os.W_OK, effective_ids=True):
        return None
    way_out = "Give it a group that this user is in, and the mode 0660, with a udev rule."
    if status.st_gid and status.st_mode & stat.S_IWGRP:
        way_out = f"Run `sudo usermod -aG {_group(status.st_gid)} $USER`, and log in again."
    mode = stat.filemode(status.st_mode)
    return f"Permission to read and write {node} ({mode}) is denied. {way_out}"


def _group(number: int) -> str:
    import grp

    try:
        return grp.getgrgid(number).gr_name
    except KeyError:
        return str(number)
