"""Small ONNX models, written in ONNX's text syntax, and bare ONNX Runtime to judge them by."""

import os

import numpy as np
import onnx.parser

_TYPE_NAMES = {"float32": "float", "float64": "double", "object": "string"}


def parse(text, opset=17):
    """A semicolon ends a line."""
    header = f'<ir_version: 9, opset_import: ["" : {opset}, "local" : 1]>'
    return onnx.parser.parse_model(header + text.replace(";", "\n"))


def over(body, inputs, *, outputs="float[] y", opset=17, dynamic=False, **constants):
    """The bytes of a model whose inputs a, b, c… have the types and shapes of these arrays."""
    declared = []
    for name, array in zip("abcdef", inputs, strict=False):
        sizes = ",".join("?" if dynamic else str(size) for size in array.shape)
        kind = _TYPE_NAMES.get(array.dtype.name, array.dtype.name)
        declared.append(f"{kind}[{sizes}] {name}" if sizes else f"{kind} {name}")
    model = parse(f"g ({', '.join(declared)}) => ({outputs}) {{ {body} }}", opset)
    for name, value in constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model.SerializeToString()


def bare_runtime():
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


def bare(model, inputs):
    onnxruntime = bare_runtime()
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level, settings.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(model, settings)
    names = [each.name for each in session.get_inputs()]
    return session.run(None, dict(zip(names, inputs, strict=True)))
