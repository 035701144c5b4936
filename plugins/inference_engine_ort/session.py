"""Runs an .onnx model on ONNX Runtime."""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnxruntime as ort

from inference_engine.errors import (
    BackendUnavailableError,
    InferenceEngineError,
    InferenceError,
    InputError,
    ModelError,
)
from inference_engine.runner import Model, Runner, deliver, scratch_directory
from inference_engine.tensors import Array, TensorSpec
from inference_engine_ort import providers, weights
from inference_engine_ort.providers import CPU, Provider

_LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
_FATAL_ONLY = 4

# Its exceptions' classes do not tell these causes apart, so its words must.
_SHORTAGE = re.compile(
    "bad_alloc|Failed to allocate memory|Cannot allocate memory|pthread_create failed|"
    "Too many open files|system error number (12|23|24)\\b"
)
_DAMAGE = re.compile(
    "INVALID_PROTOBUF|is not a graph input, initializer, or output|does not exist in the graph|"
    "not acyclic|Duplicate definition|does not match expected|size does not match|Missing opset"
)
_MISFIT = re.compile(
    "broadcast|dimension mismatch|mismatched dimensions|cannot be reshaped|Sum of sizes in 'split'|"
    "Input channels C is not equal|Dimension of input \\d+ must be 1"
)
_NOISE = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from \S+ failed:|/onnxr\S+ ")


class OnnxRuntimeRunner(Runner):
    """On the CPU."""

    _providers: Sequence[Provider] = (Provider(CPU),)
    _session: Any
    _run: Any

    def __init__(self, model: Model, device: str, options: Mapping[str, Any]) -> None:
        super().__init__(model, device, options)
        self._model = model  # ONNX Runtime reads external data where it lies.
        self._threads = options.get("threads") or _usable_cores()
        self._level = _LEVELS[options.get("optimization") or "all"]
        self._options = options
        self._notes = [f"ONNX Runtime optimises at {self._level}."]
        self._load()
        if model.signature is None:
            self.inputs = tuple(map(_spec, self._session.get_inputs()))
            self.outputs = tuple(map(_spec, self._session.get_outputs()))
        found = {output.name: output.shape for output in self._session.get_outputs()}
        self.outputs = tuple(_refined(spec, found[spec.name]) for spec in self.outputs)
        self._inputs = [spec.name for spec in self.inputs]
        self._outputs = [spec.name for spec in self.outputs]
        optional = model.signature.optional if model.signature else ()
        self._strings = [spec.name for spec in (*self.inputs, *optional) if spec.is_string]
        self._repeats = len(set(self._outputs)) < len(self._outputs)

    def run(self, inputs: Sequence[Array], out: Sequence[Array] | None = None) -> list[Array]:
        names = self._inputs
        feed = {names[0]: inputs[0]} if len(names) == 1 else dict(zip(names, inputs, strict=True))
        return self._compute(feed, out)

    def run_entry(self, name: str, inputs: Sequence[Array]) -> list[Array]:
        names = [*self._inputs, *json.loads(name)]
        return self._compute(dict(zip(names, inputs, strict=True)), None)

    def _compute(self, feed: dict[str, Array], out: Sequence[Array] | None) -> list[Array]:
        for name in self._strings:
            if name in feed:
                feed[name] = _as_text(name, feed[name])
        try:
            results: list[Array] = self._run(self._outputs, feed, None)
        except Exception as error:
            if not type(error).__module__.startswith("onnxruntime"):
                raise
            # Where every shape is fixed, a misfit within the model is not the caller's doing.
            misfit = _MISFIT.search(str(error)) and any(spec.dynamic for spec in self.inputs)
            invalid = misfit or type(error).__name__ == "InvalidArgument"
            kind = InputError if invalid else InferenceError
            raise _error(kind, f"failed on {self._model.name}", error) from None
        if self._repeats:
            results = [result.copy() for result in results]
        return results if out is None else deliver(results, out)

    def close(self) -> None:
        self._session = self._run = self._shared_file = None
        vars(self).pop("_model", None)

    def _load(self) -> None:
        model, provider = self._model, self._providers[0].name
        try:
            self._session = self._open_shared() or self._open()
        except (InferenceEngineError, MemoryError, OSError):
            raise
        except Exception as error:
            # Its errors about a model have classes of their own.
            if provider != CPU and isinstance(error, RuntimeError):
                raise _error(BackendUnavailableError, f"cannot start {provider}", error) from None
            raise _error(ModelError, f"cannot load {model.name}", error) from None
        # It has made its own copy of most weights. A page that it still needs comes back on use.
        for file in (*model.contents, *model.external.values()):
            if isinstance(file, mmap.mmap):
                with contextlib.suppress(OSError):  # An app's mlockall forbids it.
                    file.madvise(mmap.MADV_DONTNEED)
        # The Python method only repeats checks that the session has made.
        self._run = self._session._sess.run
        self.info = {"version": f"ONNX Runtime {ort.__version__}", "notes": self._notes}

    def _open_shared(self) -> Any:
        """A session on the cache's weights, or None."""
        if self._providers[0].name != CPU or not weights.is_wanted(self._model, self._options):
            return None
        root = self._options.get("cache")
        try:
            file = weights.optimised(
                self._model, self._level, root, self._settings, self._open_with
            )
            session = weights.start(file, self._settings(), self._start)
        except weights.NotSharedError as why:
            self._notes.append(f"Its packed weights are not shared, because {why}.")
            return None
        self._shared_file = file  # The cache keeps an entry that is held.
        self._notes.append("Its packed weights are shared through the cache.")
        return session

    def _open(self) -> Any:
        return self._open_with(self._settings)

    def _open_with(self, new_settings: Callable[[], Any]) -> Any:
        model = self._model
        if not model.external:
            # By path where there is one, because it keeps bytes for as long as it lives.
            return self._start(model.mapped_path or model.data, new_settings())
        settings, files = new_settings(), model.external
        settings.add_session_config_entry(
            "session.use_external_initializer_file_buffers_directly", "1"
        )
        # It takes only the main graph's weights from memory, and looks for others on disk, where
        # it follows no links. So it finds none in the first folder, and copies in the second.
        alone = replace(model, external={})
        with alone.as_files(copy=True) as paths, contextlib.suppress(Exception):
            settings.add_external_initializers_from_files_in_memory(
                list(files), list(files.values()), list(map(len, files.values()))
            )
            return self._start(paths[0], settings)
        with model.as_files(copy=True) as paths:
            return self._start(paths[0], new_settings())

    def _settings(self) -> Any:
        settings = ort.SessionOptions()
        settings.intra_op_num_threads = self._threads
        settings.graph_optimization_level = getattr(ort.GraphOptimizationLevel, self._level)
        settings.log_severity_level = _FATAL_ONLY  # It would print each error that it raises.
        # Its threads may spin within a run, but not between two frames.
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        settings.add_session_config_entry("session.load_model_format", self._model.format.upper())
        return settings

    def _start(self, source: str | bytes, settings: Any) -> Any:
        return providers.start(source, settings, self._providers)


