"""Loads ncnn's two files, with the checks that it leaves out."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

import ncnn
import numpy as np

from inference_engine.errors import ModelError
from inference_engine.runner import Model, captured_stderr
from inference_engine.tensors import TensorSpec

_address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
#: A Convolution's keys in a .param file.
_FILTERS, _KERNEL_WIDTH, _WEIGHT_COUNT, _KERNEL_HEIGHT = "0", "1", "6", "11"


class _Weights(ncnn.DataReader):  # type: ignore[misc]
    """Keeps what is `left`, since ncnn would take the start of a larger model's weights."""

    def __init__(self, data: Any) -> None:
        super().__init__()
        self.left = np.frombuffer(data, np.uint8)

    def read(self, target: Any, size: int) -> int:
        part, self.left = self.left[:size], self.left[size:]
        ctypes.memmove(_address_in(target, None), part.ctypes.data, len(part))
        return len(part)


def load(net: Any, model: Model) -> None:
    if model.signature is None:
        raise ModelError(
            f"ncnn's files state no shapes, and {model.name} has no metadata.yaml from Ultralytics "
            "beside it that gives `imgsz: [HEIGHT, WIDTH]`.",
            advice="Name the model in a descriptor that has `inputs` and `outputs`, or load the "
            "model that it was converted from, with this one as `compiled` in the INI.",
        )
    if any(spec.dtype != np.float32 for spec in model.signature.inputs + model.signature.outputs):
        raise ModelError(f"ncnn takes and gives only float32, unlike {model.name}'s signature.")
    weights = _Weights(model.contents[1])
    with captured_stderr() as printed:
        failed = net.load_param_mem(_text(model)) or net.load_model(weights)
    if failed or len(weights.left):
        why = printed.text.strip().partition("\n")[0] if failed else "its .bin has weights to spare"
        raise ModelError(
            f"ncnn cannot load {model.name}: {why}.",
            advice="Copy both files again, from one conversion that used only ncnn's own layers.",
        )


def blob_names(
    model: Model, blobs: list[str], prefix: str, specs: Sequence[TensorSpec]
) -> list[str]:
    """The blob for each tensor. pnnx numbers them, as in0 and out0, and older tools keep names."""
    names, numbered = [spec.name for spec in specs], [f"{prefix}{n}" for n in range(len(blobs))]
    if names and set(names) <= set(blobs) and (prefix == "out" or len(names) == len(blobs)):
        return names
    if len(names) in (0, len(blobs)) and (len(blobs) == 1 or set(blobs) == set(numbered)):
        return blobs if len(blobs) == 1 else numbered
    raise ModelError(
        f"{model.name} has the {prefix}puts {', '.join(blobs)}, but its signature has "
        f"{', '.join(names) or 'none'}.",
        advice="Give those names in a descriptor.",
    )


def check_channels(model: Model, inputs: Mapping[str, TensorSpec]) -> None:
    """A convolution reads past its weights if it is given other channels than it was made for."""
    for words in map(str.split, _text(model).splitlines()):
        if words[:1] != ["Convolution"] or (spec := inputs.get(words[4])) is None:
            continue
        keys = dict(word.split("=", 1) for word in words if "=" in word)
        kernel = int(keys[_KERNEL_WIDTH]) * int(keys.get(_KERNEL_HEIGHT, keys[_KERNEL_WIDTH]))
        channels = int(keys.get(_WEIGHT_COUNT, 0)) // (kernel * int(keys[_FILTERS]))
        if channels and (len(spec.shape), spec.shape[1:2]) != (4, (channels,)):
            raise ModelError(
                f'{model.name} takes "{spec.name}" as [batch, {channels}, height, width], but its '
                f"signature has {spec}.",
                advice="Give the shapes that it was converted with.",
            )


def _text(model: Model) -> str:
    return model.data.decode("utf-8-sig", "replace")
