"""Small models whose right answers are known, for the conformance suite."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from inference_engine.tensors import Array, Quantization, TensorSpec
from inference_engine.testing.builder import GraphBuilder

_FLOAT = np.dtype(np.float32)


@dataclass(frozen=True, kw_only=True)
class Case:
    """A model, the tensors that its file declares, and what it must compute.

    `compute` takes an array for each input, and returns the outputs of the first run after a load
    or a reset. Floats may differ from those by `tolerance`, and quantised values by one step.
    """

    model: str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    compute: Callable[..., Sequence[Array]]
    stateful: bool = False
    tolerance: float = 1e-5

    def sample(self, seed: int, extent: int = 1) -> list[Array]:
        """Small inputs that differ with the seed. Each dynamic dimension is `extent`."""
        random = np.random.default_rng(seed)
        arrays = []
        for spec in self.inputs:
            shape = [extent if size == -1 else size for size in spec.shape]
            low, high = {"f": (-2, 2), "b": (-1, 1)}.get(spec.dtype.kind, (0, 20))
            values = random.uniform(low, high, shape)
            arrays.append(np.array(values > 0 if spec.dtype.kind == "b" else values, spec.dtype))
        return arrays

    def check(self, inputs: Sequence[Array], results: Sequence[Array]) -> None:
        """Raise AssertionError unless `results` are right for `inputs`."""
        expected = self.compute(*inputs)
        assert len(results) == len(expected), f"{len(results)} outputs, not {len(expected)}"
        for spec, result, right in zip(self.outputs, results, expected, strict=True):
            title = f'output "{spec.name}"'
            assert isinstance(result, np.ndarray), f"{title} is a {type(result).__name__}"
            kind, wanted = (result.dtype, result.shape), (spec.dtype, np.shape(right))
            assert kind == wanted, f"{title} is {kind}, not {wanted}"
            slack = self.tolerance if spec.dtype.kind in "fc" else 0
            steps = 1 if spec.quantization else slack
            np.testing.assert_allclose(result * 1.0, right, slack, steps, err_msg=title)


def _graph(path: Path, inputs: Sequence[TensorSpec]) -> tuple[Any, list[Any]]:
    """A builder for the format that `path` is named for, and its input tensors."""
    graph: Any
    if path.suffix == ".onnx":
        from inference_engine.testing.onnx_builder import OnnxBuilder

        graph = OnnxBuilder()
    else:
        graph = GraphBuilder(path.suffix[1:])
    return graph, [graph.input(s.name, s.shape, s.dtype, s.quantization) for s in inputs]


def _specs(
    names: str, shape: tuple[int, ...], dtype: Any = _FLOAT, **more: Any
) -> list[TensorSpec]:
    return [TensorSpec(name, shape, dtype, **more) for name in names.split()]


def plain(path: Path) -> Case:
    """Shows a wrong layout, and tensors in the order of their names or of their making."""
    shape = (1, 2, 3, 4)
    inputs, outputs = _specs("picture offset", shape), _specs("shifted scaled", shape)
    gain = np.linspace(1, 3, 24, dtype=_FLOAT).reshape(shape)
    graph, (picture, offset) = _graph(path, inputs)
    scaled = graph.op("MUL", [picture, graph.constant(gain)], name="scaled")
    shifted = graph.op("ADD", [scaled, offset], name="shifted")
    return Case(
        model=graph.save(path, [shifted, scaled]),
        inputs=inputs,
        outputs=outputs,
        compute=lambda picture, offset: [picture * gain + offset, picture * gain],
    )


def _sum(path: Path, shape: tuple[int, ...], dtype: Any) -> Case:
    inputs = _specs("a b", shape, dtype)
    graph, tensors = _graph(path, inputs)
    model = graph.save(path, [graph.op("ADD", tensors, name="sum")])
    outputs = _specs("sum", shape, dtype)
    return Case(model=model, inputs=inputs, outputs=outputs, compute=lambda a, b: [a + b])


def dynamic(path: Path) -> Case:
    return _sum(path, (-1, 4), _FLOAT)


def integers(path: Path) -> Case:
    return _sum(path, (1, 4), np.int32)


def quantised(path: Path) -> Case:
    inputs = _specs("a b", (1, 2, 3, 4), np.uint8, quantization=Quantization(0.5, 3))
    outputs = _specs("sum", (1, 2, 3, 4), np.uint8, quantization=Quantization(0.25, 20))
    graph, tensors = _graph(path, inputs)
    total = graph.op("ADD", tensors, name="sum", quantization=outputs[0].quantization)
    return Case(
        model=graph.save(path, [total]),
        inputs=inputs,
        outputs=outputs,
        compute=lambda a, b: [2 * (a.astype(int) + b - 6) + 20],
    )


def stateful(path: Path) -> Case:
    """An RNN whose output is the sum of every input so far."""
    inputs = _specs("x", (1, 4))
    graph, (x,) = _graph(path, inputs)
    identity, bias = np.eye(4, dtype=_FLOAT), np.zeros(4, _FLOAT)
    weights = [graph.constant(value) for value in (identity, identity, bias)]
    state = graph.tensor("state", (1, 4))
    graph.graph.tensors[state].isVariable = True
    total = graph.op("RNN", [x, *weights, state], name="total")
    operator = graph.graph.operators[-1]
    operator.builtinOptionsType = graph.schema.BuiltinOptions.RNNOptions
    operator.builtinOptions = graph.schema.RNNOptionsT()
    model, outputs = graph.save(path, [total]), _specs("total", (1, 4))
    return Case(model=model, inputs=inputs, outputs=outputs, compute=lambda x: [x], stateful=True)


def irregular(path: Path) -> Case:
    """An unused input, and outputs that are repeated, passed through and constant."""
    inputs, fixed = _specs("unused x", (1, 4)), np.array([[1, 2, 3, 4]], _FLOAT)
    graph, (_, x) = _graph(path, inputs)
    square = graph.op("MUL", [x, x], name="square")
    return Case(
        model=graph.save(path, [square, x, square, graph.constant(fixed, "fixed")]),
        inputs=inputs,
        outputs=_specs("square x square fixed", (1, 4)),
        compute=lambda _, x: [x * x, x, x * x, fixed],
    )


def external(path: Path) -> Case:
    """ONNX weights in another file, which is not in the working directory."""
    import onnx

    inputs, gain = _specs("x", (1, 512)), np.linspace(1, 3, 512, dtype=_FLOAT)
    graph, (x,) = _graph(path, inputs)
    model = graph.save(path, [graph.op("MUL", [x, graph.constant(gain)], name="y")])
    onnx.save(onnx.load(model), model, save_as_external_data=True, location="gain.bin")
    outputs = _specs("y", (1, 512))
    return Case(model=model, inputs=inputs, outputs=outputs, compute=lambda x: [x * gain])


def unknown_operator(path: Path) -> str:
    """A sound file that no runtime can run."""
    graph, tensors = _graph(path, _specs("x", (1, 4)))
    return str(graph.save(path, [graph.op("Unheard", tensors, name="y")]))


_EVERYWHERE = (plain, dynamic, integers)
#: What can be built in each format.
BUILDERS: dict[str, tuple[Callable[[Path], Case], ...]] = {
    "tflite": (*_EVERYWHERE, quantised, stateful, irregular),
    "circle": (*_EVERYWHERE, quantised, stateful, irregular),
    "onnx": (*_EVERYWHERE, external),
}
