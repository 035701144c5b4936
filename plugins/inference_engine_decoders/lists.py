"""Boxes in one output and their scores in another, perhaps with classes and a count."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from inference_engine.tensors import Array
from inference_engine.vision import Facts, Layout, Output
from inference_engine_decoders.detector import SURELY_PIXELS, Candidates
from inference_engine_decoders.graph import post_process
from inference_engine_decoders.scoring import SLACK
from inference_engine_decoders.table import BOX_ORDERS, Field, Fields, TableDetector

#: Where MediaPipe keeps the anchors that a model's boxes are offsets from.
ANCHORS = "DETECTOR_METADATA"
#: More than a blank picture could hold objects.
_MANY_BOXES = 50
#: A DETR has a few hundred boxes, and a grid of anchors thousands.
_MOST_QUERIES = 1000
_X_FIRST, _Y_FIRST = (0, 1, 2, 3), (1, 0, 3, 2)
_WORDS_FOR_SCORES = ("score", "logit", "conf", "prob", "class", "cls")
_TENSORFLOWS_NAMES = ("TFLite_Detection_PostProcess", "detection_boxes")


class Roles(NamedTuple):
    boxes: Output
    scores: Output
    classes: Output | None = None
    total: Output | None = None
    #: Whether nothing but their order tells the scores from the classes.
    by_order: bool = False


def find_roles(facts: Facts) -> Roles | None:
    """None where the outputs are no such list."""
    outputs, described = list(facts.outputs), facts.metadata.outputs

    def is_called(output: Output, role: str, *words: str) -> bool:
        if described and described[output.index].role == role:
            return True
        return any(word in output.spec.name.lower() for word in words)

    if len(outputs) == 4 and (operator := post_process(facts)):
        by_name = {output.spec.name: output for output in outputs}
        if len(by_name) == 4 and set(operator.outputs) == by_name.keys():
            boxes, classes, scores, total = (by_name[name] for name in operator.outputs)
            return Roles(boxes, scores, classes, total)
    # Shapes come first: some published files' metadata lists the outputs in another order.
    fours = [o for o in outputs if len(o.shape) > 1 and o.shape[-1] == 4 and len(o.sample) < 3]
    if not fours or not all(o.spec.dtype.kind in "iuf" for o in outputs):
        return None

    def likeness_to_boxes(output: Output) -> tuple[int, bool, bool]:
        is_named_scores = any(word in output.spec.name.lower() for word in _WORDS_FOR_SCORES)
        return len(output.shape), not is_named_scores, is_called(output, "boxes", "box", "dets")

    boxes = max(fours, key=likeness_to_boxes)  # The scores of four classes have their shape.
    rows, count = math.prod(boxes.shape[:-1]), None
    outputs.remove(boxes)
    if len(outputs) == 3:
        count = min(outputs, key=lambda o: (math.prod(o.shape) != 1, len(o.shape), _is_real(o)))
        outputs.remove(count)
    if len(outputs) == 1 and rows in outputs[0].shape and len(outputs[0].sample) < 3:
        return Roles(boxes, outputs[0]) if _is_real(outputs[0]) else None
    has_two_lists = [math.prod(o.shape) for o in outputs] == [rows, rows]
    if not has_two_lists or (count and math.prod(count.shape) != 1):
        return None

    def likeness_to_classes(output: Output) -> tuple[bool, bool, bool]:
        is_named = is_called(output, "classes", "class", "label")
        return not _is_real(output), not is_called(output, "scores", "score"), is_named

    # TensorFlow 1 gives boxes, classes, scores, count; 2 gives scores, boxes, count, classes.
    usual = outputs[::-1] if boxes.index == 0 else outputs
    scores, classes = sorted(usual, key=likeness_to_classes)
    by_order = likeness_to_classes(scores) == likeness_to_classes(classes)
    return Roles(boxes, scores, classes, count, by_order)


def _is_real(output: Output) -> bool:
    return output.spec.dtype.kind == "f" or output.spec.quantization is not None


def _is_said_to_be_ssd(facts: Facts, roles: Roles) -> bool:
    """By the operator, the metadata or the names that TensorFlow gives."""
    is_named = roles.boxes.spec.name.startswith(_TENSORFLOWS_NAMES) and _has_ssd_types(roles)
    return bool(post_process(facts) or _stated_format(facts)) or is_named


def _has_ssd_types(roles: Roles) -> bool:
    """Only TensorFlow gives its classes as real numbers. Other exports give integers."""
    return roles.classes is not None and _is_real(roles.classes)


def _is_ssd(facts: Facts, roles: Roles) -> bool:
    if roles.total is None:
        return False
    # A compiler may hide the operator and drop the names, but keeps its four real outputs.
    is_onnx = facts.model is not None and facts.model.format == "onnx"
    is_like_it = _has_ssd_types(roles) and _is_real(roles.total) and roles.total.index > 0
    return _is_said_to_be_ssd(facts, roles) or (is_like_it and not is_onnx)


def _stated_format(facts: Facts) -> tuple[Sequence[int], str, str] | None:
    """The order, the anchor and the units of the boxes, as the metadata gives them."""
    for output in facts.metadata.outputs:
        if stated := output.boxes:
            return stated.order, stated.kind, "pixels" if stated.pixels else "fractions"
    return None


def listed_fields(roles: Roles, order: Sequence[int], anchor: str) -> Fields:
    box = Field(roles.boxes, 4, list(order))
    if roles.classes:
        return Fields(box, anchor, Field(roles.scores), Field(roles.classes), total=roles.total)
    rows, shape = math.prod(roles.boxes.shape[:-1]), roles.scores.shape
    if len(shape) < len(roles.boxes.shape):
        return Fields(box, anchor, scores=Field(roles.scores, 1, slice(None)))
    turned = shape[-2] != rows
    classes = shape[-2] if turned else shape[-1]
    return Fields(box, anchor, scores=Field(roles.scores, classes, slice(None), turned))


class _Listed(TableDetector):
    def __init__(self, facts: Facts, roles: Roles, what: str) -> None:
        order, anchor, units = _stated_format(facts) or (_Y_FIRST, "corners", None)
        if name := facts.decode.box_order:
            order, anchor = _Y_FIRST if name == "yxyx" else _X_FIRST, BOX_ORDERS[name][0]
        self._is_order_open, self._is_swapped = roles.by_order, False
        super().__init__(facts, listed_fields(roles, order, anchor), what, units)

    def _told_apart(self, scores: Array, class_ids: Array) -> tuple[Array, Array]:
        """The usual order holds until the values contradict it, and the other from then on."""
        if self._is_order_open:
            score, class_id = self._fields.score, self._fields.class_id
            assert score is not None and class_id is not None
            is_usual = _could_be(scores, class_ids, class_id.output)
            if is_usual != _could_be(class_ids, scores, score.output):
                self._is_swapped, self._is_order_open = not is_usual, False
        return (class_ids, scores) if self._is_swapped else (scores, class_ids)


def _could_be(scores: Array, class_ids: Array, holder_of_ids: Output) -> bool:
    """No score goes past 1, and no id has a fraction beyond its quantisation's rounding."""
    quantization = holder_of_ids.spec.quantization
    rounding = np.max(quantization.scale) / 2 if quantization else 0
    has_fractions = (abs(class_ids - class_ids.round()) > rounding).any()
    return not has_fractions and scores.max(initial=0) <= 1 + SLACK


