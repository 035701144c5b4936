"""Opens a model on the tensor filter that the route names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from inference_engine.runner import Model, Runner, RunnerSpec, open_runner


def open_filter(model: Model, device: str, options: Mapping[str, Any]) -> Runner:
    spec = RunnerSpec(runner=options["builtin"], model=model, device=device, options=options)
    runner = open_runner(spec)
    runner.info = {**runner.info, "provider": "builtin"}
    return runner
