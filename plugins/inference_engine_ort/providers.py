"""Starts an execution provider, and finds out what it really took of a model."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import json
import os
import re
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort

from inference_engine.errors import BackendUnavailableError
from inference_engine.runner import captured_stderr
from inference_engine.tensors import TensorSpec

CPU = "CPUExecutionProvider"
#: Before 1.24, on which many makers' builds are based, only a profiled run shows the placement.
LISTS_PLACEMENT = hasattr(ort.InferenceSession, "get_provider_graph_assignment_info")
_SUFFIX = "ExecutionProvider"
_ERRORS_ONLY = 3
_FAILED = re.compile(r"GetCapability\(\) for \w+ failed.*? : \w+ : \w+ : ([^\n\x1b]*)")
_registering = threading.Lock()


class Provider(NamedTuple):
    name: str
    options: Mapping[str, str] = {}
    #: The device of a provider that is a plugin. A built-in one chooses its own.
    device: Any = None
    #: That of the plugin's package.
    version: str = ""


def full_name(name: str) -> str:
    """`tensorrt` is `TensorrtExecutionProvider`. One that ONNX Runtime does not know is kept."""
    known = {each.lower(): each for each in ort.get_all_providers()}
    return str(known.get(name.lower()) or known.get((name + _SUFFIX).lower(), name))


def as_text(options: Mapping[str, Any] | None) -> dict[str, str]:
    return {key: str(value) for key, value in (options or {}).items()}


def for_npu(options: Mapping[str, Any]) -> Provider:
    """The provider that another plugin's options describe, registered if it is a plugin."""
    name, settings = full_name(options["execution_provider"]), as_text(options["provider_options"])
    library, module, version = options["provider_library"], options["provider_module"], ""
    if not library and module and importlib.util.find_spec(module):
        package = importlib.import_module(module)
        library, version = package.get_library_path(), package.__version__
    if library:
        return Provider(name, settings, _plugin_device(name, str(library)), version)
    if name not in (available := ort.get_available_providers()):
        raise BackendUnavailableError(
            f"ONNX Runtime {ort.__version__} has no {name}, but only {', '.join(available)}.",
            advice=f"Install the module {module}."
            if module
            else "Install its maker's build of ONNX Runtime, or name its `provider library`.",
        )
    return Provider(name, settings)


def _plugin_device(name: str, library: str) -> Any:
    with _registering:
        try:
            ort.register_execution_provider_library(name, library)
        except Exception as error:
            if "already registered" not in str(error):
                raise BackendUnavailableError(
                    f"ONNX Runtime cannot load {library} as a provider: {error}",
                    advice="Check that path. A plugin needs ONNX Runtime 1.23 or later.",
                ) from None
    own = [each for each in ort.get_ep_devices() if each.ep_name == name]
    if not own:
        raise BackendUnavailableError(
            f"{name} did not start: it finds no device.",
            advice="Check its driver, and the provider's name.",
            code="did-not-start",
        )
    return max(own, key=lambda each: each.device.type == ort.OrtHardwareDeviceType.NPU)


def start(source: str | bytes, settings: Any, providers: Sequence[Provider]) -> Any:
    """A session on these providers, with the CPU behind them for what they leave."""
    first = providers[0]
    if first.device is not None:
        settings.add_provider_for_devices([first.device], first.options)
    by_name = [(each.name, each.options) for each in providers if each.device is None]
    # Left to itself it answers a provider's failure, at load or in a run, by using the CPU.
    return ort.InferenceSession(
        source, settings, by_name or None, enable_fallback=0, read_config_from_model=0
    )


def check_starts(provider: Provider) -> None:
    """Tell a plugin that cannot start from one that refuses a model. Only its log shows which."""
    if provider.device is None:
        return
    settings = ort.SessionOptions()
    settings.log_severity_level = _ERRORS_ONLY
    with captured_stderr() as log, contextlib.suppress(Exception):
        example = os.path.join(os.path.dirname(ort.__file__), "datasets", "sigmoid.onnx")
        start(example, settings, [provider])
    if found := _FAILED.search(log.text):
        raise BackendUnavailableError(
            f"{provider.name} did not start: {found[1].rstrip('.')}.",
            advice="Check its device and its options.",
            code="did-not-start",
        )


def placement(session: Any, inputs: tuple[TensorSpec, ...]) -> dict[str, list[str]]:
    """The types of the operators that each provider has, after ONNX Runtime's optimisation.

    In a profile, all the operators that a provider has fused count as one.
    """
    placed: dict[str, list[str]] = {}
    if LISTS_PLACEMENT:
        for part in session.get_provider_graph_assignment_info():
            placed.setdefault(part.ep_name, []).extend(node.op_type for node in part.get_nodes())
        return placed
    session.disable_fallback()
    session.run(None, {spec.name: _ones(spec) for spec in inputs})
    with open(session.end_profiling(), "rb") as profile:
        events = json.load(profile)
    # A loop's body has an event for each turn.
    for event in {each["name"]: each for each in events if "provider" in each["args"]}.values():
        placed.setdefault(event["args"]["provider"], []).append(event["args"]["op_name"])
    return placed


def _ones(spec: TensorSpec) -> Any:
    """A dynamic height or length of 1 would be too small for most convolutions."""
    shape = [*spec.smallest_shape[:1], *(64 if size == -1 else size for size in spec.shape[1:])]
    return np.full(shape, "1" if spec.is_string else 1, spec.dtype)
