"""Runs an ONNX, .tflite or IR model on one of OpenVINO's devices."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from inference_engine.errors import BackendUnavailableError, InferenceError, InputError, ModelError
from inference_engine.runner import Model, Runner, deliver
from inference_engine.tensors import Array, TensorSpec

#: OpenVINO's element types that it computes with as they are. It makes float32 of float64.
_DTYPES = {
    "f32": "float32", "f16": "float16", "boolean": "bool", "i8": "int8", "i16": "int16",
    "i32": "int32", "i64": "int64", "u8": "uint8", "u16": "uint16", "u32": "uint32",
    "u64": "uint64",
}  # fmt: skip
#: It does much of its integer arithmetic in float32, which is exact up to here.
_LARGEST_INTEGER = 2**24
_HALVES = {"bf16": "bfloat16", "f16": "float16"}
_NOT_OPERATORS = ("Parameter", "Constant", "Result")
_SOURCE_LINES = re.compile(r"(Exception from|Check '.*' failed at) \S+:\d+:|FrontEnd API failed.*")
_DRIVERS = {
    "GPU": "Install Intel's OpenCL driver (intel-opencl-icd), and allow access to /dev/dri.",
    "NPU": "Install Intel's NPU driver, and allow access to /dev/accel.",
}


class OpenVinoRunner(Runner):
    def __init__(self, model: Model, device: str, options: Mapping[str, Any]) -> None:
        super().__init__(model, device, options)
        os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")  # Or the import reports to Intel.
        import openvino

        self._name = model.name
        core, target = openvino.Core(), device.upper()
        may_halve = bool(options.get("allow_fp16"))
        _check_device(core, target, may_halve)
        if options.get("fast_math") and not _has_halves(core, target):
            raise ModelError(f"OpenVINO has no 16-bit kernels for this {target}.")
        if self.stateful:
            raise _refusal(model, "it does not keep a .tflite model's state")
        try:
            with model.as_files() as paths:
                graph = core.read_model(*paths)
                self.inputs = _specs(model, graph.inputs, "input", self.inputs)
                self.outputs = _specs(model, graph.outputs, "output", self.outputs)
                # Given one device's name, and not AUTO or HETERO, it never turns to another.
                compiled = core.compile_model(graph, target, _settings(target, may_halve, options))
            self._request = compiled.create_infer_request()
        except RuntimeError as error:
            raise _refusal(model, _cause(error)) from None
        self._model = model  # An IR's weights stay mapped.
        self.stateful = bool(graph.get_variables())
        self._wide_integers = [
            position
            for position, spec in enumerate(self.inputs)
            if spec.dtype.kind in "iu" and spec.dtype.itemsize > 2
        ]
        name = core.get_property(target, "FULL_DEVICE_NAME").strip()
        half = _half_precision(compiled, target) if may_halve else None
        notes = [f"OpenVINO computes on {name}, in {half or 'float32'}."]
        if options.get("fast_math") and not half:
            raise ModelError("OpenVINO would compute none of its operators in 16-bit floats.")
        if may_halve and not half:
            notes.append("16-bit floats are allowed, but OpenVINO has no use for them here.")
        version = openvino.get_version().partition("-")[0]
        self.info = {"version": f"OpenVINO {version}", "notes": notes}
        if model.format == "openvino":
            count = sum(op.get_type_name() not in _NOT_OPERATORS for op in graph.get_ops())
            self.info["shares"] = {"openvino" if device == "cpu" else f"openvino/{device}": count}

    def run(self, inputs: Sequence[Array], out: Sequence[Array] | None = None) -> list[Array]:
        for position in self._wide_integers:
            _check_integers(self.inputs[position], inputs[position])
        request = self._request
        try:
            for position, array in enumerate(inputs):
                tensor = request.get_input_tensor(position)
                if self.inputs[position].dynamic:
                    tensor.shape = array.shape
                tensor.data[...] = array
            request.infer(share_outputs=True)
        except RuntimeError as error:
            raise InferenceError(f"OpenVINO failed on {self._name}: {_cause(error)}.") from None
        results = [tensor.data for tensor in request.output_tensors]
        return [result.copy() for result in results] if out is None else deliver(results, out)

    def reset(self) -> None:
        self._request.reset_state()

    def close(self) -> None:
        self._request = None
        vars(self).pop("_model", None)


def _check_device(core: Any, target: str, may_halve: bool) -> None:
    try:
        found, why = target == "CPU" or core.get_property(target, "AVAILABLE_DEVICES"), ""
    except RuntimeError as error:
        found, why = False, f": {_cause(error)}"
    if not found:
        raise BackendUnavailableError(f"OpenVINO finds no {target}{why}.", advice=_DRIVERS[target])
    if target == "NPU" and not may_halve:
        raise BackendUnavailableError(
            "Intel's NPU computes only in half precision.",
            advice="To accept that, set `allow fp16 = yes` under [NPU backend].",
        )


def _has_halves(core: Any, target: str) -> bool:
    """Asked first, to spare a compilation."""
    return not {"BF16", "FP16"}.isdisjoint(core.get_property(target, "OPTIMIZATION_CAPABILITIES"))


def _settings(target: str, may_halve: bool, options: Mapping[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {"PERFORMANCE_HINT": options["performance_hint"].upper()}
    if not may_halve:
        # Left to itself it picks bfloat16 on a CPU, and quantises activations as it goes.
        settings |= {"EXECUTION_MODE_HINT": "ACCURACY", "INFERENCE_PRECISION_HINT": "f32"}
    if target == "CPU":
        settings["ENABLE_CPU_PINNING"] = False  # Or every app would be pinned to the same cores.
        settings["INFERENCE_NUM_THREADS"] = options["threads"] or 0
    return settings


def _half_precision(compiled: Any, target: str) -> str | None:
    """The 16-bit type that any of its kernels uses."""
    if target == "NPU":
        return "float16"
    layers = (op.get_rt_info() for op in compiled.get_runtime_model().get_ops())
    used = {
        facts["runtimePrecision"].astype(str) for facts in layers if "runtimePrecision" in facts
    }
    return next((name for code, name in _HALVES.items() if code in used), None)


def _specs(
    model: Model, ports: Sequence[Any], side: str, declared: tuple[TensorSpec, ...]
) -> tuple[TensorSpec, ...]:
    """The tensors of one side: those that the file or its descriptor declares, if they are true."""
    found = tuple(_spec(model, port, f"{side}{index}") for index, port in enumerate(ports))
    if model.signature is None:
        return found
    if len(found) != len(declared):
        raise _refusal(model, f"it finds {len(found)} {side}s, not {len(declared)}")
    for ours, theirs in zip(declared, found, strict=True):
        # Of an ONNX or .tflite file, OpenVINO may know sizes that the file leaves open.
        fits = model.format != "openvino" or theirs.accepts(ours.shape)
        if ours.dtype != theirs.dtype or not fits:
            raise _refusal(model, f'it finds the {side} "{ours.name}" to be {theirs}, not {ours}')
    return declared


def _spec(model: Model, port: Any, default_name: str) -> TensorSpec:
    name, kind = min(port.names, default=default_name), port.element_type.get_type_name()
    if kind not in _DTYPES:
        raise _refusal(model, f'"{name}" has the type {kind}, which this backend does not take')
    ranked = port.partial_shape.rank.is_static
    sizes = port.partial_shape if ranked else ()
    shape = tuple(size.get_length() if size.is_static else -1 for size in sizes)
    return TensorSpec(name, shape, np.dtype(_DTYPES[kind]), unknown_rank=not ranked)


def _check_integers(spec: TensorSpec, array: Array) -> None:
    if array.size and max(int(array.max()), -int(array.min())) > _LARGEST_INTEGER:
        raise InputError(
            f'input "{spec.name}" holds integers beyond ±{_LARGEST_INTEGER:,}, which OpenVINO '
            "would round.",
            advice="Ask for another backend.",
        )


def _refusal(model: Model, why: str) -> ModelError:
    is_ir = model.format == "openvino"
    advice = "Check both of its files, and any descriptor." if is_ir else "Ask for another backend."
    return ModelError(f"OpenVINO cannot run {model.name}: {why}.", advice=advice)


def _cause(error: RuntimeError) -> str:
    return " ".join(_SOURCE_LINES.sub("", str(error)).split()).rstrip(".")[:600]
