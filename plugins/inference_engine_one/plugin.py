"""Declares the ONE backend: Samsung's onert, through its C API."""

from collections.abc import Mapping
from typing import Any

from inference_engine.plugin import Backend, Option, Probe, hookimpl


def _probe(options: Mapping[str, Any]) -> Probe:
    from inference_engine_one.locate import find_library

    return find_library(options.get("library"))[1]


@hookimpl
def inference_engine_backends() -> list[Backend]:
    return [
        Backend(
            name="one",
            runner="inference_engine_one.runner:OneRunner",
            formats={"tflite", "circle"},
            devices={"cpu", "gpu"},
            options=[
                Option(name="library", path=True, help="libonert.so, if it is not found"),
                Option(name="allow_fp16", type=bool, default=False, help="half precision on a GPU"),
            ],
            wants_worker=True,
            wants_verify=True,
            install="pip install onert",
            probe=_probe,
        )
    ]
