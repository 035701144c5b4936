"""What all decoders of boxes share, and those for outputs that list boxes beside their scores."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from inference_engine._util.text import listing
from inference_engine.models.decode import BOX_ORDERS
from inference_engine.models.labels import fit_labels, fits
from inference_engine.models.metadata import BoxFormat
from inference_engine.models.tflite.flatbuffer import Table
from inference_engine.models.tflite.read import read_outline
from inference_engine.pictures.fitter import Origin
from inference_engine.pictures.pixels import opencv
from inference_engine.runner import Model
from inference_engine.tensors import Array
from inference_engine.vision.outputs import Decoder, Facts, Output
from inference_engine.vision.results import Detections

#: Suppression takes quadratic time, so only the best candidates go into it.
_CANDIDATES = 4096
#: No box in fractions reaches this far, and no model's boxes in pixels all stay within it.
_LARGEST_FRACTION = 4
#: How far quantisation can take a probability beyond 0 to 1.
_SLACK = 0.05
_ORDERS = {
    "xyxy": ((0, 1, 2, 3), "corners"),
    "yxyx": ((1, 0, 3, 2), "corners"),
    "xywh": ((0, 1, 2, 3), "upper left"),
    "cxcywh": ((0, 1, 2, 3), "center"),
}
_BY_HAND = "Export it with its decoding, or decode the outputs of session.run yourself."
_NO_CLASS = ("", "???", "background")
_ANY_ORDER = listing(BOX_ORDERS, "or")


class Candidates(NamedTuple):
    boxes: Array
    scores: Array
    class_ids: Array
    #: The largest coordinate of any box in the output, which tells pixels from fractions.
    reach: float


class Detector(Decoder):
    #: The defaults of this kind.
    box_order: ClassVar[str | None] = None
    threshold: ClassVar[float] = 0.25
    overlap: ClassVar[float | None] = 0.45

    def __init__(self, facts: Facts, boxes: Output, what: str) -> None:
        decode, described = facts.decode, facts.metadata.outputs
        stated: BoxFormat | None = described[boxes.index].boxes if described else None
        self._pixels = decode.units == "pixels" if decode.units else stated and stated.pixels
        if stated and not decode.box_order:
            self._order, self._anchor = stated.order, stated.kind
        elif order := decode.box_order or self.box_order:
            self._order, self._anchor = _ORDERS[order]
        else:
            raise facts.misfit(
                "nothing says in what order a box's four numbers are",
                f"Add `decode: {{box_order: ORDER}}` to its descriptor: {_ANY_ORDER}.",
            )
        self._threshold = self.threshold if decode.threshold is None else decode.threshold
        self._overlap = self.overlap if decode.overlap is None else decode.overlap
        self._top, self._background, self._cv2 = decode.top, decode.background, opencv()
        self.steps = f"{what}, threshold {self._threshold:g}"
        self.steps += "" if self._overlap is None else f", overlap {self._overlap:g}"

    def __call__(self, outputs: Sequence[Array], origin: Origin) -> Detections:
        boxes, scores, class_ids, reach = self._candidates(outputs)
        placement, wanted = origin.placement, scores >= self._threshold
        if self._background is not None:
            wanted &= class_ids != self._background
        best = np.flatnonzero(wanted)
        best = best[np.argsort(-scores[best], kind="stable")[:_CANDIDATES]]
        corners = self._corners(boxes[best])
        if not (reach > _LARGEST_FRACTION if self._pixels is None else self._pixels):
            corners *= placement.canvas
        if self._overlap is not None and len(best) > 1:
            kept = self._unsuppressed(corners, scores[best], class_ids[best])
            best, corners = best[kept], corners[kept]
        x, y, width, height = placement.target
        scale, offset = placement.to_source()
        corners = corners.clip((x, y), (x + width, y + height))
        # A box that lay wholly in a letterbox's bar has no area left.
        inside = np.flatnonzero((corners[:, 1] > corners[:, 0]).all(1))[: self._top]
        best, corners = best[inside], (corners[inside] * scale + offset).clip(0, placement.source)
        class_ids = class_ids[best].astype(np.int64)
        return Detections(
            size=placement.source,
            color=origin.color,
            class_ids=class_ids,
            scores=scores[best],
            labels=self.labels(class_ids.tolist()),
            boxes=corners.reshape(-1, 4).astype(np.float32),
        )

    def _candidates(self, outputs: Sequence[Array]) -> Candidates:
        """Real values, for at least those boxes that reach the threshold."""
        raise NotImplementedError

    def _corners(self, boxes: Array) -> Array:
        """[N, 2, 2]: the upper left and the lower right, each as x, y."""
        corners = boxes[:, self._order].astype(np.float64).reshape(-1, 2, 2)
        if self._anchor == "center":
            corners[:, 0] -= corners[:, 1] / 2
        if self._anchor != "corners":
            corners[:, 1] += corners[:, 0]
        return corners

    def _unsuppressed(self, corners: Array, scores: Array, class_ids: Array) -> Array:
        # OpenCV keeps classes apart by shifting them, which needs coordinates from 0 up.
        rectangles = np.hstack([corners[:, 0] - corners.min(), corners[:, 1] - corners[:, 0]])
        ids = class_ids.astype(np.int32)
        kept = self._cv2.dnn.NMSBoxesBatched(rectangles, scores, ids, 0, self._overlap)
        return np.sort(np.asarray(kept, np.intp).ravel())

    def _best_classes(
        self, table: Array, output: Output, factor: Array | float = 1
    ) -> tuple[Array, Array, Array]:
        """The rows of stored [N, classes] that reach the threshold, their scores and classes."""
        if self._background is not None and self._background < table.shape[1]:
            table = table.copy()
            table[:, self._background] = table.min(initial=0)
        scores = output.real(table.max(1)) * factor
        if np.isnan(scores).any():
            output.broken()
        rows = np.flatnonzero(scores >= self._threshold)
        return rows, scores[rows], table[rows].argmax(1)

    def _check_trial(self, facts: Facts, boxes: Array, scores: Array) -> None:
        if scores.size and not -_SLACK <= scores.min() <= scores.max() <= 1 + _SLACK:
            span = f"{scores.min():.3g} to {scores.max():.3g}"
            raise facts.misfit(f"what should be scores from 0 to 1 runs from {span}", _BY_HAND)
        corners = self._corners(boxes)
        if 4 * (corners[:, 1] < corners[:, 0]).any(1).sum() > len(corners):
            raise facts.misfit(
                "many of its boxes end before they begin, so they are in another order, or are "
                "offsets from anchors",
                f"Correct its `box_order` if that is wrong. {_BY_HAND}",
            )


class _Listed(Detector):
    """Boxes in one output and their scores in another, perhaps with classes and a count."""

    def __init__(self, facts: Facts, what: str) -> None:
        roles = self._roles(facts)
        self._boxes, self._scores = roles["boxes"], roles["scores"]
        self._classes, self._count = roles.get("classes"), roles.get("count")
        super().__init__(facts, self._boxes, what)
        if self._classes and self._classes.spec.quantization is None:
            outputs = facts.trial()
            if all((each.whole(outputs) % 1 > 0).any() for each in (self._scores, self._classes)):
                raise facts.misfit("neither list holds whole class ids", _BY_HAND)

    @classmethod
    def is_certain(cls, facts: Facts) -> bool:
        return True

    @staticmethod
    def _roles(facts: Facts) -> dict[str, Output]:
        """Each output by its role, or nothing where they are no such list."""
        outputs, described = list(facts.outputs), facts.metadata.outputs

        def said(output: Output, role: str, *words: str) -> bool:
            if described and described[output.index].role == role:
                return True
            return any(word in output.spec.name.lower() for word in words)

        # Shapes come first: some published files' metadata lists the outputs in another order.
        fours = [o for o in outputs if len(o.shape) > 1 and o.shape[-1] == 4 and len(o.sample) < 3]
        if not fours or not all(o.spec.dtype.kind in "iuf" for o in outputs):
            return {}
        boxes = max(fours, key=lambda o: (len(o.shape), said(o, "boxes", "box")))
        rows, roles = math.prod(boxes.shape[:-1]), {"boxes": boxes}
        outputs.remove(boxes)
        if len(outputs) == 3:
            roles["count"] = min(outputs, key=lambda o: (math.prod(o.shape), len(o.shape)))
            outputs.remove(roles["count"])
        if len(outputs) == 1 and rows in outputs[0].shape and len(outputs[0].sample) < 3:
            return roles | {"scores": outputs[0]}
        sizes = {math.prod(o.shape) for o in outputs}
        if (
            len(outputs) != 2
            or sizes != {rows}
            or math.prod(roles.get("count", boxes).shape) not in (1, 4 * rows)
        ):
            return {}
        # TensorFlow 1 gives boxes, classes, scores, count; 2 gives scores, boxes, count, classes.
        classes, scores = outputs if boxes.index == 0 else outputs[::-1]
        if said(classes, "scores", "score") or said(scores, "classes", "class", "label"):
            classes, scores = scores, classes
        return roles | {"scores": scores, "classes": classes}

    def _candidates(self, outputs: Sequence[Array]) -> Candidates:
        boxes = self._boxes.whole(outputs).reshape(-1, 4)
        if self._classes is None:
            rows, scores, class_ids = self._best_classes(self._table(outputs), self._scores)
        else:
            count = len(boxes) if self._count is None else self._count.whole(outputs).item()
            if not 0 <= count <= len(boxes):
                (self._count or self._boxes).broken(f"counts {count:g} of {len(boxes)} boxes")
            # The rows past the count hold an earlier picture's values.
            rows = np.arange(round(count))
            scores, class_ids = (
                o.whole(outputs).ravel()[rows] for o in (self._scores, self._classes)
            )
            if np.isnan(scores + class_ids).any():
                self._scores.broken()
            if (class_ids % 1).any() or scores.max(initial=0) > 1 + _SLACK:
                if (scores % 1).any():
                    if self._classes.spec.quantization is None:
                        self._classes.broken("holds fractions in place of classes")
                else:
                    scores, class_ids = class_ids, scores
            boxes, class_ids = boxes[rows], class_ids.round()
        if math.isnan(reach := boxes.max(initial=0)):
            self._boxes.broken()
        return Candidates(boxes[rows], scores, class_ids, reach)

    def _table(self, outputs: Sequence[Array]) -> Array:
        """The stored scores as [N, classes]."""
        scores, rows = self._scores.stored(outputs), outputs[self._boxes.index].size // 4
        if scores.size == rows:
            return scores.reshape(rows, 1)
        scores = scores.reshape(scores.shape[-2:])
        return scores if len(scores) == rows else scores.T


class Ssd(_Listed):
    needs = "the four outputs of TFLite_Detection_PostProcess: boxes, classes, scores and a count"
    box_order, threshold, overlap = "yxyx", 0.4, None

    def __init__(self, facts: Facts) -> None:
        super().__init__(facts, "SSD outputs")
        self.classes = _declared_classes(facts.model)
        # TensorFlow's own exports, and ONNX files made of them, add 1 to the operator's ids.
        assert self._classes is not None
        self._from_one = self._classes.spec.name.startswith("detection_classes")
        self._from_one &= self.classes is None
        self.steps += ", classes from 1" if self._from_one else ""

    def name_classes(self, labels: Sequence[str]) -> None:
        # The operator leaves the background out and counts from 0. Label maps count it as 0.
        has_background = bool(labels) and labels[0].strip("_").lower() in _NO_CLASS
        if self.classes and has_background and not fits(labels, self.classes):
            self.names = fit_labels(labels, self.classes + 1)
        else:
            super().name_classes(labels)
        if not self.names or self._background is not None:
            return
        if has_background and len(self.names) != self.classes:
            self.names = self.names[1:]
        if self._from_one:
            self.names = ("", *self.names)

    @classmethod
    def fits(cls, facts: Facts) -> bool:
        return "count" in cls._roles(facts)


def _declared_classes(model: Model | None) -> int | None:
    """The operator's `num_classes`, by which COCO's 80 labels are told from its 90."""
    if model is None or model.format not in ("tflite", "circle"):
        return None
    from flatbuffers import flexbuffers

    for index, operator in enumerate(read_outline(model.buffer)[0].operators):
        if operator.custom == "TFLite_Detection_PostProcess":
            start, size = Table.root(model.buffer).tables(2)[0].tables(3)[index].span(5, 1)
            with contextlib.suppress(Exception):  # It is the runtime that judges the options.
                options = flexbuffers.GetRoot(bytes(model.buffer[start : start + size]))
                return int(options.AsMap["num_classes"].AsInt)
    return None


class BoxesAndScores(_Listed):
    needs = "boxes [1, N, 4] and scores [1, N, classes] or [1, N], perhaps with classes [1, N]"

    def __init__(self, facts: Facts) -> None:
        super().__init__(facts, "boxes and scores")
        outputs = facts.trial()
        if self._classes is None:
            scores = self._scores.real(self._table(outputs))
            self.classes = scores.shape[1]
        else:
            scores = self._candidates(outputs).scores
        self._check_trial(facts, self._boxes.whole(outputs).reshape(-1, 4), scores)

    @classmethod
    def fits(cls, facts: Facts) -> bool:
        return len(cls._roles(facts)) in (2, 3)
