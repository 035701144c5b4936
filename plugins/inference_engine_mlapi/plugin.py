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
from inference_engine.runner import find_library


def _probe(options: Mapping[str, Any]) -> Probe:
    provider, named = options.get("provider"), options.get("mlapi_library")
    missing = options.get("builtin_unavailable")
    if provider == "builtin" or not (missing or named or provider == "platform"):
        return Probe(unavailable=missing)

    from inference_engine_mlapi.locate import LIBRARIES, NOT_INSTALLED

    if any(map(find_library, [named] if named else LIBRARIES)):
        return Probe()
    if named:
        reason = f"The ML API library {named} is missing. Correct the `mlapi library` option."
    elif provider == "platform":
        reason = f"{NOT_INSTALLED} Install it, or set provider = auto."
    elif options.get("filter") == "vivante":
        reason = f"{missing} A .nb model needs the ML API instead. {NOT_INSTALLED}"
    else:
        return Probe(unavailable=missing)
    return Probe(unavailable=reason)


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
            auto_rank=None,
            framework="mlapi",
        )
    ]
