"""The parts in which an answer is judged: each output, a detector's rows, a head's columns."""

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
#: A box in pixels is at least so many times as large as any logit.
_PIXELS_OVER_LOGITS = 4
#: Scores that stay above this in empty rows mean nothing without the objectness before them.
_CONDITIONAL_SCORE = 0.05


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


class Columns(Part):
    """Some columns of a detector's raw head. Beside its boxes, any values would be near enough."""

    def __init__(self, whole: Part, role: str, mask: Array) -> None:
        tolerance = whole.tolerance._replace(least_peak=1)
        super().__init__(whole.specs, tolerance, *whole.positions)
        self._role, self._mask = role, mask

    @property
    def claims(self) -> set[Hashable]:
        return {(self._role, *self.positions)}

    def zeros(self, answer: Answer) -> Answer:
        pairs = zip(self.specs, answer, strict=True)
        return [np.broadcast_to(_zero(spec, array), array.shape) for spec, array in pairs]

    def _compared(self, wanted: Answer, given: Answer) -> tuple[TensorSpec, Array, Array]:
        spec, right, other = super()._compared(wanted, given)
        if (right.dtype, right.shape) != (other.dtype, other.shape):
            return spec, right, other
        right, other = (np.where(self._mask, each, _zero(spec, right)) for each in (right, other))
        if self._role == "classes" and right.dtype.kind == "f":  # None is near another.
            right, other = (np.nan_to_num(each).round().astype(np.int64) for each in (right, other))
        return spec, right, other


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


class BestScore(Part):
    """Rows of low scores come and go with any rounding, which could hide scores that are scaled."""

    def __init__(self, rows: Rows) -> None:
        super().__init__(rows.specs, rows.tolerance, *rows.positions)
        self._rows = rows

    @property
    def claims(self) -> set[Hashable]:
        return set()

    def gap(self, wanted: Answer, given: Answer) -> Gap:
        right, other = self._best(wanted), self._best(given)
        return Gap(abs(right - other) / self.tolerance.relative) if right and other else Gap()

    def explain(self, wanted: Answer, given: Answer, how: str, allowed: float) -> str:
        return (
            f"the best detection's score is {self._best(given):.3g}, not {self._best(wanted):.3g}"
        )

    def _best(self, answer: Answer) -> float:
        return float(np.nan_to_num(self._rows.table(answer)[:, self._rows.score]).max(initial=0))


def parts_of(
    specs: Sequence[TensorSpec], tolerance: Tolerance, trials: Sequence[Trial]
) -> list[Part]:
    rows = _detections(specs, tolerance, trials)
    parts: list[Part] = [rows, BestScore(rows)] if rows else []
    for n in (n for n in range(len(specs)) if not rows or n not in rows.positions):
        parts.append(whole := Part(specs, tolerance, n))
        masks = _head_columns(specs[n], n, trials)
        parts += [Columns(whole, role, mask) for role, mask in masks.items() if mask.any()]
    return parts


def _head_columns(spec: TensorSpec, position: int, trials: Sequence[Trial]) -> dict[str, Array]:
    """Where an output has a box and more for each of many rows, masks of those other columns."""
    answers = [trial.expected for trial in trials if trial.expected]
    heads = [answer[position] for answer in answers]
    has_pictures = any(array.ndim >= 3 for array in trials[0].inputs)
    if not has_pictures or len({head.shape for head in heads}) != 1 or heads[0].ndim not in (2, 3):
        return {}
    if heads[0].dtype.kind != "f" and spec.quantization is None:
        return {}
    for axis in sorted((-1, -2), key=heads[0].shape.__getitem__):
        width = heads[0].shape[axis]
        rows = heads[0].size // (width or 1)
        has_boxes_apart = any(other.size == 4 * rows and 4 in other.shape for other in answers[0])
        if width < _FEWEST_COLUMNS or rows < _FEWEST_ROWS or has_boxes_apart:
            continue
        tables = [dequantize(head, spec).swapaxes(axis, -1).reshape(-1, width) for head in heads]
        if masks := _roles(tables, has_ids=spec.quantization is None):
            return {role: mask if axis == -1 else mask[:, None] for role, mask in masks.items()}
    return {}


def _roles(tables: Sequence[Array], has_ids: bool) -> dict[str, Array]:
    """Nothing, unless the first four columns could be a box. This only makes a test stricter."""
    low = np.min([table.min(0) for table in tables], axis=0)
    high = np.max([table.max(0) for table in tables], axis=0)
    is_chance, place = (low >= 0) & (high <= 1), np.arange(len(low))
    peaks = np.maximum(-low, high)
    before_scores = is_chance[4] and (not is_chance[:4].any() or high.max() <= _LARGEST_FRACTION)
    before_logits = peaks[:4].min() > _PIXELS_OVER_LOGITS * max(peaks[4:].max(), 1)
    if not (before_scores or before_logits):
        return {}
    later_chances = is_chance & (place > 4)
    usual_best = np.median(tables[0][:, later_chances].max(1, initial=0))
    objectness = is_chance & (place == 4) & (usual_best > _CONDITIONAL_SCORE)
    is_whole = np.all([(table == table.round()).all(0) for table in tables], axis=0) & has_ids
    others = ~is_chance & (place >= 4)
    return {
        "objectness": objectness,
        "scores": is_chance & (place >= 4) & ~objectness,
        "classes": others & is_whole,
        "others": others & ~is_whole,
    }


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
