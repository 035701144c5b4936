"""Chooses the runner for a device."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from inference_engine.runner import Model, Runner
from inference_engine_tflite.interpreter import TFLiteRunner

__all__ = ["TFLiteRunner", "open_tflite"]


def open_tflite(model: Model, device: str, options: Mapping[str, Any]) -> Runner:
    if device != "gpu":
        return TFLiteRunner(model, device, options)
    from inference_engine_tflite.gpu import CompiledRunner, GpuDelegateRunner

    kind = GpuDelegateRunner if options.get("delegate") else CompiledRunner
    return kind(model, device, options)
