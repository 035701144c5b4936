"""Computes with ExecuTorch. The core checks the inputs, and wraps whatever is raised here."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from executorch.runtime import Runtime

from inference_engine.errors import ModelError
from inference_engine.runner import Model, Runner, deliver
from inference_engine.tensors import Array, TensorSpec


class ExecuTorchRunner(Runner):
    def __init__(self, model: Model, device: str, options: Mapping[str, Any]) -> None:
        super().__init__(model, device, options)
        self._model, self._name = model, options["method"]
        self.reset()
        # The format declares no `signature`, so the runner must tell the tensors.
        meta = self._method.metadata
        self.inputs = tuple(
            _spec(f"input{n}", meta.input_tensor_meta(n)) for n in range(meta.num_inputs())
        )
        self.outputs = tuple(
            _spec(f"output{n}", meta.output_tensor_meta(n)) for n in range(meta.num_outputs())
        )
        self.info = {"notes": [f'ExecuTorch runs the method "{self._name}".']}

    def run(self, inputs: Sequence[Array], out: Sequence[Array] | None = None) -> list[Array]:
        # Copies, because a method may write to its inputs. It copies its outputs by itself.
        results = self._method.execute([array.copy() for array in inputs])
        return deliver([np.asarray(result, order="C") for result in results], out)

    def reset(self) -> None:
        """A method may keep state between runs, which only a new load clears."""
        self._program = Runtime.get().load_program(self._model.data)
        if self._name not in (names := sorted(self._program.method_names)):
            raise ModelError(
                f'{self._model.name} has no method "{self._name}".',
                advice=f"Set [EXECUTORCH] method to one of: {', '.join(names)}.",
            )
        self._method = self._program.load_method(self._name)

    def close(self) -> None:
        self._program = self._method = None


def _spec(name: str, tensor: Any) -> TensorSpec:
    return TensorSpec(name, tuple(tensor.sizes()), np.dtype(tensor.dtype_name()))
