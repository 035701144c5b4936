"""Ask for an inference backend by name; one INI file decides how the request is served."""

import importlib
from typing import TYPE_CHECKING, Any

from inference_engine._util.version import VERSION

if TYPE_CHECKING:
    from inference_engine.api import load, route
    from inference_engine.batch.folders import run_folder
    from inference_engine.config.reader import Config, read_config
    from inference_engine.errors import (
        BackendCrashError,
        BackendUnavailableError,
        ConfigError,
        InferenceEngineError,
        InferenceError,
        InferenceTimeoutError,
        InputError,
        ModelError,
        RouteGivenUpError,
    )
    from inference_engine.pictures.preprocess import Preprocess
    from inference_engine.routing.route import Route
    from inference_engine.session.pool import Pool
    from inference_engine.session.profiler import Profiler
    from inference_engine.session.session import Session
    from inference_engine.tensors import Quantization, TensorSpec

__version__ = VERSION

__all__ = [
    "BackendCrashError",
    "BackendUnavailableError",
    "Config",
    "ConfigError",
    "InferenceEngineError",
    "InferenceError",
    "InferenceTimeoutError",
    "InputError",
    "ModelError",
    "Pool",
    "Preprocess",
    "Profiler",
    "Quantization",
    "Route",
    "RouteGivenUpError",
    "Session",
    "TensorSpec",
    "load",
    "read_config",
    "route",
    "run_folder",
]

# Names load on first use: a worker imports this package in an interpreter that has only NumPy.
_MODULES = {
    "Config": "config.reader",
    "Pool": "session.pool",
    "Preprocess": "pictures.preprocess",
    "Profiler": "session.profiler",
    "Quantization": "tensors",
    "Route": "routing.route",
    "Session": "session.session",
    "TensorSpec": "tensors",
    "load": "api",
    "read_config": "config.reader",
    "route": "api",
    "run_folder": "batch.folders",
} | {name: "errors" for name in __all__ if name.endswith("Error")}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
