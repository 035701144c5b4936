"""Declares the OPENVINO backend."""

import re
from collections.abc import Mapping
from typing import Any

from inference_engine.errors import ModelError
from inference_engine.plugin import HALVES, Backend, Format, Option, hookimpl, probe_module
from inference_engine.runner import Model

_XML_NET = re.compile(rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>)?\s*<net\s")
_IR = Format(
    name="openvino", sniff=lambda data: bool(_XML_NET.match(data)), extensions=[".xml"], files=2
)
#: ONNX attributes that OpenVINO ignores, which a trial may miss, and the one safe value of each.
_IGNORED: dict[str, dict[str, object]] = {
    "Resize": {"antialias": 0, "keep_aspect_ratio_policy": "stretch"},
    "RoiAlign": {"mode": "avg"},
    "Attention": {"left_window_size": -1, "right_window_size": -1},
}


def _prepare(model: Model, device: str, options: Mapping[str, Any]) -> Model:
    from inference_engine.models.schema import mended, onnx_nodes

    if model.format == "tflite":
        return mended(model, zeroes_rows=True)[0]  # It too refuses an older converter's biases.
    for node in onnx_nodes(model.buffer) if model.format == "onnx" else ():
        kind = node.text("op_type")
        for attribute in node.each("attribute") if kind in _IGNORED else ():
            name, value = attribute.text("name"), attribute.text("s") or attribute.integer("i")
            if _IGNORED[kind].get(name, value) != value:
                raise ModelError(
                    f"OpenVINO computes the {kind} with {name} = {value} of {model.name} wrongly.",
                    advice="Ask for onnxruntime.",
                )
    return model


@hookimpl
def inference_engine_backends() -> list[Backend]:
    hints = ("latency", "throughput")
    return [
        Backend(
            name="openvino",
            runner="inference_engine_ov.runner:OpenVinoRunner",
            formats=["onnx", "tflite", _IR],
            devices={"cpu", "gpu", "npu"},
            options=[
                Option(name="allow_fp16", type=bool, default=False, help="use 16-bit floats"),
                Option(name="performance_hint", choices=hints, default="latency", help="its aim"),
            ],
            wants_worker=True,  # Some inputs, such as negative pads, make it abort.
            wants_verify=True,
            install='pip install "inference-engine[openvino]"',
            probe=lambda options: probe_module("openvino"),
            prepare=_prepare,
            # After other people's plugins too, so that installing OpenVINO changes no route.
            auto_rank=200,
            reference_for={"openvino"},
            fast_math={"cpu": HALVES, "gpu": HALVES},
        )
    ]
