from inference_engine.testing import Conformance


class TestOnnxRuntime(Conformance):
    backend = "onnxruntime"
