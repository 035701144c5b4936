"""The one reader of boxes that come in rows. A kind only says where each field of a row lies."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from inference_engine.errors import InferenceError
from inference_engine.tensors import Array
from inference_engine.vision import Facts, Keypoints, Origin, Output, Result
from inference_engine_decoders.detector import CORRECT_IT, Candidates, Detector
from inference_engine_decoders.scoring import SLACK

#: For each `box_order`, what its first two numbers are, and the columns that it stands for.
BOX_ORDERS = {
    "xyxy": ("corners", ("x1", "y1", "x2", "y2")),
    "yxyx": ("corners", ("y1", "x1", "y2", "x2")),
    "xywh": ("upper left", ("x", "y", "w", "h")),
    "cxcywh": ("center", ("cx", "cy", "w", "h")),
}
#: With steps as large as this, a score is 0 or 1 at best.
_COARSE = 0.5
_FOR_LOGITS = (
    f"If they are logits, add `activation: sigmoid` or `softmax` to `decode`. {CORRECT_IT}"
)
_ALL = slice(None)


class Field(NamedTuple):
    """Some columns of an output that has a row of `width` numbers for each box."""

    output: Output
    width: int = 1
    columns: Any = 0
    #: Whether the boxes run along the output's last axis.
    turned: bool = False

    def stored(self, outputs: Sequence[Array], rows: Any = _ALL) -> Array:
        array = self.output.stored(outputs)
        table = array.reshape(self.width, -1).T if self.turned else array.reshape(-1, self.width)
        chosen = table[rows] if isinstance(rows, slice) or self.turned else table.take(rows, 0)
        return np.asarray(chosen[:, self.columns])

    def real(self, outputs: Sequence[Array], rows: Any = _ALL) -> Array:
        return self.output.real(self.stored(outputs, rows))


class Fields(NamedTuple):
    #: Its columns are those of x, y and the other two numbers, whatever order they are stored in.
    box: Field
    #: What x and y are: corners (then so are the other two), upper left or center.
    anchor: str
    #: One score and perhaps its class, or else a score for each class and perhaps an objectness.
    score: Field | None = None
    class_id: Field | None = None
    scores: Field | None = None
    objectness: Field | None = None
    #: The picture's number in a batch. A negative one ends the list.
    batch: Field | None = None
    #: How many rows are filled. The others hold an earlier picture's values.
    total: Output | None = None
    keypoints: Field | None = None


class TableDetector(Detector):
    #: How many numbers each keypoint has: x, y and perhaps a score.
    keypoint_size = 3

    def __init__(self, facts: Facts, fields: Fields, what: str, units: str | None = None) -> None:
        self._fields = fields
        if fields.scores:
            self.classes = len(range(fields.scores.width)[fields.scores.columns])
        elif not fields.class_id:
            self.classes = 1
        super().__init__(facts, fields.box.output, what, units)
        scores = fields.scores or fields.score
        assert scores is not None
        if (steps := scores.output.spec.quantization) and np.min(steps.scale) > _COARSE:
            raise facts.misfit(
                f"its quantisation ({steps}) is too coarse to hold a score",
                "Export it with boxes as fractions of the input, or with a float output.",
            )
        trial = facts.trial()
        try:
            self._check(trial)
        except InferenceError as error:
            raise facts.misfit(error.reason.rstrip("."), error.advice) from None

    def __call__(self, outputs: Sequence[Array], origin: Origin) -> Result:
        if self.task != "pose" or (field := self._fields.keypoints) is None:
            return super().__call__(outputs, origin)
        found = self._kept(outputs, origin)
        values = field.real(outputs, found.rows)
        values = values.reshape(
            len(values), values.shape[1] // self.keypoint_size, self.keypoint_size
        )
        if np.isnan(values).any():
            field.output.broken()
        scale = origin.placement.canvas if self._units == "fractions" else 1
        # As Ultralytics does, it moves a keypoint that lies outside the picture to its edge.
        points = origin.to_source(values[..., :2] * scale, clip=True)
        # Where a keypoint has no score of its own, it has the person's.
        scores = values[..., 2] if self.keypoint_size == 3 else found.scores[:, None]
        scores = np.broadcast_to(scores, points.shape[:2]).copy()
        return Keypoints(size=origin.size, points=points, scores=scores)

    def _candidates(self, outputs: Sequence[Array]) -> Candidates:
        filled = self._filled(outputs)
        if self._fields.scores:
            rows, scores, class_ids = self._best_classes(outputs, filled)
        else:
            scores, class_ids = self._listed(outputs, filled)
            rows = np.flatnonzero(class_ids >= 0)  # Some exports pad with the class -1.
            scores = self._scoring.calibrated(scores[rows], class_ids[rows])
            accepted = scores >= self._threshold
            rows, scores = rows[accepted], scores[accepted]
            class_ids = class_ids[rows]
        return Candidates(rows, self._corners(outputs, rows), scores, class_ids)

    def _filled(self, outputs: Sequence[Array]) -> slice:
        fields = self._fields
        if fields.total:
            count = fields.total.whole(outputs).item()
            room = outputs[self._output.index].size // fields.box.width
            if not 0 <= count <= room:
                fields.total.broken(f"counts {count:g} of {room} boxes")
            return slice(round(count))
        if fields.batch:
            pictures = fields.batch.real(outputs)
            end = min(np.flatnonzero(pictures < 0), default=None)
            if pictures[:end].any():
                fields.batch.output.broken("does not hold picture 0 where `batch` is", CORRECT_IT)
            return slice(end)
        return _ALL

    def _listed(self, outputs: Sequence[Array], rows: slice) -> tuple[Array, Array]:
        """Each row's score and class."""
        score, class_id = self._fields.score, self._fields.class_id
        assert score is not None
        scores = score.real(outputs, rows)
        class_ids = class_id.real(outputs, rows) if class_id else np.zeros_like(scores)
        scores, class_ids = self._told_apart(scores, class_ids)
        scores = self._scoring.activated(scores[:, None])[:, 0]
        if self._fields.objectness:
            scores *= self._objectness(outputs, rows)
        whole = class_ids.round()
        if class_id and not class_id.output.spec.quantization and (whole != class_ids).any():
            fault = "holds NaN" if np.isnan(whole).any() else "has fractions in place of class ids"
            class_id.output.broken(fault, CORRECT_IT)
        self._check_scores(scores[whole >= 0], score.output)
        return scores, whole.astype(np.int64)

    def _told_apart(self, scores: Array, class_ids: Array) -> tuple[Array, Array]:
        return scores, class_ids

    def _objectness(self, outputs: Sequence[Array], rows: slice) -> Array:
        assert self._fields.objectness is not None
        return self._scoring.activated(self._fields.objectness.real(outputs, rows)[:, None])[:, 0]

    def _best_classes(self, outputs: Sequence[Array], filled: slice) -> tuple[Array, Array, Array]:
        """The rows whose best class reaches the threshold, with that score and class."""
        field, scoring = self._fields.scores, self._scoring
        assert field is not None
        table, real = field.stored(outputs, filled), field.output.real
        rows = np.arange(len(table))
        factor: Array | int = 1
        if self._fields.objectness:
            objectness = self._objectness(outputs, filled)
            rows = np.flatnonzero(~(objectness < self._threshold))  # A NaN goes on to be reported.
            table, factor = table[rows], objectness[rows]
        # Where it can, it finds the best class among the stored values, and makes only that real.
        needs_all = scoring.activation == "softmax" or not scoring.keeps_order
        if needs_all:
            table = scoring.calibrated(scoring.activated(real(table)))
        class_ids = np.arange(table.shape[1])
        if self._background in range(len(class_ids)) and len(class_ids) > 1:
            class_ids = class_ids[class_ids != self._background]
            table = table[:, 1:] if self._background == 0 else table[:, class_ids]
        scores = table.max(1) if needs_all else scoring.activated(real(table.max(1)))
        self._check_scores(scores, field.output)
        scores *= factor
        (accepted,) = (scores >= self._threshold).nonzero()
        return rows[accepted], scores[accepted], class_ids[table[accepted].argmax(1)]

    def _boxes(self, outputs: Sequence[Array], rows: Any) -> Array:
        """[N, 2, 2]: x and y, then the other two numbers."""
        return self._fields.box.real(outputs, rows).astype(np.float64, "C").reshape(-1, 2, 2)

    def _corners(self, outputs: Sequence[Array], rows: Any) -> Array:
        corners = self._boxes(outputs, rows)
        if self._fields.anchor == "center":
            corners[:, 0] -= corners[:, 1] / 2
        if self._fields.anchor != "corners":
            corners[:, 1] += corners[:, 0]
        return corners

    def _check_scores(self, scores: Array, output: Output) -> None:
        farthest = abs(scores - 0.5).max(initial=0)
        if math.isnan(farthest):
            output.broken()
        if farthest > 0.5 + SLACK:
            span = f"{scores.min():.3g} to {scores.max():.3g}"
            output.broken(f"should have scores from 0 to 1, but they run from {span}", _FOR_LOGITS)

    def _check(self, trial: Sequence[Array]) -> None:
        """Refuses a layout that the outputs for a blank picture contradict."""
        fields, rows = self._fields, self._filled(trial)
        if fields.scores:
            scores = self._scoring.activated(fields.scores.real(trial, rows))
            self._check_scores(scores, fields.scores.output)
        else:
            self._listed(trial, rows)
        if fields.objectness:
            self._check_scores(self._objectness(trial, rows), fields.objectness.output)
        if fields.keypoints and self.keypoint_size == 3:
            self._check_scores(fields.keypoints.real(trial, rows)[:, 2::3], self._output)
        corners = self._corners(trial, rows)
        is_reversed = 4 * (corners[:, 1] < corners[:, 0]).any(1).sum() > len(corners)
        if is_reversed and not self._is_proven:
            fault = (
                "has boxes that end before they begin: in another order, or offsets from anchors"
            )
            self._output.broken(fault, CORRECT_IT)
