"""Opens a model on Arm NN: through its TFLite delegate where there is one, else PyArmNN."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from inference_engine.errors import BackendUnavailableError, ModelError
from inference_engine.runner import Model, Runner, RunnerSpec, open_runner
from inference_engine_armnn import locate

#: Arm NN's own backends for each device, best first. One alone serves a model.
_BACKENDS = {"cpu": ("CpuAcc", "CpuRef"), "gpu": ("GpuAcc",)}


def open_armnn(model: Model, device: str, options: Mapping[str, Any]) -> Runner:
    fp16 = device == "gpu" and bool(options.get("allow_fp16"))
    if library := locate.delegate(options):
        runner, backend = _open_delegate(library, model, device, fp16, options.get("threads"))
    else:
        from inference_engine_armnn.network import NetworkRunner

        runner = NetworkRunner(model, _BACKENDS[device], fp16)
        backend = runner.backend
    notes = [_computes_on(backend, fp16), *runner.info.get("notes", ())]
    if options.get("threads") and not (library and backend == "CpuAcc"):
        notes.append("Only CpuAcc through Arm NN's delegate takes a number of threads.")
    if model.signature and any(spec.dynamic for spec in model.signature.inputs):
        notes.append("Arm NN cannot resize, so each dynamic dimension is loaded as 1.")
    runner.info = {**runner.info, "notes": notes}
    return runner


def _computes_on(backend: str, fp16: bool) -> str:
    detail = {
        "CpuRef": ", its slow reference backend, because it has no CpuAcc here",
        "GpuAcc": ", in fp16" if fp16 else ", in fp32",
    }
    return f"Arm NN computes on {backend}{detail.get(backend, '')}."


def _open_delegate(
    library: str, model: Model, device: str, fp16: bool, threads: int | None
) -> tuple[Runner, str]:
    if model.signature is not None:
        fixed = tuple(replace(spec, shape=spec.smallest_shape) for spec in model.signature.inputs)
        model = replace(model, signature=replace(model.signature, inputs=fixed))
    failures = []
    # One at a time: given a list, the delegate drops those it lacks and does not say which.
    for backend in _BACKENDS[device]:
        settings: dict[str, Any] = {"backends": backend}
        if fp16:
            settings["reduce-fp32-to-fp16"] = True
        if threads and backend == "CpuAcc":
            settings["number-of-threads"] = threads
        spec = RunnerSpec(
            runner="inference_engine_tflite.runner:TFLiteRunner",
            model=model,
            options={"delegate": library, "delegate_options": settings, "threads": threads},
        )
        try:
            runner = open_runner(spec)
        except BackendUnavailableError as error:
            failures.append(str(error))
            continue
        if device == "gpu" and (left := runner.info["shares"].get("tflite")):
            runner.close()
            raise ModelError(
                f"GpuAcc leaves {left} of the operators of {model.name} to the CPU.",
                advice="Allow that with [ARMNN] op fallback = TFLITE, or ask for the CPU.",
            )
        name = os.path.basename(os.path.realpath(library))
        runner.info = {**runner.info, "version": f"Arm NN {name} on {runner.info['version']}"}
        return runner, backend
    raise BackendUnavailableError(
        f"Arm NN cannot start {' or '.join(_BACKENDS[device])}. {' '.join(dict.fromkeys(failures))}"
    )
