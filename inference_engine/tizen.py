"""Tizen's InferenceEngineCommon, as a thin layer over the dispatcher, for code ported from C++."""

from __future__ import annotations

import contextlib
import enum
import os
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from inference_engine._util.text import did_you_mean, listing
from inference_engine.errors import (
    BackendUnavailableError,
    ConfigError,
    InferenceEngineError,
    InputError,
    ModelError,
)
from inference_engine.models.source import ModelPath, formats_of
from inference_engine.routing.request import Request
from inference_engine.routing.route import Route
from inference_engine.session.loader import Loader
from inference_engine.session.profiler import Profiler
from inference_engine.session.session import Session
from inference_engine.tensors import Array, TensorSpec

__all__ = [
    "BackendType",
    "CallOrderError",
    "Capacity",
    "EngineConfig",
    "InferenceEngineCommon",
    "NpuType",
    "TargetDevice",
]


class BackendType(enum.IntEnum):
    """inference_backend_type_e, with the numbers of MediaVision's public twin."""

    NONE = -1
    OPENCV = 0
    TFLITE = 1
    ARMNN = 2
    MLAPI = 3
    ONE = 4
    NNTRAINER = 5
    SNPE = 6


class NpuType(enum.StrEnum):
    """inference_backend_npu_type_e. Its numbers differ between builds, so these are names."""

    VIVANTE = "vivante"
    TRIV2 = "triv2"


class TargetDevice(enum.IntFlag):
    """inference_target_type_e. CUSTOM is the NPU."""

    NONE = 0
    CPU = 1
    GPU = 2
    CUSTOM = 4


_NOT_BUILT_IN = (BackendType.NNTRAINER.name.lower(), BackendType.SNPE.name.lower())
#: In the order in which a mask's devices are tried.
_DEVICES = {"npu": TargetDevice.CUSTOM, "gpu": TargetDevice.GPU, "cpu": TargetDevice.CPU}


@dataclass
class EngineConfig:
    """inference_engine_config. A `backend_type` of -1 means: look it up by `backend_name`."""

    backend_name: str = ""
    backend_type: int = BackendType.NONE
    target_devices: int = TargetDevice.CPU


class _LookedUp(int):
    """A `backend_type` that we wrote back, so it must not outvote a name that the app changes."""


@dataclass(frozen=True)
class Capacity:
    """What the bound backend's plugin supports.

    `npu_type` is the platform's NPU, if it has one: a plain name where Tizen has no such type.
    """

    supported_accel_devices: TargetDevice
    supported_nn_models: tuple[str, ...]
    npu_type: NpuType | str | None


class CallOrderError(InferenceEngineError):
    """A call came before one that it needs."""


