"""Real output of ncnn's converter, and descriptors for it."""

import importlib.util
import subprocess
from pathlib import Path

import onnx
import onnx.parser
import yaml

from inference_engine.tensors import Signature
from tests.support import missing


def onnx_file(path, text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 7, opset_import: ["" : 13]> main {text}')
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, weights.values(), weights))
    onnx.save(model, path)
    return path


def convert(path, *arguments):
    """The .param that pnnx makes of an ONNX file. Its program needs no torch."""
    if (package := importlib.util.find_spec("pnnx")) is None:
        missing("pnnx is not installed")
    path = Path(path)
    command = [Path(package.origin).with_name("pnnx"), path.name, "fp16=0", *arguments]
    subprocess.run(command, cwd=path.parent, check=True, capture_output=True)
    return path.with_suffix(".ncnn.param")


def describe(param, inputs, outputs, name="described.yaml"):
    stated = Signature(inputs=tuple(inputs), outputs=tuple(outputs)).to_dict()
    fields = {
        side: [{key: spec[key] for key in ("name", "shape", "dtype")} for spec in stated[side]]
        for side in ("inputs", "outputs")
    }
    param.with_name(name).write_text(yaml.safe_dump({"model": param.name, **fields}))
    return param.with_name(name)
