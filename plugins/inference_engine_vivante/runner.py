"""Opens a .tflite model on the NPU's delegate, and has its graph compiled before the first run."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from inference_engine.errors import BackendUnavailableError, ModelError
from inference_engine.runner import Model, Runner, RunnerSpec, open_runner
from inference_engine_vivante import cache, stack

_log = logging.getLogger("inference_engine.vivante")


class _WarmUpError(Exception):
    """The delegate took the model, and then could not run it."""


def open_vivante(model: Model, device: str, options: Mapping[str, Any]) -> Runner:
    if model.format == "nb":
        raise BackendUnavailableError(
            f"{model.name} is a compiled network, which needs the platform ML API with its vivante "
            "filter. Install those and leave [NPU backend] provider as auto, or use the .tflite "
            "model that it was compiled from."
        )
    library = stack.find_delegate(options)
    if (missing := stack.library_fault(library)) or library is None:
        raise BackendUnavailableError(f"vivante is unavailable: {missing}.")
    fault = stack.device_fault(library, options.get("device_node"))
    if fault and options.get("device_node"):  # The usual node, unlike a named one, is only a hint.
        raise BackendUnavailableError(fault)
    # On i.MX, 1 sends the graph to the GPU. It stays set, for a graph that `reset` builds anew.
    os.environ["USE_GPU_INFERENCE"] = "0"
    try:
        try:
            return _open(model, library, options, fill=0, warning=fault)
        except _WarmUpError:
            # A cached graph that failed is gone by now, and ones suit a model that divides.
            return _open(model, library, options, fill=1)
    except _WarmUpError as error:
        cause = f"{os.path.basename(library)} failed at the first run of {model.name}: {error}"
        if fault:
            raise BackendUnavailableError(f"{fault} {cause}") from None
        raise ModelError(f"{cause} Use a model that this NPU's driver can compile.") from None
    except BackendUnavailableError as error:
        if fault and error.code == "delegate-did-not-start":
            raise error.reworded(f"{fault} {error.reason}") from None
        raise


def _open(
    model: Model, library: str, options: Mapping[str, Any], fill: int, warning: str | None = None
) -> Runner:
    notes = []
    if model.signature and any(spec.dynamic for spec in model.signature.inputs):
        inputs = tuple(replace(spec, shape=spec.smallest_shape) for spec in model.signature.inputs)
        model = replace(model, signature=replace(model.signature, inputs=inputs))
        notes.append("The NPU's graph cannot be resized, so each dynamic dimension is loaded as 1.")
    with contextlib.ExitStack() as held:
        if not stack.is_mesa(library):
            directory = cache.directory_for(model, library, options.get("cache"))
            notes.append(held.enter_context(cache.graph_cache(directory)))
        runner = _open_interpreter(model, {"delegate": library, "threads": options.get("threads")})
        if warning:
            # A driver that cannot open its device may now end the process, and then what was
            # printed is all that reaches the app.
            _log.warning("%s", warning)
        try:
            runner.run(
                [np.full(s.shape, b"" if s.is_string else fill, s.dtype) for s in runner.inputs]
            )
            runner.reset()
        except (RuntimeError, ValueError) as error:
            runner.close()
            raise _WarmUpError(" ".join(str(error).split())) from None
    if left := runner.info["shares"].get("tflite"):
        notes.insert(0, f"LiteRT runs the other {left} on the CPU.")
    runner.info = {
        **runner.info,
        "version": f"{os.path.basename(library)} on {runner.info['version']}",
        "notes": [*runner.info["notes"], *notes],
    }
    return runner


def _open_interpreter(model: Model, options: Mapping[str, Any]) -> Runner:
    """On the board's own tflite_runtime where that works, since the delegate was built for it.

    A newer runtime reads fields that the delegate never sets, and may then overwrite a tensor.
    """
    spec = RunnerSpec(runner="inference_engine_tflite.runner:TFLiteRunner", model=model)
    try:
        return open_runner(replace(spec, options={**options, "prefer_runtime": "tflite_runtime"}))
    except ModelError as error:
        # One that was built for NumPy 1 imports under NumPy 2, and fails only here.
        if not isinstance(error.__cause__, SystemError):
            raise
    runner = open_runner(replace(spec, options=options))
    note = (
        f"The board's tflite_runtime does not work with NumPy {np.__version__}. To use it, name "
        "the board's own interpreter with [NPU backend] python."
    )
    runner.info = {**runner.info, "notes": [*runner.info["notes"], note]}
    return runner
