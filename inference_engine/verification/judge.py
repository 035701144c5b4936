"""The one place where a runner is held to known answers, and a failure is rated for the cache."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from inference_engine.errors import BackendUnavailableError, InferenceEngineError, InferenceError
from inference_engine.runner import Runner
from inference_engine.tensors import Array, TensorSpec
from inference_engine.verification.tolerance import Tolerance
from inference_engine.verification.trials import Trial

#: For how many seconds a finding is reused where a failed run may have been the machine's doing.
A_WHILE = 600.0


class Verdict(NamedTuple):
    """`outputs` are those of the trials that ran. A `fault` is what differs in the last of them."""

    outputs: Sequence[list[Array]]
    fault: str | None = None
    #: Why the next trial gave no outputs.
    error: InferenceEngineError | None = None


def judge(
    runner: Runner,
    trials: Iterable[Trial],
    tolerance: Tolerance,
    *,
    specs: Sequence[TensorSpec] | None = None,
    with_noise: Callable[[], Sequence[Trial]] | None = None,
) -> Verdict:
    """Run the trials in order, up to the first that fails.

    `specs` take the place of the runner's outputs. `with_noise` gives the same trials with the
    reference's noise, which is slow to measure, and so is asked for only where there is a doubt.
    """
    specs = runner.outputs if specs is None else specs
    outputs: list[list[Array]] = []
    for number, trial in enumerate(trials):
        try:
            outputs.append(runner.run(trial.inputs))
        except InferenceEngineError as error:
            return Verdict(outputs, error=error)
        fault = trial.fault(specs, outputs[-1], tolerance)
        if fault and with_noise is not None:
            fault = with_noise()[number].fault(specs, outputs[-1], tolerance)
        if fault:
            return Verdict(outputs, fault)
    return Verdict(outputs)


def keeps(error: InferenceEngineError) -> float:
    """For how many seconds what was concluded from this error may be reused.

    A passing fault says nothing of the model. A failed run may have been the machine's doing.
    """
    if error.transient or error.limit == "load timeout":
        return 0.0
    if isinstance(error, BackendUnavailableError):
        return 0.0
    return A_WHILE if isinstance(error, InferenceError) else math.inf
