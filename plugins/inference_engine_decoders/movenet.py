"""MoveNet's keypoints, for one person or for six."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from inference_engine.tensors import Array
from inference_engine.vision import Decoder, Facts, Keypoints, Layout, Origin, Output
from inference_engine_decoders.scoring import first_given

_ONE, _SIX = (1, 1, 17, 3), (1, 6, 56)


class MoveNet(Decoder):
    kind, task = "movenet", "pose"
    needs = "MoveNet's [1, 1, 17, 3] or [1, 6, 56]"

    @classmethod
    def layouts(cls, facts: Facts) -> Iterator[Layout]:
        if facts.only(_is_pose):
            yield Layout("MoveNet", known=[o.shape for o in facts.outputs] in ([_ONE], [_SIX]))

    def __init__(self, facts: Facts) -> None:
        output = facts.only(_is_pose)
        assert output is not None
        self._output, self._top = output, facts.decode.top
        self._threshold = first_given(facts.decode.threshold, 0.4)
        self.steps = f"MoveNet keypoints, threshold {self._threshold:g}"

    def __call__(self, outputs: Sequence[Array], origin: Origin) -> Keypoints:
        people = self._output.whole(outputs)[0]
        if np.isnan(people).any():
            self._output.broken()
        if people.ndim == 2:  # 17 keypoints as y, x and score, then a box and the person's score.
            people, scores = people[:, :51].reshape(-1, 17, 3), people[:, 55]
        else:  # By the five best keypoints, so that a head alone is a person.
            scores = np.sort(people[..., 2])[:, -5:].mean(1)
        best = np.argsort(-scores, kind="stable")
        people = people[best[scores[best] >= self._threshold][: self._top]]
        points = origin.to_source(people[..., (1, 0)] * origin.placement.canvas)
        return Keypoints(size=origin.size, points=points, scores=people[..., 2].copy())


def _is_pose(output: Output) -> bool:
    is_one = len(output.shape) == 4 and output.shape[:2] == (1, 1) and output.shape[3] == 3
    return is_one or output.shape == _SIX
