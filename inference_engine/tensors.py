"""Descriptions of tensors, as a model file gives them. Needs only NumPy."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]
#: The dtype of a string tensor, whose items are `str` or `bytes`.
STRING = np.dtype(object)


@dataclass(frozen=True)
class Quantization:
    """real = scale * (stored - zero_point). With an `axis`, both hold a value for each channel."""

    scale: float | tuple[float, ...]
    zero_point: int | tuple[int, ...] = 0
    axis: int | None = None

    def quantize(self, real: Array, dtype: np.dtype[Any]) -> Array:
        """Round half away from zero and saturate, as TFLite's QUANTIZE operator does."""
        scale, zero_point = self._broadcast(real.ndim)
        steps = real.astype(np.float64) / scale
        stored = np.trunc(steps + np.copysign(0.5, steps)) + zero_point
        limits = np.iinfo(dtype)
        return np.asarray(np.clip(stored, limits.min, limits.max), dtype=dtype, order="C")

    def dequantize(self, stored: Array) -> Array:
        scale, zero_point = self._broadcast(stored.ndim)
        return np.asarray((stored.astype(np.float64) - zero_point) * scale, dtype=np.float32)

    def _broadcast(self, rank: int) -> tuple[Array, Array]:
        shape = () if self.axis is None else [-1 if i == self.axis else 1 for i in range(rank)]
        return np.reshape(self.scale, shape), np.reshape(self.zero_point, shape)

    def __str__(self) -> str:
        if isinstance(self.scale, tuple):
            return f"{len(self.scale)} scales along axis {self.axis}"
        return f"scale {self.scale:g}, zero point {self.zero_point}"


@dataclass(frozen=True)
class TensorSpec:
    """One input or output. A dimension of -1 is dynamic: it follows the input.

    A string tensor's `dtype` is `object`, and may be given as "string". With `unknown_rank`, the
    file does not say how many axes there are: `shape` is (), and any shape is accepted.
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    quantization: Quantization | None = None
    # Not in the repr, which results files have a digest of.
    unknown_rank: bool = field(default=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(int(size) for size in self.shape))
        # By name, so that NumPy's aliases and unpickled dtypes become the one canonical object.
        given: Any = self.dtype
        dtype = STRING if isinstance(given, str) and given == "string" else np.dtype(given)
        object.__setattr__(self, "dtype", STRING if dtype.kind in "OSUT" else np.dtype(dtype.name))
        if self.shape:
            object.__setattr__(self, "unknown_rank", False)

    @property
    def is_string(self) -> bool:
        return self.dtype.kind == "O"

    @property
    def dynamic(self) -> bool:
        return -1 in self.shape or self.unknown_rank

    @property
    def smallest_shape(self) -> tuple[int, ...]:
        """The shape with each dynamic dimension as 1."""
        return tuple(1 if size == -1 else size for size in self.shape)

    @property
    def nbytes(self) -> int:
        """The size of a tensor of `smallest_shape`."""
        return math.prod(self.smallest_shape) * self.dtype.itemsize

    def accepts(self, shape: Sequence[int]) -> bool:
        if shape == self.shape or self.unknown_rank:
            return True
        return len(shape) == len(self.shape) and all(
            wanted in (-1, given) for wanted, given in zip(self.shape, shape, strict=True)
        )

    def to_dict(self) -> dict[str, Any]:
        """Plain data, fit for JSON."""
        return {
            "name": self.name,
            "shape": list(self.shape),
            "dtype": type_name(self.dtype),
            "quantization": self.quantization and dict(vars(self.quantization)),
            **({"unknown_rank": True} if self.unknown_rank else {}),
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> TensorSpec:
        quantization = None
        if fields := data.get("quantization"):
            scale, zero_point, axis = fields["scale"], fields["zero_point"], fields.get("axis")
            if isinstance(scale, list):
                scale = tuple(scale)
            if isinstance(zero_point, list):
                zero_point = tuple(zero_point)
            quantization = Quantization(scale, zero_point, axis)
        unknown_rank = bool(data.get("unknown_rank"))
        return cls(data["name"], data["shape"], data["dtype"], quantization, unknown_rank)

    def __str__(self) -> str:
        if self.unknown_rank:
            return f"{type_name(self.dtype)}[...]"
        return describe(self.dtype, self.shape)


@dataclass(frozen=True, kw_only=True)
class EntryPoint:
    """One of a model's named signatures. Its tensors are keyed by the signature's names for them.

    They come in the order of the inputs and outputs of its `graph`.
    """

    name: str
    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    graph: int = 0

    def to_dict(self) -> dict[str, Any]:
        """Plain data, fit for JSON."""
        return {
            **vars(self),
            "inputs": {name: spec.to_dict() for name, spec in self.inputs.items()},
            "outputs": {name: spec.to_dict() for name, spec in self.outputs.items()},
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> EntryPoint:
        inputs, outputs = (
            {name: TensorSpec.from_dict(spec) for name, spec in data[side].items()}
            for side in ("inputs", "outputs")
        )
        return cls(name=data["name"], inputs=inputs, outputs=outputs, graph=data["graph"])


@dataclass(frozen=True, kw_only=True)
class Signature:
    """What a model file says of itself. `operators` counts those of its main graph, if known."""

    inputs: tuple[TensorSpec, ...] = ()
    outputs: tuple[TensorSpec, ...] = ()
    #: Inputs with a default value in the file, which a call by name may replace.
    optional: tuple[TensorSpec, ...] = ()
    stateful: bool = False
    operators: int | None = None
    entry_points: tuple[EntryPoint, ...] = field(default=(), hash=False)
    #: The name of the entry point that is the main graph.
    entry: str | None = None

    @property
    def main(self) -> EntryPoint | None:
        """The entry point that `inputs` and `outputs` belong to, if the file names one."""
        return next((each for each in self.entry_points if each.name == self.entry), None)

    def to_dict(self) -> dict[str, Any]:
        """Plain data, fit for JSON."""
        return {
            **vars(self),
            "inputs": [spec.to_dict() for spec in self.inputs],
            "outputs": [spec.to_dict() for spec in self.outputs],
            "optional": [spec.to_dict() for spec in self.optional],
            "entry_points": [entry.to_dict() for entry in self.entry_points],
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Signature:
        return cls(
            inputs=tuple(map(TensorSpec.from_dict, data["inputs"])),
            outputs=tuple(map(TensorSpec.from_dict, data["outputs"])),
            optional=tuple(map(TensorSpec.from_dict, data.get("optional", ()))),
            stateful=data.get("stateful", False),
            operators=data.get("operators"),
            entry_points=tuple(map(EntryPoint.from_dict, data.get("entry_points", ()))),
            entry=data.get("entry"),
        )


def describe(dtype: np.dtype[Any], shape: Sequence[int]) -> str:
    """A tensor's type as messages show it: uint8[1,224,224,3]."""
    return f"{type_name(dtype)}[{','.join(map(str, shape))}]"


def type_name(dtype: np.dtype[Any]) -> str:
    return "string" if dtype.kind in "OSUT" else dtype.name
