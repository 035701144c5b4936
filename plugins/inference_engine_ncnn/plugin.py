"""Declares the NCNN backend, and finds the tensors that ncnn's files do not describe."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from inference_engine.plugin import (
    HALVES,
    Backend,
    Format,
    Option,
    hookimpl,
    needed_for,
    probe_module,
)
from inference_engine.runner import Model
from inference_engine.tensors import Signature, TensorSpec

_MAGIC = (b"7767517", b"\xef\xbb\xbf7767517")
_NCNN = Format(
    name="ncnn", sniff=lambda data: data.startswith(_MAGIC), extensions=[".param"], files=2
)


def _prepare(model: Model, device: str, options: Mapping[str, Any]) -> Model:
    """Ultralytics' metadata gives the input. The runner then finds the outputs by a run."""
    if model.signature is not None:
        return model
    with needed_for("Ultralytics' metadata"):
        import yaml

    try:
        stated = yaml.safe_load(model.external["metadata.yaml"][:])
        height, width = stated["imgsz"]
        shape = stated.get("batch", 1), stated.get("channels", 3), height, width
    except (yaml.YAMLError, LookupError, RecursionError, TypeError, ValueError):
        return model  # The runner asks for a descriptor.
    if not all(isinstance(size, int) and 0 < size <= 16384 for size in shape):
        return model
    images = TensorSpec("images", shape, np.dtype(np.float32))
    return replace(model, signature=Signature(inputs=(images,)))


@hookimpl
def inference_engine_backends() -> list[Backend]:
    axes = ("auto", "dropped", "kept")
    return [
        Backend(
            name="ncnn",
            runner="inference_engine_ncnn.runner:NcnnRunner",
            formats=[_NCNN],
            devices={"cpu", "gpu"},
            options=[
                Option(name="allow_fp16", type=bool, default=False, help="use 16-bit floats"),
                Option(name="batch_axis", choices=axes, default="auto", help="by the converter"),
            ],
            wants_worker=True,  # It checks neither its files nor a tensor's shape.
            wants_verify={"gpu"},
            install='pip install "inference-engine[ncnn]"',
            probe=lambda options: probe_module("ncnn"),
            prepare=_prepare,
            reference_for={"ncnn"},
            needs_signature=True,
            fast_math={"cpu": HALVES, "gpu": HALVES},
        )
    ]