class Ssd(_Listed):
    kind, threshold, overlap = "ssd", 0.4, None
    may_have_background = False
    needs = "the four outputs of TFLite_Detection_PostProcess: boxes, classes, scores and a count"

    @classmethod
    def layouts(cls, facts: Facts) -> Iterator[Layout]:
        if (roles := find_roles(facts)) and roles.total:
            known = _is_ssd(facts, roles)
            if known or _has_ssd_types(roles) or (facts.decode.kind and facts.decode.box_order):
                yield Layout("TensorFlow's SSD and EfficientDet", known=known)

    def __init__(self, facts: Facts) -> None:
        roles, operator, decode = find_roles(facts), post_process(facts), facts.decode
        assert roles is not None and roles.classes is not None
        self.classes = operator.classes if operator else None
        # TensorFlow's own exports, and ONNX files made of them, add 1 to the operator's ids.
        has_their_name = roles.classes.spec.name.startswith("detection_classes")
        self._from_one = has_their_name and not self.classes
        is_stated = decode.kind or decode.box_order or decode.units
        self._is_by_types = not (is_stated or _is_said_to_be_ssd(facts, roles))
        super().__init__(facts, roles, "SSD outputs")
        self.steps += ", classes from 1" if self._from_one else ""

    def name_classes(self, facts: Facts) -> tuple[str, ...]:
        """The operator leaves the background out and counts from 0. Label maps count it as 0."""
        count = self.classes
        if not facts.labels or self._background is not None:
            return super().name_classes(facts)
        is_extra = facts.starts_with_background and not (count and facts.has_labels_for(count))
        if facts.labels_start_at_one or is_extra:
            names = self._names(facts, count and count + 1)[1:]
        else:
            names = super().name_classes(facts)
        return ("", *names) if self._from_one else names

    def _candidates(self, outputs: Sequence[Array]) -> Candidates:
        found = super()._candidates(outputs)
        if self._is_by_types and not self._units and found.corners.max(initial=0) > SURELY_PIXELS:
            advice = "Add `decode: {box_order: xyxy}` to its descriptor, or the order that it has."
            self._output.broken("has boxes in pixels, so it is not TensorFlow's SSD", advice)
        return found


