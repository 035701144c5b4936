"""Models written in NumPy, and the judge's word on one answer."""

import numpy as np

import inference_engine as ie
from inference_engine.runner import Runner
from inference_engine.tensors import TensorSpec
from inference_engine.verification.judge import Judge
from inference_engine.verification.tolerance import Tolerance
from inference_engine.verification.trials import REAL, Series, Trial


class Function(Runner):
    """Its exceptions are a runtime's refusals."""

    def __init__(self, function, *inputs, output=None):
        self.function, self.runs = function, 0
        specs = (each if isinstance(each, tuple) else (each, "float32") for each in inputs)
        self.inputs = tuple(TensorSpec(f"x{n}", *each) for n, each in enumerate(specs))
        self.outputs = (TensorSpec("y", output or (), "float32", unknown_rank=output is None),)

    def run(self, inputs, out=None):
        self.runs += 1
        try:
            with np.errstate(all="ignore"):
                return [np.asarray(self.function(*inputs))]
        except (ValueError, IndexError) as error:
            raise ie.InputError(str(error)) from None


def disagreement(specs, expected, given, tolerance=Tolerance(), inputs=()):  # noqa: B008
    """Within the fixed tolerance alone."""
    judge = Judge(None, tolerance, specs=specs)
    judge.grade(Series([Trial("it", list(inputs), expected)], REAL), [given])
    return judge.fault
