"""Declares nothing yet."""

from typing import Any

from inference_engine.plugin import hookimpl


@hookimpl
def inference_engine_backends() -> list[Any]:
    return []
