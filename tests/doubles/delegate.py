"""Builds delegate.c, the stand-in for an accelerator's TFLite delegate, and models for it."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from inference_engine.testing import GraphBuilder
from tests.support import DOUBLES, compile_library


class Delegate(NamedTuple):
    path: Path
    log: Path

    def calls(self, *prefixes):
        """What it has been asked so far, in any process: all, or those that start so.

        They are `option K=V`, `create`, `init N`, `compile on npu` or `cached`, `invoke`, `free`
        and `destroy`.
        """
        return [c for c in self.log.read_text().splitlines() if c.startswith(prefixes or "")]


def build_delegate(directory, name="libvx_delegate.so", **behaviour):
    """Compile a delegate that takes and computes each float ADD and MUL. `behaviour` may hold:

    - `fault`: "create", "silent" (create, with no reason given), "prepare", "invoke", "exit" (ends
      the process at invoke), "cached" (fails on a graph from the cache) or "one-size" (goes on
      computing the size of its first invoke, as VeriSilicon's does).
    - `first`: take the first so many operators instead. Those it cannot compute give zeros.
    - `custom`: take only the custom operator of this name, and compute it as an ADD.
    - `words`: what the fault "prepare" reports.
    - `backends`: the values of Arm NN's `backends` option that it accepts, as one string.
    - `flags`: 1 lets it take custom operators, by not asking for shapes first.
    - `compile_ms`: how long the first invoke takes where the graph is not cached.
    """
    Path(directory).mkdir(exist_ok=True)
    path = Path(directory, name)
    log = path.with_name(f"calls-of-{name}.log")
    log.write_text("")
    macros = {"log": str(log), **behaviour}
    flags = [f"-D{key.upper()}={json.dumps(value)}" for key, value in macros.items()]
    return Delegate(compile_library(path, DOUBLES / "delegate.c", *flags), log)


def chain_model(path, *operators, shape=(1, 4)):
    """Write a model that applies each operator, such as ADD, MUL or SUB, with 3 on its right."""
    graph = GraphBuilder()
    tensor = graph.input("x", shape)
    three = graph.constant(np.full([1], 3, np.float32))
    for operator in operators:
        tensor = graph.op(operator, [tensor, three])
    return graph.save(path, [tensor])
