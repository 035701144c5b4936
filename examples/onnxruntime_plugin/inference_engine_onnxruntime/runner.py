"""Computes with ONNX Runtime. The core checks the inputs, and wraps whatever is raised here."""

import onnxruntime as ort

from inference_engine.errors import BackendUnavailableError
from inference_engine.runner import Runner, deliver

_LEVELS = {
    "none": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "basic": ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "extended": ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "all": ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
}


class OnnxRuntimeRunner(Runner):
    def __init__(self, model, device, options):
        super().__init__(model, device, options)
        if model.signature is None:
            raise BackendUnavailableError("The model's tensors are unknown. Run: pip install onnx")
        settings = ort.SessionOptions()
        settings.intra_op_num_threads = options["threads"] or 0
        settings.graph_optimization_level = _LEVELS[options["optimization"]]
        self._session = ort.InferenceSession(model.data, settings, ["CPUExecutionProvider"])
        self._input_names = [spec.name for spec in self.inputs]
        self._output_names = [spec.name for spec in self.outputs]
        level = self._session.get_session_options().graph_optimization_level.name
        self.info = {"version": ort.__version__, "notes": [f"ONNX Runtime optimises at {level}."]}

    def run(self, inputs, out=None):
        feed = dict(zip(self._input_names, inputs, strict=True))
        return deliver(self._session.run(self._output_names, feed), out)

    def close(self):
        self._session = None
