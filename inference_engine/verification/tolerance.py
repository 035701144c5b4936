"""Whether two runtimes' outputs are the same, up to what valid kernels may differ by."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from inference_engine.models.tflite.read import read_outline
from inference_engine.runner import Model
from inference_engine.tensors import Array, TensorSpec, describe

_TINY = 1e-6
_HALF_PRECISION = 3e-2
#: An offset is only told from rounding in a tensor with at least this many values.
_MANY = 16
#: How many times an output's measured noise is allowed, on top of the fixed tolerance.
NOISE_MARGIN = 2


class Tolerance(NamedTuple):
    #: For floats, as a share of the output's largest magnitude.
    relative: float = 2e-4
    #: For quantised tensors, in steps out of 256: at any one value, and on average with its sign.
    steps: float = 8.0
    offset: float = 1.5
    #: The rounding inside the model, as a share of a float input's range. See `Noise`.
    jitter: float = 1e-6


class Noise(NamedTuple):
    """How far one output of the reference moves when the input moves by a rounding error.

    No fixed tolerance fits all inputs: near a decision boundary, LiteRT's own kernel sets differ by
    40 steps on an int8 ResNet, and a detector's boxes change places.
    """

    largest: float = 0.0
    offset: float = 0.0
    changed: int = 0

    def widened(self, wanted: Array, moved: Array) -> Noise:
        if wanted.shape != moved.shape:
            return Noise(np.inf, np.inf, wanted.size)
        gaps = _gaps(wanted, moved)
        return Noise(
            max(self.largest, float(gaps.max(initial=0))),
            max(self.offset, abs(_offset(wanted, moved))),
            max(self.changed, int(np.count_nonzero(gaps))),
        )


def tolerance_for(model: Model, *, fp16: bool = False) -> Tolerance:
    """A float output is only as exact as the arithmetic inside the model."""
    if model.format in ("tflite", "circle"):
        tensors = (tensor for graph in read_outline(model.data) for tensor in graph.tensors)
        if any(tensor.quantized for tensor in tensors):
            return Tolerance(relative=Tolerance().steps / 256, jitter=1 / 256)
    return Tolerance(relative=_HALF_PRECISION, jitter=1e-3) if fp16 else Tolerance()


def disagreement(
    specs: Sequence[TensorSpec],
    expected: Sequence[Array],
    actual: Sequence[Array],
    tolerance: Tolerance = Tolerance(),  # noqa: B008
    noise: Sequence[Noise] = (),
) -> str | None:
    """What differs in the first output that does, or None where all agree."""
    if len(actual) != len(expected):
        return f"there are {len(actual)} outputs, not {len(expected)}"
    rows = zip(specs, expected, actual, noise or [Noise()] * len(specs), strict=True)
    for spec, wanted, given, own_noise in rows:
        if difference := _compare(spec, wanted, given, tolerance, own_noise):
            return f'output "{spec.name}" {difference}'
    return None


def largest_difference(expected: Sequence[Array], actual: Sequence[Array]) -> float:
    """Over all outputs, in their own units. It is infinite where shapes differ."""
    if [array.shape for array in expected] != [array.shape for array in actual]:
        return float("inf")
    pairs = zip(expected, actual, strict=True)
    return max((float(_gaps(wanted, given).max(initial=0)) for wanted, given in pairs), default=0.0)


def _compare(
    spec: TensorSpec, wanted: Array, given: Array, tolerance: Tolerance, noise: Noise
) -> str | None:
    if (given.dtype, given.shape) != (wanted.dtype, wanted.shape):
        if given.dtype == wanted.dtype and noise.largest == np.inf:
            return None  # The reference's own shape turns on a rounding error here.
        return (
            f"is {describe(given.dtype, given.shape)}, not {describe(wanted.dtype, wanted.shape)}"
        )
    margin = NOISE_MARGIN * noise.largest
    if wanted.dtype.kind in "fc":
        relative = max(tolerance.relative, 8 * float(np.finfo(wanted.dtype).eps))
        peak = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
        return _worst(wanted, given, relative * peak + _TINY + margin, "")
    if spec.quantization is None:
        differing = int(np.count_nonzero(wanted != given))
        # In a large arg-max map, a few ties flip however well the scores agree.
        if differing <= NOISE_MARGIN * noise.changed + wanted.size // 10_000:
            return None
        at = np.unravel_index(int(np.argmax(wanted != given)), wanted.shape)
        return f"differs in {differing} of {wanted.size} values: {_example(wanted, given, at)}"
    step = 256 ** (min(wanted.dtype.itemsize, 2) - 1)
    if worst := _worst(wanted, given, tolerance.steps * step + margin, " steps"):
        return worst
    offset, allowed = _offset(wanted, given), tolerance.offset * step + NOISE_MARGIN * noise.offset
    if wanted.size >= _MANY and abs(offset) > allowed:
        return f"is off by {offset:+.1f} steps on average ({allowed:.1f} allowed)"
    return None


def _offset(wanted: Array, given: Array) -> float:
    if wanted.dtype.kind not in "iu" or not wanted.size:
        return 0.0
    return float(np.mean(given.astype(np.float64) - wanted))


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
