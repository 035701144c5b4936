"""Every plugin of ours, through the suite that a third party's would run."""

import os
from dataclasses import replace

from inference_engine.testing import Case, Conformance
from tests.doubles import stand_in
from tests.doubles.delegate import build_delegate
from tests.doubles.npu_engine import build_npu_engine
from tests.support import missing, require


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


class TestOpencv(OnItsRuntime):
    backend = "opencv"
    may_refuse = ("stateful", "tflite_integers", "tflite_quantised")


class TestArmnn(OnItsRuntime):
    backend = "armnn"
    may_refuse = ("stateful",)


class TestVivanteOnItsDouble(Conformance):
    backend = "vivante"
    formats = ("tflite",)
    may_refuse = ("stateful", "integers", "quantised")  # The double takes only floats.

    def set_up(self, directory):
        delegate = build_delegate(directory)
        (directory / "npu.ini").write_text(
            f"[NPU backend]\ntype = VIVANTE\ndelegate = {delegate.path}\n"
        )
        return {"config": directory / "npu.ini"}


class TestTriv2OnItsDouble(Conformance):
    backend = "triv2"

    def set_up(self, directory):
        (directory / "npu.ini").write_text(build_npu_engine(directory).ini)
        return {"config": directory / "npu.ini"}

    def case_tvn(self, directory):
        # A .tvn names no tensors, and its batch axis is open: samples are spread over the devices.
        return Case(
            model=stand_in.write_model(directory / "model.tvn"),
            inputs=[replace(stand_in.PIXELS, name="tvn_input0", shape=(-1, 2, 3, 1))],
            outputs=[replace(stand_in.SCORES, name="tvn_out0", shape=(-1, 1, 1, 6))],
            compute=lambda pixels: [(2 * pixels + 1).reshape(-1, 1, 1, 6)],
        )
