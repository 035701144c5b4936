"""Looks at an NPU's device node, without opening it."""

from __future__ import annotations

import contextlib
import glob
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from inference_engine_npu.table import Row

USB_DEVICES = "/sys/bus/usb/devices"


def device_fault(row: Row, named: str | None) -> str | None:
    """Why this process cannot use the NPU's node. None where it can, or no node is known."""
    if named:
        return _node_fault(named, row)
    present = [*(node for pattern in row.nodes for node in glob.glob(pattern)), *_usb_nodes(row)]
    faults = [_node_fault(node, row) for node in sorted(present) or row.nodes]
    return faults[0] if faults and all(faults) else None


def _usb_nodes(row: Row) -> Iterator[str]:
    for device in Path(USB_DEVICES).glob("*") if row.usb_ids else ():
        with contextlib.suppress(OSError):  # An interface has none of these files.
            vendor, product, bus, number = (
                (device / name).read_text().strip()
                for name in ("idVendor", "idProduct", "busnum", "devnum")
            )
            if f"{vendor}:{product}" in row.usb_ids:
                yield f"/dev/bus/usb/{bus:0>3}/{number:0>3}"


def _node_fault(node: str, row: Row) -> str | None:
    try:
        status = os.stat(node)
    except PermissionError:
        return f"Permission to reach {node} is denied. Let this user search its directory."
    except OSError:
        on_usb = ", and none on USB" if row.usb_ids and node in row.nodes else ""
        command = f" (sudo modprobe {row.driver})" if row.driver else ""
        return (
            f"The NPU device is missing: there is no {node}{on_usb}. Load its driver{command}, "
            "pass the node into the container, or set [NPU backend] device node."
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
