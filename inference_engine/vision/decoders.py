"""Decoders that give classes, masks and keypoints, and the choice of a decoder for a model."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from inference_engine._util.text import listing
from inference_engine.models.decode import KINDS, TASKS
from inference_engine.models.scores import DEFAULT_TOP, best_classes, holds_reals
from inference_engine.pictures.fitter import Origin
from inference_engine.pictures.pixels import opencv
from inference_engine.tensors import Array
from inference_engine.vision import detectors, yolo
from inference_engine.vision.outputs import Decoder, Facts, Output
from inference_engine.vision.results import Classification, Keypoints, Segmentation

_MOST_CLASSES = 1 << 16
_BY_HAND = "Use session.run, and decode them yourself."


class Scores(Decoder):
    needs = "one row of scores, [1, classes]"

    def __init__(self, facts: Facts) -> None:
        output = facts.only(self._is_row)
        assert output is not None
        decode = facts.decode
        self._output, self.classes = output, math.prod(output.shape)
        self._softmax, self._threshold = decode.kind == "logits", decode.threshold
        self._top, self._background = decode.top or DEFAULT_TOP, decode.background
        self.steps = f"{'softmax, ' if self._softmax else ''}best {self._top} of {self.classes}"
        self.steps += "" if self._threshold is None else f", threshold {self._threshold:g}"

    @staticmethod
    def _is_row(output: Output) -> bool:
        is_one_row = math.prod(output.shape) == max(output.shape, default=1) > 0
        return is_one_row and holds_reals(output.spec)

    @classmethod
    def fits(cls, facts: Facts) -> bool:
        row = facts.only(cls._is_row)
        # A column beside a table of as many rows is a detector's score for each anchor.
        return row is not None and not any(
            row.shape == (*other.shape[:-1], 1) for other in facts.outputs if other is not row
        )

    @classmethod
    def is_certain(cls, facts: Facts) -> bool:
        output = facts.outputs[0]
        is_real = output.spec.dtype.kind == "f" or output.spec.quantization is not None
        return len(facts.outputs) == 1 and math.prod(output.shape) > 1 and is_real

    def __call__(self, outputs: Sequence[Array], origin: Origin) -> Classification:
        output, top = self._output, self._top + (self._background is not None)
        row = output.stored(outputs).ravel()
        best = best_classes(row, top)
        scores = output.real(row[best])
        if self._softmax:
            others = np.exp(output.real(row) - scores[0]).sum() if len(row) > 1 else None
            scores = np.exp(scores - scores[0]) / others if others else _sigmoid(scores)
        if self._background is not None:
            kept = np.flatnonzero(best != self._background)[: self._top]
            best, scores = best[kept], scores[kept]
        if self._threshold is not None:
            best, scores = best[scores >= self._threshold], scores[scores >= self._threshold]
        return Classification(
            size=origin.placement.source,
            color=origin.color,
            class_ids=best,
            scores=scores,
            labels=self.labels(best.tolist()),
        )


class Mask(Decoder):
    needs = "one map: logits [1, H, W, classes] or [1, classes, H, W], or [1, H, W] of class ids"

    def __init__(self, facts: Facts) -> None:
        output = facts.only(lambda each: self._axes(facts, each))
        axes = self._axes(facts, output) if output else None
        assert output is not None and axes is not None
        if any(len(o.sample) == 2 and not self._axes(facts, o) for o in facts.outputs):
            raise facts.misfit(
                "that looks like instance masks, whose map has no channel for each class", _BY_HAND
            )
        self._output, self._cv2, (self._shape, self._order) = output, opencv(), axes
        self._threshold = 0.5 if facts.decode.threshold is None else facts.decode.threshold
        channels = self._shape[self._order[2]]
        self._holds_ids = output.spec.dtype.kind != "f" and output.spec.quantization is None
        if channels > 1:
            self.classes, self.steps = channels, f"best of {channels} logits for each pixel"
        elif self._holds_ids:
            self.steps = "a class id for each pixel"
        else:
            self.steps = f"one channel, threshold {self._threshold:g}"

    def name_classes(self, labels: Sequence[str]) -> None:
        super().name_classes(labels)
        if len(self.names) == 1 and not self.classes:  # It names what the one channel finds.
            self.names = ("background", *self.names)

    @staticmethod
    def _axes(facts: Facts, output: Output) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
        """The output's shape as three axes, and which of them are its rows, columns and classes."""
        shape = (*output.sample, 1) if len(output.sample) == 2 else output.sample
        if len(shape) != 3:
            return None
        width, height = facts.canvas

        def likeness(order: tuple[int, ...]) -> tuple[bool, bool, bool, bool]:
            rows, columns, classes = (shape[axis] for axis in order)
            # A stride divides both sides, each perhaps rounded up.
            alike = abs(rows * width - columns * height) < width + height and min(rows, columns) > 1
            whole = (columns, rows) == facts.canvas
            first = (order[2] == 0) == facts.channels_first
            return alike and classes > 0, whole, facts.has_labels_for(classes), first

        order = max((0, 1, 2), (1, 2, 0), key=likeness)
        return (shape, order) if likeness(order)[0] else None

    @classmethod
    def fits(cls, facts: Facts) -> bool:
        return facts.only(lambda each: cls._axes(facts, each)) is not None

    @classmethod
    def is_certain(cls, facts: Facts) -> bool:
        output = facts.outputs[0]
        if len(facts.outputs) > 1 or not (axes := cls._axes(facts, output)):
            return False
        rows, columns, classes = (axes[0][axis] for axis in axes[1])
        if classes == 1:  # Otherwise it may be depth.
            holds_ids = output.spec.dtype.kind != "f" and output.spec.dtype.itemsize > 2
            return holds_ids or len(facts.labels) in (1, 2)
        # Three or four channels may be a picture, and a smaller map heatmaps or features.
        whole = (columns, rows) == facts.canvas and classes not in (3, 4)
        return whole or facts.has_labels_for(classes)

    def __call__(self, outputs: Sequence[Array], origin: Origin) -> Segmentation:
        cv2, placement = self._cv2, origin.placement
        values = self._output.stored(outputs).reshape(self._shape).transpose(self._order)
        if values.dtype.kind == "f" and math.isnan(values.max()):
            self._output.broken()
        ids = self._class_ids(values, placement.canvas)
        if not 0 <= ids.min() <= (highest := int(ids.max())) < _MOST_CLASSES:
            self._output.broken(f"holds class ids from {ids.min():g} to {ids.max():g}")
        count = max(self.classes or 2, highest + 1, len(self.names))
        ids = np.ascontiguousarray(ids, np.uint8 if count <= 256 else np.uint16)
        # The middle of each of the picture's pixels, as a place among `ids`.
        scale, offset = placement.to_source()
        step = np.divide(ids.shape[::-1], placement.canvas) / scale
        matrix = np.column_stack([np.diag(step), (0.5 - offset) * step - 0.5])
        flags = cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP
        border = (
            cv2.BORDER_REPLICATE if placement.window[2:] == placement.size else cv2.BORDER_CONSTANT
        )
        return Segmentation(
            size=placement.source,
            color=origin.color,
            mask=cv2.warpAffine(ids, matrix, placement.source, flags=flags, borderMode=border),
            labels=self.labels(range(count)),
        )

    def _class_ids(self, values: Array, canvas: tuple[int, int]) -> Array:
        def enlarged(channel: Array) -> Array:
            """Scores are interpolated before they are compared, which keeps edges smooth."""
            return self._cv2.resize(channel, canvas) if len(channel) < canvas[1] else channel

        if self.classes:
            ids: Array = values.argmax(2)
            if len(ids) >= canvas[1]:
                return ids
            present = np.flatnonzero(np.bincount(ids.ravel()))
            layers = [enlarged(self._output.real(values[..., i])) for i in present]
            return np.asarray(present[np.argmax(layers, 0)])
        if self._holds_ids:
            return values[..., 0]
        real = self._output.real(values[..., 0])
        low, high = real.min(), real.max()
        if low >= 0 and high > 1 and not (real % 1).any():
            return real
        # Rounding takes a probability a little way past 0 and 1, and logits go far past them.
        chances = real if low > -0.05 and high < 1.05 else _sigmoid(real)
        return np.asarray(enlarged(chances) >= self._threshold)


