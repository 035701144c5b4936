"""Runs a .tflite model on LiteRT's Interpreter, with an external delegate where one is named."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from inference_engine.errors import BackendUnavailableError, InputError, ModelError
from inference_engine.runner import Model, Runner, deliver
from inference_engine.tensors import Array, TensorSpec
from inference_engine_tflite.delegate import count_delegated, load_delegate

_PACKAGES = {"ai_edge_litert": "LiteRT", "tflite_runtime": "tflite_runtime"}
#: A file states a dynamic height or length as 1, which is too small for an unpadded convolution.
_LARGER_EXTENTS = (64, 256)


class TFLiteRunner(Runner):
    """Beyond the usual keys, `info["delegated"]` is how many operators a delegate took."""

    #: Set a tensor, invoke, and get a tensor.
    _calls: tuple[Callable[[int, Array], None], Callable[[], None], Callable[[int], Array]]

    def __init__(self, model: Model, device: str, options: Mapping[str, Any]) -> None:
        super().__init__(model, device, options)
        self._api, version = _import_runtime()
        self._model, self._options = model, options
        self.info = {"version": version}
        self._resizable = any(spec.dynamic for spec in self.inputs)
        self._has_run = False
        self._one_to_one = len(self.inputs) == len(self.outputs) == 1
        self._build()
        details = self._interpreter.get_output_details()
        self.outputs = tuple(map(_refine, self.outputs, details))
        self._has_resources = self.stateful and any(
            tensor["dtype"] is np.object_ for tensor in self._interpreter.get_tensor_details()
        )

    def run(self, inputs: Sequence[Array], out: Sequence[Array] | None = None) -> list[Array]:
        if self._resizable:
            if len(inputs) > 1 or inputs[0].shape != self._shapes[0]:
                self._resize([array.shape for array in inputs])
            self._has_run = True
        set_tensor, invoke, get_tensor = self._calls
        # A call takes a microsecond, in which loops show, so the usual case is spelled out.
        if self._one_to_one:
            set_tensor(self._input_indices[0], inputs[0])
            invoke()
            try:
                results = [get_tensor(self._output_indices[0])]
            except ValueError:
                results = self._outputs_with_empty_ones()
        else:
            for index, array in zip(self._input_indices, inputs, strict=True):
                set_tensor(index, array)
            invoke()
            try:
                results = list(map(get_tensor, self._output_indices))
            except ValueError:
                results = self._outputs_with_empty_ones()
        return results if out is None else deliver(results, out)

    def reset(self) -> None:
        self._has_run = False
        if self._has_resources:  # reset_all_variables() leaves resource variables as they are.
            self._build()
        elif self.stateful:
            self._interpreter.reset_all_variables()

    def close(self) -> None:
        self._unbind()
        self._interpreter: Any = None

    def _outputs_with_empty_ones(self) -> list[Array]:
        """LiteRT will not read a tensor that has no memory, as when WHERE finds nothing."""
        return [
            np.empty(tensor["shape"], tensor["dtype"])
            if 0 in tensor["shape"]
            else self._calls[2](tensor["index"])
            for tensor in self._interpreter.get_output_details()
        ]

    def _build(self) -> None:
        self.close()
        try:
            interpreter = self._allocated()
        except (RuntimeError, ValueError) as error:
            interpreter = self._allocated_larger()
            if interpreter is None:
                raise _refusal(self._model, str(error)) from None
        details = interpreter.get_input_details()
        self._input_indices = tuple(int(tensor["index"]) for tensor in details)
        self._output_indices = tuple(int(t["index"]) for t in interpreter.get_output_details())
        self._shapes = [tuple(tensor["shape"].tolist()) for tensor in details]
        self._interpreter = interpreter
        self._bind()

    def _allocated(self, extent: int | None = None) -> Any:
        """A new interpreter, with each dynamic size but the batch at `extent` if that is given."""
        library = self._options.get("delegate")
        settings = self._options.get("delegate_options")
        delegates = [load_delegate(self._api, library, settings)] if library else None
        interpreter = self._api.Interpreter(
            model_content=self._model.data,
            num_threads=self._options.get("threads"),
            experimental_delegates=delegates,
        )
        if library:
            self._account_for(os.path.basename(library), *count_delegated(interpreter))
        if extent:
            for spec, tensor in zip(self.inputs, interpreter.get_input_details(), strict=True):
                shape = np.where(np.equal(spec.shape, -1), extent, tensor["shape"])
                interpreter.resize_tensor_input(tensor["index"], [*tensor["shape"][:1], *shape[1:]])
        interpreter.allocate_tensors()
        return interpreter

    def _allocated_larger(self) -> Any:
        if any(-1 in spec.shape[1:] for spec in self.inputs):
            for extent in _LARGER_EXTENTS:
                with contextlib.suppress(RuntimeError, ValueError):
                    return self._allocated(extent)
        return None

    def _account_for(self, delegate: str, taken: int, total: int) -> None:
        if not taken:
            raise ModelError(
                f"The delegate {delegate} took none of the {total} operators of "
                f"{self._model.name}, so all would run on the CPU. Use a model that it supports, "
                "or ask for the CPU without it."
            )
        self.info = {
            **self.info,
            "delegated": taken,
            "shares": {delegate: taken} | ({"tflite": total - taken} if taken < total else {}),
            "notes": [f"The delegate {delegate} took {taken} of {total} operators."],
        }

    def _bind(self) -> None:
        interpreter = self._interpreter
        public = interpreter.set_tensor, interpreter.invoke, interpreter.get_tensor
        set_tensor, invoke, get_tensor = self._calls = _private_calls(interpreter) or public
        if not all(spec.shape for spec in self.outputs):  # LiteRT gives rank 0 as a NumPy scalar.
            self._calls = set_tensor, invoke, lambda index: np.asarray(get_tensor(index))

    def _unbind(self) -> None:
        # The public methods refuse to work while anything else refers to the private wrapper.
        if hasattr(self, "_calls"):
            del self._calls

    def _resize(self, shapes: list[tuple[int, ...]]) -> None:
        if shapes == self._shapes:
            return
        if self.stateful and self._has_run:
            raise InputError(
                f"LiteRT would clear the state of {self._model.name} to change its inputs' shapes "
                f"from {self._shapes} to {shapes}. Keep one size in a sequence, or call reset()."
            )
        self._unbind()
        self._shapes = [(-1,)]  # Until it has worked, so that an interrupted one is done again.
        try:
            for index, shape in zip(self._input_indices, shapes, strict=True):
                self._interpreter.resize_tensor_input(index, shape)
            self._interpreter.allocate_tensors()
        except (RuntimeError, ValueError) as error:
            self._build()  # A failed allocation leaves the interpreter unusable.
            raise InputError(
                f"{self._model.name} cannot take inputs of the shapes {shapes}: {error}"
            ) from None
        self._bind()
        self._shapes = shapes


def _import_runtime() -> tuple[Any, str]:
    failures = []
    for package, title in _PACKAGES.items():
        try:
            api = importlib.import_module(f"{package}.interpreter")
        except (ImportError, OSError) as error:
            failures.append(str(error))
        else:
            return api, f"{title} {getattr(importlib.import_module(package), '__version__', '')}"
    raise BackendUnavailableError(
        f"LiteRT cannot be imported ({'; '.join(failures)}). "
        f"Run: {sys.executable} -m pip install ai-edge-litert"
    )


def _private_calls(interpreter: Any) -> tuple[Any, Any, Any] | None:
    """The wrapper's own methods, where this release has them in a form that we know.

    The public ones only forward to them, after a check for views that we never hand out.
    """
    wrapper = getattr(interpreter, "_interpreter", None)
    calls = tuple(getattr(wrapper, name, None) for name in ("SetTensor", "Invoke", "GetTensor"))
    # pybind11 writes each signature into the docstring; the subgraph must be optional.
    known = all(re.search(r"subgraph_index: [^,)]+ = 0\)", call.__doc__ or "") for call in calls)
    return (calls[0], calls[1], calls[2]) if known else None


def _refine(spec: TensorSpec, details: Mapping[str, Any]) -> TensorSpec:
    """Custom operators, such as SSD's post-processing, set their shapes only at allocation."""
    return spec if spec.shape else dataclasses.replace(spec, shape=details["shape"])


def _refusal(model: Model, reason: str) -> ModelError:
    if custom := re.search(r"unresolved custom op: (\S+?)\.?(?:\s|$)", reason):
        return ModelError(
            f'{model.name} needs the custom operator "{custom[1]}", which LiteRT does not have. '
            "Name the delegate that provides it with [TFLITE] delegate, or use a model without it."
        )
    return ModelError(f"LiteRT cannot load {model.name}: {' '.join(reason.split())}")
