"""Opens a .tflite model on the NPU's delegate, and has its graph compiled before the first run."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from inference_engine.errors import BackendUnavailableError, InferenceEngineError, ModelError
from inference_engine.runner import Model, Runner, RunnerSpec, open_runner
from inference_engine_vivante import stack


def open_vivante(model: Model, device: str, options: Mapping[str, Any]) -> Runner:
    if model.format == "nb":
        raise BackendUnavailableError(
            f"{model.name} is a compiled network, which needs the platform ML API with its vivante "
            "filter. Install those and leave [NPU backend] provider as auto, or use the .tflite "
            "model that it was compiled from."
        )
    library = stack.find_delegate(options)
    if library is None:
        raise BackendUnavailableError(f"vivante is unavailable: {stack.NOT_FOUND}.")
    return open_runner(
        RunnerSpec(
            runner="inference_engine_tflite.runner:TFLiteRunner",
            model=model,
            options={"delegate": library, "threads": options.get("threads")},
        )
    )
