"""Finds inputs on which a wrong kernel shows.

Uniform noise drives a classifier into one saturated answer, which hides most errors. So many
patterns are tried on the reference, and those are kept whose outputs are the least saturated and
the least alike. Nothing but the reference says which sizes, axes and indices a model takes.
"""

from __future__ import annotations

import itertools
import math
import time
import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from inference_engine.errors import BackendCrashError, InferenceEngineError, ModelError
from inference_engine.inputs.patterns import (
    LARGEST_HALF,
    USUAL_SIZE,
    Size,
    Span,
    guess,
    may_steer,
    pattern,
)
from inference_engine.runner import Runner
from inference_engine.tensors import Array, TensorSpec
from inference_engine.verification.faults import is_passing, is_refusal
from inference_engine.verification.tolerance import Tolerance, visible
from inference_engine.verification.trials import JITTERS, NOISE_BYTES, Trial, answer, shapes_of

COUNT = 4
#: The first two that the reference takes are tried. The second is odd, oblong and a batch; the
#: others suit models that want multiples of 32, a large picture, or all dimensions equal.
SIZES = (
    USUAL_SIZE,
    Size(3, 37, 45, (3, 37, 45)),
    Size(2, 96, 96, (2, 4)),
    Size(1, 96, 96, (1, 96, 96, 3)),
    Size(1, 224, 224, (1, 3, 224, 224)),
    Size(1, 256, 256, (256,)),
    Size(8, 8, 8, (8, 8)),
    Size(3, 3, 3, (3, 3)),
)
#: The `code` of the error that says that no input was found which the reference takes.
NO_TRIAL = "no-trial"

_CANDIDATES, _GUESSES, _CRASHES = 24, 16, 4
_IDS = ((0, 9), (0, 99), (0, 999), (0, 19_999))
_SKETCH = 4096
#: An output with a smaller range counts as saturated.
_FLAT = 1e-4
#: In bytes of inputs and outputs, the most that choosing runs, trials hold, and guessing runs.
_RUN_BYTES, _HELD_BYTES, _GUESS_BYTES = 1 << 30, 256 << 20, 64 << 20
#: In values, the largest that a dynamic input is made.
_LARGEST_DYNAMIC = 1 << 24


def choose_trials(
    reference: Runner,
    tolerance: Tolerance,
    specs: Sequence[TensorSpec] | None = None,
    seconds: float = math.inf,
) -> list[Trial]:
    """The most telling inputs that fit `specs`, with the reference's outputs, or a ModelError.

    A large model gets fewer, and so does one that would need more than about `seconds`.
    """
    search = _Search(reference, reference.inputs if specs is None else specs, tolerance, seconds)
    chosen = search.choose()
    affordable = search.affords(len(chosen) * (JITTERS + 1)) and search.nbytes <= NOISE_BYTES
    sequence = [search.inputs(recipe) for recipe, _, _ in chosen]
    trials, seen = [], set()
    for trial, (_, responds, optional) in zip(
        answer(reference, sequence, tolerance if affordable else None), chosen, strict=True
    ):
        digest = _digest(trial.expected or (), tolerance)
        trials.append(trial._replace(telling=responds and digest not in seen, optional=optional))
        seen.add(digest)
    return trials


class _Recipe(NamedTuple):
    """Inputs, in a form that takes no memory. `steering` has whole arrays, by position."""

    size: Size
    seed: int
    steering: Mapping[int, Array]
    floats: Span | None = None
    integers: Span | None = None


class _Outcome(NamedTuple):
    shapes: list[tuple[int, ...]]
    #: How many of the outputs' dimensions are not as the model declares, or are empty.
    misfits: int
    sketch: Array
    digest: int


