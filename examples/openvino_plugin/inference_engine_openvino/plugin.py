"""Declares the OPENVINO backend. Every start-up imports this, so it imports no runtime."""

from inference_engine.plugin import Backend, Option, hookimpl, probe_module


@hookimpl
def inference_engine_backends() -> list[Backend]:
    return [
        Backend(
            name="openvino",
            runner="inference_engine_openvino.runner:OpenVINORunner",
            formats={"onnx", "tflite"},
            # With an npu device, `[NPU backend] type = OPENVINO` is valid.
            devices={"cpu", "gpu", "npu"},
            options=[
                Option(
                    name="performance_hint", choices=("latency", "throughput"), default="latency"
                ),
                Option(name="allow_fp16", type=bool, default=False, help="off the CPU"),
            ],
            wants_worker={"gpu", "npu"},
            wants_verify=True,
            install="pip install openvino",
            probe=lambda options: probe_module("openvino"),
        )
    ]
