"""Works out which delegate or provider drives an NPU, and with what options. It loads nothing."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from inference_engine.runner import find_library
from inference_engine_npu.table import DELEGATE, PROVIDER, ROWS, Row

ALLOW_EMULATOR = "To test without an NPU, set [NPU backend] emulator = yes."
_ALSO_IN = ["/usr/lib/teflon"]
#: The options with which Qualcomm's, Intel's and Arm's libraries choose their device.
_DEVICE_OPTIONS = ("backend_type", "backend_path", "library_path", "device_type", "backends")
_NOT_AN_NPU = re.compile("cpu|gpu|auto", re.IGNORECASE)
_CPU_PROVIDERS = {"cpu", "xnnpack", "dnnl", "acl", "armnn"}
_GPU_PROVIDERS = {"cuda", "tensorrt", "nvtensorrtrtx", "rocm", "migraphx", "webgpu"}


class Driver(NamedTuple):
    """The delegate or provider for one format, with the row whose facts hold for it."""

    row: Row
    format: str
    #: A delegate's library or a provider's name. Empty where none is named or found.
    name: str
    #: Whether the INI or the call named it.
    named: bool
    options: Mapping[str, str]

    @property
    def title(self) -> str:
        return os.path.basename(self.name)


def formats_of(row: Row) -> list[str]:
    """Those that a delegate or a provider runs."""
    return [format for format in row.formats if format in ("tflite", "onnx")]


def short_name(provider: str) -> str:
    return provider.lower().removesuffix("executionprovider")


def driver_for(row: Row, format: str, options: Mapping[str, Any]) -> Driver:
    if format == "onnx":
        named, given = options.get("execution_provider"), options.get("provider_options")
        name = str(named or row.provider)
        row = _row_of_provider(name) if row is PROVIDER else row
    else:
        named, given = options.get("delegate"), options.get("delegate_options")
        found = (find_library(library, _ALSO_IN) for library in row.libraries)
        name = str(named or next(filter(None, found), ""))
        row = _row_of_delegate(row, os.path.basename(name))
    defaults = dict(row.options)
    if given and "backend_path" in given:  # QNN refuses to be given both.
        defaults.pop("backend_type", None)
    return Driver(row, format, name, bool(named), defaults | dict(given or {}))


def _row_of_provider(name: str) -> Row:
    if short_name(name) == "openvino":  # Unless told otherwise, it computes on the CPU.
        return PROVIDER._replace(options={"device_type": "NPU"})
    known = {short_name(row.provider): row for row in ROWS.values() if row.provider}
    return known.get(short_name(name), PROVIDER)


def _row_of_delegate(asked: Row, file_name: str) -> Row:
    """A delegate that the table knows brings its own row's facts."""
    for row in ROWS.values():
        if row.libraries and file_name.startswith(row.libraries[0].partition(".")[0]):
            return row if asked is DELEGATE or row.libraries[0] in asked.libraries else asked
    return asked


def library_fault(driver: Driver) -> str | None:
    """What is missing, as far as that shows without asking ONNX Runtime."""
    if driver.format == "onnx":
        return None if driver.name else "[NPU backend] execution provider is not set"
    if not driver.name and not driver.row.libraries:
        return "[NPU backend] delegate is not set"
    if not driver.name:
        names = " or ".join(driver.row.libraries)
        return f"a .tflite model needs {names}, which is not found (see [NPU backend] delegate)"
    if os.sep in driver.name and not os.path.exists(driver.name):
        return f"a .tflite model needs {driver.name}, which does not exist"
    return None


def not_installed(row: Row, faults: Sequence[str]) -> str:
    if not (row.libraries or row.provider):
        return f"{faults[0]}. Give it {row.install}"
    if "nb" in row.formats:
        faults = [*faults, "a .nb model needs the platform ML API instead"]
    return f"its library is missing: {'; '.join(faults)}. To install it: {row.install}"


def imitation(driver: Driver) -> str | None:
    """Why this would compute on something other than an NPU, if it would."""
    row = driver.row
    for key in _DEVICE_OPTIONS:
        if _NOT_AN_NPU.search(os.path.basename(str(driver.options.get(key, "")))):
            return f"{key}:{driver.options[key]} lets {driver.title} compute without the NPU"
    if driver.format == "onnx" and short_name(driver.name) in _CPU_PROVIDERS | _GPU_PROVIDERS:
        device = "CPU" if short_name(driver.name) in _CPU_PROVIDERS else "GPU"
        return f"{driver.title} computes on the {device}"
    if row.emulated_on == os.uname().machine:
        return f"on {row.emulated_on}, {driver.title} is an emulator that computes on the CPU"
    if row.emulator_variable and os.environ.get(row.emulator_variable):
        return f"${row.emulator_variable} selects an emulator that computes on the CPU"
    return None