class MoveNet(Decoder):
    needs = "MoveNet's [1, 1, 17, 3] or [1, 6, 56]"

    def __init__(self, facts: Facts) -> None:
        output = facts.only(self._is_pose)
        assert output is not None
        self._output, self._top = output, facts.decode.top
        self._threshold = 0.4 if facts.decode.threshold is None else facts.decode.threshold
        self.steps = f"MoveNet keypoints, threshold {self._threshold:g}"

    @staticmethod
    def _is_pose(output: Output) -> bool:
        single = len(output.shape) == 4 and output.shape[:2] == (1, 1) and output.shape[3] == 3
        return single or output.shape == (1, 6, 56)

    @classmethod
    def fits(cls, facts: Facts) -> bool:
        return facts.only(cls._is_pose) is not None

    @classmethod
    def is_certain(cls, facts: Facts) -> bool:
        return [output.shape for output in facts.outputs] in ([(1, 1, 17, 3)], [(1, 6, 56)])

    def __call__(self, outputs: Sequence[Array], origin: Origin) -> Keypoints:
        people, placement = self._output.whole(outputs)[0], origin.placement
        if np.isnan(people).any():
            self._output.broken()
        if people.ndim == 2:  # 17 keypoints, a box, and the person's score.
            people, scores = people[:, :51].reshape(-1, 17, 3), people[:, 55]
        else:  # By the five best keypoints, so that a head alone is a person.
            scores = np.sort(people[..., 2])[:, -5:].mean(1)
        best = np.argsort(-scores, kind="stable")
        people = people[best[scores[best] >= self._threshold][: self._top]]
        scale, offset = placement.to_source()
        points = people[..., 1::-1] * (scale * placement.canvas) + offset
        return Keypoints(
            size=placement.source,
            color=origin.color,
            points=points.astype(np.float32),
            scores=people[..., 2].copy(),
        )


