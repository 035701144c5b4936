"""Declares the VIVANTE backend: VeriSilicon's NPU, through a TFLite delegate."""

from collections.abc import Mapping
from typing import Any

from inference_engine.plugin import Backend, Format, Option, Probe, hookimpl


def _probe(options: Mapping[str, Any]) -> Probe:
    from inference_engine_vivante.stack import find_delegate, library_fault

    return Probe(unavailable=library_fault(find_delegate(options)))


@hookimpl
def inference_engine_backends() -> list[Backend]:
    return [
        Backend(
            name="vivante",
            runner="inference_engine_vivante.runner:open_vivante",
            formats=["tflite", Format(name="nb", extensions=[".nb"], files=2)],
            devices={"npu"},
            options=[
                Option(name="delegate", path=True, help="libvx_delegate.so or libteflon.so"),
                Option(name="device_node", path=True, help="the NPU's node, to explain a failure"),
            ],
            wants_verify=True,
            takes_irregular_graphs=True,
            install="sudo apt install mesa-teflon-delegate (for .tflite, on Debian 13 for arm64; "
            "the board vendor's image has libvx_delegate.so instead)",
            probe=_probe,
            auto_rank=50,
        )
    ]