class InferenceEngineCommon:
    """Call order: load_config_file, bind_backend, set_target_devices, load, run, unbind_backend."""

    def __init__(self) -> None:
        self._configured: Loader | None = None
        self._bound: tuple[Loader, Request, Route] | None = None
        self._session: Session | None = None
        self._profiler: Profiler | None = None
        self._profiling = False
        #: The session that the profile is about, once it has one.
        self._profiled: Session | None = None

    def load_config_file(self, ini_file_path: str | os.PathLike[str] | None = "") -> None:
        """An empty path selects the default file, as does never calling this."""
        if self._bound is not None:
            raise CallOrderError("load_config_file() must precede binding. Call unbind_backend().")
        self._configured = Loader(ini_file_path or None)

    def bind_backend(
        self, config: EngineConfig | Mapping[str, Any] | int, device_type: int | None = None
    ) -> None:
        """Bind from a config, or from a backend type and a device mask.

        A type that is looked up by name is written back, where Tizen has a number for it.
        """
        if self._bound is not None:
            raise CallOrderError("A backend is already bound. Call unbind_backend() first.")
        given = vars(config) if isinstance(config, EngineConfig) else config
        if isinstance(config, int):
            mask = TargetDevice.CPU if device_type is None else device_type
            config = EngineConfig("", config, mask)
        elif device_type is not None:
            raise ConfigError("With a config, give the devices as its target_devices.")
        elif isinstance(config, Mapping) and config.keys() <= vars(EngineConfig()).keys():
            config = EngineConfig(**config)
        if not isinstance(config, EngineConfig):
            fields = listing(vars(EngineConfig()))
            raise ConfigError(f"bind_backend() takes a BackendType, or a config with {fields}.")
        profiler = self._profiler_for(None)
        with profiler.phase("bind_backend") if profiler else contextlib.nullcontext():
            loader = self._configured or Loader()
            self._bind(loader, name := _backend_name(config), config.target_devices)
        if _goes_by_name(config) and isinstance(given, MutableMapping):
            number = BackendType.__members__.get(name.strip().upper(), BackendType.NONE)
            given["backend_type"] = _LookedUp(number)
        if profiler:
            self._profiler, self._profiled = profiler, None

    def unbind_backend(self) -> None:
        """Frees the model too. The profile stays. With nothing bound, it does nothing."""
        self._unload()
        self._bound = None

    def set_target_devices(self, types: int) -> None:
        """A model that was loaded for other devices must be loaded again."""
        loader, request, _ = self._binding("set_target_devices")
        self._bind(loader, request.backend, types)
        if _device_names(types) != request.device:
            self._unload()

    def get_backend_capacity(self) -> Capacity:
        loader, _, route = self._binding("get_backend_capacity")
        backend = loader.registry.get(route.runtime)
        npu = loader.config.section("npu backend").get("type")
        names = {*backend.devices, *(["npu"] if npu else [])}
        return Capacity(
            TargetDevice(sum(flag for name, flag in _DEVICES.items() if name in names)),
            tuple(sorted(backend.format_names)),
            npu and {each.value: each for each in NpuType}.get(npu.value, npu.value),
        )

    def load(self, model_paths: ModelPath, model_format: str | None = None) -> None:
        """The format is told by content; one given, such as "tflite", is only checked.

        An empty path in a list stands for a file that the format does not need.
        """
        loader, request, _ = self._binding("load")
        if isinstance(model_paths, list | tuple):
            model_paths = [path for path in model_paths if path != ""]
        source = loader.read(model_paths, request=request)
        formats = {name for form in source.forms for name in formats_of(form)}
        if model_format is not None and str(model_format).lower() not in formats:
            raise ModelError(
                f"{source.name} is in the {listing(formats)} format, not {model_format}."
            )
        profiler = self._profiler_for(None)
        session = loader.load(request.on(source), profiler)
        self._unload()
        self._session = session
        if profiler:
            self._profiler, self._profiled = profiler, session
        self._input_buffers = _allocate(self.get_input_layer_property())
        self._output_buffers = _allocate(self.get_output_layer_property())

    def get_session(self) -> Session:
        """The loaded model, for what Tizen's interface lacks: its route, labels and reset()."""
        return self._loaded("get_session")

    def get_input_layer_property(self) -> dict[str, TensorSpec]:
        return _by_name(self._loaded("get_input_layer_property").inputs)

    def get_output_layer_property(self) -> dict[str, TensorSpec]:
        return _by_name(self._loaded("get_output_layer_property").outputs)

    def get_input_tensor_buffers(self) -> dict[str, Array]:
        """Arrays to fill before `run`. They are the same ones until the next `load`."""
        self._loaded("get_input_tensor_buffers")
        return dict(self._input_buffers)

    def get_output_tensor_buffers(self) -> dict[str, Array]:
        """Arrays for `run` to fill. They are the same ones until the next `load`."""
        self._loaded("get_output_tensor_buffers")
        return dict(self._output_buffers)

    def run(
        self,
        input_buffers: Mapping[str, Array] | Sequence[Array],
        output_buffers: Mapping[str, Array] | Sequence[Array],
    ) -> None:
        """Buffers are arrays by layer name, or in the model's order: ours, or the caller's own."""
        session = self._loaded("run")
        inputs = _in_order(input_buffers, self._input_buffers, "input")
        session.run(*inputs, out=_in_order(output_buffers, self._output_buffers, "output"))

    def enable_profiler(self, enable: bool = True) -> None:
        """Enable it before bind_backend to measure binding and loading too."""
        self._profiling = bool(enable)
        if enable and self._profiler is None:
            self._profiler = Profiler()
        if self._session is not None:
            profiler = self._session.profiler = self._profiler_for(self._session)
            if profiler:
                self._profiler, self._profiled = profiler, self._session

    def dump_profile_to_console(self) -> None:
        print(self._profile("dump_profile_to_console").markdown())

    def dump_profile_to_file(self, filename: str | os.PathLike[str] = "dump.txt") -> None:
        """Markdown tables, or JSON for a name that ends in .json."""
        self._profile("dump_profile_to_file").save(filename)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.unbind_backend()

    def _profiler_for(self, session: Session | None) -> Profiler | None:
        """A profile is about one loaded model, so the next gets a new one. None: yet to load."""
        if not self._profiling:
            return None
        return self._profiler if self._profiled in (None, session) else Profiler()

    def _bind(self, loader: Loader, backend: str, mask: int) -> None:
        request = Request(backend, _device_names(mask))
        if backend in _NOT_BUILT_IN and backend not in loader.registry.backends:
            raise BackendUnavailableError(
                f"There is no plugin for the backend {backend}.",
                advice="Install one that has this name, or bind another backend.",
            )
        self._bound = loader, request, loader.route(request, installed=True)

    def _unload(self) -> None:
        session, self._session = self._session, None
        self._input_buffers = self._output_buffers = {}
        if session is not None:
            session.close()

    def _binding(self, call: str) -> tuple[Loader, Request, Route]:
        if self._bound is None:
            raise CallOrderError(f"{call}() needs a backend. Call bind_backend() first.")
        return self._bound

    def _loaded(self, call: str) -> Session:
        if self._session is None:
            missing = "load()" if self._bound else "bind_backend() and then load()"
            raise CallOrderError(f"{call}() needs a model. Call {missing} first.")
        return self._session

    def _profile(self, call: str) -> Profiler:
        if self._profiler is None:
            raise CallOrderError(f"{call}() has nothing to show. Call enable_profiler() first.")
        return self._profiler


