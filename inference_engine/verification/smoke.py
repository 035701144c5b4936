"""The one test of whether a route works at all, where no reference says what it should answer."""

from __future__ import annotations

from collections.abc import Sequence

from inference_engine.errors import InferenceEngineError, ModelError
from inference_engine.inputs.patterns import seeded_inputs
from inference_engine.runner import Runner
from inference_engine.tensors import Array, TensorSpec
from inference_engine.verification.faults import is_refusal
from inference_engine.verification.judge import Judge
from inference_engine.verification.samples import Samples, with_lead_in
from inference_engine.verification.search import NO_TRIAL, generate
from inference_engine.verification.tolerance import Tolerance
from inference_engine.verification.trials import Series


def smoke_test(
    runner: Runner, inputs: Sequence[Array] | None = None
) -> InferenceEngineError | None:
    """Run once, on inputs that are known to be valid or else on seeded ones, and reset.

    It raises if the route is at fault. If the seeded inputs may be, as with sizes, axes or indices,
    it returns the route's refusal of them.
    """
    refusal = None
    try:
        runner.run(seeded_inputs(runner.inputs) if inputs is None else inputs)
    except InferenceEngineError as error:
        if inputs is not None or not is_refusal(error):
            raise
        if not _takes_other_inputs(runner):
            if _takes_any_values(runner.inputs):
                raise
            refusal = error
    runner.reset()
    return refusal


def try_samples(runner: Runner, samples: Samples, tolerance: Tolerance) -> Judge:
    """Run those that hold known answers, or else the first. A wrong answer is a ModelError."""
    known, real = samples.read(runner)
    judge = Judge(runner, tolerance).run_all(with_lead_in(known) or [Series(real[0].trials[:1])])
    runner.reset()
    if judge.fault and judge.suspect:
        raise ModelError(
            f"{samples.source.name} does not give the known answer of {judge.suspect.name}: "
            f"{judge.fault}.",
            advice="If the model is meant to have changed, save its samples again.",
        )
    return judge


def _takes_other_inputs(runner: Runner) -> bool:
    try:
        generate(runner, Tolerance(), seconds=0)
    except ModelError as error:
        if error.code != NO_TRIAL:
            raise
        return False
    return True


def _takes_any_values(inputs: Sequence[TensorSpec]) -> bool:
    return all(not s.dynamic and (s.dtype.kind == "f" or s.quantization) for s in inputs)
