"""The backend `miswired`: a real runtime, with one of the faults that ports to an NPU have."""

import numpy as np

from inference_engine.plugin import HALVES, Backend, Option, hookimpl
from inference_engine.runner import Runner, RunnerSpec, deliver, open_runner

ON_INPUT = {"channels": "C", "mirrored": "W", "upside down": "H"}
FAULTS = (*ON_INPUT, "swapped", "scaled", "shifted", "zeros", "stale")


class Miswired(Runner):
    """With `kernels = other`, it computes soundly but rounds otherwise than the reference."""

    def __init__(self, model, device, options):
        self._fault, self._last, other = options["fault"], None, options["kernels"] == "other"
        if model.format == "onnx":
            runner = "inference_engine_ort.runner:open_onnxruntime"
            settings = {"optimization": "none" if other else "all"}
        else:
            runner, settings = "inference_engine_tflite.runner:open_tflite", {}
        self._real = real = open_runner(RunnerSpec(runner=runner, model=model, options=settings))
        self.inputs, self.outputs, self.stateful = real.inputs, real.outputs, real.stateful
        if other and model.format != "onnx":
            self._real = _WithoutXnnpack(model)

    def run(self, inputs, out=None):
        if self._fault in ON_INPUT:
            inputs = [_flipped(inputs[0], ON_INPUT[self._fault]), *inputs[1:]]
        results = self._real.run(inputs)
        if self._fault == "stale":
            results, self._last = self._last or results, results
        elif self._fault == "zeros":
            results = list(map(np.zeros_like, results))
        elif self._fault == "reordered":
            results[:3] = [each[:, ::-1].copy() for each in results[:3]]
        elif self._fault == "four fifths":
            results = [(0.8 * each).astype(each.dtype) for each in results]
        elif self._fault in ("swapped", "scaled", "shifted"):
            _spoil(results, self._fault)
        return deliver(results, out)

    def reset(self):
        self._real.reset()


class _WithoutXnnpack(Runner):
    def __init__(self, model):
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        self._litert = Interpreter(model_content=model.data, experimental_op_resolver_type=plain)
        self._litert.allocate_tensors()

    def run(self, inputs, out=None):
        litert = self._litert
        tensors = list(zip(litert.get_input_details(), inputs, strict=True))
        for tensor, array in tensors:
            if array.shape != tuple(tensor["shape"]):
                litert.resize_tensor_input(tensor["index"], array.shape)
                litert.allocate_tensors()
        for tensor, array in tensors:
            litert.set_tensor(tensor["index"], array)
        litert.invoke()
        return [litert.get_tensor(tensor["index"]) for tensor in litert.get_output_details()]

    def reset(self):
        self._litert.reset_all_variables()


def _flipped(picture, axis):
    layout = "NCHW" if picture.ndim == 4 and picture.shape[1] <= 3 else "NHWC"
    return np.flip(picture, layout.index(axis)).copy()


def _spoil(results, fault):
    """An SSD has boxes and then classes, a YOLOX or MoveNet has rows, and a segmenter a map."""
    first = results[0]
    if first.ndim > 2 and first.shape[1] == first.shape[2]:
        half = np.arange(first.shape[1]) // 2
        scaled = first[:, half][:, :, half]
        shifted = first + 1 if first.ndim == 3 else np.roll(first, 1, -1)
        results[0] = {"swapped": first.swapaxes(1, 2), "scaled": scaled}.get(fault, shifted).copy()
    elif fault == "swapped":
        first[..., :2] = first[..., 1::-1].copy()
        if first.shape[-1] > 3:
            first[..., 2:4] = first[..., 3:1:-1].copy()
    elif fault == "scaled":
        first[..., : 4 if first.shape[-1] > 3 else 2] /= 2
    elif len(results) > 1:
        results[1] += 1
    elif first.ndim == 3:
        first[..., 5:] = np.roll(first[..., 5:], 1, -1)
    else:
        results[0] = np.roll(first, 1, -1 if first.ndim == 2 else -2)


@hookimpl
def inference_engine_backends():
    return [
        Backend(
            name="miswired",
            runner=f"{__name__}:Miswired",
            formats=["tflite", "onnx"],
            options=[
                Option(name="fault"),
                Option(name="kernels"),
                Option(name="allow_fp16", type=bool),
            ],
            wants_worker=True,
            wants_verify=True,
            takes_irregular_graphs=True,
            auto_rank=None,
            fast_math={"cpu": HALVES},
        )
    ]