def _goes_by_name(config: EngineConfig) -> bool:
    looked_up = isinstance(config.backend_type, _LookedUp) and bool(config.backend_name)
    return looked_up or config.backend_type == BackendType.NONE


def _backend_name(config: EngineConfig) -> str:
    if _goes_by_name(config):
        if not config.backend_name:
            raise ConfigError("With backend_type -1, backend_name must name a backend.")
        return config.backend_name
    if config.backend_type not in list(BackendType):
        known = listing(f"{member.name} ({member.value})" for member in list(BackendType)[1:])
        raise ConfigError(f"{config.backend_type!r} is not a backend type: they are {known}.")
    return BackendType(config.backend_type).name.lower()


def _device_names(mask: int) -> list[str]:
    if not isinstance(mask, int) or not 0 < mask <= sum(_DEVICES.values()):
        raise ConfigError(
            f"{mask!r} is not a device mask. Combine CPU (1), GPU (2) and CUSTOM (4)."
        )
    return [name for name, flag in _DEVICES.items() if mask & flag]


def _by_name(specs: Iterable[TensorSpec]) -> dict[str, TensorSpec]:
    """A name that the model uses twice gets its position added: `y`, `y#1`."""
    layers: dict[str, TensorSpec] = {}
    for position, spec in enumerate(specs):
        layers[f"{spec.name}#{position}" if spec.name in layers else spec.name] = spec
    return layers


def _allocate(layers: Mapping[str, TensorSpec]) -> dict[str, Array]:
    return {name: np.zeros(spec.smallest_shape, spec.dtype) for name, spec in layers.items()}


def _in_order(buffers: Any, layers: Mapping[str, Array], side: str) -> list[Array]:
    if isinstance(buffers, list | tuple):
        return list(buffers)
    if not isinstance(buffers, Mapping):
        raise InputError(f"The {side} buffers must be a dict by layer name, or a list.")
    for name in buffers.keys() - layers.keys():
        raise InputError(f'There is no {side} layer "{name}".{did_you_mean(str(name), layers)}')
    for name in layers.keys() - buffers.keys():
        raise InputError(
            f'The {side} layer "{name}" has no buffer. See get_{side}_tensor_buffers().'
        )
    return [buffers[name] for name in layers]
