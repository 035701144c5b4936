"""Declares the MLAPI framework, which serves any runtime as its tensor filter.

Beside the route's own options, the dispatcher gives `probe` and the runner these:

- `filter`: the runtime's name.
- `builtin`: the import string of that runtime's own runner.
- `builtin_unavailable`: None, or why that runner cannot work here and what to install.
- `isolation`: `process` or `none`.
"""

from collections.abc import Mapping
from typing import Any

from inference_engine.plugin import Backend, Option, Probe, hookimpl


def _probe(options: Mapping[str, Any]) -> Probe:
    return Probe(unavailable=options.get("builtin_unavailable"))


@hookimpl
def inference_engine_backends() -> list[Backend]:
    return [
        Backend(
            name="mlapi",
            runner="inference_engine_mlapi.runner:open_filter",
            formats={"tflite"},
            devices={"cpu", "gpu", "npu"},
            options=[
                Option(name="provider", choices=("auto", "platform", "builtin"), default="auto"),
                Option(name="mlapi_library", path=True, help="libcapi-ml-inference-single.so.1"),
            ],
            wants_worker=True,
            probe=_probe,
        )
    ]
