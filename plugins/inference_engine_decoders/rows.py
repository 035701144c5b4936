"""Boxes in rows that `columns` describes, and the exports that list finished boxes so."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence

from inference_engine.errors import InputError
from inference_engine.vision import Facts, Layout, Output
from inference_engine_decoders.maps import yolo_anchors
from inference_engine_decoders.table import BOX_ORDERS, Field, Fields, TableDetector

_CORNERS = ["x1", "y1", "x2", "y2"]
#: Published lists of finished boxes, by who writes them. YOLOv10's has a kind of its own.
_EXPORTS = {
    "YOLO-NAS": ["batch", *_CORNERS, "score", "class"],
    "YOLOv7": ["batch", *_CORNERS, "class", "score"],
    "Caffe's and OpenVINO's DetectionOutput": ["batch", "class", "score", *_CORNERS],
    "Ultralytics' RT-DETR": ["cx", "cy", "w", "h", "score", "class"],
    "PaddleDetection": ["class", "score", *_CORNERS],
    "detectors of one class, such as MMDetection's": [*_CORNERS, "score"],
}
_WITH_CLASSES_APART = {"MMDeploy": [*_CORNERS, "score"]}
_FORMS = (BOX_ORDERS["xyxy"], BOX_ORDERS["xywh"], BOX_ORDERS["cxcywh"])
#: The columns that a user may name besides a box's. `_` is one that is not used.
_OTHER_COLUMNS = {"score", "class", "scores", "objectness", "batch"}


def fields_of(
    columns: Sequence[str], output: Output, width: int, turned: bool = False, keypoints: int = 0
) -> Fields:
    """`keypoints` takes that many numbers, and `scores` those that the other columns leave."""
    sizes = {"keypoints": keypoints}
    sizes["scores"] = width - sum(sizes.get(name, 1) for name in columns if name != "scores")
    fields, start = {}, 0
    for name in columns:
        end = start + sizes.get(name, 1)
        fields[name] = Field(output, width, slice(start, end) if name in sizes else start, turned)
        start = end
    anchor, box = next(form for form in _FORMS if fields.keys() >= set(form[1]))
    return Fields(
        box=Field(output, width, [fields[name].columns for name in box], turned),
        anchor=anchor,
        score=fields.get("score"),
        class_id=fields.get("class"),
        scores=fields.get("scores"),
        objectness=fields.get("objectness"),
        batch=fields.get("batch"),
        keypoints=fields.get("keypoints"),
    )


def box_columns(facts: Facts, usual: str) -> tuple[str, ...]:
    return BOX_ORDERS[facts.decode.box_order or usual][1]


def keypoint_shape(facts: Facts, numbers: int) -> tuple[int, int] | None:
    """How many keypoints there are, and the numbers in each. Unless stated, they fill `numbers`."""
    stated = facts.metadata.properties.get("kpt_shape", "")
    if match := re.fullmatch(r"[\[(]([1-9]\d{0,3}), *([23])[])]", stated):
        return int(match[1]), int(match[2])
    return (numbers // 3, 3) if numbers > 0 and numbers % 3 == 0 else None


def is_flat_list(facts: Facts, output: Output) -> bool:
    """Whether its number of rows varies though the number of pictures cannot."""
    shape = output.spec.shape
    varies = len(shape) == 2 and shape[0] == -1 and facts.inputs[0].shape[:1] != (-1,)
    return varies and output.shape[-1] in (6, 7)


def _tables(facts: Facts) -> list[Output]:
    """The outputs of [N, width], perhaps after axes of 1."""
    return [
        output
        for output in facts.outputs
        if output.spec.dtype.kind in "iuf" and output.shape[1:] and set(output.shape[:-2]) <= {1}
    ]


def _class_list(facts: Facts, table: Output, rows: int) -> Output | None:
    """Another output that has one number for each row."""
    lists = [o for o in facts.outputs if o is not table and math.prod(o.shape) == rows]
    return lists[0] if len(lists) == 1 and lists[0].spec.dtype.kind in "iuf" else None


def _count(facts: Facts) -> Output | None:
    """An output of one integer, which says how many rows are filled."""
    counts = [o for o in facts.outputs if math.prod(o.shape) == 1 and o.spec.dtype.kind == "i"]
    return counts[0] if len(counts) == 1 and not counts[0].spec.quantization else None


class Rows(TableDetector):
    kind = "rows"
    needs = "one table of [N, columns], with a number for each of its `columns`"

    @classmethod
    def layouts(cls, facts: Facts) -> Iterator[Layout]:
        if facts.decode.columns:
            yield Layout("the columns that are given", known=True)
            return
        for table in _tables(facts):
            *_, rows, width = table.shape
            is_a_row_of_scores = table.spec.shape == (1, width)
            if is_a_row_of_scores or yolo_anchors(facts, rows):
                continue
            exports = _WITH_CLASSES_APART if _class_list(facts, table, rows) else _EXPORTS
            for makers, columns in exports.items():
                if len(columns) == width:
                    yield Layout(makers, {"columns": columns})

    def __init__(self, facts: Facts) -> None:
        columns = facts.decode.columns or ()
        _check_columns(columns)
        table, turned = _find_table(facts, columns)
        rows, width = reversed(table.shape[-2:]) if turned else table.shape[-2:]
        fields = fields_of(columns, table, width, turned)
        fields = fields._replace(total=_count(facts) if rows > 1 else None)
        others = [output for output in facts.outputs if output not in (table, fields.total)]
        if "score" in columns and "class" not in columns and others:
            if (classes := _class_list(facts, table, rows)) is None:
                raise facts.misfit(
                    "no column and no other output holds the classes", "Add `class`."
                )
            fields = fields._replace(class_id=Field(classes))
        if "scores" not in columns and "objectness" not in columns:
            self.overlap = None
        super().__init__(facts, fields, f"rows of {' '.join(columns)}")


def _check_columns(columns: Sequence[str]) -> None:
    named = [name for name in columns if name != "_"]
    box = set(named) - _OTHER_COLUMNS
    has_box = any(box == set(names) for _, names in _FORMS)
    scores = set(named) & {"score", "class", "scores"}
    has_scores = scores in ({"score"}, {"score", "class"}, {"scores"})
    if not (has_box and has_scores) or len(set(named)) < len(named):
        raise InputError(
            f"columns=[{', '.join(columns)}] is not valid.",
            advice="Name once each: a box (x1, y1, x2, y2; or cx, cy, w, h; or x, y, w, h), and "
            "either score and perhaps class, or scores. There may also be objectness, batch, and "
            "_ for any column that is not used.",
        )


def _find_table(facts: Facts, columns: Sequence[str]) -> tuple[Output, bool]:
    """The output, and whether its boxes run along its last axis."""
    tables, width = _tables(facts), len(columns)
    found = [(table, False) for table in tables if table.shape[-1] == width]
    found = found or [(table, True) for table in tables if table.shape[-2] == width]
    if "scores" in columns:
        # Then the width is open. The labels give it, or else it is the shorter side. That may come
        # first only before the cells of a grid, since a list may have fewer rows than classes.
        sides = [(table, turned) for table in tables for turned in (False, True)]
        widths = {side: side[0].shape[-2 if side[1] else -1] for side in sides}
        sides = sorted((side for side in sides if widths[side] >= width), key=widths.__getitem__)
        labelled = [side for side in sides if facts.has_labels_for(widths[side] - width + 1)]
        found = (labelled or sides)[:1] if len(tables) == 1 else labelled
        is_turned_by_size = not labelled and len(sides) == 2 and found and found[0][1]
        if is_turned_by_size and not yolo_anchors(facts, tables[0].shape[-1]):
            raise facts.misfit("either axis could hold the boxes", "Give its labels.")
    if len(found) != 1:
        raise facts.misfit(f"no one of them has rows of {width} columns", "Correct `columns`.")
    return found[0]


class YoloV10(TableDetector):
    """Finished boxes, as YOLOv10 gives them, and any Ultralytics model that is end to end."""

    kind, overlap = "yolov10", None
    needs = "one list of [1, N, 6]: a box, a score and a class"

    @classmethod
    def layouts(cls, facts: Facts) -> Iterator[Layout]:
        tables = _tables(facts)
        if len(facts.outputs) != 1 or not tables or cls._keypoints(facts) is None:
            return
        if tables[0].spec.shape == (1, 6):
            return  # A classifier's row.
        if facts.metadata.properties.get("head") == "RTDETRDecoder":
            yield Layout("Ultralytics' RT-DETR", {"box_order": "cxcywh"}, known=True)
        else:
            makers = "YOLOv10, and Ultralytics' exports with nms or end2end"
            yield Layout(makers, known=facts.metadata.lists_finished_boxes)

    @classmethod
    def _keypoints(cls, facts: Facts) -> tuple[int, int] | None:
        """As `keypoint_shape`. None where the rows have another width."""
        return (0, 3) if facts.outputs[0].shape[-1] == 6 else None

    def __init__(self, facts: Facts) -> None:
        output, shape = facts.outputs[0], self._keypoints(facts)
        assert shape is not None
        count, self.keypoint_size = shape
        columns = [*box_columns(facts, "xyxy"), "score", "class"]
        if count:
            columns.append("keypoints")
        fields = fields_of(columns, output, output.shape[-1], keypoints=math.prod(shape))
        super().__init__(facts, fields, "yolov10 list")


class YoloV10Pose(YoloV10):
    task = "pose"
    needs = "one list of [1, N, 6 + keypoints]"

    @classmethod
    def _keypoints(cls, facts: Facts) -> tuple[int, int] | None:
        numbers = facts.outputs[0].shape[-1] - 6
        is_meant = facts.decode.kind or facts.metadata.lists_finished_boxes
        shape = keypoint_shape(facts, numbers) if facts.task == cls.task and is_meant else None
        return shape if shape and math.prod(shape) == numbers else None
