"""Runs an .onnx model, or a .tflite that `tflite.rewrite` made, on OpenCV's DNN module."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cv2
import numpy as np

from inference_engine.errors import BackendUnavailableError, InferenceError, InputError, ModelError
from inference_engine.runner import Model, Runner, deliver
from inference_engine.tensors import Array, TensorSpec, describe
from inference_engine_opencv import names
from inference_engine_opencv.assertions import failed_assertion
from inference_engine_opencv.gpu import use_gpu
from inference_engine_opencv.shapes import Shapes, shape_check
from inference_engine_opencv.versions import INSTALL, too_old


class _Turns:
    """OpenCV has one thread count for the process, so runners take turns to lend it theirs."""

    # Reentrant, so that a thread which Ctrl-C kept from releasing it does not wait for itself.
    lock = threading.RLock()

    @classmethod
    def renew(cls) -> None:
        cls.lock = threading.RLock()  # Its holder may be a thread that a fork left behind.

    @classmethod
    def call(cls, threads: int | None, function: Callable[..., Any], *arguments: Any) -> Any:
        with cls.lock:
            if threads is None or threads == (before := cv2.getNumThreads()):
                return function(*arguments)
            try:
                cv2.setNumThreads(threads)
                return function(*arguments)
            finally:
                cv2.setNumThreads(before)


os.register_at_fork(after_in_child=_Turns.renew)


class OpenCVRunner(Runner):
    def __init__(self, model: Model, device: str, options: Mapping[str, Any]) -> None:
        super().__init__(model, device, options)
        if reason := too_old(cv2.__version__):
            raise BackendUnavailableError(f"{reason}. Run: {INSTALL}")
        if model.signature is None:
            raise BackendUnavailableError(
                f"OpenCV cannot tell the tensors of {model.name} by itself. Run: pip install onnx"
            )
        self.info = {"version": f"OpenCV {cv2.__version__}"}
        self._name, self._threads = model.name, options.get("threads")
        dynamic = any(spec.dynamic for spec in self.inputs)
        self._check = shape_check(model, self.inputs) if dynamic else None
        self._checked: Shapes = []
        self._inferred: Mapping[str, Any] = {}
        try:
            _Turns.call(self._threads, self._load, model, device, bool(options.get("allow_fp16")))
            self._try_out(model)
        except (cv2.error, InferenceError) as error:
            raise ModelError(
                f"OpenCV cannot run {model.name}: {_reason(error).rstrip('.')}.",
                advice="Use another backend.",
            ) from None

    def run(self, inputs: Sequence[Array], out: Sequence[Array] | None = None) -> list[Array]:
        if self._check and (shapes := [array.shape for array in inputs]) != self._checked:
            self._inferred, self._checked = self._check(shapes), shapes
        try:
            results = self._forward(inputs)
        except cv2.error as error:
            if cause := failed_assertion(_reason(error)):
                raise InputError(f"{self._name} cannot take these inputs: {cause}.") from None
            raise InferenceError(f"OpenCV failed on {self._name}: {_reason(error)}") from None
        return deliver(list(map(self._conform, results, self.outputs)), out)

    def close(self) -> None:
        self._net: Any = None

    def _load(self, model: Model, device: str, allow_fp16: bool) -> None:
        data = np.frombuffer(model.buffer, np.uint8)
        if model.format == "onnx":
            # Given bytes, OpenCV copies them first, and seeks external data in the working folder.
            alone = contextlib.nullcontext([model.mapped_path or data])
            files = model.as_files(copy=False) if model.external else alone
            with files as sources:
                self._net = cv2.dnn.readNetFromONNX(sources[0], cv2.dnn.ENGINE_OPENCV)
            self._inputs = [(spec.name, False) for spec in self.inputs]
            self._output_names = [spec.name for spec in self.outputs]
            self._nchw = [False] * len(self.outputs)
        else:
            self._net = cv2.dnn.readNetFromTFLite(data)
            ranks = [len(spec.shape) for spec in self.inputs]
            self._inputs = [(names.input_name(i), rank == 4) for i, rank in enumerate(ranks)]
            found = self._net.getUnconnectedOutLayersNames()
            self._nchw = [names.output_name(i, True) in found for i in range(len(self.outputs))]
            self._output_names = [names.output_name(*pair) for pair in enumerate(self._nchw)]
        if device == "gpu":
            target = use_gpu(self._net, allow_fp16)
            self.info = {**self.info, "notes": [f"OpenCV computes on its {target} target."]}
        else:
            self._net.finalizeNet()

    def _try_out(self, model: Model) -> None:
        """OpenCV finds most faults only in a run, which also tells a shape that the file lacks."""
        # The importer answers an unknown operator with an empty net, whose run then names it.
        if model.format == "onnx" and not (self._net.empty() or _takes_zeros(self.inputs)):
            return
        try:
            results = self._forward([np.zeros(s.smallest_shape, s.dtype) for s in self.inputs])
        except cv2.error as error:
            if failed_assertion(_reason(error)):
                return
            raise
        refined = []
        for result, spec in zip(results, self.outputs, strict=True):
            if not spec.shape and model.format == "onnx" and np.ndim(result):
                # One run cannot tell a fixed size from one that follows the values.
                fixed = not self._check and result.shape == self._infer(model).get(spec.name)
                shape = result.shape if fixed else (-1,) * result.ndim
                spec = dataclasses.replace(spec, shape=shape)
            self._conform(result, spec)
            refined.append(spec)
        self.outputs = tuple(refined)

    def _infer(self, model: Model) -> Mapping[str, Any]:
        if not self._inferred:
            self._inferred = shape_check(model, self.inputs)([spec.shape for spec in self.inputs])
        return self._inferred

    def _forward(self, inputs: Sequence[Array]) -> list[Array]:
        net = self._net
        for (name, nchw), array in zip(self._inputs, inputs, strict=True):
            net.setInput(np.ascontiguousarray(array.transpose(0, 3, 1, 2)) if nchw else array, name)
        results = _Turns.call(self._threads, net.forward, self._output_names)
        return [
            result.transpose(0, 2, 3, 1) if nchw else result
            for result, nchw in zip(results, self._nchw, strict=True)
        ]

    def _conform(self, result: Array | None, spec: TensorSpec) -> Array:
        """A copy that OpenCV will not touch, if the file or inference promises this tensor."""
        if result is None:
            raise InferenceError(f'OpenCV gave nothing for the output "{spec.name}".')
        promised = not spec.shape or spec.accepts(result.shape)
        if result.dtype != spec.dtype or not (
            promised or result.shape == self._inferred.get(spec.name)
        ):
            raise InferenceError(
                f'OpenCV gave {describe(result.dtype, result.shape)} for the output "{spec.name}", '
                f"which the model declares as {spec}."
            )
        return np.array(result, order="C")


def _takes_zeros(inputs: Sequence[TensorSpec]) -> bool:
    """Elsewhere a size of 1 may be too small, and 0 a wrong index, scale or count."""
    least = 1 if len(inputs) == 1 else 2
    return all(
        len(s.shape) >= least and -1 not in s.shape[1:] and s.dtype.kind == "f" for s in inputs
    )


def _reason(error: Exception) -> str:
    text = getattr(error, "err", None) or str(error)
    return " ".join(line.lstrip("> \t") for line in text.splitlines()).strip()
