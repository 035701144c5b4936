"""The baselines of bench_vision: each kind of model as an app would write it without us."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np

#: Takes the input and gives the outputs.
Run = Callable[[Any], Sequence[Any]]
_SIDE = 416


def runner(path: str) -> Run:
    """The model on one thread of its own runtime."""
    if path.endswith(".onnx"):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        return lambda array: session.run(None, {"images": array})
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_path=path, num_threads=1)
    interpreter.allocate_tensors()
    first = interpreter.get_input_details()[0]["index"]
    outputs = [detail["index"] for detail in interpreter.get_output_details()]

    def run(array: Any) -> list[Any]:
        interpreter.set_tensor(first, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return run


def _stretched(frame: Any, side: int) -> Any:
    return cv2.cvtColor(cv2.resize(frame, (side, side)), cv2.COLOR_BGR2RGB)[None]


def scores(run: Run, frame: Any) -> Any:
    row = run(_stretched(frame, 128))[0][0]
    best = np.argsort(row)[::-1][:5]
    return best, row[best] / 256, [f"class {i}" for i in best]


def ssd(run: Run, frame: Any) -> Any:
    boxes, classes, scores, _ = (output[0] for output in run(_stretched(frame, 300)))
    kept = scores >= 0.4
    corners = boxes[kept][:, [1, 0, 3, 2]] * (frame.shape[1::-1] * 2)
    return classes[kept].astype(int), scores[kept], corners


def mask(run: Run, frame: Any) -> Any:
    ids = run(_stretched(frame, 513))[0][0].astype(np.uint8)
    return cv2.resize(ids, frame.shape[1::-1], interpolation=cv2.INTER_NEAREST)


def movenet(run: Run, frame: Any) -> Any:
    points = run(_stretched(frame, 192))[0][0, 0]
    return points[:, [1, 0]] * frame.shape[1::-1], points[:, 2]


def fomo(run: Run, frame: Any) -> Any:
    grid = run(_stretched(frame, 96).astype(np.float32) / 255)[0][0, ..., 1]
    count, groups, bounds, _ = cv2.connectedComponentsWithStats(np.uint8(grid >= 0.5))
    scores = [grid[groups == group].max() for group in range(1, count)]
    return [1] * len(scores), scores, bounds[1:, :4] * (frame.shape[1::-1] * 2) / len(grid)


def _suppressed(boxes: Any, table: Any, scale: Any, overlap: float = 0.45) -> Any:
    """From centres and sizes, and a score for each class."""
    scores = table.max(1)
    kept = scores >= 0.25
    boxes, scores, classes = boxes[kept] * scale, scores[kept], table[kept].argmax(1)
    boxes[:, :2] -= boxes[:, 2:] / 2
    best = np.intp(cv2.dnn.NMSBoxesBatched(boxes, scores, classes.astype(np.int32), 0, overlap))
    return classes[best], scores[best], boxes[best]


def anchors(priors: Any, run: Run, frame: Any) -> Any:
    offsets, table = (output[0] for output in run(_stretched(frame, 96).astype(np.float32) / 255))
    kept = table.max(1) >= 0.25
    offsets, priors = offsets[kept][:, [1, 0, 3, 2]], priors[kept]
    centres = offsets[:, :2] * priors[:, 2:] + priors[:, :2]
    boxes = np.hstack([centres, np.exp(offsets[:, 2:]) * priors[:, 2:]])
    return _suppressed(boxes, table[kept], frame.shape[1::-1] * 2, 0.3)


def _letterboxed(run: Run, frame: Any) -> tuple[list[Any], float]:
    scale = frame.shape[1] / _SIDE
    small = cv2.resize(frame, (_SIDE, round(len(frame) / scale)))
    canvas = np.full((_SIDE, _SIDE, 3), 114, np.uint8)
    canvas[: len(small)] = small
    outputs = run(np.ascontiguousarray(canvas.transpose(2, 0, 1)[None], np.float32))
    return [output[0] for output in outputs], scale


#: The column, the row and the stride of each of YOLO's cells.
CELLS = np.float32(
    [(x, y, s) for s in (8, 16, 32) for y in range(_SIDE // s) for x in range(_SIDE // s)]
)


def yolox(run: Run, frame: Any) -> Any:
    (head,), scale = _letterboxed(run, frame)
    kept = head[:, 4] >= 0.25
    head, cells = head[kept], CELLS[kept]
    boxes = np.hstack([head[:, :2] + cells[:, :2], np.exp(head[:, 2:4])]) * cells[:, 2:]
    return _suppressed(boxes, head[:, 5:] * head[:, 4:5], scale)


def yolov5(run: Run, frame: Any) -> Any:
    (head,), scale = _letterboxed(run, frame)
    head = head[head[:, 4] >= 0.25]
    return _suppressed(head[:, :4], head[:, 5:] * head[:, 4:5], scale)


def yolov8(run: Run, frame: Any) -> Any:
    (head,), scale = _letterboxed(run, frame)
    return _suppressed(head[:4].T, head[4:].T, scale)


def boxes(run: Run, frame: Any) -> Any:
    (boxes, table), scale = _letterboxed(run, frame)
    return _suppressed(boxes, table, scale)


def rows(run: Run, frame: Any) -> Any:
    (table,), scale = _letterboxed(run, frame)
    table = table[table[:, 4] >= 0.25]
    table = table[np.argsort(-table[:, 4])]
    return table[:, 5].astype(int), table[:, 4], table[:, :4] * scale
