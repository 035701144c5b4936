"""The baselines: LiteRT driven by hand, through its public API, with cached indices."""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter


def by_hand(path: str) -> Callable[[Any], Any]:
    """A function that runs a model of one input and one output, on one thread."""
    interpreter = Interpreter(model_path=path, num_threads=1)
    interpreter.allocate_tensors()
    first = interpreter.get_input_details()[0]["index"]
    last = interpreter.get_output_details()[0]["index"]

    def run(array: Any) -> Any:
        interpreter.set_tensor(first, array)
        interpreter.invoke()
        return interpreter.get_tensor(last)

    return run


def serve_pickled(path: str, connection: Any) -> None:
    run = by_hand(path)
    while (array := connection.recv()) is not None:
        connection.send(run(array))


def shared_views(file: str, shape: tuple[int, ...]) -> Any:
    """A float32 input and output of this shape, in a file that two processes map."""
    with open(file, "r+b") as opened:
        return np.ndarray((2, *shape), np.float32, mmap.mmap(opened.fileno(), 0))


def serve_shared(path: str, file: str, shape: tuple[int, ...], ask: Any, answer: Any) -> None:
    run = by_hand(path)
    given, result = shared_views(file, shape)
    requests, replies = ask.fileno(), answer.fileno()
    while os.read(requests, 1):
        result[...] = run(given)
        os.write(replies, b".")
