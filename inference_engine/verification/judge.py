"""The one place where a runner is held to right answers.

An answer passes within a fixed tolerance, or else within that plus the noise: how far the right
answer moves when the input moves by a rounding error. Near a decision boundary, LiteRT's own two
sets of int8 kernels differ by 40 steps. But an output counts as compared only if wrong answers,
zeros and the answer to another input, would have failed the same test by a wide margin.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from inference_engine._util.text import listing
from inference_engine.contract import dequantize, quantize
from inference_engine.errors import InferenceEngineError
from inference_engine.inputs.patterns import picture_geometry
from inference_engine.runner import Runner
from inference_engine.tensors import Array, TensorSpec
from inference_engine.verification.faults import is_refusal
from inference_engine.verification.noise import Noise
from inference_engine.verification.parts import Answer, Columns, Part, parts_of
from inference_engine.verification.tolerance import Gap, Tolerance
from inference_engine.verification.trials import GENERATED, KNOWN, REAL, Oracle, Series, Trial

#: How many times the noise is allowed, and by what factor a wrong answer must then fail.
_MARGIN = 2
#: Near-ties are rare, so before a few trials condemn a route, their noise is measured more and more
#: often. No clock cuts that short, or a busy machine would refuse a sound route.
_ROUNDS = (4, 12, 40)
#: Averages mean something over this many trials, or over this many values of one.
_ENOUGH_TRIALS, _ENOUGH_VALUES = 6, 16


class Judge:
    """Judges one runner, a series at a time. `specs` take the place of its outputs.

    Unless the computed answers are `trusted`, a difference is a fault but agreement no proof.
    """

    def __init__(
        self,
        runner: Runner,
        tolerance: Tolerance,
        oracle: Oracle | None = None,
        specs: Sequence[TensorSpec] | None = None,
        trusted: bool = True,
    ) -> None:
        self._trusted = trusted
        self._runner, self._tolerance, self._oracle = runner, tolerance, oracle
        self._specs = runner.outputs if specs is None else specs
        #: What was wrong with the first wrong answer, and its trial.
        self.fault: str | None = None
        self.suspect: Trial | None = None
        #: How many trials were answered wrongly, and how many of each origin were run.
        self.wrong, self.counts = 0, dict.fromkeys((GENERATED, REAL, KNOWN), 0)
        #: The shapes that the first input had in generated trials.
        self.shapes: list[tuple[int, ...]] = []
        #: By position, the `claims` that must all hold for an output to count as compared.
        self._needed: list[set[Hashable]] = [{n} for n in range(len(self._specs))]
        #: The claims of the parts that passed only once the noise was allowed for.
        self._noisy: set[Hashable] = set()
        self._compared: set[Hashable] = set()
        self._constant: set[Hashable] = set()

    @property
    def uncompared(self) -> str:
        """The names of the outputs for which a wrong answer might have passed, or nothing."""
        # Beside outputs that vary, one that never does is a count or a shape, and not saturated.
        done = self._compared and self._compared | (self._constant - self._noisy)
        pairs = zip(self._specs, self._needed, strict=True)
        left = (spec for spec, needed in pairs if not needed <= done)
        names = [f'"{spec.name}"' for spec in left if 0 not in spec.shape]
        return listing(names) if names else ""

    @property
    def is_lost_in_noise(self) -> bool:
        return bool(self._noisy - self._compared)

    def run_all(self, every: Iterable[Series], goes_on: Callable[[], bool] = lambda: True) -> Self:
        """Up to the first series that it gets wrong."""
        for series in every:
            if not self.fault and (suited := self.suited(series)):
                self.run(suited, goes_on)
        return self

    def suited(self, series: Series) -> Series | None:
        """A series as it is fair to this runner, or None where it is no test of it.

        A file that was quantised when it was compiled is right only on inputs like the real ones.
        """
        compiled, oracle = self._tolerance.compiled, self._oracle
        if series.largest > self._tolerance.largest:
            return None
        if compiled is None or oracle is None or series.origin != GENERATED:
            return series
        if self.counts[REAL] and not self.uncompared:
            return None
        pairs = zip(self._runner.inputs, compiled.inputs, strict=True)
        if not any(own.quantization and not shown.quantization for shown, own in pairs):
            return series
        trials = [
            trial._replace(inputs=list(map(_within_range, trial.inputs, compiled.inputs)))
            for trial in series.trials
        ]
        with oracle.open() as reference:
            return replace(series, trials=trials).answered(reference)

    def run(self, series: Series, goes_on: Callable[[], bool] = lambda: True) -> list[list[Array]]:
        """Its answers, which are graded. After the first, it gets a trial only if it `goes_on`."""
        runner, answers = self._runner, list[list[Array]]()
        if any(map(_is_fixed_at_one, runner.inputs, series.trials[0].inputs)):
            return answers
        for trial in series.replay(runner):
            if answers and not goes_on():
                break
            try:
                answers.append(runner.run(trial.inputs))
            except InferenceEngineError as error:
                if self._may_refuse(series) and is_refusal(error):
                    break
                self.suspect = self.suspect or trial
                raise
        if answers:
            self.grade(series, answers)
        return answers

    def grade(self, series: Series, answers: Sequence[Answer]) -> None:
        """`answers` are those to the first so many trials."""
        self.counts[series.origin] += len(answers)
        first = series.trials[0]
        if series.origin == GENERATED and first.inputs and first.inputs[0].shape not in self.shapes:
            self.shapes.append(first.inputs[0].shape)
        if first.expected is None:
            return
        faults: dict[int, str] = {}
        if len(answers[0]) != len(first.expected):
            faults[0] = f"there are {len(answers[0])} outputs, not {len(first.expected)}"
        else:
            parts = parts_of(self._specs, self._tolerance, series.trials)
            noise = self._noise(series, parts)
            for number, part in enumerate(parts):
                if isinstance(part, Columns) and not series.optional:
                    self._needed[part.positions[0]] |= part.claims
                faults = self._faults(_Test(series, part, answers), noise, number) | faults
        self.wrong += len(faults)
        if faults and not self.fault:
            self.fault, self.suspect = faults[min(faults)], series.trials[min(faults)]

    def _may_refuse(self, series: Series) -> bool:
        """It has to answer something."""
        return series.optional and (any(self.counts.values()) or not series.trials[0].expected)

    def _noise(self, series: Series, parts: Sequence[Part]) -> Noise | None:
        if series.origin == KNOWN:  # Nothing but the runner itself may be able to run the model.
            return Noise(series, parts, self._tolerance, Oracle.of(self._runner))
        if self._oracle is None:
            return None
        noise = Noise(series, parts, self._tolerance, self._oracle)
        return series.noise.setdefault((self._tolerance, *(p.positions for p in parts)), noise)  # type: ignore[no-any-return]

    def _faults(self, test: _Test, noise: Noise | None, number: int) -> dict[int, str]:
        """What is wrong with one part, by trial."""
        origin, claims = test.series.origin, test.part.claims
        # A further size proves nothing of an output that is noisy at the usual one.
        counts = not (test.series.optional and claims & self._noisy)
        if fixed_faults := test.faults():
            if noise is None:
                return fixed_faults
            self._noisy |= claims
            for level in noise.levels():
                for rounds in _ROUNDS:
                    test.allow(level.gaps(number, rounds))
                    if not test.faults() or test.fails_on_most():
                        break
                if not test.faults():
                    break
            if origin == KNOWN and not test.fails_on_most() and not test.refuses_zeros():
                return fixed_faults  # The runner's own noise is no excuse for any answer.
            if faults := test.faults():
                return faults
            if origin != KNOWN:
                if faults := test.slips(noise, _MARGIN):
                    return faults
                counts = counts and not test.slips(noise, 1)
        if counts and (self._trusted or origin == KNOWN) and test.refuses_zeros():
            if test.refuses_other_answers(exact=not fixed_faults):
                self._compared |= claims
            elif test.is_constant():
                self._constant |= claims
        return {}


class _Test:
    """One part of the answers to one series."""

    def __init__(self, series: Series, part: Part, answers: Sequence[Answer]) -> None:
        self.series, self.part, self._answers = series, part, answers
        self._wanted = [trial.expected or [] for trial in series.trials]
        self._gaps = self._gaps_to(answers)
        self._allowed = np.ones_like(self._gaps)
        self._is_many = len(answers) >= _ENOUGH_TRIALS

    def allow(self, noise: Array) -> None:
        """`noise` is by round, trial and measure. Any trial could have met a near-tie."""
        usual = np.median(noise, axis=0) if self._is_many else noise.max(axis=0)
        usual[:, 0] = noise[..., 0].max()
        self._allowed = 1 + _MARGIN * usual[: len(self._gaps)]

    def faults(self) -> dict[int, str]:
        failing = self._failing(self._gaps > self._allowed)
        return {n: self._explain(n, row) for n, row in enumerate(failing) if row.any()}

    def fails_on_most(self) -> bool:
        return self._is_many and bool(self._failing(self._gaps > self._allowed)[:, 1:].any())

    def slips(self, noise: Noise, margin: float) -> dict[int, str]:
        """Where most answers are, by this factor, nearer to those to mishandled pictures.

        A model may care so little for a slip that only this likeness gives it away.
        """
        distances = self._gaps[:, Gap._fields.index("mean")]
        for words, slipped in noise.slips.items() if self._is_many else ():
            gaps = map(self.part.gap, slipped, self._answers)
            nearer = np.flatnonzero(distances > [margin * gap.mean for gap in gaps])
            if len(nearer) > len(distances) / 2:
                return dict.fromkeys(nearer.tolist(), f"its answer is that to the picture {words}")
        return {}

    def refuses_zeros(self) -> bool:
        zeros = list(map(self.part.zeros, self._wanted[: len(self._answers)]))
        return self._refuses(zeros, self._allowed)

    def refuses_other_answers(self, exact: bool) -> bool:
        origin, others = self.series.origin, self._others()
        # For real inputs, one answer may well be the right one for all.
        if origin == KNOWN or (origin == REAL and not self._refuses(others, 1)):
            return True
        if len(self._wanted) == 1:
            return exact and self.part.positions[0] in self.series.responsive
        return self._refuses(others, self._allowed)

    def is_constant(self) -> bool:
        saturates = any(self.part.specs[n].quantization for n in self.part.positions)
        return len(self._wanted) > 1 and not saturates and not self._gaps_to(self._others()).any()

    def _others(self) -> Sequence[Answer]:
        return [self._wanted[n - 1] for n in range(len(self._answers))]

    def _gaps_to(self, answers: Sequence[Answer]) -> Array:
        return np.array(list(map(self.part.gap, self._wanted, answers)))

    def _refuses(self, wrong: Sequence[Answer], allowed: Any) -> bool:
        return bool(self._failing(self._gaps_to(wrong) > _MARGIN * allowed).any())

    def _failing(self, over: Array) -> Array:
        """By trial and measure. One large difference fails, but an average only on most trials."""
        values = sum(self._wanted[0][n].size for n in self.part.positions)
        counts = (over.mean(axis=0) > 0.5) & (self._is_many or values >= _ENOUGH_VALUES)
        counts[0] = True
        return np.asarray(over & counts)

    def _explain(self, trial: int, failing: Array) -> str:
        measure = int(failing.argmax())
        how, allowed = Gap._fields[measure], self._allowed[trial, measure]
        return self.part.explain(self._wanted[trial], self._answers[trial], how, allowed)


def _within_range(array: Array, spec: TensorSpec) -> Array:
    """Floats spread over what a quantised tensor holds. But for pixels, its ends are outliers."""
    if array.dtype.kind != "f" or spec.quantization is None:
        return array
    if array.size and np.ptp(array):
        limits = np.iinfo(spec.dtype)
        steps = np.interp(array, (array.min(), array.max()), (limits.min, limits.max))
        array = dequantize(steps, spec) / (1 if picture_geometry(spec, array.shape) else 3)
    return dequantize(quantize(array, spec), spec)


def _is_fixed_at_one(spec: TensorSpec, array: Array) -> bool:
    """A runtime that cannot resize fixes each dynamic dimension at 1."""
    sizes = zip(spec.shape, array.shape, strict=False)
    return len(spec.shape) == array.ndim and any(own == 1 and given > 1 for own, given in sizes)
