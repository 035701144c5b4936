"""The parts in which an answer is judged: each output, a detector's rows, a head's scores."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from inference_engine._util.text import listing
from inference_engine.contract import dequantize, quantize
from inference_engine.tensors import Array, TensorSpec
from inference_engine.verification.tolerance import UNLIKE, Gap, Tolerance, explain, measure
from inference_engine.verification.trials import Trial

Answer = Sequence[Array]
#: A box and its score.
_FEWEST_COLUMNS = 5
#: With more rows it is a raw head, whose rows have fixed places.
_MOST_ROWS = 1000
#: With fewer it is no detector's head.
_FEWEST_ROWS = 16
#: A box in fractions of the picture may reach so far.
_LARGEST_FRACTION = 2


class Part:
    """The outputs at these `positions`. Here it is one, which is compared value by value."""

    def __init__(self, specs: Sequence[TensorSpec], tolerance: Tolerance, *positions: int) -> None:
        self.specs, self.tolerance, self.positions = specs, tolerance, positions

    @property
    def claims(self) -> set[Hashable]:
        """What has been compared, once a wrong answer would have failed on this part."""
        return set(self.positions)

    def zeros(self, answer: Answer) -> Answer:
        return [np.broadcast_to(np.zeros((), array.dtype), array.shape) for array in answer]

    def gap(self, wanted: Answer, given: Answer) -> Gap:
        return measure(*self._compared(wanted, given), self.tolerance)

    def explain(self, wanted: Answer, given: Answer, how: str, allowed: float) -> str:
        difference = explain(*self._compared(wanted, given), self.tolerance, how, allowed)
        return f'output "{self.specs[self.positions[0]].name}" {difference}'

    def _compared(self, wanted: Answer, given: Answer) -> tuple[TensorSpec, Array, Array]:
        """In steps, where a compiled file has quantised what the app sees as floats."""
        (n,), compiled = self.positions, self.tolerance.compiled
        if compiled and compiled.outputs[n].quantization and wanted[n].dtype.kind == "f":
            spec = compiled.outputs[n]
            right, other = (quantize(np.nan_to_num(each[n]), spec) for each in (wanted, given))
            return spec, right, other
        return self.specs[n], wanted[n], given[n]


class HeadScores(Part):
    """The scores of a head that also holds boxes. Beside those, any scores would be near enough."""

    def __init__(self, whole: Part, is_score: Array) -> None:
        super().__init__(whole.specs, whole.tolerance._replace(least_peak=1), *whole.positions)
        self._is_score = is_score

    @property
    def claims(self) -> set[Hashable]:
        return {("scores", *self.positions)}

    def zeros(self, answer: Answer) -> Answer:
        pairs = zip(self.specs, answer, strict=True)
        return [np.broadcast_to(_zero(spec, array), array.shape) for spec, array in pairs]

    def _compared(self, wanted: Answer, given: Answer) -> tuple[TensorSpec, Array, Array]:
        spec, right, other = super()._compared(wanted, given)
        if (right.dtype, right.shape) != (other.dtype, other.shape):
            return spec, right, other
        zero = _zero(spec, right)
        return spec, np.where(self._is_score, right, zero), np.where(self._is_score, other, zero)


def _zero(spec: TensorSpec, like: Array) -> Array:
    return np.array(np.mean(spec.quantization.zero_point) if spec.quantization else 0, like.dtype)


class Rows(Part):
    """Each row is compared with the nearest of the other answer, since near-ties change places."""

    #: How many columns there are, and by which of them the reference sorts its rows.
    width = score = 0

    def gap(self, wanted: Answer, given: Answer) -> Gap:
        right, other = self._found(wanted), self._found(given)
        if any(map(_misfits, self.specs, wanted, given)):
            return UNLIKE
        if not len(right) or not len(other):
            return Gap() if len(right) == len(other) else UNLIKE
        distances = self._distances(right, other)
        nearest = np.concatenate([distances.min(0), distances.min(1)])
        return Gap(nearest.max(), mean=nearest.mean(), median=4 * float(np.median(nearest)))

    def explain(self, wanted: Answer, given: Answer, how: str, allowed: float) -> str:
        for n, misfits in enumerate(map(_misfits, self.specs, wanted, given)):
            if misfits:
                return Part(self.specs, self.tolerance, n).explain(wanted, given, how, allowed)
        right, other = self._found(wanted), self._found(given)
        difference = f"there are {len(other)}, not {len(right)}"
        if len(right) and len(other):
            distances = self._distances(right, other)
            worst = distances.min(1).argmax()
            rows = right[worst], other[distances[worst].argmin()]
            shown = (", ".join(f"{value:.3g}" for value in row[:8]) for row in rows)
            difference = "the nearest to [{}] is [{}]".format(*shown)
        names = listing(f'"{self.specs[n].name}"' for n in self.positions)
        return f"the detections in {names} differ: {difference}"

    def table(self, answer: Answer) -> Array:
        """The outputs side by side, or no row where they do not fit together."""
        columns = [_as_rows(dequantize(answer[n], self.specs[n])) for n in self.positions]
        aligned = all(each.ndim == 2 and len(each) == len(columns[0]) for each in columns)
        if aligned and sum(each.shape[1] for each in columns) == self.width:
            return np.hstack(columns, dtype=np.float64)
        return np.empty((0, self.width))

    def _found(self, answer: Answer) -> Array:
        """Without the rows that only fill the tensor."""
        table = self.table(answer)
        return np.asarray(table[table[:, self.score] != 0])

    def _distances(self, right: Array, other: Array) -> Array:
        distances = np.zeros((len(right), len(other)))
        for column, others in zip(right.T, other.T, strict=True):
            differences = np.nan_to_num(np.abs(column[:, None] - others), nan=np.inf)
            if (column == np.rint(column)).all():  # Classes, of which none is near another.
                differences = np.minimum(differences, 1)
            else:
                differences /= np.abs(column).max()
            distances = np.maximum(distances, differences / self.tolerance.relative)
        return distances


def parts_of(
    specs: Sequence[TensorSpec], tolerance: Tolerance, trials: Sequence[Trial]
) -> list[Part]:
    rows = _detections(specs, tolerance, trials)
    parts: list[Part] = [rows] if rows else []
    for n in (n for n in range(len(specs)) if not rows or n not in rows.positions):
        parts.append(whole := Part(specs, tolerance, n))
        if (is_score := _score_columns(specs[n], n, trials)) is not None:
            parts.append(HeadScores(whole, is_score))
    return parts


def _score_columns(spec: TensorSpec, position: int, trials: Sequence[Trial]) -> Array | None:
    """Where an output has a box and then scores for each of many rows, a mask of those scores."""
    heads = [trial.expected[position] for trial in trials if trial.expected]
    has_pictures = any(array.ndim >= 3 for array in trials[0].inputs)
    if not has_pictures or len({head.shape for head in heads}) != 1 or heads[0].ndim not in (2, 3):
        return None
    if heads[0].dtype.kind != "f" and spec.quantization is None:
        return None
    shape = heads[0].shape
    for axis in sorted((-1, -2), key=shape.__getitem__):
        if shape[axis] < _FEWEST_COLUMNS or heads[0].size < _FEWEST_ROWS * shape[axis]:
            continue
        others = tuple(each for each in range(-len(shape), 0) if each != axis)
        reals = (dequantize(head, spec) for head in heads)
        ranges = [(each.min(others), each.max(others)) for each in reals]
        low, high = np.min(ranges, axis=(0, 1)), np.max(ranges, axis=(0, 1))
        is_score = (low >= 0) & (high <= 1)
        has_box = not is_score[:4].any() or high.max() <= _LARGEST_FRACTION
        if has_box and is_score[4]:
            is_score[:4] = False
            return np.asarray(is_score if axis == -1 else is_score[:, None])
    return None


def _detections(
    specs: Sequence[TensorSpec], tolerance: Tolerance, trials: Sequence[Trial]
) -> Rows | None:
    """The outputs of a model of pictures that hold rows, with the best score first."""
    answers = [trial.expected for trial in trials if trial.expected]
    batches = {len(array) for array in trials[0].inputs if array.ndim >= 3}
    if not answers or not batches:
        return None
    fullest = max(answers, key=lambda answer: sum(array.size for array in answer))
    shapes = {n: _as_rows(a).shape for n, a in enumerate(fullest) if a.dtype.kind in "iuf"}
    count = next((shape[0] for shape in shapes.values() if len(shape) == 2 and shape[1] >= 4), 0)
    positions = [n for n, shape in shapes.items() if len(shape) == 2 and shape[0] == count]
    rows = Rows(specs, tolerance, *positions)
    rows.width = sum(shapes[n][1] for n in positions)
    is_batch = count in batches and all(fullest[n].ndim <= 2 for n in positions)
    if is_batch or not 1 < count <= _MOST_ROWS or rows.width < _FEWEST_COLUMNS:
        return None
    tables = [table for table in map(rows.table, answers) if len(table)]
    steps = np.vstack([np.diff(table, axis=0) for table in tables])
    values = np.vstack(tables)
    falling = (steps <= 0).all(0) & (steps < 0).any(0) & ((values >= 0) & (values <= 1)).all(0)
    scores = np.flatnonzero(falling & (values != np.rint(values)).any(0))
    if not np.isfinite(values).all() or len(scores) != 1:
        return None
    rows.score = int(scores[0])
    return rows


def _as_rows(array: Array) -> Array:
    """Without a batch axis, and with a vector as one column."""
    values = array[0] if array.ndim > 1 and len(array) == 1 else np.atleast_1d(array)
    return np.asarray(values[:, None] if values.ndim == 1 else values)


def _misfits(spec: TensorSpec, wanted: Array, given: Array) -> bool:
    """Only the number of rows may differ."""
    sizes = sum(a != b for a, b in zip(wanted.shape, given.shape, strict=False))
    return (given.dtype, given.ndim) != (wanted.dtype, wanted.ndim) or sizes > spec.dynamic
