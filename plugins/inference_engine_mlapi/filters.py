"""The platform's filter for each runtime, and what the ML API cannot do through it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from inference_engine.runner import Model
from inference_engine.tensors import type_name
from inference_engine_mlapi import capi
from inference_engine_mlapi.library import Library

XNNPACK = "Delegate:XNNPACK"
#: In the .tflite schema: the operator FULLY_CONNECTED, and a tensor type.
_DENSE, _INT8 = 9, 9


class Filter(NamedTuple):
    name: str
    nnfw: int
    formats: tuple[str, ...]
    #: For each device on which the filter computes or fails, the hardware to try, best first.
    hardware: Mapping[str, tuple[int, ...]]
    #: Options that change how the runtime computes, and that the filter cannot be given.
    refuses: tuple[str, ...] = ()
    resizes: bool = False


FILTERS = {
    # Nothing shows how much a delegate took here, the GPU's included. Its resize drops leading
    # ones from a shape, which moves the axes that operators refer to.
    "tflite": Filter(
        "tensorflow-lite",
        capi.NNFW_TENSORFLOW_LITE,
        ("tflite",),
        {"cpu": (capi.HW_CPU,)},
        refuses=("delegate", "delegate_options", "allow_fp16", "weight_cache"),
    ),
    # Asked for the GPU, it opens on a machine without one and uses the CPU.
    "one": Filter(
        "nnfw",
        capi.NNFW_NNFW,
        ("tflite", "circle"),
        {"cpu": (capi.HW_CPU,)},
        refuses=("threads", "library", "allow_fp16"),
        resizes=True,
    ),
    # It gives Arm NN one backend and no fallback. Plain CPU is the slow reference backend.
    "armnn": Filter(
        "armnn",
        capi.NNFW_ARMNN,
        ("tflite",),
        {"cpu": (capi.HW_CPU_NEON, capi.HW_CPU), "gpu": (capi.HW_GPU,)},
        refuses=("threads", "delegate", "allow_fp16"),
    ),
    # It lists no hardware, so it refuses even its own NPU by name.
    "vivante": Filter("vivante", capi.NNFW_VIVANTE, ("nb",), {"npu": (capi.HW_ANY,)}),
    "triv2": Filter(
        "trix-engine",
        capi.NNFW_TRIX_ENGINE,
        ("tvn",),
        {"npu": (capi.HW_NPU_SR,)},
        refuses=("priority",),
    ),
}


def resizes(filter: Filter, library: Library) -> bool:
    """The older ABI cannot say which rank a new shape has."""
    return filter.resizes and library.extended


def custom_options(filter: Filter, options: Mapping[str, Any]) -> list[str]:
    """Those to try, best first. XNNPACK is off unless asked for, and refuses some valid models."""
    if filter.nnfw != capi.NNFW_TENSORFLOW_LITE:
        return [""]
    threads = [f"NumThreads:{options['threads']}"] if options.get("threads") else []
    return [",".join([XNNPACK, *threads]), ",".join(threads)]


def request_obstacles(filter: Filter, device: str, options: Mapping[str, Any]) -> Iterator[str]:
    if device not in filter.hardware:
        yield f"its {filter.name} filter cannot prove that it computes on the {device.upper()}"
    for key in filter.refuses:
        if options.get(key) and options[key] not in ("auto", "no"):
            yield f"its {filter.name} filter cannot be given `{key.replace('_', ' ')}`"
    if options.get("timeout") and options.get("isolation") == "none":
        yield "its timeout cancels nothing, and isolation = none leaves no worker to end a run"


def model_obstacles(filter: Filter, model: Model, library: Library) -> Iterator[str]:
    if not model.paths:
        yield "it is given only whole model files, and this is a rewritten part of one"
    if model.format not in filter.formats:
        yield f"its {filter.name} filter does not read the {model.format} format"
    signature = model.signature
    if signature is None:
        if filter.nnfw == capi.NNFW_TRIX_ENGINE:
            yield "its trix-engine filter must be told the tensors, which a YAML descriptor can do"
        return
    if signature.stateful:
        yield "it cannot reset a stateful model"
    for noun, specs in (("input", signature.inputs), ("output", signature.outputs)):
        if not 1 <= len(specs) <= library.max_tensors:
            yield f"it takes 1 to {library.max_tensors} {noun}s, not {len(specs)}"
        for spec in specs:
            tensor = f'{noun} "{spec.name}" is {spec}'
            if spec.dtype.name not in capi.TENSOR_TYPES:
                yield f"it has no {type_name(spec.dtype)} tensors, and {tensor}"
            if len(spec.shape) > library.max_rank:
                yield f"it takes {library.max_rank} dimensions at most, and {tensor}"
            if 0 in spec.shape:
                yield f"it has no empty tensors, and {tensor}"
    if any(spec.unknown_rank for spec in signature.inputs):
        yield "it needs the rank of each input"
    if any(-1 in s.shape for s in signature.outputs) and not any(
        s.dynamic for s in signature.inputs
    ):
        yield "it needs the sizes of the outputs before a run, and here they depend on the data"


def unprepared(filter: Filter, model: Model) -> str:
    """Why a filter that has opened a model reports no tensors: its runtime failed a trial run."""
    if filter.nnfw == capi.NNFW_NNFW:
        from inference_engine.models.schema import read_outline

        graph = read_outline(model.buffer)[0]
        for position, operator in enumerate(graph.operators):
            if operator.code == _DENSE and graph.tensors[operator.inputs[0]].type == _INT8:
                return f"onert has no kernel for operator {position} (FULLY_CONNECTED) in int8"
    return f"the runtime under its {filter.name} filter cannot run it; the system log says why"
