"""Runs a .tflite or .circle model on onert."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from inference_engine.errors import BackendUnavailableError, InferenceError, InputError, ModelError
from inference_engine.runner import Model, Runner, deliver
from inference_engine.tensors import Array
from inference_engine_one import process
from inference_engine_one.locate import find_library
from inference_engine_one.native import NativeSession, StatusError, load_library

# One each: given a list, onert skips in silence those that it lacks. Never ruy, whose Conv2D is
# wrong.
_BACKENDS = {"cpu": "cpu", "gpu": "acl_cl"}
_NO_BACKEND = "No loaded backends"
#: Also how the checks that rewrite.py adds to a graph fail.
_OUT_OF_RANGE = "Slice: Invalid begin"


class OneRunner(Runner):
    def __init__(self, model: Model, device: str, options: Mapping[str, Any]) -> None:
        super().__init__(model, device, options)
        process.claim()
        self._model, self._backend = model, _BACKENDS[device]
        self._settings = (
            {"FP16_ENABLE": "1"} if device == "gpu" and options.get("allow_fp16") else {}
        )
        if model.mapped_path:  # Or onert copies the weights that processes could share.
            self._settings["USE_MMAPED_DATA"] = "1"
        if threads := options.get("threads"):
            self._settings["NUM_THREADS"] = str(threads)
        self._library = find_library(options.get("library"))
        self._resizable = any(spec.dynamic for spec in self.inputs)
        self._shapes = [spec.smallest_shape for spec in self.inputs]
        try:
            self._native = self._compile(self._shapes)
        except StatusError:
            raise self._refusal(_why(lambda: self._compile(self._shapes).close())) from None
        self.info = {"version": f"onert {self._native.version()}"}
        if device == "gpu":
            precision = "fp16" if "FP16_ENABLE" in self._settings else "fp32"
            self.info = {**self.info, "notes": [f"onert computes on acl_cl, in {precision}."]}

    def run(self, inputs: Sequence[Array], out: Sequence[Array] | None = None) -> list[Array]:
        if self._resizable and (shapes := [array.shape for array in inputs]) != self._shapes:
            self._resize(shapes)
        try:
            results = self._native.run(inputs)
        except StatusError:
            reason = _why(lambda: self._native.run(inputs))
            if _OUT_OF_RANGE in reason:
                reason = (
                    "an index of a GATHER or SLICE is out of range, or an integer divisor is zero"
                )
            raise InferenceError(f"onert failed to run {self._model.name}: {reason}.") from None
        return results if out is None else deliver(results, out)

    def reset(self) -> None:
        if self.stateful:  # The C API has no call for it.
            self._resize(self._shapes)

    def close(self) -> None:
        self._native.close()

    def _compile(self, shapes: list[tuple[int, ...]]) -> NativeSession:
        # onert reads settings at every step from the loading of its library to `prepare`.
        with process.settings(self._settings):
            native = NativeSession(load_library(self._library))
            try:
                native.compile(self._model, self._backend, shapes)
            except BaseException:
                native.close()
                raise
        return native

    def _resize(self, shapes: list[tuple[int, ...]]) -> None:
        """Compile again, as only that checks the sizes before any kernel relies on them."""
        refusal = f"onert cannot run {self._model.name} on inputs of the shapes {shapes}"
        if any(0 in shape for shape in shapes):
            raise InputError(f"{refusal}: it has no empty tensors.")
        try:
            native = self._compile(shapes)
        except StatusError:
            raise InputError(f"{refusal}: {_why(lambda: self._compile(shapes).close())}.") from None
        except ModelError as error:
            raise InputError(f"{refusal}: {error}") from None
        previous, self._native, self._shapes = self._native, native, shapes
        previous.close()

    def _refusal(self, reason: str) -> Exception:
        if _NO_BACKEND in reason:
            return BackendUnavailableError(
                f"{self._library} cannot start its {self._backend} backend ({reason}). Name an "
                "onert that has it with [ONE] library, or ask for another device."
            )
        return ModelError(
            f"onert cannot load {self._model.name}: {reason}.", advice="Use another backend."
        )


def _why(failing: Callable[[], object]) -> str:
    def repeat() -> None:
        with contextlib.suppress(StatusError):
            failing()

    return process.complaint(repeat)
