"""Runs an ncnn model on the CPU, or on a GPU through Vulkan."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import ncnn
import numpy as np

from inference_engine.errors import BackendUnavailableError, InferenceError, InputError, ModelError
from inference_engine.runner import Model, Runner, captured_stderr, deliver
from inference_engine.tensors import Array, TensorSpec
from inference_engine_ncnn.network import blob_names, check_channels, load

#: ncnn's `batch_index`, by what the converter did with the first axis. The files do not say.
_BATCH_INDEX = {"kept": 233, "dropped": 0}
#: Layers that work on one sample, so that the converter has dropped the batch axis.
_PER_SAMPLE = ("Convolution", "Deconvolution", "Pooling")
_NOT_OPERATORS = ("Input", "Split", "MemoryData")
_SOFTWARE_GPU = 3
_DRIVER_VARIABLES = ("VK_ICD_FILENAMES", "VK_DRIVER_FILES")


class NcnnRunner(Runner):
    def __init__(self, model: Model, device: str, options: Mapping[str, Any]) -> None:
        super().__init__(model, device, options)
        notes: list[str] = []
        net = self._net = ncnn.Net()
        may_halve = bool(options.get("allow_fp16"))
        net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = may_halve
        cores = min(net.opt.num_threads, len(os.sched_getaffinity(0)))
        net.opt.num_threads = options["threads"] or cores
        place = _choose_gpu(net, notes) if device == "gpu" else "the CPU"
        load(net, model)
        self._input_blobs = blob_names(model, net.input_names(), "in", self.inputs)
        self._output_blobs = blob_names(model, net.output_names(), "out", self.outputs)
        layers = [layer for layer in net.layers() if layer.type not in _NOT_OPERATORS]
        shares = _shares(model, layers, device)
        layout = options["batch_axis"]
        if layout == "auto" and any(layer.type.startswith(_PER_SAMPLE) for layer in layers):
            layout = "dropped"
        elif layout == "auto" and device == "gpu":  # There, a wrong layout need not fail.
            layout = NcnnRunner(model, "cpu", {**options, "fast_math": False}).layout
        if layout == "dropped":
            check_channels(model, dict(zip(self._input_blobs, self.inputs, strict=True)))
        may_try = layout == "auto" or not any(spec.dynamic for spec in self.inputs)
        self.layout: str = self._try_out(model, layout) if may_try else layout

        # On the CPU, only Arm's layers have half precision. Loading clears what a GPU lacks.
        can_halve = device == "gpu" or any(layer.support_fp16_storage for layer in layers)
        halved = can_halve and (net.opt.use_fp16_storage or net.opt.use_fp16_packed)
        notes.insert(0, f"ncnn computes on {place}, in {'float16' if halved else 'float32'}.")
        if options.get("fast_math") and not halved:
            raise ModelError("ncnn has no 16-bit floats for this processor.")
        if may_halve and not halved:
            notes.append("16-bit floats are allowed, but ncnn has none for this processor.")
        self.info = {"version": f"ncnn {ncnn.__version__}", "notes": notes, "shares": shares}

    def run(self, inputs: Sequence[Array], out: Sequence[Array] | None = None) -> list[Array]:
        if not all(array.size for array in inputs):
            raise InputError("ncnn cannot take an empty tensor.")
        return deliver(self._compute(inputs, self.layout), out)

    def close(self) -> None:
        self._net = None

    def _compute(self, inputs: Sequence[Array], layout: str) -> list[Array]:
        results, batch_index = [], _BATCH_INDEX[layout]
        with self._net.create_extractor() as extractor:
            for blob, array in zip(self._input_blobs, inputs, strict=True):
                # A copy, since layers work in place.
                extractor.input(blob, ncnn.Mat(array, batch_index=batch_index).clone())
            for blob in self._output_blobs:
                status, mat = extractor.extract(blob)
                if status or mat.empty():
                    raise InferenceError(f"ncnn fails on inputs of this shape (status {status}).")
                results.append(np.array(mat.numpy(batch_index=batch_index), order="C"))
        return list(map(_shaped, results, self.outputs)) if self.outputs else results

    def _try_out(self, model: Model, layout: str) -> str:
        """The layout in which it fits its signature. For `auto`, both are tried."""
        random = np.random.default_rng(0)
        shapes = ([2 if size == -1 else size for size in spec.shape] for spec in self.inputs)
        inputs = [random.random(shape, np.float32) for shape in shapes]
        answers, faults = {}, []
        for choice in _BATCH_INDEX if layout == "auto" else [layout]:
            try:
                answers[choice] = self._compute(inputs, choice)
            except (InferenceError, RuntimeError, ValueError) as error:
                faults.append(str(error))
        if not answers:
            raise ModelError(
                f"{model.name} does not fit its signature: {faults[0]}",
                advice="Give the shapes that it was converted with.",
            )
        first, *others = answers.values()
        if others and not all(map(_alike, first, others[0])):
            raise ModelError(
                f"{model.name} does not say whether its converter dropped the batch axis, and "
                "its answers depend on that.",
                advice="Set `batch axis = kept` if the converter's _ncnn.py has batch_index=233, "
                "and `batch axis = dropped` if it has batch_index=0 or squeeze(0).",
            )
        self.outputs = self.outputs or tuple(
            TensorSpec(f"output{index}", array.shape, array.dtype)
            for index, array in enumerate(first)
        )
        return next(iter(answers))


def _choose_gpu(net: Any, notes: list[str]) -> str:
    with captured_stderr():  # It lists each device's features.
        gpus = [ncnn.get_gpu_info(index) for index in range(ncnn.get_gpu_count())]
    advice = "Install the Vulkan loader (libvulkan1) and the GPU's Vulkan driver."
    if not gpus:
        raise BackendUnavailableError("ncnn finds no GPU.", advice=advice)
    real = [index for index, gpu in enumerate(gpus) if gpu.type() != _SOFTWARE_GPU]
    index = min(real, key=lambda index: gpus[index].type(), default=0)  # A discrete one is 0.
    name: str = gpus[index].device_name()
    if not real:
        if (variable := next(filter(os.environ.get, _DRIVER_VARIABLES), None)) is None:
            raise BackendUnavailableError(
                f"ncnn finds no GPU, only {name}, which imitates one on the CPU.",
                advice=f"{advice} To test on the imitation, name its .json in $VK_ICD_FILENAMES.",
            )
        notes.append(
            "That is a software GPU, which really computes on the CPU. It is accepted because "
            f"${variable} names its driver."
        )
    net.opt.use_vulkan_compute = True
    net.set_vulkan_device(index)
    return name


def _shares(model: Model, layers: Sequence[Any], device: str) -> dict[str, int]:
    """A layer that has no Vulkan code runs on the CPU without a word."""
    if device == "cpu":
        return {"ncnn": len(layers)}
    on_gpu = sum(layer.support_vulkan for layer in layers)
    if not on_gpu:
        raise ModelError(
            f"ncnn would run all of {model.name} on the CPU: it has no Vulkan code for its layers.",
            advice='Ask for the CPU, or allow it with device="gpu,cpu".',
        )
    shares = {"ncnn/gpu": on_gpu, "ncnn": len(layers) - on_gpu}
    return {engine: count for engine, count in shares.items() if count}


def _shaped(result: Array, spec: TensorSpec) -> Array:
    """The converter adds and removes axes of size 1."""
    if spec.accepts(result.shape):
        return result
    if [size for size in spec.shape if size != 1] == list(result.squeeze().shape):
        return result.reshape(spec.shape)
    raise InferenceError(
        f'ncnn gives the output "{spec.name}" as {list(result.shape)}, not {spec}.'
    )


def _alike(one: Array, other: Array) -> bool:
    return one.shape == other.shape and np.allclose(one, other, 1e-3, 1e-5, equal_nan=True)
