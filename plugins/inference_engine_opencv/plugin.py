"""Declares the OPENCV backend: OpenCV's DNN module."""

from collections.abc import Mapping
from typing import Any

from inference_engine.errors import BackendUnavailableError, ModelError
from inference_engine.plugin import Backend, Option, Probe, hookimpl, probe_module
from inference_engine.runner import Model
from inference_engine_opencv.versions import INSTALL, too_old

_DISTRIBUTIONS = [f"opencv{a}-python{b}" for a in ("", "-contrib") for b in ("-headless", "")]


def _probe(options: Mapping[str, Any]) -> Probe:
    found = probe_module("cv2", *_DISTRIBUTIONS)
    # Without a wheel's record there is no version here, and the runner makes the same check.
    reason = found.version and too_old(found.version)
    return Probe(unavailable=reason) if reason else found


def _prepare(model: Model, device: str, options: Mapping[str, Any]) -> Model:
    specs = model.signature.inputs + model.signature.outputs if model.signature else ()
    if strings := [spec.name for spec in specs if spec.is_string]:
        raise ModelError(
            f'OpenCV has no string tensors, and "{strings[0]}" of {model.name} is one.',
            advice="Use another backend.",
        )
    if model.format == "tflite":
        from inference_engine_opencv.tflite import rewrite
    elif probe_module("onnx").unavailable:
        raise BackendUnavailableError(
            f"Mending {model.name} for OpenCV takes the onnx package.", advice=f"Run: {INSTALL}"
        )
    else:
        from inference_engine_opencv.onnx_rewrite import rewrite

    return rewrite(model)


@hookimpl
def inference_engine_backends() -> list[Backend]:
    return [
        Backend(
            name="opencv",
            runner="inference_engine_opencv.runner:open_opencv",
            formats={"onnx", "tflite"},
            devices={"cpu", "gpu"},
            options=[
                Option(name="allow_fp16", type=bool, default=False, help="half precision on a GPU")
            ],
            wants_worker=True,
            wants_verify=True,
            takes_external_data=True,
            install=INSTALL,
            probe=_probe,
            prepare=_prepare,
            auto_rank=30,
        )
    ]
