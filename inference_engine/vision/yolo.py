"""Decoders for YOLO's heads, and what its exporter's metadata says of the preprocessing."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from inference_engine.tensors import Array
from inference_engine.vision.detectors import Candidates, Detector
from inference_engine.vision.outputs import Facts, Output

#: With steps as large as this, a score is 0 or 1 at best.
_COARSE = 0.5


class _Yolo(Detector):
    box_order = "cxcywh"
    kind: ClassVar[str]
    #: The numbers in a row before the classes' scores, and the rows for each cell of the grids.
    lead: ClassVar[int]
    anchors: ClassVar[int]

    def __init__(self, facts: Facts) -> None:
        head = self._head(facts)
        assert head is not None
        super().__init__(facts, head, f"{self.kind} head")
        rows, columns = self._sides(facts, head)
        self._output, self._turned = head, head.sample != (rows, columns)
        self.classes = columns - self.lead
        other = YoloV8 if self.lead == 5 else YoloV5
        # The two kinds differ by one column, so either would give an answer for the other.
        if other.is_certain(facts) and not facts.has_labels_for(self.classes):
            raise facts.misfit(
                f"that looks like a {other.kind} head of {columns - other.lead} classes",
                f"Use `decode: {{kind: {other.kind}}}`, or else give {self.classes} labels.",
            )
        table = head.real(self._table(facts.trial()))
        # No float score is ever exactly 0 or 1 in every row, as a class id is.
        has_ids = head.spec.dtype.kind == "f" and not (table[:, -1] % 1).any()
        if YoloV10.is_certain(facts) or (YoloV10.is_possible(facts) and has_ids):
            raise facts.misfit(
                "that looks like a list of finished boxes", "Use `decode: {kind: yolov10}`."
            )
        if head.spec.quantization and np.min(head.spec.quantization.scale) > _COARSE:
            raise facts.misfit(
                f"its quantisation ({head.spec.quantization}) is too coarse to hold a score",
                "Export it with boxes as fractions of the input, or with a float output.",
            )
        self._check_trial(facts, table[:, :4], table[:, 4:])

    @classmethod
    def fits(cls, facts: Facts) -> bool:
        return cls._head(facts) is not None

    @classmethod
    def is_certain(cls, facts: Facts) -> bool:
        if (head := cls._head(facts)) is None or len(facts.outputs) > 1:
            return False
        if YoloV10.is_possible(facts):  # Six columns could as well be a finished box.
            return False
        rows, columns = cls._sides(facts, head)
        on_grid = rows / cls.anchors in _cells(facts)
        if facts.has_labels_for(columns - cls.lead):
            return on_grid or (facts.task == "detect" and not _is_grid(facts, rows))
        # With YOLOv8's rows, 56 columns are its pose model, and 85 are YOLOX or YOLOv6.
        return on_grid and not (cls.anchors == 1 and columns in (56, 85))

    @classmethod
    def _head(cls, facts: Facts) -> Output | None:
        heads = [o for o in facts.outputs if len(o.sample) == 2 and o.spec.dtype.kind in "iuf"]
        return heads[0] if len(heads) == 1 and cls._sides(facts, heads[0])[1] > cls.lead else None

    @classmethod
    def _sides(cls, facts: Facts, head: Output) -> tuple[int, int]:
        """The number of boxes and of values in each, whichever axis holds them."""

        def is_rows(sides: tuple[int, ...]) -> tuple[bool, bool, int]:
            labelled = any(facts.has_labels_for(sides[1] - lead) for lead in (4, 5))
            return _is_grid(facts, sides[0]), labelled, sides[0] if sides[1] > cls.lead else 0

        rows, columns = max(head.sample, head.sample[::-1], key=is_rows)
        return rows, columns

    def _table(self, outputs: Sequence[Array]) -> Array:
        table = self._output.stored(outputs).reshape(self._output.sample)
        return table.T if self._turned else table

    def _candidates(self, outputs: Sequence[Array]) -> Candidates:
        table, output = self._table(outputs), self._output
        if math.isnan(reach := output.real(table[:, :2].T.max(1)).max()):
            output.broken()
        objectness: Array | float = 1
        if self.lead == 5:
            # Negated, so that a NaN goes on to be reported.
            table = table[~(output.real(table[:, 4]) < self._threshold)]
            objectness = output.real(table[:, 4])
        rows, scores, class_ids = self._best_classes(table[:, self.lead :], output, objectness)
        return Candidates(output.real(table[rows, :4]), scores, class_ids, reach)


class YoloV5(_Yolo):
    needs = "one head of [1, N, 5 + classes], in either order"
    kind, lead, anchors = "yolov5", 5, 3


class YoloV8(_Yolo):
    needs = "one head of [1, 4 + classes, N], in either order"
    kind, lead, anchors = "yolov8", 4, 1


class YoloV10(Detector):
    """Finished boxes, as YOLOv10 and YOLO26 give them, and any YOLO exported with its NMS."""

    needs = "one list of [1, N, 6]: a box, a score and a class"
    box_order, overlap = "xyxy", None

    def __init__(self, facts: Facts) -> None:
        self._output = facts.outputs[0]
        super().__init__(facts, self._output, "yolov10 list")
        table = self._table(facts.trial())
        if self._holds_fractions(table):
            raise facts.misfit("its last column does not hold class ids", "Correct its `kind`.")
        self._check_trial(facts, table[:, :4], table[:, 4])

    @classmethod
    def fits(cls, facts: Facts) -> bool:
        output, *others = facts.outputs
        return not others and output.sample[1:] == (6,) and output.spec.dtype.kind in "iuf"

    @classmethod
    def is_possible(cls, facts: Facts) -> bool:
        off_grid = cls.fits(facts) and not _is_grid(facts, facts.outputs[0].sample[0])
        return off_grid or cls.is_certain(facts)

    @classmethod
    def is_certain(cls, facts: Facts) -> bool:
        said = facts.metadata.properties
        with_nms = re.search(r"""["']nms["']: [Tt]rue""", said.get("args", ""))
        return cls.fits(facts) and bool(with_nms or said.get("end2end", "").lower() == "true")

    def _table(self, outputs: Sequence[Array]) -> Array:
        return self._output.whole(outputs).reshape(-1, 6)

    def _holds_fractions(self, table: Array) -> bool:
        return self._output.spec.quantization is None and bool((table[:, 5] % 1 > 0).any())

    def _candidates(self, outputs: Sequence[Array]) -> Candidates:
        table = self._table(outputs)
        if np.isnan(table).any():
            self._output.broken()
        if self._holds_fractions(table):
            self._output.broken("holds fractions in place of classes")
        boxes = table[:, :4]
        return Candidates(boxes, table[:, 4], table[:, 5].round(), boxes.max(initial=0))


def _is_grid(facts: Facts, rows: int) -> bool:
    return rows in _cells(facts) or rows / 3 in _cells(facts)


def _cells(facts: Facts) -> list[int]:
    """How many cells YOLO's grids have for this input: with strides up to 32, and up to 64."""
    width, height = facts.canvas
    grids = [math.ceil(width / stride) * math.ceil(height / stride) for stride in (8, 16, 32, 64)]
    return [sum(grids[:3]), sum(grids)]
