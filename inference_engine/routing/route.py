"""The outcome of routing, as data."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from inference_engine._util.frozen import FrozenDict
from inference_engine.config import table
from inference_engine.errors import one_line

_PLACES = {"none": ", in process", "process": ", in a worker", "service": ", in the service"}


@dataclass(frozen=True, kw_only=True)
class Route:
    """What serves a request, and why.

    The fields from `version` on are known only after loading, so only a session's route has them.
    `shares` is how many of the model's operators each backend runs.
    """

    backend: str
    device: str
    framework: str
    plugin: str
    runtime: str
    isolation: str
    options: Mapping[str, Any] = field(default_factory=FrozenDict)
    reasons: tuple[str, ...] = ()
    #: Whether it may compute floats in 16 bits.
    half_precision: bool = False
    version: str | None = None
    provider: str | None = None
    shares: Mapping[str, int] = field(default_factory=FrozenDict)
    #: Whether every output was compared with a right answer. The reasons name those that were not.
    verified: bool = False
    fast_math: bool = False
    #: Why fast math is not in use, where it was asked for.
    fast_math_refusal: str | None = None
    #: The name of the file that runs, where the INI or a descriptor offered another.
    file: str | None = None
    #: Where that file was compiled from a plain model, its own tensors as `Signature.to_dict()`.
    compiled_tensors: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "reasons", tuple(map(one_line, self.reasons)))

    @property
    def label(self) -> str:
        """The runtime's name, with the device where that is not the CPU: `one`, `one/gpu`."""
        return self.runtime if self.device == "cpu" else f"{self.runtime}/{self.device}"

    def to_dict(self) -> dict[str, Any]:
        """Plain data, fit for JSON."""
        paths = {key: os.fspath(v) for key, v in self.options.items() if isinstance(v, os.PathLike)}
        return {**vars(self), "options": {**self.options, **paths}, "shares": dict(self.shares)}

    def __str__(self) -> str:
        framework = "MLAPI" if self.framework == table.MLAPI else "Internal"
        text = f"{self.backend}/{self.device} -> {framework}"
        text += f" ({self.provider})" if self.provider else ""
        text += f" -> {self.runtime}" + (f" ({self.version})" if self.version else "")
        text += _PLACES[self.isolation]
        text += f", from {self.file}" if self.compiled_tensors else ""
        text += ", with fast math" if self.fast_math else ""
        if len(self.shares) > 1:
            text += "; operators: " + ", ".join(f"{k} {n}" for k, n in self.shares.items())
        return text


def with_reasons(route: Route, before: Collection[str] = (), after: Collection[str] = ()) -> Route:
    return replace(route, reasons=(*before, *route.reasons, *after))
