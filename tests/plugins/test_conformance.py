"""Every plugin of ours, through the suite that a third party's would run."""

import dataclasses
import os
from dataclasses import replace

import pytest

from inference_engine.testing import Case, Conformance
from inference_engine.testing.cases import plain
from tests.doubles import stand_in
from tests.doubles.delegate import build_delegate
from tests.doubles.ml_api import build_ml_api, write_network
from tests.doubles.npu_engine import build_npu_engine
from tests.plugins.npu.qnn import HALF_PRECISION_CHIP, require_emulator
from tests.support import missing, require


def npu(directory, text):
    (directory / "npu.ini").write_text(text)
    return {"config": directory / "npu.ini"}


def stand_in_formula(pixels):
    return [(2 * pixels + 1).reshape(-1, 1, 1, 6)]


class OnItsRuntime(Conformance):
    def set_up(self, directory):
        require(self.backend)
        return {}


class TestTflite(OnItsRuntime):
    backend = "tflite"


class TestTfliteOnTheGpu(Conformance):
    backend, device = "tflite", "gpu"
    may_refuse = ("stateful",)

    def set_up(self, directory):
        if not os.environ.get("VK_ICD_FILENAMES"):
            missing("$VK_ICD_FILENAMES names no Vulkan driver")
        return {}


class TestMlapi(Conformance):
    backend = "mlapi"


class TestOne(OnItsRuntime):
    backend = "one"
    may_refuse = ("stateful",)


class TestOnnxRuntime(OnItsRuntime):
    backend = "onnxruntime"

    def case_ort(self, directory):
        import onnxruntime

        case, options = plain(directory / "m.onnx"), onnxruntime.SessionOptions()
        options.optimized_model_filepath = str(directory / "m.ort")
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        onnxruntime.InferenceSession(case.model, options)
        return dataclasses.replace(case, model=options.optimized_model_filepath)


class TestOpencv(OnItsRuntime):
    backend = "opencv"
    may_refuse = ("stateful", "tflite_integers", "tflite_quantised")


class TestArmnn(OnItsRuntime):
    backend = "armnn"
    may_refuse = ("stateful",)


class TestArmnnOnItsDelegatesDouble(Conformance):
    backend = "armnn"
    may_refuse = ("stateful", "integers", "quantised")  # The double takes only floats.

    def set_up(self, directory):
        delegate = build_delegate(directory, "libarmnnDelegate.so", backends="CpuAcc")
        return {"delegate": delegate.path}


class TestVivanteOnItsDouble(Conformance):
    backend = "vivante"
    formats = ("tflite",)
    may_refuse = ("stateful", "integers", "quantised")  # The double takes only floats.

    def set_up(self, directory):
        delegate = build_delegate(directory)
        return npu(directory, f"[NPU backend]\ntype = VIVANTE\ndelegate = {delegate.path}\n")


class TestVivanteOnThePlatformsDouble(Conformance):
    backend = "vivante"
    formats = ("nb",)

    def set_up(self, directory):
        library = build_ml_api(directory)
        return npu(directory, f"[NPU backend]\ntype = VIVANTE\nmlapi library = {library}\n")

    def case_nb(self, directory):
        # The ML API does not report quantisation.
        return Case(
            model=write_network(directory),
            inputs=[replace(stand_in.PIXELS, quantization=None)],
            outputs=[replace(stand_in.SCORES, quantization=None)],
            compute=stand_in_formula,
        )


@pytest.mark.slow
class TestQnnOnItsEmulator(Conformance):
    backend = "qnn"
    formats = ("onnx",)
    tolerance = 1e-2

    def set_up(self, directory):
        require_emulator()
        return npu(directory, HALF_PRECISION_CHIP)


class TestTriv2OnItsDouble(Conformance):
    backend = "triv2"

    def set_up(self, directory):
        return npu(directory, build_npu_engine(directory).ini)

    def case_tvn(self, directory):
        # A .tvn names no tensors, and its batch axis is open: samples are spread over the devices.
        return Case(
            model=stand_in.write_model(directory / "model.tvn"),
            inputs=[replace(stand_in.PIXELS, name="tvn_input0", shape=(-1, 2, 3, 1))],
            outputs=[replace(stand_in.SCORES, name="tvn_out0", shape=(-1, 1, 1, 6))],
            compute=stand_in_formula,
        )
