"""Trains the bundled detector, writes it as detector.tflite, and draws board.png.

    pip install scikit-learn
    python examples/digits_detector/train.py

It is a small classifier that slides over the picture, and gives a box and scores for each place.
The data is scikit-learn's copy of the UCI Optical Recognition of Handwritten Digits set
(E. Alpaydin and C. Kaynak, CC BY 4.0).
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image
from scipy.interpolate import make_interp_spline
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier

from inference_engine.testing import GraphBuilder

HERE = Path(__file__).parent
WIDTH, HEIGHT, WINDOW, BACKGROUND = 72, 24, 12, 10
#: Where each digit of board.png is, and the points that its strokes pass through.
STROKES = {
    (90, 130): [[(-19, -22), (0, -34), (18, -19), (2, 8), (-20, 32)], [(-20, 32), (24, 32)]],
    (220, 100): [[(0, -34), (-19, -10), (-15, 24), (2, 34), (20, 10), (16, -24), (0, -34)]],
    (360, 140): [[(-20, -32), (22, -33)], [(22, -33), (6, 0), (-8, 35)], [(-14, 2), (24, 1)]],
    (490, 110): [
        [(-18, -28), (2, -34), (15, -20), (-3, -3)],
        [(-3, -3), (20, 12), (8, 32), (-19, 29)],
    ],
    (630, 130): [[(10, -34), (-12, -10), (-16, 20), (2, 34), (20, 19), (6, 4), (-15, 12)]],
}


def windows(count: int) -> tuple[Any, Any]:
    """Windows with a digit in the middle, and as many with one off centre or none."""
    digits, random = load_digits(), np.random.default_rng(0)
    pictures, labels = [], []
    for index in random.integers(len(digits.target), size=count):
        centred = random.random() < 0.5
        shift = (
            random.uniform(-0.7, 0.7, 2)
            if centred
            else random.uniform(-11, 11, 2) * random.random()
        )
        if not centred and np.abs(shift).max() < 1.5:
            continue
        window = np.zeros((WINDOW, WINDOW))
        neighbour = shift + np.array(
            [random.choice([-1, 1]) * random.uniform(9, 16), random.uniform(-5, 5)]
        )
        for image, place in (
            (digits.images[index], shift),
            (random.choice(digits.images), neighbour),
        ):
            matrix = cv2.getRotationMatrix2D(
                (3.5, 3.5), random.uniform(-8, 8), random.uniform(0.9, 1.1)
            )
            matrix[:, 2] += place + (WINDOW - 8) / 2
            window += cv2.warpAffine((image / 16) ** random.uniform(1, 2), matrix, window.shape)
        ground = random.uniform(0, 0.3)
        pictures.append(ground + window.ravel() * random.uniform(0.8, 1.1) * (1 - ground))
        labels.append(digits.target[index] if centred else BACKGROUND)
    return np.float32(pictures), labels


def export(network: Any, path: Path) -> None:
    """Dense layers over a window are convolutions over the picture."""
    graph, rows, columns = GraphBuilder(), HEIGHT - WINDOW + 1, WIDTH - WINDOW + 1
    x, side = graph.input("picture", [1, HEIGHT, WIDTH, 1]), WINDOW
    for weights, bias in zip(network.coefs_, network.intercepts_, strict=True):
        kernel = weights.T.reshape(len(bias), side, side, -1)
        operands = [x, graph.constant(kernel), graph.constant(bias)]
        shape, valid = [1, rows, columns, len(bias)], graph.schema.Padding.VALID
        x, side = graph.op("CONV_2D", operands, shape, strideW=1, strideH=1, padding=valid), 1
        x = graph.op("RELU", [x]) if bias is not network.intercepts_[-1] else x
    flat = [1, rows * columns, BACKGROUND + 1]
    x = graph.op("RESHAPE", [x, graph.constant(np.int32(flat))], flat, newShape=flat)
    corners = [(x + 2, y + 1, x + 10, y + 11) for y in range(rows) for x in range(columns)]
    boxes = graph.constant(np.float32([corners]), "boxes")
    graph.save(path, [boxes, graph.op("SOFTMAX", [x], name="scores", beta=1.0)])


def draw_board(path: Path) -> None:
    board = np.full((HEIGHT * 10, WIDTH * 10, 3), (28, 48, 44), np.uint8)
    for centre, strokes in STROKES.items():
        for points in strokes:
            curve = make_interp_spline(
                np.linspace(0, 1, len(points)), points, min(3, len(points) - 1)
            )
            line = np.int32((curve(np.linspace(0, 1, 60)) + centre) * 16)
            cv2.polylines(board, [line], False, (245, 245, 235), 12, cv2.LINE_AA, 4)
    Image.fromarray(board).quantize(16).save(path, optimize=True)


def main() -> None:
    network = MLPClassifier((64, 32), early_stopping=True, max_iter=60, random_state=0)
    export(network.fit(*windows(80_000)), HERE / "detector.tflite")
    draw_board(HERE / "board.png")


if __name__ == "__main__":
    main()
