"""Generates inputs on which a wrong kernel shows.

Uniform noise drives a classifier into one saturated answer, which hides most errors. So many
patterns are tried on the reference, and those are kept whose outputs are the least saturated and
the least alike. Nothing but the reference says which sizes, axes and indices a model takes.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from inference_engine.errors import BackendCrashError, InferenceEngineError, ModelError
from inference_engine.inputs import patterns
from inference_engine.inputs.patterns import Size, Span
from inference_engine.runner import Runner
from inference_engine.tensors import Array, TensorSpec
from inference_engine.verification.faults import is_passing, is_refusal
from inference_engine.verification.tolerance import QUANTIZED, Tolerance, measure
from inference_engine.verification.trials import SERIES_LENGTH, Series, Trial, shapes_of

#: The first two that the reference takes are tried. The second is odd, oblong and a batch; the
#: others suit models that want multiples of 32, a large picture, or all dimensions equal.
_SIZES = (
    patterns.USUAL_SIZE,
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

_PATTERNS, _CANDIDATES, _CRASHES = 4, 24, 4
#: What one trial may cost the reference, once its noise has to be measured.
_RUNS_A_TRIAL = 8
_IDS = ((0, 9), (0, 99), (0, 999), (0, 19_999))
_SKETCH = 4096
#: An output with a smaller range counts as saturated.
_FLAT = 1e-4
#: In bytes of inputs and outputs, the most that choosing runs, and that a series holds.
_RUN_BYTES, _HELD_BYTES = 1 << 30, 256 << 20
#: In values, the largest that a dynamic input is made.
_LARGEST_DYNAMIC = 1 << 24


def generate(
    reference: Runner,
    tolerance: Tolerance,
    specs: Sequence[TensorSpec] | None = None,
    seconds: float = math.inf,
    pixel_spans: Mapping[int, Span] | None = None,
) -> list[Series]:
    """The most telling inputs that fit `specs`, with the reference's outputs, or a ModelError.

    A large model gets fewer, and so does one that would need more than about `seconds`.
    `pixel_spans` say by input what black and white are, where that is known.
    """
    search = _Search(reference, reference.inputs if specs is None else specs, tolerance, seconds)
    return search.choose(pixel_spans or {})


class _Recipe(NamedTuple):
    """Inputs, in a form that takes no memory. `given` has whole arrays, by position."""

    size: Size
    seed: int
    given: Mapping[int, Array] = {}
    floats: Span | None = None
    integers: Span | None = None


class _Candidates(NamedTuple):
    """Recipes of one size that the reference takes, and the outputs that differ among them."""

    recipes: list[_Recipe]
    sketches: list[Array]
    responsive: set[int]


class _Search:
    def __init__(
        self, reference: Runner, specs: Sequence[TensorSpec], tolerance: Tolerance, seconds: float
    ) -> None:
        self._reference, self._specs, self._tolerance = reference, specs, tolerance
        self._deadline = time.monotonic() + seconds
        self._numbers = itertools.count(1)
        self._crashes = 0
        self._error: InferenceEngineError | None = None
        #: The bytes of the last run that gave outputs, and the seconds of each.
        self._nbytes, self._times = 1, list[float]()

    def choose(self, pixel_spans: Mapping[int, Span]) -> list[Series]:
        """Several trials at the first size where the outputs respond, and one at each other."""
        found: list[_Candidates] = []
        for size in self._sizes():
            # The smallest size may be the only one that a route takes.
            if size == Size() or sum(bool(each.responsive) for each in found) < 2:
                some = self._candidates(size, _PATTERNS if found else _CANDIDATES)
                found += [some] if some.recipes else []
        if not found:
            if self._error and not is_refusal(self._error):
                raise self._error
            why = self._error.reason.rstrip(".") if self._error else "none gives the stated shapes"
            raise ModelError(f"the reference refuses every trial input: {why}", code=NO_TRIAL)
        found.sort(key=lambda each: not each.responsive)
        usual, *others = found
        pictures = self._pictures(usual.recipes[0], pixel_spans)
        # It takes many trials to tell a fault from the noise of coarse arithmetic.
        many = self._tolerance.jitter == QUANTIZED.jitter and not pictures
        chosen = _most_telling(usual, self._affordable(SERIES_LENGTH if many else _PATTERNS))
        extreme = self._extreme(chosen[0]) if len(chosen) > 1 else []
        return [
            *self._series(pictures),
            *self._series(chosen[: len(chosen) - len(extreme)], responsive=usual.responsive),
            *self._series(extreme, optional=True, largest=self._tolerance.largest),
            *(
                series
                for each in others
                if each.responsive or each.recipes[0].size == Size()
                for series in self._series(
                    _most_telling(each, 1), responsive=each.responsive, optional=True
                )
            ),
        ]

    def _series(self, recipes: list[_Recipe], **fields: Any) -> list[Series]:
        trials = [Trial(f"trial input {next(self._numbers)}", self._inputs(r)) for r in recipes]
        return [Series(trials, **fields).answered(self._reference)] if trials else []

    def _inputs(self, recipe: _Recipe) -> list[Array]:
        random, shapes = np.random.default_rng(recipe.seed), recipe.size.shapes(self._specs)
        free = {n: spec for n, spec in enumerate(self._specs) if n not in recipe.given}
        plain = {n: spec.dtype.kind for n, spec in free.items() if spec.quantization is None}
        spans = {n: recipe.floats if kind == "f" else recipe.integers for n, kind in plain.items()}
        integers = [n for n, kind in plain.items() if kind in "iu"]
        if len(integers) > 1 and recipe.seed // 4 % 2 and not recipe.integers:
            # Token ids, which a mask and segment numbers would otherwise hold to 0 and 1.
            spans |= dict.fromkeys(integers, (0, 1)) | {integers[0]: _IDS[recipe.seed % 4]}
        inputs = dict(recipe.given)
        for n, spec in free.items():
            inputs[n] = patterns.pattern(spec, shapes[n], recipe.seed, random, spans.get(n))
        return [inputs[n] for n in sorted(inputs)]

    def _affordable(self, most: int) -> int:
        """How many trials there are time and memory for: at least one."""
        each = min(self._times[-3:], default=0)  # A busy machine may have held one up.
        in_time = (self._deadline - time.monotonic()) / (_RUNS_A_TRIAL * each or 1e-9)
        return max(1, int(min(most, max(in_time, 0), _HELD_BYTES // self._nbytes)))

    def _sizes(self) -> list[Size]:
        """Those that give different shapes, with the smallest last unless it is a batch of one."""
        sizes: dict[object, Size] = {}
        for size in (*_SIZES, Size()):
            grown = size.shapes([spec for spec in self._specs if spec.dynamic])
            if size == Size() or all(math.prod(shape) <= _LARGEST_DYNAMIC for shape in grown):
                sizes.setdefault(tuple(grown), size)
        return list(sizes.values())

    def _candidates(self, size: Size, most: int) -> _Candidates:
        found, last = _Candidates([], [], set()), None
        if (steering := self._steering(size)) is None:
            return found
        for seed in range(_CANDIDATES if self._specs else 1):
            spent = seed * self._nbytes > _RUN_BYTES or self._affordable(_PATTERNS) < _PATTERNS
            if len(found.recipes) >= most or (len(found.recipes) > 1 and spent):
                break
            if (outputs := self._run(recipe := _Recipe(size, seed, steering))) is not None:
                found.recipes.append(recipe)
                found.sketches.append(_sketch(outputs))
                for n, spec in enumerate(self._reference.outputs):
                    if n not in found.responsive and last:
                        gap = measure(spec, last[n], outputs[n], self._tolerance)
                        found.responsive.update([n] if gap.largest > 2 else [])
                last = outputs
        if not self._specs:  # It has only one answer.
            found.responsive.update(range(len(self._reference.outputs)))
        return found

    def _steering(self, size: Size) -> dict[int, Array] | None:
        """For inputs that may be axes or sizes, the first of a few tries that fits, if one does."""
        shapes, specs, alone = size.shapes(self._specs), self._specs, len(self._specs) == 1
        small = [n for n, spec in enumerate(specs) if patterns.may_steer(spec, shapes[n], alone)]
        if not small:
            return {}
        small = [n for n in small if n] or small  # An operator's data comes first.
        stated = (*size.shapes(self._reference.outputs), ())[0] or (1,)
        tries: list[dict[int, Array]] = [{}]
        for values in (range(8), [2], [1], [0], stated, stated[-math.prod(shapes[small[0]]) :]):
            tries.append({n: np.resize(np.array(values, specs[n].dtype), shapes[n]) for n in small})
        return next((given for given in tries if self._gives_stated_shapes(size, given)), None)

    def _gives_stated_shapes(self, size: Size, given: Mapping[int, Array]) -> bool:
        first = self._run(_Recipe(size, 0, given))
        second = first if given else self._run(_Recipe(size, 1))
        if not first or not second or shapes_of(first) != shapes_of(second):
            return False
        pairs = zip(self._reference.outputs, first, strict=True)
        return all(array.size and spec.accepts(array.shape) for spec, array in pairs)

    def _pictures(self, like: _Recipe, spans: Mapping[int, Span]) -> list[_Recipe]:
        """The same with a picture for each input that could hold one."""
        geometries = map(patterns.picture_geometry, self._specs, like.size.shapes(self._specs))
        pictures = {n: geometry for n, geometry in enumerate(geometries) if geometry}
        count = self._affordable(SERIES_LENGTH) if pictures else 0
        recipes = []
        for seed in range(count if count > 1 else 0):
            drawn = {
                n: patterns.photograph(self._specs[n], geometry, seed + n * count, spans.get(n))
                for n, geometry in pictures.items()
            }
            recipes.append(_Recipe(like.size, seed, {**like.given, **drawn}))
        return [recipe for recipe in recipes if self._is_finite(recipe)]

    def _extreme(self, like: _Recipe) -> list[_Recipe]:
        """The widest values that the reference takes, and has finite answers for, if any."""
        free = (s for n, s in enumerate(self._specs) if n not in like.given)
        kinds = {spec.dtype.kind for spec in free if spec.quantization is None}
        half = any(spec.dtype == np.float16 for spec in self._specs)
        top = patterns.LARGEST_HALF if half else self._tolerance.largest
        wide: list[Span | None] = [(-top, top), (-min(top, 80), min(top, 80)), (1, top), (-9, 9)]
        indices: list[Span | None] = [(-top, top), (-2, 1), None]
        for integers, floats in itertools.product(
            indices if kinds & set("iu") else [None], wide if "f" in kinds else [None]
        ):
            recipe = like._replace(floats=floats, integers=integers)
            if (floats or integers) and self._is_finite(recipe):
                return [recipe]
        return []

    def _is_finite(self, recipe: _Recipe) -> bool:
        outputs = self._run(recipe)
        return outputs is not None and bool(np.isfinite(_sketch(outputs)).all())

    def _run(self, recipe: _Recipe) -> list[Array] | None:
        inputs = self._inputs(recipe)
        try:
            self._reference.reset()
            start = time.monotonic()
            outputs = self._reference.run(inputs)
        except InferenceEngineError as error:
            # A division by zero or a wild index can end a runtime, and says only that much.
            crashed = isinstance(error, BackendCrashError) and not is_passing(error)
            self._crashes += crashed
            if not is_refusal(error) and not (crashed and self._crashes < _CRASHES):
                raise
            self._error = error if crashed or self._error is None else self._error
            return None
        self._times.append(time.monotonic() - start)
        self._nbytes = max(1, sum(array.nbytes for array in (*inputs, *outputs)))
        return outputs


def _sketch(outputs: Sequence[Array]) -> Array:
    """A sample of every output's numbers, each output scaled to run from 0 to 1."""
    parts = [np.zeros(0)]
    for output in (output for output in outputs if output.dtype.kind != "O" and output.size):
        if not np.isfinite(output).all():
            return np.array([np.nan])
        values = np.real(output.ravel()[:: max(output.size // _SKETCH, 1)]).astype(np.float64)
        parts.append((values - values.min()) / max(np.ptp(values), _FLAT))
    return np.concatenate(parts)


def _most_telling(candidates: _Candidates, count: int) -> list[_Recipe]:
    sketches = candidates.sketches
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
    return [candidates.recipes[n] for n in chosen]
