"""A pool of two against two bare LiteRT interpreters on two threads."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterator
from functools import partial

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import inference_engine as ie
from benchmarks.harness import Row, interleave, model

_INPUTS = 500


def _bare(interpreters: list[Interpreter], image: np.ndarray) -> None:
    turns = iter(range(_INPUTS))  # Shared, so that neither thread idles while the other works.

    def work(interpreter: Interpreter) -> None:
        source = interpreter.get_input_details()[0]["index"]
        result = interpreter.get_output_details()[0]["index"]
        for _ in turns:
            interpreter.set_tensor(source, image)
            interpreter.invoke()
            interpreter.get_tensor(result)

    threads = [threading.Thread(target=work, args=(each,)) for each in interpreters]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def _mapped(pool: ie.Pool, image: np.ndarray) -> None:
    for _ in pool.map(itertools.repeat(image, _INPUTS)):
        pass


def _submitted(pool: ie.Pool, image: np.ndarray) -> None:
    for future in [pool.submit(image) for _ in range(_INPUTS)]:
        future.result()


def rows() -> Iterator[Row]:
    path = model("mobilenet_v1_0.25_128_quant.tflite")
    image = np.random.default_rng(0).integers(0, 256, (1, 128, 128, 3), np.uint8)
    interpreters = [Interpreter(model_path=path, num_threads=1) for _ in range(2)]
    for interpreter in interpreters:
        interpreter.allocate_tensors()
    with ie.Pool(path, "tflite", size=2, threads=1, config=ie.Config()) as pool:
        bare, mapped, submitted = interleave(
            partial(_bare, interpreters, image),
            partial(_mapped, pool, image),
            partial(_submitted, pool, image),
            seconds=30,
        )
    for call, seconds, target in (("map", mapped, 0.95), ("submit", submitted, None)):
        yield Row(
            f"`Pool.{call}`, two members, MobileNet",
            "two bare interpreters on two threads",
            _INPUTS / seconds,
            _INPUTS / bare,
            "inputs/s",
            at_least=target,
        )
