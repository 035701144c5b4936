"""Declares the TFLITE backend: LiteRT, or tflite_runtime where that is what a board has."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from inference_engine.plugin import HALVES, Backend, Option, Probe, hookimpl, pairs, probe_module
from inference_engine.runner import Model


def _probe(options: Mapping[str, Any]) -> Probe:
    litert = probe_module("ai_edge_litert")
    if litert.unavailable and not (older := probe_module("tflite_runtime")).unavailable:
        return older
    return litert


def _prepare(model: Model, device: str, options: Mapping[str, Any]) -> Model:
    if device == "cpu" and options.get("fast_math"):
        from inference_engine_tflite.signed import signed

        return signed(model, options)
    return _for_gpu(model) if device == "gpu" and not options.get("delegate") else model


def _for_gpu(model: Model) -> Model:
    """CompiledModel finds tensors by name, and in a SignatureDef's order where there is one."""
    from inference_engine.models.schema import pack, unpack

    tree = unpack(model.buffer, "tflite")
    tensors = tree.subgraphs[0].tensors
    distinct = len({tensor.name for tensor in tensors if tensor.name}) == len(tensors)
    if distinct and not tree.signatureDefs:
        return model
    tree.signatureDefs = None
    for index, tensor in enumerate(() if distinct else tensors):
        tensor.name = b"%d:%s" % (index, tensor.name or b"")
    return dataclasses.replace(model, data=pack(tree, "tflite"))


@hookimpl
def inference_engine_backends() -> list[Backend]:
    return [
        Backend(
            name="tflite",
            runner="inference_engine_tflite.runner:open_tflite",
            formats={"tflite"},
            devices={"cpu", "gpu"},
            options=[
                Option(
                    name="delegate",
                    path=True,
                    help="an external delegate's library",
                    replaces_kernels=True,
                ),
                Option(name="delegate_options", type=pairs, help="key:value, key:value"),
                Option(name="allow_fp16", type=bool, default=False, help="let the GPU use fp16"),
                Option(
                    name="weight_cache",
                    choices=("auto", "yes", "no"),
                    default="auto",
                    help="share packed weights between processes",
                    affects_results=False,
                ),
            ],
            wants_worker={"gpu"},
            wants_verify={"gpu"},
            takes_irregular_graphs=True,
            maps_models=True,
            uses_one_core=True,
            install="pip install ai-edge-litert",
            newest_python=(3, 14),
            probe=_probe,
            prepare=_prepare,
            auto_rank=10,
            reference_for={"tflite", "circle"},
            fast_math={"cpu": "its uint8 operators run on XNNPACK's signed kernels", "gpu": HALVES},
        )
    ]
