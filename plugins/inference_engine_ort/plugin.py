"""Declares the ONNXRUNTIME backend."""

from collections.abc import Mapping
from typing import Any

from inference_engine.plugin import Backend, Format, Option, Probe, hookimpl, pairs, probe_module

_DISTRIBUTIONS = [f"onnxruntime{build}" for build in ("", "-gpu", "-migraphx", "-rocm", "-webgpu")]
_ORT = Format(name="ort", sniff=lambda data: data[4:8] == b"ORTM", extensions=[".ort"])


def _gpu_provider(text: str) -> str:
    name = text.lower().removesuffix("executionprovider")
    if name not in ("tensorrt", "cuda", "migraphx", "rocm", "webgpu"):
        raise ValueError(
            "is not a GPU's provider. Use TensorRT, CUDA, MIGraphX, ROCm or WebGPU, or name an "
            "NPU's under [NPU backend]."
        )
    return name


def _probe(options: Mapping[str, Any]) -> Probe:
    return probe_module("onnxruntime", *_DISTRIBUTIONS)


@hookimpl
def inference_engine_backends() -> list[Backend]:
    levels = ("none", "basic", "extended", "all")
    return [
        Backend(
            name="onnxruntime",
            runner="inference_engine_ort.runner:open_onnxruntime",
            formats=["onnx", _ORT],
            devices={"cpu", "gpu"},
            options=[
                Option(name="optimization", choices=levels, default="all", help="of the graph"),
                Option(name="execution_provider", type=_gpu_provider, help="for the GPU"),
                Option(name="provider_options", type=pairs, help="key:value, for the GPU"),
                Option(name="allow_fp16", type=bool, default=False, help="let TensorRT use fp16"),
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
            install='pip install "inference-engine[onnx]"',
            newest_python=(3, 14),
            probe=_probe,
            takes_external_data=True,
            maps_models=True,  # Or each app would keep its own copy of the file in memory.
            auto_rank=25,
            reference_for={"onnx", "ort"},
        )
    ]
