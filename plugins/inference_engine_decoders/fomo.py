"""Edge Impulse's FOMO: the chance of each class in each cell of a grid."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from inference_engine.tensors import Array
from inference_engine.vision import Facts, Layout
from inference_engine_decoders.detector import Candidates, Detector
from inference_engine_decoders.maps import Map, only_map
from inference_engine_decoders.scoring import SLACK, first_given

_SMALLEST_CELL = 4


def is_grid_of_cells(facts: Facts, map: Map) -> bool:
    return map.channels > 1 and facts.canvas[0] >= _SMALLEST_CELL * map.columns


class Fomo(Detector):
    kind = "fomo"
    needs = "one grid of [1, rows, columns, 1 + classes]"
    threshold, overlap = 0.5, None

    @classmethod
    def layouts(cls, facts: Facts) -> Iterator[Layout]:
        map = only_map(facts) if len(facts.outputs) == 1 else None
        if map and map.channels > 1 and (facts.decode.kind or is_grid_of_cells(facts, map)):
            yield Layout("Edge Impulse's FOMO")

    def __init__(self, facts: Facts) -> None:
        map = only_map(facts)
        assert map is not None
        self._map, self.classes = map, map.channels
        super().__init__(facts, map.output, f"FOMO grid of {map.columns}x{map.rows}")
        self._units, self._background = "pixels", first_given(facts.decode.background, 0)
        self._cell = np.divide(facts.canvas, (map.columns, map.rows))
        chances = self._chances(facts.trial())
        # A raw YOLO grid or a heatmap has the same shape, but is no choice among classes.
        is_choice = self._scoring.activation != "none" or np.allclose(chances.sum(2), 1, atol=0.25)
        if chances.min() < -SLACK or not is_choice:
            raise facts.misfit(
                "the chances in a cell do not add up to 1, as those of FOMO do",
                "If it is FOMO and they are logits, add `decode: {activation: softmax}`.",
            )

    def _chances(self, outputs: Sequence[Array]) -> Array:
        return self._scoring.activated(self._output.real(self._map.stored(outputs)))

    def _candidates(self, outputs: Sequence[Array]) -> Candidates:
        """Touching cells of one class are one object, with the best of their scores."""
        chances, objects = self._chances(outputs), []
        if math.isnan(chances.max()):
            self._output.broken()
        for class_id in range(self._map.channels):
            if class_id == self._background:
                continue
            own = chances[..., class_id]
            if np.count_nonzero(cells := own >= self._threshold):
                _, groups, bounds, _ = self._cv2.connectedComponentsWithStats(cells.view(np.uint8))
                for group, (x, y, width, height, _) in enumerate(bounds[1:].tolist(), 1):
                    best = max(own[groups == group].tolist())
                    objects.append((x, y, x + width, y + height, best, class_id))
        table = np.array(objects, float).reshape(-1, 6)
        corners = table[:, :4].reshape(-1, 2, 2) * self._cell
        scores, class_ids = table[:, 4].astype(np.float32), table[:, 5].astype(np.int64)
        return Candidates(np.arange(len(table)), corners, scores, class_ids)