_DECODERS: dict[str, type[Decoder]] = {
    "scores": Scores,
    "logits": Scores,
    "ssd": detectors.Ssd,
    "boxes": detectors.BoxesAndScores,
    "yolov5": yolo.YoloV5,
    "yolov8": yolo.YoloV8,
    "yolov10": yolo.YoloV10,
    "mask": Mask,
    "movenet": MoveNet,
}


def choose(facts: Facts) -> tuple[str, Decoder]:
    """The task and its decoder, or a ModelError that says what to add to the descriptor."""
    task, kind = facts.task, facts.decode.kind
    asked = [kind] if kind else [k for k in KINDS if task in (None, KINDS[k]) and k != "logits"]
    fitting = [k for k in asked if _DECODERS[k].fits(facts)]
    settled = fitting
    if not (kind or task) or len(fitting) > 1:
        settled = [k for k in fitting if _DECODERS[k].is_certain(facts)]
    if len(settled) == 1:
        return KINDS[settled[0]], _DECODERS[settled[0]](facts)
    if fitting:
        keys = [
            f"`decode: {{kind: {k}}}`" if "yolo" in k else f"`task: {KINDS[k]}`" for k in fitting
        ]
        raise facts.misfit(
            "that does not settle how to read them",
            f"If it is so, add {listing(dict.fromkeys(keys), 'or')} to its descriptor.",
        )
    others = {
        KINDS[k] if task else k
        for k, d in _DECODERS.items()
        if d.fits(facts) and d.is_certain(facts)
    }
    advice = f"They would fit {listing(sorted(others), 'or')}." if others else _BY_HAND
    if kind or task:
        needs = "; or ".join(_DECODERS[k].needs for k in asked)
        raise facts.misfit(f"{kind or task} needs {needs}", advice)
    raise facts.misfit(f"that fits no task ({listing(TASKS, 'or')})", advice)


def _sigmoid(values: Array) -> Array:
    return np.asarray(np.tanh(values / 2) / 2 + 0.5)
