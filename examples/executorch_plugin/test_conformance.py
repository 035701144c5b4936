from pathlib import Path

from inference_engine import TensorSpec
from inference_engine.testing import Case, Conformance


class TestExecuTorch(Conformance):
    backend = "executorch"

    def case_pte(self, directory):
        return Case(
            model=Path(__file__).with_name("square.pte"),
            inputs=[TensorSpec(name, (2, 3), "float32") for name in ("input0", "input1")],
            outputs=[TensorSpec(name, (2, 3), "float32") for name in ("output0", "output1")],
            compute=lambda x, offset: [x * x + offset, x * x],
        )
