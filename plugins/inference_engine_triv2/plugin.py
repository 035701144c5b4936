"""Declares the TRIV2 backend: .tvn models on a TRIx NPU, through libnpu-engine."""

from collections.abc import Mapping
from typing import Any

from inference_engine.errors import BackendUnavailableError
from inference_engine.plugin import Backend, Format, Option, Probe, hookimpl, probe_module


def _probe(options: Mapping[str, Any]) -> Probe:
    from inference_engine_triv2 import locate

    try:
        locate.library(options.get("library"))
        if not options.get("binding"):
            locate.headers(options.get("headers"))
    except BackendUnavailableError as error:
        return Probe(unavailable=str(error))
    return Probe(unavailable=probe_module("_cffi_backend").unavailable)


@hookimpl
def inference_engine_backends() -> list[Backend]:
    return [
        Backend(
            name="triv2",
            runner="inference_engine_triv2.runner:Triv2Runner",
            formats=[Format(name="tvn", extensions=[".tvn"])],
            devices={"npu"},
            options=[
                Option(name="priority", choices=("low", "mid", "high"), help="by default mid"),
                Option(name="library", path=True, help="libnpu-engine.so"),
                Option(name="headers", path=True, help="the directory of libnpuhost.h"),
                Option(name="binding", path=True, help="a binding built ahead of time"),
                Option(name="device_node", path=True, help="by default /dev/triv2-*"),
            ],
            enforces_timeout=True,
            install="the board's trix-engine and npu-engine-devel packages, and pip install cffi",
            probe=_probe,
            auto_rank=50,
        )
    ]
