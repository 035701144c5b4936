"""YOLO's heads, which have a row for each cell of a few grids. Each is a preset of columns."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from inference_engine.tensors import Array
from inference_engine.vision import Facts, Layout, Output
from inference_engine_decoders.detector import CORRECT_IT
from inference_engine_decoders.maps import yolo_anchors, yolo_cells
from inference_engine_decoders.rows import (
    box_columns,
    fields_of,
    is_flat_list,
    keypoint_shape,
)
from inference_engine_decoders.table import TableDetector

#: The widths of heads for COCO: YOLOv8's for boxes and for poses, and one with an objectness.
_COCO, _COCO_POSE, _COCO_WITH_OBJECTNESS = 84, 56, 85
#: YOLOX gives a side as the logarithm of a number of cells, which is never near this.
_LARGEST_LOGARITHM = 12


class Head(NamedTuple):
    output: Output
    rows: int
    width: int
    turned: bool
    anchors: int


def _head(facts: Facts, usually_turned: bool) -> Head | None:
    tables = [o for o in facts.outputs if len(o.sample) == 2 and o.spec.dtype.kind in "iuf"]
    if len(tables) != 1 or is_flat_list(facts, tables[0]) or facts.metadata.lists_finished_boxes:
        return None
    # Beside the prototypes of instance masks, a row ends in their weights, which are no scores.
    if len(facts.outputs) == 2 and any(len(o.sample) == 3 for o in facts.outputs):
        return None
    (output,), heads = tables, []
    for turned in (usually_turned, not usually_turned):
        rows, width = reversed(output.sample) if turned else output.sample
        heads.append(Head(output, rows, width, turned, yolo_anchors(facts, rows)))

    def evidence(head: Head) -> tuple[bool, bool, bool, int]:
        is_labelled = _has_labels(facts, head.width - 4) or _has_labels(facts, head.width - 5)
        cells = yolo_cells(facts, head.rows / (head.anchors or 1))
        has_usual_strides = cells is not None and cells[-1, 2] == 32
        return cells is not None, has_usual_strides, is_labelled, head.rows

    head = max((head for head in heads if head.width > 4), key=evidence, default=None)
    # Another output with a number for each row holds classes or scores, which no head keeps apart.
    other_sizes = {math.prod(other.shape) for other in facts.outputs if other is not output}
    return head if other_sizes.isdisjoint(output.sample) else None


def _has_labels(facts: Facts, classes: int) -> bool:
    with_background = facts.starts_with_background and facts.has_labels_for(classes + 1)
    return with_background or facts.has_labels_for(classes)


def _follows_the_grids(facts: Facts, head: Head) -> bool:
    """Whether the rows' centres are places in the picture, as opposed to offsets in a cell."""
    cells = yolo_cells(facts, head.rows)
    if cells is None:
        return False
    table = head.output.whole(facts.trial()).reshape(head.output.sample)
    across = table[0] if head.turned else table[:, 0]
    return bool(np.ptp(across) > 0 and np.corrcoef(across, cells[:, 0] * cells[:, 2])[0, 1] > 0.9)


def _known_kind(facts: Facts) -> str | None:
    """The kind, where the metadata, the grids and the labels leave only one."""
    head = _head(facts, usually_turned=True)
    if head is None or len(facts.outputs) > 1:
        return None
    if facts.metadata.is_ultralytics:
        return "yolov8"
    if head.anchors == 3:
        return "yolov5"
    plain, with_objectness = _has_labels(facts, head.width - 4), _has_labels(facts, head.width - 5)
    if not head.anchors:  # Five or six columns could as well be finished boxes.
        if facts.task != "detect" or plain == with_objectness or head.output.shape[-1] in (5, 6):
            return None
        return "yolov8" if plain else "yolov5"
    if plain != with_objectness:  # YOLOv6 and YOLOX both have an objectness.
        return "yolov8" if plain else None
    if head.turned:
        return None if head.width in (_COCO_POSE, _COCO_WITH_OBJECTNESS) else "yolov8"
    return "yolov8" if head.width == _COCO and _follows_the_grids(facts, head) else None