class Boxes(_Listed):
    kind = "boxes"
    needs = "boxes [1, N, 4] and scores [1, N, classes] or [1, N], perhaps with classes [1, N]"

    @classmethod
    def layouts(cls, facts: Facts) -> Iterator[Layout]:
        roles = find_roles(facts)
        if roles is None or ANCHORS in facts.metadata.custom:
            return
        if _is_ssd(facts, roles) and not facts.decode.kind:
            return
        if facts.decode.box_order or _stated_format(facts):
            yield Layout("boxes in the order that is given", known=True)
        elif roles.classes and _takes_a_size(facts):
            yield Layout("RT-DETR and D-FINE", {"box_order": "xyxy"}, known=True)
        elif roles.classes:
            yield Layout("YOLO-NAS, EfficientNMS and torchvision", {"box_order": "xyxy"})
            if _has_ssd_types(roles) and not roles.total:
                yield Layout("TensorFlow", {"box_order": "yxyx"})
        else:
            centred = {"box_order": "cxcywh"}
            last = roles.scores.shape[-1] - 1
            yield Layout("PyTorch SSDs, NanoDet and YOLO-NAS", {"box_order": "xyxy"})
            yield Layout("TensorFlow", {"box_order": "yxyx"})
            yield Layout("RT-DETR, D-FINE and RF-DETR", centred | {"activation": "sigmoid"})
            yield Layout("DETR and YOLOS", centred | {"activation": "softmax", "background": last})

    def __init__(self, facts: Facts) -> None:
        roles = find_roles(facts)
        assert roles is not None
        if roles.total:
            self.threshold = Ssd.threshold
        gives_logits = facts.decode.activation in ("sigmoid", "softmax")
        has_queries = math.prod(roles.boxes.shape[:-1]) <= _MOST_QUERIES
        is_detr = facts.decode.box_order == "cxcywh" and gives_logits and has_queries
        # A count shows that the model has suppressed, and a DETR is trained to need no suppression.
        if roles.total or is_detr or _takes_a_size(facts):
            self.overlap = None
        super().__init__(facts, roles, "boxes and scores")

    def name_classes(self, facts: Facts) -> tuple[str, ...]:
        names, field = super().name_classes(facts), self._fields.scores
        if field and self._background is None:
            chances = self._scoring.activated(field.real(facts.trial()))
            if len(chances) >= _MANY_BOXES and np.allclose(chances.sum(1), 1, atol=SLACK):
                raise facts.misfit(
                    "the scores of every box add up to 1, so one class stands for no object",
                    "Add its id as `background` to `decode`: an SSD's is 0, and DETR's is "
                    f"{chances.shape[1] - 1}. RT-DETR has none, and needs `activation: sigmoid`.",
                )
        return names


def _takes_a_size(facts: Facts) -> bool:
    pairs = (spec for spec in facts.inputs if spec.shape[-1:] == (2,))
    return any(spec.dtype.kind == "i" or spec.name == "orig_target_sizes" for spec in pairs)
