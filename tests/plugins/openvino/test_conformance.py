from dataclasses import replace

import pytest

from inference_engine.testing import Conformance, cases
from tests.support import require


def as_ir(case):
    import openvino

    path = case.model.replace(".onnx", ".xml")
    openvino.save_model(openvino.Core().read_model(case.model), path, compress_to_fp16=False)
    return replace(case, model=path)


@pytest.mark.slow
class TestOpenVino(Conformance):
    backend = "openvino"
    may_refuse = ("tflite_stateful",)

    def set_up(self, directory):
        require("openvino")
        return {}

    def case_openvino(self, directory):
        return as_ir(cases.plain(directory / "plain.onnx"))

    def case_openvino_dynamic(self, directory):
        """It has no weights, so its .bin is empty."""
        return as_ir(cases.dynamic(directory / "sum.onnx"))


class TestOpenVinoInHalfPrecision(TestOpenVino):
    formats = ("onnx",)
    tolerance = 3e-2

    def set_up(self, directory):
        return {**super().set_up(directory), "allow_fp16": True}