class _Yolo(TableDetector):
    makers: ClassVar[str]
    #: What follows the box in a row.
    columns: ClassVar[tuple[str, ...]] = ("objectness", "scores")
    usually_turned: ClassVar[bool] = False
    may_have_background = False

    @classmethod
    def layouts(cls, facts: Facts) -> Iterator[Layout]:
        head = _head(facts, cls.usually_turned)
        if head is None or (classes := cls._classes(facts, head)) < 1:
            return
        known = _known_kind(facts)
        # These differ by one column, so each would give an answer for the other.
        if known in (None, cls.kind) or facts.has_labels_for(classes):
            yield Layout(f"{cls.makers} (classes: {classes})", known=known == cls.kind)

    @classmethod
    def _classes(cls, facts: Facts, head: Head) -> int:
        """How many the head has if it is of this kind, or 0 if it cannot be."""
        return head.width - 4 - cls.columns.count("objectness")

    def __init__(self, facts: Facts, keypoints: int = 0) -> None:
        head = _head(facts, self.usually_turned)
        assert head is not None
        self._head = head
        columns = [*box_columns(facts, "cxcywh"), *self.columns]
        fields = fields_of(columns, head.output, head.width, head.turned, keypoints)
        super().__init__(facts, fields, f"{self.kind} head")

    def _check(self, trial: Sequence[Array]) -> None:
        centres = self._boxes(trial, slice(None))[:, 0]
        if not self._is_proven and centres.min(initial=0) < -abs(centres.max(initial=0)) / 2:
            advice = "If it is YOLOX, use `decode: {kind: yolox}`."
            self._output.broken("has offsets from a grid or from anchors in place of boxes", advice)
        super()._check(trial)
        assert self._fields.scores is not None
        scores, head = self._fields.scores.real(trial), self._head
        if "objectness" not in self.columns and head.anchors and (scores[:, 0] == 1).all():
            advice = "If it is YOLOv6, use `decode: {kind: yolov5}`."
            self._output.broken("has an objectness where its first class should be", advice)
        # No float score is ever exactly 0 or 1 in every row, as a class id is.
        has_ids = self._output.spec.dtype.kind == "f" and not (scores[:, -1] % 1).any()
        if has_ids and not head.anchors and self._output.shape[-1] == 6:
            self._output.broken("looks like a list of finished boxes", CORRECT_IT)


class YoloV5(_Yolo):
    kind, makers = "yolov5", "YOLOv5, YOLOv6 and YOLOv7"
    needs = "one head of [1, N, 5 + classes], or with its labels, of [1, 5 + classes, N]"


class YoloV8(_Yolo):
    kind, makers = "yolov8", "YOLOv8, YOLO11 and YOLO26"
    needs = "one head of [1, 4 + classes, N], in either order"
    columns: ClassVar[tuple[str, ...]] = ("scores",)
    usually_turned = True


class YoloV8Pose(YoloV8):
    task, makers = "pose", "the pose models of YOLOv8, YOLO11 and YOLO26"
    needs = "one head of [1, 4 + classes + keypoints, N], in either order"
    columns = ("scores", "keypoints")

    @classmethod
    def _classes(cls, facts: Facts, head: Head) -> int:
        is_offered = head.width == _COCO_POSE and not facts.decode.kind and not _known_kind(facts)
        shape = cls._keypoints(facts, head)
        if shape is None or not head.anchors or not (facts.task == cls.task or is_offered):
            return 0
        return head.width - 4 - math.prod(shape)

    @staticmethod
    def _keypoints(facts: Facts, head: Head) -> tuple[int, int] | None:
        return keypoint_shape(facts, head.width - 4 - (len(facts.labels) or 1))

    def __init__(self, facts: Facts) -> None:
        head = _head(facts, self.usually_turned)
        shape = head and self._keypoints(facts, head)
        assert shape
        self.keypoint_size = shape[1]
        super().__init__(facts, math.prod(shape))


class YoloX(_Yolo):
    kind, makers = "yolox", "YOLOX"
    needs = f"{YoloV5.needs}, where N counts the cells at strides 8, 16 and 32"

    @classmethod
    def _classes(cls, facts: Facts, head: Head) -> int:
        return super()._classes(facts, head) if head.anchors == 1 else 0

    def __init__(self, facts: Facts) -> None:
        head = _head(facts, self.usually_turned)
        cells = yolo_cells(facts, head.rows) if head else None
        assert head is not None and cells is not None
        self._cells = cells
        table = head.output.whole(facts.trial()).reshape(head.output.sample)
        sides = table[2:4] if head.turned else table[:, 2:4]
        if sides.max() > _LARGEST_LOGARITHM or _follows_the_grids(facts, head):
            raise facts.misfit(
                "its boxes are already decoded",
                "For YOLOv6, or a YOLOX that was exported so, use `decode: {kind: yolov5}`. YOLOX "
                "then needs `preprocess: {color: bgr, std: 1, fit: letterbox, align: top-left}`.",
            )
        super().__init__(facts)
        self._units = "pixels"

    def _boxes(self, outputs: Sequence[Array], rows: Any) -> Array:
        boxes, cells = super()._boxes(outputs, rows), self._cells[rows]
        boxes[:, 0] += cells[:, :2]
        boxes[:, 1] = np.exp(boxes[:, 1].clip(max=_LARGEST_LOGARITHM))
        return np.asarray(boxes * cells[:, 2, None, None])
