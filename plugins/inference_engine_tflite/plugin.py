"""Declares the TFLITE backend: LiteRT, or tflite_runtime where that is what a board has."""

import re
from collections.abc import Mapping
from typing import Any

from inference_engine.plugin import Backend, Option, Probe, hookimpl, probe_module


def _probe(options: Mapping[str, Any]) -> Probe:
    litert = probe_module("ai_edge_litert")
    if litert.unavailable and not (older := probe_module("tflite_runtime")).unavailable:
        return older
    return litert


def _pairs(text: str) -> dict[str, str]:
    pairs = [re.split(r"\s*[=:]\s*", item.strip(), maxsplit=1) for item in text.split(",")]
    if not all(len(pair) == 2 and pair[0] for pair in pairs):
        raise ValueError("is not a list such as key:value, key:value")
    return dict(pairs)


@hookimpl
def inference_engine_backends() -> list[Backend]:
    return [
        Backend(
            name="tflite",
            runner="inference_engine_tflite.runner:TFLiteRunner",
            formats={"tflite"},
            devices={"cpu"},
            options=[
                Option(name="delegate", path=True, help="an external delegate's library"),
                Option(name="delegate_options", type=_pairs, help="key:value, key:value"),
            ],
            takes_irregular_graphs=True,
            install="pip install ai-edge-litert",
            probe=_probe,
        )
    ]
