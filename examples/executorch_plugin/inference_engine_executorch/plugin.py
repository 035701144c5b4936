"""Declares the EXECUTORCH backend. Every start-up imports this, so it imports no runtime."""

import importlib.metadata
from collections.abc import Mapping
from typing import Any

from inference_engine.plugin import Backend, Format, Option, Probe, hookimpl

PTE = Format(name="pte", sniff=lambda data: data[4:8] == b"ET12", extensions=[".pte"])


@hookimpl
def inference_engine_backends() -> list[Backend]:
    return [
        Backend(
            name="executorch",
            runner="inference_engine_executorch.runner:ExecuTorchRunner",
            formats=[PTE],
            options=[Option(name="method", default="forward", help="the method to run")],
            wants_worker=True,  # It prints its errors.
            install='pip install --no-deps "executorch>=1.6" "nvidia-cuda-runtime>=13"',
            probe=_probe,
        )
    ]


def _probe(options: Mapping[str, Any]) -> Probe:
    """`probe_module` would do for most runtimes, but this one is a namespace package."""
    try:
        return Probe(version=importlib.metadata.version("executorch"))
    except importlib.metadata.PackageNotFoundError:
        return Probe(unavailable="the package executorch is not installed")
