"""Declares the ARMNN backend: Arm NN's TFLite delegate where that is found, else PyArmNN."""

import os
from collections.abc import Mapping
from typing import Any

from inference_engine.plugin import HALVES, Backend, Option, Probe, hookimpl, probe_module
from inference_engine.runner import Model


def _probe(options: Mapping[str, Any]) -> Probe:
    from inference_engine_armnn import locate

    if library := locate.delegate(options):
        if os.sep in library and not os.path.exists(library):
            return Probe(unavailable=f"[ARMNN] delegate names {library}, which is missing")
        return Probe()
    if not (own := probe_module("pyarmnn")).unavailable:
        return Probe(version=own.version and locate.release(own.version))
    if found := locate.system_pyarmnn():
        return Probe(python=found.python, version=found.version and locate.release(found.version))
    return Probe(
        unavailable=f"neither this Python nor the system's has pyarmnn, and no {locate.DELEGATE} "
        "is in use (name one with [ARMNN] delegate)"
    )


def _prepare(model: Model, device: str, options: Mapping[str, Any]) -> Model:
    from inference_engine_armnn import locate

    if locate.delegate(options):
        return model
    from inference_engine_armnn.rewrite import for_parser

    return for_parser(model)


@hookimpl
def inference_engine_backends() -> list[Backend]:
    return [
        Backend(
            name="armnn",
            runner="inference_engine_armnn.runner:open_armnn",
            formats={"tflite"},
            devices={"cpu", "gpu"},
            options=[
                Option(name="delegate", path=True, help="Arm NN's delegate library, or none"),
                Option(name="allow_fp16", type=bool, default=False, help="let the GPU use fp16"),
            ],
            wants_worker=True,
            # Its parser passes over the options of an operator that are newer than itself.
            wants_verify=True,
            install="sudo apt install python3-pyarmnn 'libarmnn-cpu*-backend*' "
            "'libarmnntfliteparser2*'",
            probe=_probe,
            prepare=_prepare,
            auto_rank=40,
            fast_math={"gpu": HALVES},
        )
    ]