class _Search:
    def __init__(
        self, reference: Runner, specs: Sequence[TensorSpec], tolerance: Tolerance, seconds: float
    ) -> None:
        self._reference, self._specs, self._tolerance = reference, specs, tolerance
        self._deadline = time.monotonic() + seconds
        self._crashes = 0
        self._error: InferenceEngineError | None = None
        #: The bytes and seconds of the last run that gave outputs.
        self.nbytes, self._each = 1, 0.0

    def choose(self) -> list[tuple[_Recipe, bool, bool]]:
        """Each with whether the outputs respond to the inputs, and whether it is optional."""
        chosen: list[tuple[_Recipe, bool, bool]] = []
        silent: list[tuple[_Recipe, bool, bool]] = []
        counted = 0
        for size in self._sizes():
            if counted >= 2 and size != Size():
                continue
            found = self._candidates(size, COUNT if chosen or silent else _CANDIDATES)
            if not found:
                continue
            responds = len({outcome.digest for _, outcome in found}) > 1
            responds = responds or self._reference.stateful or not self._specs
            count = 1 if chosen else max(1, min(COUNT, _HELD_BYTES // self.nbytes))
            while count > 1 and not self.affords(count * (JITTERS + 1)):
                count -= 1
            recipes = [found[n][0] for n in _most_telling([o.sketch for _, o in found], count)]
            picks = [(recipe, responds, bool(chosen)) for recipe in recipes]
            if count > 1 and (extreme := self._extreme(recipes[0])):
                picks[count - 1 :] = [(extreme, responds, True)]
            if responds:
                chosen += picks
                counted += 1
            else:
                silent += [(recipe, False, True) for recipe, *_ in picks[:1]] if silent else picks
        if chosen:  # The smallest size may be the only one that a route takes.
            return chosen + [(r, False, True) for r, *_ in silent if r.size == Size()]
        if silent:
            return silent
        assert self._error is not None
        if not is_refusal(self._error):
            raise self._error
        why = self._error.reason.rstrip(".")
        raise ModelError(f"the reference refuses every trial input: {why}", code=NO_TRIAL)

    def inputs(self, recipe: _Recipe) -> list[Array]:
        random = np.random.default_rng(recipe.seed)
        free = {n: spec for n, spec in enumerate(self._specs) if n not in recipe.steering}
        plain = {n: spec.dtype.kind for n, spec in free.items() if spec.quantization is None}
        spans = {n: recipe.floats if kind == "f" else recipe.integers for n, kind in plain.items()}
        integers = [n for n, kind in plain.items() if kind in "iu"]
        if len(integers) > 1 and recipe.seed // 4 % 2 and not recipe.integers:
            # Token ids, which a mask and segment numbers would otherwise hold to 0 and 1.
            spans |= dict.fromkeys(integers, (0, 1)) | {integers[0]: _IDS[recipe.seed % 4]}
        shapes = recipe.size.shapes(self._specs)
        made = {
            n: pattern(spec, shapes[n], recipe.seed, random, spans.get(n))
            for n, spec in free.items()
        }
        return [made[n] if n in made else recipe.steering[n] for n in range(len(self._specs))]

    def affords(self, runs: int) -> bool:
        return time.monotonic() + runs * self._each < self._deadline

    def _sizes(self) -> list[Size]:
        """Those that give different shapes, with the smallest last unless it is a batch of one."""
        sizes: dict[object, Size] = {}
        for size in (*SIZES, Size()):
            grown = size.shapes([spec for spec in self._specs if spec.dynamic])
            if size == Size() or all(math.prod(shape) <= _LARGEST_DYNAMIC for shape in grown):
                sizes.setdefault(tuple(grown), size)
        return list(sizes.values())

    def _candidates(self, size: Size, most: int) -> list[tuple[_Recipe, _Outcome]]:
        found: list[tuple[_Recipe, _Outcome]] = []
        settings = self._settings(size)
        for seed in range((_CANDIDATES if self._specs else 1) if settings else 0):
            enough = seed * self.nbytes > _RUN_BYTES or not self.affords(COUNT * (JITTERS + 2))
            if len(found) >= most or (len(found) > 1 and enough):
                break
            recipe = _Recipe(size, seed, settings[seed % len(settings)])
            if outcome := self._run(recipe):
                found.append((recipe, outcome))
        return [each for each in found if not each[1].misfits] or found

    def _settings(self, size: Size) -> list[dict[int, Array]]:
        """Values that the reference takes for the inputs that steer. Where none does, one empty."""
        shapes = size.shapes(self._specs)
        small = [
            n for n, spec in enumerate(self._specs) if may_steer(spec, shapes[n], len(shapes) == 1)
        ]
        if not small:
            return [{}]
        first, second = (self._run(_Recipe(size, seed, {})) for seed in (0, 1))
        if first and second and not first.misfits and first.shapes == second.shapes:
            return [{}]
        after = size.shapes(self._reference.outputs)
        random = np.random.default_rng(0)
        best: list[dict[int, Array]] = []
        fewest, seen, slow = math.inf, set(), 0
        for tried in range(1, _GUESSES + 1):
            values = {n: guess(self._specs[n], shapes[n], shapes[0], after, random) for n in small}
            if best and tried % 4:  # Several must be right at once, so vary what came nearest.
                known, varied = best[random.integers(len(best))], random.choice(small)
                values |= {n: known[n] for n in small if n != varied and random.random() < 0.8}
            if self._crashes:
                values = {n: np.asarray(np.maximum(each, 1)) for n, each in values.items()}
            if (digest := _digest(list(values.values()), self._tolerance)) in seen:
                continue
            seen.add(digest)
            if (outcome := self._run(_Recipe(size, 0, values))) and outcome.misfits <= fewest:
                best = [*best, values] if outcome.misfits == fewest else [values]
                fewest = outcome.misfits
            if outcome:  # One run that a busy machine held up does not make a slow model.
                slow = 0 if self.affords(_GUESSES) else slow + 1
            spent = len(seen) * self.nbytes > _GUESS_BYTES or slow > 2 or not self.affords(COUNT)
            if best and (spent or (not fewest and len(best) >= COUNT)):
                break
        return best[:COUNT]

    def _extreme(self, like: _Recipe) -> _Recipe | None:
        """The widest values that the reference takes, and has finite answers for."""
        free = (s for n, s in enumerate(self._specs) if n not in like.steering)
        kinds = {spec.dtype.kind for spec in free if spec.quantization is None}
        half = any(spec.dtype == np.float16 for spec in self._specs)
        largest = LARGEST_HALF if half else self._tolerance.largest
        middle = min(largest, 80)
        wide: Sequence[Span | None] = [
            (-largest, largest),
            (-middle, middle),
            (1, largest),
            (-9, 9),
        ]
        indices: Sequence[Span | None] = [(-largest, largest), (-2, 1), None]
        for integers, floats in itertools.product(
            indices if kinds & set("iu") else [None], wide if "f" in kinds else [None]
        ):
            recipe = like._replace(floats=floats, integers=integers)
            outcome = self._run(recipe) if floats or integers else None
            if outcome and np.isfinite(outcome.sketch).all():
                return recipe
        return None

    def _run(self, recipe: _Recipe) -> _Outcome | None:
        reference, inputs = self._reference, self.inputs(recipe)
        try:
            reference.reset()
            start = time.monotonic()
            outputs = reference.run(inputs)
        except InferenceEngineError as error:
            # A division by zero or a wild index can end a runtime, and says only that much.
            crashed = isinstance(error, BackendCrashError) and not is_passing(error)
            self._crashes += crashed
            if not is_refusal(error) and not (crashed and self._crashes < _CRASHES):
                raise
            self._error = error if crashed or self._error is None else self._error
            return None
        self._each = time.monotonic() - start
        self.nbytes = max(1, sum(array.nbytes for array in (*inputs, *outputs)))
        pairs = zip(reference.outputs, outputs, strict=True)
        misfits = sum(
            declared not in (-1, size) or size == 0 != declared
            for spec, array in pairs
            if not spec.unknown_rank
            for declared, size in itertools.zip_longest(spec.shape, array.shape)
        )
        digest = _digest(outputs, self._tolerance)
        return _Outcome(shapes_of(outputs), misfits, _sketch(outputs), digest)


def _digest(arrays: Sequence[Array], tolerance: Tolerance) -> int:
    digest = 0
    for array in arrays:
        digest = zlib.crc32(str(array.shape).encode(), digest)
        for part in visible(array, tolerance):
            data = ascii(part.tolist()).encode() if part.dtype.kind == "O" else part.data
            digest = zlib.crc32(data, digest)
    return digest


def _sketch(outputs: Sequence[Array]) -> Array:
    """A sample of every output's numbers, each output scaled to run from 0 to 1."""
    parts = [np.zeros(0)]
    for output in (output for output in outputs if output.dtype.kind != "O" and output.size):
        if not np.isfinite(output).all():
            return np.array([np.nan])
        values = np.real(output.ravel()[:: max(output.size // _SKETCH, 1)]).astype(np.float64)
        parts.append((values - values.min()) / max(np.ptp(values), _FLAT))
    return np.concatenate(parts)


def _most_telling(sketches: Sequence[Array], count: int) -> list[int]:
    # Runtimes differ legitimately in what they make of NaN and infinity.
    waiting = [n for n, sketch in enumerate(sketches) if np.isfinite(sketch).all()]
    waiting = waiting or list(range(len(sketches)))
    waiting.sort(key=lambda n: -float(np.nansum(np.minimum(sketches[n], 1 - sketches[n]))))
    chosen, waiting = waiting[: (count + 1) // 2], waiting[(count + 1) // 2 :]

    def distance(number: int) -> float:
        sketch = sketches[number]
        others = (sketches[other] for other in chosen)
        return min(np.abs(sketch - s).sum() if s.shape == sketch.shape else np.inf for s in others)

    while waiting and len(chosen) < count:
        chosen.append(max(waiting, key=distance))
        waiting.remove(chosen[-1])
    return chosen
