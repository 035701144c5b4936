"""Offsets from the anchors that MediaPipe Model Maker packs in a detector's metadata."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from inference_engine.tensors import Array
from inference_engine.vision import Facts, Layout, Table
from inference_engine_decoders.lists import ANCHORS, find_roles, listed_fields
from inference_engine_decoders.table import TableDetector

# The slots of MediaPipe's object_detector_metadata_schema.fbs.
_ROOT_ANCHORS, _ROOT_DECODING = 1, 2
_OPTIONS_FIXED = _FIXED_ANCHORS = 0
_ANCHOR_X_Y_WIDTH_HEIGHT = (0, 1, 2, 3)
_DECODING_X_Y_WIDTH_HEIGHT_SCALES = (6, 7, 8, 9)
_DECODING_EXPONENTIAL, _DECODING_SIGMOID = 10, 11
#: The offsets are y, x, height and width, though the metadata describes them as corners.
_ORDER = (1, 0, 3, 2)
_LARGEST_LOGARITHM = 20


class Anchors(TableDetector):
    kind = "anchors"
    needs = f"offsets [1, N, 4] and scores [1, N, classes], with N anchors in its {ANCHORS}"
    # As MediaPipe's own detector.
    overlap, across_classes = 0.3, True

    @classmethod
    def layouts(cls, facts: Facts) -> Iterator[Layout]:
        if ANCHORS in facts.metadata.custom and len(facts.outputs) == 2 and find_roles(facts):
            yield Layout("MediaPipe Model Maker", known=True)

    def __init__(self, facts: Facts) -> None:
        roles = find_roles(facts)
        assert roles is not None
        try:
            self._read(Table.root(facts.metadata.custom[ANCHORS]))
            is_sound = len(self._anchors) == math.prod(roles.boxes.shape[:-1])
        except Exception:  # A table is absent, or an offset leads outside the data.
            is_sound = False
        if not (is_sound and (self._scales > 0).all() and np.isfinite(self._anchors).all()):
            raise facts.misfit(
                f"the anchors in its {ANCHORS} do not fit", "Export the model again."
            )
        fields = listed_fields(roles, _ORDER, "center")
        super().__init__(facts, fields, f"offsets from {len(self._anchors):,} anchors", "fractions")

    def _read(self, root: Any) -> None:
        anchors = root.table(_ROOT_ANCHORS).table(_OPTIONS_FIXED).tables(_FIXED_ANCHORS)
        numbers = [each.scalar(slot, "f") for each in anchors for slot in _ANCHOR_X_Y_WIDTH_HEIGHT]
        self._anchors = np.reshape(numbers, (-1, 2, 2))
        options = root.table(_ROOT_DECODING)
        scales = [options.scalar(slot, "f") for slot in _DECODING_X_Y_WIDTH_HEIGHT_SCALES]
        self._scales = np.reshape(scales, (2, 2))
        self._is_exponential = options.scalar(_DECODING_EXPONENTIAL, "?")
        self.activation = "sigmoid" if options.scalar(_DECODING_SIGMOID, "?") else "none"

    def _boxes(self, outputs: Sequence[Array], rows: Any) -> Array:
        boxes, anchors = super()._boxes(outputs, rows) / self._scales, self._anchors[rows]
        if self._is_exponential:
            boxes[:, 1] = np.exp(boxes[:, 1].clip(max=_LARGEST_LOGARITHM))
        boxes *= anchors[:, 1:]
        boxes[:, 0] += anchors[:, 0]
        return np.asarray(boxes)
