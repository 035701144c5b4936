"""Trains the bundled classifier, writes it as digits.tflite, and draws seven.png.

    pip install torch scikit-learn
    python examples/digits/train.py

The data is scikit-learn's copy of the UCI Optical Recognition of Handwritten Digits set
(E. Alpaydin and C. Kaynak, CC BY 4.0): 1,797 pictures of 8x8 pixels. A quarter is held out.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import inference_engine as ie
from inference_engine.testing import GraphBuilder

HERE = Path(__file__).parent


def split() -> list[Any]:
    """Training pictures, held-out pictures, and the labels of each. Pixels run from 0 to 1."""
    digits = load_digits()
    pictures = (digits.images / 16).astype(np.float32)[..., None]
    return train_test_split(
        pictures, digits.target, test_size=0.25, stratify=digits.target, random_state=0
    )


def train(pictures: Any, labels: Any) -> list[Any]:
    """The weights and biases of two convolutions and a dense layer, in PyTorch's layout."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    torch.set_num_threads(1)
    network = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, padding=1), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(0.3), nn.Linear(32 * 4 * 4, 10)),
    )
    x, y = torch.tensor(pictures).permute(0, 3, 1, 2), torch.tensor(labels)
    optimizer = torch.optim.AdamW(network.parameters(), lr=3e-3)
    for _ in range(40):
        for batch in torch.randperm(len(x)).split(32):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(x[batch]), y[batch]).backward()
            optimizer.step()
    return [parameter.detach().numpy() for parameter in network.parameters()]


def export(parameters: list[Any], path: Path) -> None:
    graph = GraphBuilder()
    relu = graph.schema.ActivationFunctionType.RELU
    x = graph.input("picture", [1, 8, 8, 1])
    for weights, bias in (parameters[0:2], parameters[2:4]):
        operands = [x, graph.constant(weights.transpose(0, 2, 3, 1)), graph.constant(bias)]
        shape = [1, 8, 8, len(bias)]
        x = graph.op("CONV_2D", operands, shape, strideW=1, strideH=1, fusedActivationFunction=relu)
    x = graph.op(
        "MAX_POOL_2D", [x], [1, 4, 4, 32], strideW=2, strideH=2, filterWidth=2, filterHeight=2
    )
    flat = [1, 512]
    x = graph.op("RESHAPE", [x, graph.constant(np.array(flat, np.int32))], flat, newShape=flat)
    dense = parameters[4].reshape(10, 32, 4, 4).transpose(0, 2, 3, 1).reshape(10, 512)
    x = graph.op(
        "FULLY_CONNECTED", [x, graph.constant(dense), graph.constant(parameters[5])], [1, 10]
    )
    graph.save(path, [graph.op("SOFTMAX", [x], name="scores", beta=1.0)])


def count_correct(path: Path, pictures: Any, labels: Any) -> int:
    with ie.load(path, "tflite") as session:
        answers = [session.run(picture[None])[0].argmax() for picture in pictures]
    return int(np.sum(answers == labels))


def draw_seven(path: Path) -> None:
    picture = Image.new("L", (64, 64))
    pen = ImageDraw.Draw(picture)
    pen.line([(15, 6), (50, 6), (25, 63)], fill=255, width=12, joint="curve")
    pen.line([(17, 34), (52, 34)], fill=255, width=10)
    picture.save(path)


def main() -> None:
    pictures, held_out, labels, held_out_labels = split()
    model = HERE / "digits.tflite"
    export(train(pictures, labels), model)
    draw_seven(HERE / "seven.png")
    print(
        f"{count_correct(model, held_out, held_out_labels)} of {len(held_out)} held out are right"
    )


if __name__ == "__main__":
    main()
