import os
from dataclasses import replace

import numpy as np
import pytest

from inference_engine import TensorSpec
from inference_engine.testing import Case, Conformance, cases
from tests.plugins.ncnn.converting import convert, describe, onnx_file
from tests.support import missing, require


def converted(case, *arguments):
    return replace(case, model=describe(convert(case.model, *arguments), case.inputs, case.outputs))


@pytest.mark.slow
class TestNcnn(Conformance):
    backend = "ncnn"

    def set_up(self, directory):
        require("ncnn")
        return {}

    def case_ncnn(self, directory):
        return converted(cases.plain(directory / "plain.onnx"))

    def case_ncnn_dynamic(self, directory):
        return converted(cases.dynamic(directory / "sum.onnx"), "inputshape=[1,4],[1,4]")

    def case_ncnn_convolution(self, directory):
        """The converter drops its batch axis, and ncnn pads each of its channels."""
        weights = np.linspace(-1, 1, 24, dtype="f").reshape(8, 3, 1, 1)
        text = "(float[1,3,5,7] x) => (float[1,8,5,7] y) { y = Conv(x, w) }"
        case = Case(
            model=onnx_file(directory / "conv.onnx", text, w=weights),
            inputs=[TensorSpec("x", (-1, 3, 5, 7), "float32")],
            outputs=[TensorSpec("y", (-1, 8, 5, 7), "float32")],
            compute=lambda x: [np.einsum("oc,nchw->nohw", weights[:, :, 0, 0], x)],
        )
        return converted(case)


class TestNcnnOnVulkan(TestNcnn):
    device = "gpu"

    def set_up(self, directory):
        if not os.environ.get("VK_ICD_FILENAMES"):
            missing("$VK_ICD_FILENAMES names no Vulkan driver")
        return super().set_up(directory)
