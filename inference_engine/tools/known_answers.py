"""Tiny models whose right answers are known without any runtime."""

from __future__ import annotations

import importlib.util
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from inference_engine.models.formats import make_model
from inference_engine.runner import Model
from inference_engine.tensors import Array, Quantization
from inference_engine.testing.builder import GraphBuilder
from inference_engine.verification.trials import Trial

_SHAPE, _CHANNELS = (1, 8, 8, 8), 8
# Small whole numbers, so that the float answer is exact even in half precision.
_PIXELS = np.arange(np.prod(_SHAPE)).reshape(_SHAPE) * 7 % 23 - 11
_WEIGHTS = np.arange(_CHANNELS * _CHANNELS).reshape(_CHANNELS, _CHANNELS) * 3 % 7 - 3
_BIAS = np.arange(_CHANNELS) - 4
_CONVOLVED = _PIXELS @ _WEIGHTS.T + _BIAS
_ONE_BY_ONE = {"strideW": 1, "strideH": 1, "dilationWFactor": 1, "dilationHFactor": 1}


class Tiny(NamedTuple):
    model: Model
    trial: Trial


def tiny_models(formats: Collection[str], device: str) -> Iterator[Tiny]:
    """Those that can be built in one of these formats, the likeliest to suit the device first."""
    if format := next((name for name in ("tflite", "circle") if name in formats), None):
        builders = (_uint8, _float) if device == "npu" else (_float, _uint8)
        yield from (build(format) for build in builders)
    if "onnx" in formats and importlib.util.find_spec("onnx"):
        yield _onnx()


def _float(format: str) -> Tiny:
    graph = GraphBuilder(format)
    x = graph.input("x", _SHAPE)
    weights = graph.constant(_WEIGHTS[:, None, None].astype(np.float32))
    bias = graph.constant(_BIAS.astype(np.float32))
    convolved = graph.tensor("convolved", _SHAPE)
    graph.operator("CONV_2D", [x, weights, bias], [convolved], **_ONE_BY_ONE)
    data = graph.build([graph.op("ADD", [convolved, x], name="y")])
    return _tiny("a float convolution", format, data, "float32", _PIXELS, _CONVOLVED + _PIXELS)


def _uint8(format: str) -> Tiny:
    """Per-tensor uint8 is the one form that every NPU delegate takes."""
    graph, unit = GraphBuilder(format), Quantization(1.0, 128)
    x = graph.input("x", _SHAPE, "uint8", unit)
    weights = graph.constant((_WEIGHTS[:, None, None] + 128).astype(np.uint8), quantization=unit)
    bias = graph.constant(_BIAS.astype(np.int32), quantization=Quantization(1.0))
    y = graph.tensor("y", _SHAPE, "uint8", Quantization(2.0, 128))
    graph.operator("CONV_2D", [x, weights, bias], [y], **_ONE_BY_ONE)
    expected = np.rint(_CONVOLVED / 2) + 128
    return _tiny("a uint8 convolution", format, graph.build([y]), "uint8", _PIXELS + 128, expected)


def _onnx() -> Tiny:
    import onnx.parser

    model = onnx.parser.parse_model(
        '<ir_version: 7, opset_import: ["" : 13]> main (float[1,8,8,8] x) => (float[1,8,8,8] y) '
        "{ y = Conv <kernel_shape = [1, 1]> (x, weights, bias) }"
    )
    for name, value in ("weights", _WEIGHTS[:, :, None, None]), ("bias", _BIAS):
        model.graph.initializer.append(onnx.numpy_helper.from_array(value.astype("f"), name))
    nchw = (array.transpose(0, 3, 1, 2) for array in (_PIXELS, _CONVOLVED))
    return _tiny("a float convolution", "onnx", model.SerializeToString(), "float32", *nchw)


def _tiny(title: str, format: str, data: bytes, dtype: str, x: Array, y: Array) -> Tiny:
    trial = Trial(title, [np.ascontiguousarray(x, dtype)], [np.ascontiguousarray(y, dtype)])
    return Tiny(make_model([f"tiny.{format}"], [data], ()), trial)
