"""What every kind that gives boxes shares: its labels, units, suppression and the way back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from inference_engine.errors import InputError, ModelError
from inference_engine.tensors import Array
from inference_engine.vision import Decoder, Detections, Facts, Origin, Output, Result, opencv
from inference_engine_decoders.scoring import Scoring, first_given

#: Suppression takes quadratic time, so only the best candidates go into it.
_CANDIDATES = 4096
#: Boxes that all end below the first are in fractions, and one that passes the second is in pixels.
_SURELY_FRACTIONS, SURELY_PIXELS = 1.5, 4
#: Ultralytics' own predictors suppress at this overlap, and stop at this many boxes.
_ULTRALYTICS_OVERLAP, _ULTRALYTICS_TOP = 0.7, 300
CORRECT_IT = "Correct the `kind`, `columns` or `box_order` in its descriptor."


class Candidates(NamedTuple):
    """The boxes that reach the threshold."""

    #: Their places among the model's rows.
    rows: Array
    #: [N, 2, 2]: the upper left and the lower right, each as x, y.
    corners: Array
    scores: Array
    class_ids: Array

    def at(self, positions: Array) -> Candidates:
        return Candidates(*[each.take(positions, 0) for each in self])


class Detector(Decoder):
    task = "detect"
    #: The defaults of this kind. With no overlap, the model has left no duplicates.
    threshold = 0.25
    overlap: float | None = 0.45
    activation = "none"
    #: Whether a box suppresses those of other classes too.
    across_classes: ClassVar[bool] = False
    #: Whether one of a model's classes may stand for no object.
    may_have_background: ClassVar[bool] = True

    def __init__(self, facts: Facts, boxes: Output, what: str, units: str | None = None) -> None:
        """`classes` must have been set. `units` are those of the boxes, if the file says."""
        decode, self._output, self._cv2 = facts.decode, boxes, opencv()
        if decode.columns and self.kind != "rows":
            raise InputError(f"columns are for kind rows. Kind {self.kind} has its own.")
        self._scoring = Scoring(facts, facts.outputs, self.classes, self.threshold, self.activation)
        self._threshold, self._background = self._scoring.threshold, decode.background
        self._overlap, self._top = first_given(decode.overlap, self.overlap), decode.top
        if facts.metadata.is_ultralytics and self.overlap is not None:
            self._overlap = first_given(decode.overlap, _ULTRALYTICS_OVERLAP)
            self._top = decode.top or _ULTRALYTICS_TOP
        self._units = decode.units or units
        #: Whether its maker has stated the layout, or it has given a sound box. An unsound box is
        #: then only noise, which YOLO26 does give.
        self._is_proven = facts.metadata.is_ultralytics and not (decode.box_order or decode.columns)
        self.steps = f"{what}, {self._scoring.steps}threshold {self._threshold:g}"
        self.steps += "" if self._overlap is None else f", overlap {self._overlap:g}"

    def name_classes(self, facts: Facts) -> tuple[str, ...]:
        count, background = self.classes, self._background
        if count is None and facts.labels_start_at_one and background is None:
            raise ModelError(
                "The labels are numbered from 1, and the model does not show whether its classes "
                "are too.",
                advice="If they are, add `decode: {background: 0}` to its descriptor. If they "
                "start at 0, as YOLO's do, number the labels from 0.",
            )
        if count and not facts.has_labels_for(count):
            if facts.starts_with_background and facts.has_labels_for(count + 1):
                return facts.names(count + 1)[1:]  # The model has no such class.
            if background in (0, count - 1) and facts.has_labels_for(count - 1):
                names = facts.names(count - 1)
                if not facts.starts_with_background:
                    return ("background", *names) if background == 0 else (*names, "background")
        if background is None and facts.starts_with_background:
            self._background = 0
        return self._names(facts, count)

    def _names(self, facts: Facts, count: int | None) -> tuple[str, ...]:
        try:
            return facts.names(count)
        except ModelError as error:
            if count is None or self.may_have_background:
                raise
            # Adding one to make up the number would put every label on the wrong class.
            advice = "Give the model's own labels, up to its last class. It has no background."
            raise error.reworded(error.reason, advice=advice) from None

    def __call__(self, outputs: Sequence[Array], origin: Origin) -> Result:
        found = self._kept(outputs, origin)
        return Detections(
            size=origin.size,
            class_ids=found.class_ids,
            scores=found.scores,
            labels=self.labels(found.class_ids.tolist()),
            boxes=np.asarray(found.corners, np.float32).reshape(-1, 4),
        )

    def _candidates(self, outputs: Sequence[Array]) -> Candidates:
        raise NotImplementedError

    def _kept(self, outputs: Sequence[Array], origin: Origin) -> Candidates:
        """The results, best first and in the picture's pixels."""
        found = self._candidates(outputs)
        if not len(found.rows):
            return found
        order = (-found.scores).argsort(kind="stable")
        if self._background is not None:
            order = order[found.class_ids[order] != self._background]
        if self.wanted is not None:
            order = order[np.isin(found.class_ids[order], self.wanted)]
        found = found.at(order[:_CANDIDATES])
        corners = found.corners
        if not math.isfinite(corners.sum()):
            self._output.broken()
        if not (self._is_proven and self._units):
            self._examine(corners)
        if not self._in_pixels(corners):
            corners *= origin.placement.canvas
        if self._overlap is not None and len(corners) > 1:
            # To OpenCV, a box that ends before it begins overlaps every other.
            found = _with_area(found)
            found = found.at(self._unsuppressed(found))
        corners = origin.to_source(found.corners, clip=True)
        # A box that lay wholly in a letterbox's bar has no area left.
        found = _with_area(Candidates(found.rows, corners, found.scores, found.class_ids))
        return found if self._top is None else Candidates(*[each[: self._top] for each in found])

    def _examine(self, corners: Array) -> None:
        """The first accepted boxes confirm the layout, and settle unstated units for good."""
        sound = corners[(corners[:, 1] > corners[:, 0]).all(1)]
        if not self._is_proven and (corners[:, 1] < corners[:, 0]).any(1).sum() > len(sound):
            self._output.broken("has boxes that end before they begin", CORRECT_IT)
        if len(sound):
            self._is_proven = True
            if sound.max() > SURELY_PIXELS:
                self._units = self._units or "pixels"
            elif sound.max() <= _SURELY_FRACTIONS:
                self._units = self._units or "fractions"

    def _in_pixels(self, corners: Array) -> bool:
        if self._units:
            return self._units == "pixels"
        # Still in doubt. As fractions, a box that starts beyond 1 would lie outside the picture.
        return bool(corners[:, 0].max(initial=0) >= 1)

    def _unsuppressed(self, found: Candidates) -> Array:
        # OpenCV keeps classes apart by shifting them, which needs coordinates from 0 up.
        starts, ends = found.corners[:, 0], found.corners[:, 1]
        rectangles = np.concatenate([starts - starts.min(initial=0), ends - starts], axis=1)
        groups = np.int32(found.class_ids * (not self.across_classes))
        kept = self._cv2.dnn.NMSBoxesBatched(rectangles, found.scores, groups, 0, self._overlap)
        return np.sort(np.asarray(kept, np.intp), None)


def _with_area(found: Candidates) -> Candidates:
    is_beyond = found.corners[:, 1] > found.corners[:, 0]
    if np.count_nonzero(is_beyond) == is_beyond.size:
        return found
    return found.at(np.flatnonzero(is_beyond.all(1)))
