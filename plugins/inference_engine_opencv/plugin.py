"""Declares the OPENCV backend: OpenCV's DNN module."""

from collections.abc import Mapping
from typing import Any

from inference_engine.plugin import Backend, Option, Probe, hookimpl, probe_module
from inference_engine.runner import Model


def _probe(options: Mapping[str, Any]) -> Probe:
    return probe_module("cv2", "opencv-python-headless", "opencv-python")


def _prepare(model: Model, device: str, options: Mapping[str, Any]) -> Model:
    if model.format != "tflite":
        return model
    from inference_engine_opencv.tflite import rewrite

    return rewrite(model)


@hookimpl
def inference_engine_backends() -> list[Backend]:
    return [
        Backend(
            name="opencv",
            runner="inference_engine_opencv.runner:OpenCVRunner",
            formats={"onnx", "tflite"},
            devices={"cpu", "gpu"},
            options=[
                Option(name="allow_fp16", type=bool, default=False, help="half precision on a GPU")
            ],
            wants_worker=True,
            wants_verify=True,
            install='pip install "opencv-python-headless>=5.1" onnx',
            probe=_probe,
            prepare=_prepare,
        )
    ]
