"""Says whether a row's software is installed, from the names of files alone."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Mapping
from typing import Any

from inference_engine.plugin import Probe, probe_module
from inference_engine_npu import stack
from inference_engine_npu.table import Row


def probe(row: Row, options: Mapping[str, Any]) -> Probe:
    """The model's format is not known yet, so the software for either one is enough."""
    faults = []
    for format in stack.formats_of(row):
        driver = stack.driver_for(row, format, options)
        fault = stack.library_fault(driver) if format == "tflite" else _provider_fault(driver)
        if fault:
            faults.append(fault)
        elif not options.get("emulator") and (imitation := stack.imitation(driver)):
            return Probe(unavailable=f"{imitation}. {stack.ALLOW_EMULATOR}")
        else:
            return Probe()
    return Probe(unavailable=stack.not_installed(row, faults))


def _provider_fault(driver: stack.Driver) -> str | None:
    if fault := stack.library_fault(driver) or probe_module("onnxruntime").unavailable:
        return fault
    if driver.named or _is_beside_onnxruntime(stack.short_name(driver.name)):
        return None
    if driver.row.provider_module:
        return f"an .onnx model needs the module {driver.row.provider_module}"
    return (
        f"an .onnx model needs {driver.name}, which this ONNX Runtime seems to lack (if it has "
        f"it, set execution provider = {driver.name})"
    )


def _is_beside_onnxruntime(word: str) -> bool:
    """A provider shows in the name of its plugin, of its maker's build, or of its library."""
    spec = importlib.util.find_spec("onnxruntime")
    package = os.path.dirname(spec.origin or "") if spec else ""
    folders = filter(os.path.isdir, [os.path.dirname(package), os.path.join(package, "capi")])
    names = (name.lower() for folder in folders for name in os.listdir(folder))
    if any("onnxruntime" in name and word in name for name in names):
        return True
    return not probe_module(f"onnxruntime_{word}").unavailable
