"""Runs a model on one single-shot handle of the platform's ML API."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import threading
from collections.abc import Sequence
from dataclasses import replace

from inference_engine.errors import InferenceError, InputError
from inference_engine.runner import Model, Runner, deliver
from inference_engine.tensors import Array, TensorSpec
from inference_engine_mlapi import capi, filters
from inference_engine_mlapi.library import CallError, Library

Specs = tuple[TensorSpec, ...]


class SingleRunner(Runner):
    """Raises CallError where the filter cannot open the model, or disagrees with its file.

    ml_single_set_timeout is never called: it cancels nothing, and leaves the handle unusable.
    """

    def __init__(
        self,
        library: Library,
        filter: filters.Filter,
        model: Model,
        hardware: int,
        custom: str,
    ) -> None:
        # A second caller must wait here. In the library it would stall every other handle too.
        self._lock = threading.Lock()
        self._buffers, self._cleanup = contextlib.ExitStack(), contextlib.ExitStack()
        self._library, self._filter, self._model = library, filter, model
        self._invoke = library.c.ml_single_invoke_fast
        self._shapes: list[tuple[int, ...]] | None = None
        self._handle = ctypes.c_void_p()
        super().__init__(model, "", {})
        dynamic = any(spec.dynamic for spec in self.inputs)
        self._resizable = dynamic and filters.resizes(filter, library)
        try:
            self._open(hardware, custom)
            if self._resizable:
                self._resize([spec.smallest_shape for spec in self.inputs])
            else:
                self.inputs, self.outputs = self._bind(None)
        except BaseException:
            self.close()
            raise
        notes = [f"The platform's ML API ({library.name}) serves it with its {filter.name} filter."]
        if dynamic and not self._resizable:
            notes.append("That cannot resize here, so each dynamic dimension is fixed at 1.")
        if (filter.nnfw, hardware) == (capi.NNFW_ARMNN, capi.HW_CPU):
            notes.append("It has no NEON here, so it uses Arm NN's slow reference backend.")
        if filter.nnfw == capi.NNFW_TENSORFLOW_LITE and filters.XNNPACK not in custom:
            notes.append("It does not open with XNNPACK, so TFLite's own kernels run it.")
        version = f"ML API {'rank-16' if library.extended else 'rank-4'} ABI"
        self.info = {"provider": "platform", "version": version, "notes": notes}

    def run(self, inputs: Sequence[Array], out: Sequence[Array] | None = None) -> list[Array]:
        with self._lock:
            if not self._handle:
                raise InferenceError(f"{self._model.name} is closed.")
            if self._resizable and (shapes := [array.shape for array in inputs]) != self._shapes:
                try:
                    self._resize(shapes)
                except CallError as error:
                    raise InputError(
                        f"{self._model.name} cannot take inputs of the shapes {shapes}: {error}."
                    ) from None
            for index, array in enumerate(inputs):
                self._input_views[index][...] = array
            if status := self._invoke(self._handle, *self._data):
                cause = self._library.error("ml_single_invoke_fast", status)
                raise InferenceError(f"{self._model.name} failed in the ML API: {cause}.")
            if out is None:
                return [view.copy() for view in self._output_views]
            return deliver(self._output_views, out)

    def close(self) -> None:
        with self._lock:
            self._unbind()
            if self._handle:
                self._library.c.ml_single_close(self._handle)
                self._handle = ctypes.c_void_p()
            self._cleanup.close()

    def __del__(self) -> None:
        self.close()

    def _open(self, hardware: int, custom: str) -> None:
        library, model, nnfw = self._library, self._model, self._filter.nnfw
        # The files stay, since a filter may read them again.
        if nnfw == capi.NNFW_NNFW:  # Given a file, it opens whichever one a manifest there names.
            paths: Sequence[str] = [self._cleanup.enter_context(model.as_nnpackage())]
        else:
            paths = self._cleanup.enter_context(model.as_files(copy=False))
        if "," in "".join(paths):
            raise CallError(f"it splits paths at commas, and $TMPDIR gives {paths[0]}")
        with contextlib.ExitStack() as stack:
            infos: list[ctypes.c_void_p | None] = [None, None]
            if nnfw == capi.NNFW_TRIX_ENGINE and model.signature:
                sides = model.signature.inputs, model.signature.outputs
                infos = [stack.enter_context(library.info_for(specs)) for specs in sides]
            handle, files = ctypes.c_void_p(), os.fsencode(",".join(paths))
            arguments = files, *infos, nnfw, hardware, custom.encode() or None
            library.call("ml_single_open_full", ctypes.byref(handle), *arguments)
            self._handle = handle

    def _resize(self, shapes: list[tuple[int, ...]]) -> None:
        self._unbind()
        if any(0 in shape for shape in shapes):
            raise CallError("the ML API has no empty tensors")
        wanted = tuple(replace(s, shape=n) for s, n in zip(self.inputs, shapes, strict=True))
        with self._library.info_for(wanted) as info:
            self._library.call("ml_single_set_input_info", self._handle, info)
        self._bind(wanted)
        self._shapes = shapes

    def _bind(self, inputs: Specs | None) -> tuple[Specs, Specs]:
        """Make the two DATA that every run reuses, for the shapes that the handle has now."""
        signature = self._model.signature
        if inputs is None and signature:
            inputs = tuple(replace(s, shape=s.smallest_shape) for s in signature.inputs)
        inputs, source = self._allocate("input", inputs)
        outputs, target = self._allocate("output", signature.outputs if signature else None)
        self._data = source, target
        self._input_views = self._library.views(source, inputs)
        self._output_views = self._library.views(target, outputs)
        return inputs, outputs

    def _allocate(self, noun: str, declared: Specs | None) -> tuple[Specs, ctypes.c_void_p]:
        library = self._library
        getter = f"ml_single_get_{noun}_info"
        with library.owned("ml_tensors_info_destroy", getter, self._handle) as info:
            specs = library.read_info(info, noun)
            if not specs:
                raise CallError(filters.unprepared(self._filter, self._model))
            if declared is not None:
                specs = _reconcile(declared, specs, noun, library.extended)
            data = library.owned("ml_tensors_data_destroy", "ml_tensors_data_create", info)
            return specs, self._buffers.enter_context(data)

    def _unbind(self) -> None:
        self._shapes, self._input_views, self._output_views = None, [], []
        self._buffers.close()


def _reconcile(declared: Specs, found: Specs, noun: str, keeps_rank: bool) -> Specs:
    """The file's names, ranks and quantisation, with the filter's sizes where the file has none.

    A run checks only sizes in bytes, so a difference that passed here would be a wrong answer.
    """
    pairs = [(replace(d, unknown_rank=False), f) for d, f in zip(declared, found, strict=False)]
    # A custom operator leaves all its shapes open, which in the file looks like a scalar.
    left_open = keeps_rank and any(not d.shape and math.prod(f.shape) > 1 for d, f in pairs)
    specs = []
    for spec, seen in pairs:
        shape = seen.shape
        if spec.shape or not left_open:
            while len(shape) > len(spec.shape) and shape[0] == 1:
                shape = shape[1:]
            shape = (1,) * (len(spec.shape) - len(shape)) + shape
            if not spec.accepts(shape):
                break
        if seen.dtype != spec.dtype:
            break
        specs.append(replace(spec, shape=shape))
    if not len(specs) == len(declared) == len(found):
        raise CallError(
            f"it sees the {noun}s as {', '.join(map(str, found))}, where the model has "
            f"{', '.join(map(str, declared))}"
        )
    return tuple(specs)
