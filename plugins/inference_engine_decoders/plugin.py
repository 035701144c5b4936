"""Declares the built-in decoders. Every start imports this module, so they load when asked for."""

from typing import Any

from inference_engine.plugin import hookimpl


@hookimpl
def inference_engine_decoders() -> list[Any]:
    from inference_engine_decoders import (
        anchors,
        fomo,
        lists,
        masks,
        movenet,
        raw,
        rows,
        scores,
        yolo,
    )

    return [
        *(scores.Scores, scores.Logits, masks.Mask, movenet.MoveNet),
        *(lists.Ssd, lists.Boxes, anchors.Anchors, fomo.Fomo),
        *(yolo.YoloV5, yolo.YoloV8, yolo.YoloX, yolo.YoloV8Pose),
        *(rows.YoloV10, rows.YoloV10Pose, rows.Rows, raw.Raw),
    ]
