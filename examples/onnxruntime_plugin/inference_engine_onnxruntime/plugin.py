"""Declares the ONNXRUNTIME backend. Every start-up imports this, so it imports no runtime."""

from inference_engine.plugin import Backend, Option, hookimpl, probe_module

_LEVELS = ("none", "basic", "extended", "all")


@hookimpl
def inference_engine_backends() -> list[Backend]:
    return [
        Backend(
            name="onnxruntime",
            runner="inference_engine_onnxruntime.runner:OnnxRuntimeRunner",
            formats={"onnx"},
            options=[Option(name="optimization", choices=_LEVELS, default="all")],
            install="pip install onnxruntime",
            probe=lambda options: probe_module("onnxruntime"),
        )
    ]
