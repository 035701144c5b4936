"""The one place where a runner is held to known answers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from inference_engine.errors import InferenceEngineError
from inference_engine.runner import Runner
from inference_engine.tensors import Array, TensorSpec
from inference_engine.verification.faults import is_refusal
from inference_engine.verification.tolerance import Tolerance
from inference_engine.verification.trials import Trial, shapes_of


class Verdict(NamedTuple):
    """The `trials` that ran, with their `outputs`. A `fault` is what differs in the last."""

    trials: Sequence[Trial]
    outputs: Sequence[list[Array]]
    fault: str | None = None


def judge(
    runner: Runner,
    trials: Iterable[Trial],
    tolerance: Tolerance,
    *,
    specs: Sequence[TensorSpec] | None = None,
    with_noise: Callable[[], Sequence[Trial]] | None = None,
) -> Verdict:
    """Run the trials in order, up to the first that is wrong. A run that fails raises its error.

    Sizes that the runner does not claim to take are passed over. `specs` take the place of its
    outputs. `with_noise` gives the same trials with the reference's noise, which is slow to
    measure, and so is asked for only where there is a doubt.
    """
    specs = runner.outputs if specs is None else specs
    ran: list[Trial] = []
    outputs: list[list[Array]] = []
    last = None
    for number, trial in enumerate(trials):
        shapes = shapes_of(trial.inputs)
        pairs = zip(runner.inputs, shapes, strict=False)
        if any(_smaller(spec.shape, shape) for spec, shape in pairs):
            continue
        if last not in (None, shapes):
            runner.reset()
        last = shapes
        try:
            outputs.append(runner.run(trial.inputs))
        except InferenceEngineError as error:
            if trial.optional and ran and is_refusal(error):
                continue
            raise
        ran.append(trial)
        fault = trial.fault(specs, outputs[-1], tolerance)
        if fault and with_noise is not None and not trial.noise:
            again = with_noise()[number]
            ran[-1] = trial._replace(expected=again.expected, noise=again.noise)
            fault = ran[-1].fault(specs, outputs[-1], tolerance)
        if fault:
            return Verdict(ran, outputs, fault)
    return Verdict(ran, outputs)


def _smaller(own: Sequence[int], given: Sequence[int]) -> bool:
    """A runtime that cannot resize fixes each dynamic dimension at 1."""
    return len(own) == len(given) and any(a == 1 and b > 1 for a, b in zip(own, given, strict=True))
