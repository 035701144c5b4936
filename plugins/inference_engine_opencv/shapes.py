"""Checks the sizes of dynamic inputs before OpenCV sees them.

On sizes that do not fit together, OpenCV clamps one of them and goes on, or divides by zero.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from inference_engine.errors import InputError
from inference_engine.runner import Model
from inference_engine.tensors import TensorSpec

Shapes = Sequence[tuple[int, ...]]

#: A constant with more numbers than this is a weight, on which no shape depends.
_LARGEST_SHAPE_CONSTANT = 64


def shape_check(model: Model, inputs: Sequence[TensorSpec]) -> Callable[[Shapes], None]:
    """A function that raises InputError for shapes that OpenCV must not be given."""
    if model.format == "onnx":
        with contextlib.suppress(ImportError):  # Another interpreter may have only OpenCV.
            return _OnnxCheck(model, inputs)

    def check_batch(shapes: Shapes) -> None:
        pairs = list(zip(inputs, shapes, strict=True))
        batches = {shape[0] for spec, shape in pairs if spec.shape[:1] == (-1,)}
        resized = any(shape[1:] != spec.smallest_shape[1:] for spec, shape in pairs)
        if resized or len(batches) > 1 or 0 in batches:
            raise InputError(
                f"OpenCV cannot run {model.name} on the shapes {list(shapes)}: only the first "
                "dimension may vary, from 1 up and alike for all inputs, and other dynamic ones "
                "must be 1.",
                advice="Use another backend for these sizes.",
            )

    return check_batch


class _OnnxCheck:
    """ONNX's own shape inference, on a copy of the model without its weights."""

    def __init__(self, model: Model, inputs: Sequence[TensorSpec]) -> None:
        import onnx

        self._name, self._inference = model.name, onnx.shape_inference
        self._outline = onnx.load_model_from_string(model.data)
        graph = self._outline.graph
        # Exporters leave sizes here that hold for one input only.
        del graph.value_info[:]
        for value in graph.output:
            value.type.tensor_type.ClearField("shape")
        for tensor in graph.initializer:
            if tensor.ByteSize() > 8 * _LARGEST_SHAPE_CONSTANT + len(tensor.name):
                tensor.ClearField("raw_data")
                tensor.ClearField("float_data")
        by_name = {value.name: value for value in graph.input}
        self._dimensions = [by_name[spec.name].type.tensor_type.shape.dim for spec in inputs]
        for dimensions, spec in zip(self._dimensions, inputs, strict=True):
            for dimension, size in zip(dimensions, spec.shape, strict=True):
                if size == -1:
                    dimension.Clear()
        # Where the model itself is beyond the inference, a fault says nothing of the inputs.
        self._usable = self._fault() is None

    def __call__(self, shapes: Shapes) -> None:
        for dimensions, shape in zip(self._dimensions, shapes, strict=True):
            for dimension, size in zip(dimensions, shape, strict=True):
                dimension.dim_value = size
        if fault := self._usable and self._fault():
            raise InputError(f"{self._name} cannot take inputs of the shapes {shapes}: {fault}")

    def _fault(self) -> str | None:
        try:
            inferred = self._inference.infer_shapes(self._outline, strict_mode=True, data_prop=True)
        except self._inference.InferenceError as error:
            return str(error).strip().partition("\n")[0]
        values: list[Any] = [*inferred.graph.input, *inferred.graph.value_info]
        for value in (*values, *inferred.graph.output):
            sizes = [
                d.dim_value for d in value.type.tensor_type.shape.dim if d.HasField("dim_value")
            ]
            if len(value.type.tensor_type.shape.dim) > 1 and min(sizes, default=1) < 1:
                return f'"{value.name}" would hold no numbers.'
        return None
