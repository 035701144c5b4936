"""Checks the sizes of dynamic inputs before OpenCV sees them.

On sizes that do not fit together, OpenCV clamps one of them and goes on, or divides by zero.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from inference_engine.errors import InputError
from inference_engine.runner import Model
from inference_engine.tensors import TensorSpec

Shapes = Sequence[tuple[int, ...]]
#: Raises InputError for shapes that OpenCV must not be given. Returns inferred ones, by name.
Check = Callable[[Shapes], Mapping[str, Any]]


def shape_check(model: Model, inputs: Sequence[TensorSpec]) -> Check:
    if model.format == "onnx":
        with contextlib.suppress(ImportError):  # Another interpreter may have only OpenCV.
            return _OnnxCheck(model, inputs)

    def check_batch(shapes: Shapes) -> Mapping[str, Any]:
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
        return {}

    return check_batch


class _OnnxCheck:
    def __init__(self, model: Model, inputs: Sequence[TensorSpec]) -> None:
        import onnx

        from inference_engine_opencv.onnx_shapes import Outline

        self._name, self._misfit = model.name, onnx.shape_inference.InferenceError
        self._inputs = [spec.name for spec in inputs]
        self._outline = Outline(onnx.ModelProto.FromString(model.buffer))
        self._strict = self._outline.is_inferable()
        nodes = self._outline.graph.node
        self._windowed = [
            node for node in nodes if "Conv" in node.op_type or "Pool" in node.op_type
        ]

    def __call__(self, shapes: Shapes) -> Mapping[str, Any]:
        start = f"{self._name} cannot take inputs of the shapes {shapes}:"
        given = dict(zip(self._inputs, shapes, strict=True))
        try:
            found = self._outline.infer(given, strict=self._strict)
        except self._misfit as error:
            cause = str(error).strip().partition("\n")[0]
            raise InputError(f"{start} {cause}") from None
        inferred = {name: value.shape for name, value in found.items()}
        for node in self._windowed:
            if fault := _window_fault(node, inferred):
                raise InputError(f'{start} "{node.output[0]}" {fault}.')
        return inferred


def _window_fault(node: Any, shapes: Mapping[str, Any]) -> str | None:
    """What shape inference lets pass in a convolution or a pooling."""
    if any(isinstance(size, int) and size < 1 for size in shapes.get(node.output[0]) or ()):
        return "would hold no numbers"
    if node.op_type == "Conv":
        given, taken = ((shapes.get(name) or (None, None))[1] for name in node.input[:2])
        groups = next((each.i for each in node.attribute if each.name == "group"), 1)
        if isinstance(given, int) and isinstance(taken, int) and given != taken * groups:
            return f"is a Conv of {taken * groups} channels, not {given}"
    return None
