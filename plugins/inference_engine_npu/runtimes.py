"""Opens a model on a delegate or on a provider, through the runtime's own plugin."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from inference_engine.errors import ModelError
from inference_engine.runner import Model, Runner, RunnerSpec, open_runner
from inference_engine_npu.stack import Driver


def open_delegate(model: Model, driver: Driver, options: Mapping[str, Any]) -> Runner:
    """On the board's own tflite_runtime where that works, since the delegate was built for it.

    A newer runtime reads fields that the delegate never sets, and may then overwrite a tensor.
    """
    settings = {
        "delegate": driver.name,
        "delegate_options": driver.options,
        "threads": options.get("threads"),
    }
    spec = RunnerSpec(runner="inference_engine_tflite.runner:TFLiteRunner", model=model)
    notes = []
    try:
        runner = open_runner(replace(spec, options=settings | {"prefer_runtime": "tflite_runtime"}))
    except ModelError as error:
        # One that was built for NumPy 1 imports under NumPy 2, and fails only here.
        if not isinstance(error.__cause__, SystemError):
            raise
        runner = open_runner(replace(spec, options=settings))
        notes.append(
            f"The board's tflite_runtime does not work with NumPy {np.__version__}. To use it, "
            "name the board's own interpreter with [NPU backend] python."
        )
    if left := runner.info["shares"].get("tflite"):
        notes.append(f"LiteRT runs the other {left} on the CPU.")
    runner.info = {
        **runner.info,
        "version": f"{driver.title} on {runner.info['version']}",
        "notes": [*runner.info["notes"], *notes],
    }
    return runner


def open_provider(model: Model, driver: Driver, options: Mapping[str, Any]) -> Runner:
    settings = {
        "execution_provider": driver.name,
        "provider_options": driver.options,
        "provider_library": options.get("provider_library"),
        "provider_module": driver.row.provider_module,
        "threads": options.get("threads"),
    }
    runner = "inference_engine_ort.runner:open_onnxruntime"
    return open_runner(RunnerSpec(runner=runner, model=model, device="npu", options=settings))
