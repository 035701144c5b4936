"""A class for each pixel."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from inference_engine.tensors import Array
from inference_engine.vision import Decoder, Facts, Layout, Origin, Segmentation, opencv
from inference_engine_decoders.fomo import is_grid_of_cells
from inference_engine_decoders.graph import ends_in_softmax
from inference_engine_decoders.maps import Map, as_map, only_map
from inference_engine_decoders.scoring import SLACK, first_given, sigmoid

_MOST_CLASSES = 1 << 16
#: What one channel holds, by the `activation` that it is given.
_SCALES = {"none": "chances", "sigmoid": "logits", "softmax": "logits"}


class Mask(Decoder):
    kind, task = "mask", "segment"
    needs = "one map: logits [1, H, W, classes] or [1, classes, H, W], or [1, H, W] of class ids"

    @classmethod
    def layouts(cls, facts: Facts) -> Iterator[Layout]:
        if map := only_map(facts):
            known = len(facts.outputs) == 1 and _is_surely_a_mask(facts, map)
            yield Layout("a segmenter, such as DeepLab", known=known)

    def __init__(self, facts: Facts) -> None:
        map = only_map(facts)
        assert map is not None
        if any(len(o.sample) == 2 and not as_map(facts, o) for o in facts.outputs):
            raise facts.misfit(
                "that looks like instance masks, whose map has no channel for each class",
                "With `decode: {kind: raw}` you get the outputs, to decode them yourself.",
            )
        self._map, self._output, self._cv2 = map, map.output, opencv()
        self._threshold = first_given(facts.decode.threshold, 0.5)
        #: The units of a single channel: ids, chances or logits. None until something says.
        self._scale = "ids" if _is_whole(map) else _SCALES.get(facts.decode.activation or "")
        if map.channels > 1:
            self.classes, self.steps = map.channels, f"best of {map.channels} logits for each pixel"
        elif self._scale == "ids":
            self.steps = "a class id for each pixel"
        else:
            self.steps = f"one channel, threshold {self._threshold:g}"

    def name_classes(self, facts: Facts) -> tuple[str, ...]:
        names = facts.names(self.classes)
        # A single label names what the one channel finds.
        return ("background", *names) if len(names) == 1 and not self.classes else names

    def __call__(self, outputs: Sequence[Array], origin: Origin) -> Segmentation:
        values = self._map.stored(outputs)
        if values.dtype.kind == "f" and math.isnan(values.max()):
            self._output.broken()
        ids = self._class_ids(values, origin.placement.canvas)
        if not 0 <= ids.min() <= (highest := int(ids.max())) < _MOST_CLASSES:
            self._output.broken(f"holds class ids from {ids.min():g} to {ids.max():g}")
        count = max(self.classes or 2, highest + 1, len(self.names))
        ids = np.ascontiguousarray(ids, np.uint8 if count <= 256 else np.uint16)
        if self.wanted is not None:
            ids = ids * np.isin(ids, self.wanted)
        mask = self._on_the_picture(ids, origin)
        return Segmentation(size=origin.size, mask=mask, labels=self.labels(range(count)))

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
        if _is_whole(self._map):
            return values[..., 0]
        real = self._output.real(values[..., 0])
        self._scale = self._scale or _evident_scale(real)
        if self._scale == "ids":
            return real
        chances = sigmoid(real) if self._scale == "logits" else real
        return np.asarray(enlarged(chances) >= self._threshold)

    def _on_the_picture(self, ids: Array, origin: Origin) -> Array:
        """What the model did not see is class 0."""
        cv2, placement = self._cv2, origin.placement
        start, end = np.rint(placement.seen()).astype(int)
        # The middle of each of the picture's pixels, as a place among `ids`.
        scale, offset = placement.scale_and_offset()
        step = np.divide(ids.shape[::-1], placement.canvas) / scale
        matrix = np.column_stack([np.diag(step), (start + 0.5 - offset) * step - 0.5])
        flags, size = cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP, tuple((end - start).tolist())
        seen: Array = cv2.warpAffine(
            ids, matrix, size, flags=flags, borderMode=cv2.BORDER_REPLICATE
        )
        if size == origin.size:
            return seen
        mask = np.zeros(origin.size[::-1], ids.dtype)
        mask[start[1] : end[1], start[0] : end[0]] = seen
        return mask


def _is_whole(map: Map) -> bool:
    return map.output.spec.dtype.kind != "f" and map.output.spec.quantization is None


def _is_surely_a_mask(facts: Facts, map: Map) -> bool:
    if map.channels == 1:  # Otherwise it may be depth.
        holds_ids = _is_whole(map) and map.output.spec.dtype.itemsize > 2
        return holds_ids or len(facts.labels) in (1, 2)
    if is_grid_of_cells(facts, map) and ends_in_softmax(facts):  # As FOMO does.
        return False
    # Three or four channels may be a picture, and a smaller map heatmaps or features.
    is_full_size = (map.columns, map.rows) == facts.canvas and map.channels not in (3, 4)
    return is_full_size or facts.has_labels_for(map.channels)


def _evident_scale(values: Array) -> str | None:
    """None for values from 0 to 1, which are read as chances but could be any of the three."""
    low, high = values.min(), values.max()
    if low >= 0 and high > 1 and not (values % 1).any():
        return "ids"
    return None if low > -SLACK and high < 1 + SLACK else "logits"
