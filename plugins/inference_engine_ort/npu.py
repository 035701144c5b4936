"""Runs on an NPU's execution provider, for the plugin that knows which provider that is."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from inference_engine.errors import InferenceError, ModelError
from inference_engine.runner import Model
from inference_engine.tensors import Array
from inference_engine_ort import providers
from inference_engine_ort.session import ProviderRunner

#: After Qualcomm's NPU has restarted, a session fails until it is loaded again.
_RESTARTED = re.compile("ENGINE_ERROR|NPU crashed")


class NpuRunner(ProviderRunner):
    """Its options are those that `providers.for_npu` reads.

    A dynamic batch is loaded at the size that the model's signature gives it, if it gives one.
    `info["hardware"]` is CPU, GPU or NPU, where ONNX Runtime knows the provider's device.
    """

    def __init__(self, model: Model, options: Mapping[str, Any]) -> None:
        provider = providers.for_npu(options)
        #: For each named axis that is dynamic in the file, its size here.
        self._sizes: dict[str, int] = {}
        self._lost = False
        try:
            super().__init__(model, options, [provider])
        except ModelError:
            providers.check_starts(provider)
            raise
        title = f"{provider.name} {provider.version}".rstrip()
        self.info = {**self.info, "version": f"{title} on {self.info['version']}"}
        if provider.device is not None:
            self.info = {**self.info, "hardware": provider.device.device.type.name}

    def _open(self) -> Any:
        session = super()._open()
        declared = {each.name: each.shape for each in session.get_inputs()}
        sizes = {
            axis: size
            for spec in self.inputs
            for axis, size in zip(declared[spec.name], spec.shape, strict=False)
            if isinstance(axis, str) and size != -1
        }
        if not sizes:
            return session
        # Only a session tells the axes' names. With them still open, it has compiled little.
        self._sizes = sizes
        del session
        return super()._open()

    def _settings(self) -> Any:
        settings = super()._settings()
        for axis, size in self._sizes.items():
            settings.add_free_dimension_override_by_name(axis, size)
        return settings

    def _account_for(self, placed: Mapping[str, list[str]]) -> str:
        name, shares = self._providers[0].name, self._shares(placed)
        total = sum(shares.values())
        if name not in placed:
            raise ModelError(
                f"{name} took none of the {total} operators of {self._model.name}, so all would "
                "run on the CPU.",
                code="took-none",
            )
        self.info = {**self.info, "shares": shares}
        left = sorted(set(placed.get(providers.CPU, ()))) if name != providers.CPU else []
        rest = f" ONNX Runtime runs {', '.join(left)} on the CPU." if left else ""
        return f"{name} took {shares[name]} of {total} operators.{rest}"

    def _compute(self, feed: dict[str, Array], out: Sequence[Array] | None) -> list[Array]:
        if self._lost:
            self._session = self._run = None
            self._load()
            self._lost = False
        try:
            return super()._compute(feed, out)
        except InferenceError as error:
            self._lost = bool(_RESTARTED.search(error.reason))
            raise
