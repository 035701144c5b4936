"""A classifier's row of scores."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from inference_engine.tensors import Array
from inference_engine.vision import (
    DEFAULT_TOP,
    Classification,
    Decoder,
    Facts,
    Layout,
    Origin,
    Output,
    best_classes,
    both_classes,
    holds_reals,
)
from inference_engine_decoders.rows import is_flat_list
from inference_engine_decoders.scoring import Scoring


class Scores(Decoder):
    kind, task = "scores", "classify"
    needs = "one row of scores, [1, classes]"
    activation = "none"

    @classmethod
    def layouts(cls, facts: Facts) -> Iterator[Layout]:
        if (row := facts.only(_is_row)) is None:
            return
        # Beside a table of as many rows, it is a detector's score for each box.
        length = math.prod(row.shape)
        if any(o.shape[-2:-1] == (length,) for o in facts.outputs if o is not row and length > 1):
            return
        # With an id for each score, as from a TopK, a score's place says nothing of its class.
        ids = (o for o in facts.outputs if o.spec.dtype.kind in "iu" and not holds_reals(o.spec))
        if any(math.prod(o.shape) == length for o in ids):
            return
        is_real = row.spec.dtype.kind == "f" or row.spec.quantization is not None
        has_classes = length > 1 or _has_two_labels(facts)
        is_alone = len(facts.outputs) == 1 and not is_flat_list(facts, row)
        yield Layout("a classifier", known=is_alone and is_real and has_classes)

    def __init__(self, facts: Facts) -> None:
        output = facts.only(_is_row)
        assert output is not None
        self._output, self._length = output, math.prod(output.shape)
        self._is_binary = self._length == 1 and _has_two_labels(facts)
        self.classes = 2 if self._is_binary else self._length
        self._scoring = scoring = Scoring(facts, [output], self._length, None, self.activation)
        self._top, self._background = facts.decode.top or DEFAULT_TOP, facts.decode.background
        self.steps = f"{scoring.steps}best {self._top} of {self.classes}"
        self.steps += "" if scoring.threshold is None else f", threshold {scoring.threshold:g}"
        self._is_plain = not scoring.steps and not self._is_binary

    def __call__(self, outputs: Sequence[Array], origin: Origin) -> Classification:
        row, threshold = self._output.stored(outputs).ravel(), self._scoring.threshold
        if len(row) != self._length:
            self._output.broken(f"has {len(row)} scores in place of {self._length}")
        if self._is_plain:  # Then only the best need to be made real.
            best = self._best(row)
            scores = self._output.real(row[best])
        else:
            row = self._scoring.calibrated(self._scoring.activated(self._output.real(row)))
            row = both_classes(row) if self._is_binary else row
            best = self._best(row)
            scores = row[best]
        if threshold is not None:
            best, scores = best[scores >= threshold], scores[scores >= threshold]
        labels = self.labels(best.tolist())
        return Classification(size=origin.size, class_ids=best, scores=scores, labels=labels)

    def _best(self, row: Array) -> Array:
        if self.wanted is not None:
            class_ids = np.unique(self.wanted)
            return np.asarray(class_ids[best_classes(row[class_ids], self._top)])
        if self._background is None:
            return best_classes(row, self._top)
        best = best_classes(row, self._top + 1)
        return np.asarray(best[best != self._background][: self._top])


class Logits(Scores):
    kind, activation = "logits", "softmax"

    @classmethod
    def layouts(cls, facts: Facts) -> Iterator[Layout]:
        if facts.decode.kind == cls.kind:
            yield from super().layouts(facts)


def _is_row(output: Output) -> bool:
    is_one_row = math.prod(output.shape) == max(output.shape, default=1) > 0
    return is_one_row and holds_reals(output.spec)


def _has_two_labels(facts: Facts) -> bool:
    return facts.has_labels_for(2) and not facts.has_labels_for(1)
