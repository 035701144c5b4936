from inference_engine.testing import Conformance


class TestOpenVINO(Conformance):
    backend = "openvino"
    may_refuse = ("stateful",)