class ProviderRunner(OnnxRuntimeRunner):
    """On an accelerator's provider, and then on any others. ONNX Runtime adds the CPU unasked."""

    def __init__(self, model: Model, options: Mapping[str, Any], chain: Sequence[Provider]) -> None:
        self._providers = chain
        super().__init__(model, "", options)

    def _account_for(self, placed: Mapping[str, list[str]]) -> str:
        """A sentence for the route, or the error for a placement that will not do."""
        raise NotImplementedError

    def _load(self) -> None:
        with contextlib.ExitStack() as held:
            if not providers.LISTS_PLACEMENT:
                self._profile = os.path.join(held.enter_context(scratch_directory()), "profile")
            super()._load()
            if (name := self._providers[0].name) not in self._session.get_providers():
                raise BackendUnavailableError(
                    f"ONNX Runtime's {name} did not start.",
                    advice="Check its driver and its options.",
                    code="did-not-start",
                )
            note = self._account_for(providers.placement(self._session, self.inputs))
        self.info = {**self.info, "notes": [*self.info["notes"], note]}

    def _settings(self) -> Any:
        settings = super()._settings()
        if providers.LISTS_PLACEMENT:
            settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        else:
            settings.enable_profiling, settings.profile_file_prefix = True, self._profile
        return settings

    def _start(self, source: str | bytes, settings: Any) -> Any:
        if isinstance(source, bytes):
            # Or it would look for the second file of a compiled model in the working directory.
            settings.add_session_config_entry("ep.context_file_path", f"{os.devnull}/model.onnx")
        return super()._start(source, settings)

    def _shares(self, placed: Mapping[str, list[str]]) -> dict[str, int]:
        name, signature = self._providers[0].name, self._model.signature
        shares = {provider: len(operators) for provider, operators in placed.items()}
        if name in shares and not providers.LISTS_PLACEMENT and signature and signature.operators:
            # It fused its own, so it has those of the file that no other ran.
            shares[name] += max(signature.operators - sum(shares.values()), 0)
        if name != CPU and CPU in shares:
            shares["onnxruntime"] = shares.pop(CPU)
        return shares


def _usable_cores() -> int:
    """Left to itself, it pins a thread to each core of the machine, allowed or not."""
    cores = set()
    for cpu in os.sched_getaffinity(0):
        try:
            with open(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") as file:
                cores.add(file.read())
        except OSError:
            cores.add(str(cpu))
    return len(cores)


def _spec(tensor: Any) -> TensorSpec:
    """For a .ort file, whose tensors only the runtime reads."""
    kind = tensor.type.removeprefix("tensor(").removesuffix(")")
    dtype = {"float": "float32", "double": "float64", "string": "object"}.get(kind, kind)
    if dtype not in np.sctypeDict:
        raise ModelError(
            f'"{tensor.name}" is {tensor.type}, which is not a tensor of a type that NumPy has.',
            advice="Use the .onnx file that it was converted from.",
        )
    shape = tuple(size if isinstance(size, int) else -1 for size in tensor.shape)
    return TensorSpec(tensor.name, shape, np.dtype(dtype))


def _refined(spec: TensorSpec, found: Sequence[int | str | None]) -> TensorSpec:
    """An output's shape, where the file gives none or one that ONNX Runtime finds outdated."""
    shape = tuple(size if isinstance(size, int) else -1 for size in found)
    if spec.unknown_rank or len(shape) != len(spec.shape):
        return replace(spec, shape=shape, unknown_rank=not shape)
    pairs = zip(spec.shape, shape, strict=True)
    return replace(spec, shape=tuple(old if old == new else -1 for old, new in pairs))


def _as_text(name: str, array: Array) -> Array:
    """ONNX Runtime would read b"a" as the four characters of its repr."""
    try:
        items = [x.decode() if isinstance(x, bytes) else x for x in array.ravel().tolist()]
        "".join(items).encode()
    except UnicodeError as error:
        raise InputError(f'input "{name}" must be UTF-8 text, as ONNX requires: {error}.') from None
    return np.array(items, object).reshape(array.shape)


def _error(kind: type[InferenceEngineError], what: str, error: Exception) -> InferenceEngineError:
    text = " ".join(str(error).split())
    return kind(
        f"ONNX Runtime {what}: {_NOISE.sub('', text)}",
        code="damaged" if kind is ModelError and _DAMAGE.search(text) else None,
        transient=bool(_SHORTAGE.search(text)),
    )
