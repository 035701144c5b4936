"""Runs a .onnx or .tflite model on OpenCV's DNN module."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np

from inference_engine.errors import BackendUnavailableError
from inference_engine.runner import Model, Runner, deliver
from inference_engine.tensors import Array


class OpenCVRunner(Runner):
    def __init__(self, model: Model, device: str, options: Mapping[str, Any]) -> None:
        super().__init__(model, device, options)
        if device != "cpu":
            raise BackendUnavailableError("This OpenCV has no GPU target.")
        self.info = {"version": f"OpenCV {cv2.__version__}"}
        self._tflite = model.format == "tflite"
        read = cv2.dnn.readNetFromTFLite if self._tflite else cv2.dnn.readNetFromONNX
        self._net = read(np.frombuffer(model.data, np.uint8))
        self._names = [
            [f"{side}:{i}" if self._tflite else spec.name for i, spec in enumerate(specs)]
            for side, specs in (("input", self.inputs), ("output", self.outputs))
        ]

    def run(self, inputs: Sequence[Array], out: Sequence[Array] | None = None) -> list[Array]:
        for name, array in zip(self._names[0], inputs, strict=True):
            if self._tflite and array.ndim == 4:
                array = np.ascontiguousarray(array.transpose(0, 3, 1, 2))
            self._net.setInput(array, name)
        results = []
        for spec, array in zip(self.outputs, self._net.forward(self._names[1]), strict=True):
            if self._tflite and array.ndim == 4:
                array = array.transpose(0, 2, 3, 1)
            results.append(np.array(array, spec.dtype, order="C"))
        return deliver(results, out)
