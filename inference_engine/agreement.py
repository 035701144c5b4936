"""Whether two runtimes' outputs are the same, up to what valid kernels may differ by."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from inference_engine.models.tflite import read_outline
from inference_engine.runner import Model
from inference_engine.tensors import Array, TensorSpec, describe

_TINY = 1e-6
_HALF_PRECISION = 3e-2
#: An offset is only told from rounding in a tensor with at least this many values.
_MANY = 16


class Tolerance(NamedTuple):
    #: For floats, as a share of the output's largest magnitude.
    relative: float = 2e-4
    #: For quantised tensors, in steps out of 256: at any one value, and on average with its sign.
    steps: float = 12.0
    offset: float = 1.5
    #: For plain integers and bools, the share that may differ, as an arg-max's values do at ties.
    flips: float = 0.0


def tolerance_for(model: Model, *, fp16: bool = False) -> Tolerance:
    """A float output is only as exact as the arithmetic inside the model."""
    tolerance = Tolerance(relative=_HALF_PRECISION) if fp16 else Tolerance()
    inputs = model.signature.inputs if model.signature else ()
    if any(spec.dtype.kind == "f" or spec.quantization for spec in inputs):
        tolerance = tolerance._replace(flips=0.005)
    if model.format in ("tflite", "circle"):
        tensors = (tensor for graph in read_outline(model.data) for tensor in graph.tensors)
        if any(tensor.quantized for tensor in tensors):
            tolerance = tolerance._replace(relative=tolerance.steps / 256)
    return tolerance


def disagreement(
    specs: Sequence[TensorSpec],
    expected: Sequence[Array],
    actual: Sequence[Array],
    tolerance: Tolerance = Tolerance(),  # noqa: B008
) -> str | None:
    """What differs in the first output that does, or None where all agree."""
    if len(actual) != len(expected):
        return f"there are {len(actual)} outputs, not {len(expected)}"
    for spec, wanted, given in zip(specs, expected, actual, strict=True):
        if difference := _compare(spec, wanted, given, tolerance):
            return f'output "{spec.name}" {difference}'
    return None


def largest_difference(expected: Sequence[Array], actual: Sequence[Array]) -> float:
    """Over all outputs, in their own units. It is infinite where shapes differ."""
    if [array.shape for array in expected] != [array.shape for array in actual]:
        return float("inf")
    pairs = zip(expected, actual, strict=True)
    return max((float(_gaps(wanted, given).max(initial=0)) for wanted, given in pairs), default=0.0)


def _compare(spec: TensorSpec, wanted: Array, given: Array, tolerance: Tolerance) -> str | None:
    if (given.dtype, given.shape) != (wanted.dtype, wanted.shape):
        return (
            f"is {describe(given.dtype, given.shape)}, not {describe(wanted.dtype, wanted.shape)}"
        )
    if wanted.dtype.kind in "fc":
        relative = max(tolerance.relative, 8 * float(np.finfo(wanted.dtype).eps))
        peak = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
        return _worst(wanted, given, relative * peak + _TINY, "")
    if spec.quantization is None:
        differing = int(np.count_nonzero(wanted != given))
        if differing <= tolerance.flips * wanted.size:
            return None
        at = np.unravel_index(int(np.argmax(wanted != given)), wanted.shape)
        return f"differs in {differing} of {wanted.size} values: {_example(wanted, given, at)}"
    step = 256 ** (min(wanted.dtype.itemsize, 2) - 1)
    if worst := _worst(wanted, given, tolerance.steps * step, " steps"):
        return worst
    if wanted.size >= _MANY:
        offset = float(np.mean(given.astype(np.float64) - wanted))
        if abs(offset) > tolerance.offset * step:
            return f"is off by {offset:+.1f} steps on average ({tolerance.offset * step:g} allowed)"
    return None


def _gaps(wanted: Array, given: Array) -> Array:
    wide = np.complex128 if wanted.dtype.kind == "c" else np.float64
    with np.errstate(all="ignore"):
        gaps = np.abs(given.astype(wide) - wanted.astype(wide))
    same = (given == wanted) | ((given != given) & (wanted != wanted))
    return np.where(same, 0.0, np.where(np.isnan(gaps), np.inf, gaps))


def _worst(wanted: Array, given: Array, allowed: float, unit: str) -> str | None:
    gaps = _gaps(wanted, given)
    if (worst := float(gaps.max(initial=0))) <= allowed:
        return None
    at = np.unravel_index(int(gaps.argmax()), gaps.shape)
    return f"differs by {worst:.3g}{unit} ({allowed:.2g} allowed): {_example(wanted, given, at)}"


def _example(wanted: Array, given: Array, at: tuple[np.intp, ...]) -> str:
    return f"{given[at]!s} for {wanted[at]!s} at {list(map(int, at))}"
