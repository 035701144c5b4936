"""Whether two runtimes' outputs are the same, up to what valid kernels may differ by."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from inference_engine.models.tflite.read import read_outline
from inference_engine.runner import Model
from inference_engine.tensors import Array, TensorSpec, describe

_TINY = 1e-6
_HALF_PRECISION = 3e-2
#: An offset is only told from rounding in a tensor with at least this many values.
_MANY = 16
#: Tensors are compared this many values at a time, so that a large one is never copied whole.
_CHUNK = 1 << 18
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
    #: The magnitude of the largest trial inputs. Half precision overflows sooner.
    largest: float = 1000.0
    #: Floats also pass where their mean difference is within this share of their mean magnitude.
    mean: float = 0.0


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
        gap = _measure(wanted, moved)
        return Noise(*map(max, self, (gap.largest, abs(gap.offset), gap.changed)))  # type: ignore[arg-type]


class _Gap(NamedTuple):
    """How two tensors of one shape differ: most and where, by sign, how often, and on average."""

    largest: float = 0.0
    at: int = 0
    offset: float = 0.0
    changed: int = 0
    mean: float = 0.0


def tolerance_for(model: Model, *, fp16: bool = False) -> Tolerance:
    """A float output is only as exact as the arithmetic inside the model."""
    quantized = Tolerance(relative=Tolerance().steps / 256, jitter=1 / 256)
    if model.format in ("tflite", "circle"):
        tensors = (tensor for graph in read_outline(model.contents[0]) for tensor in graph.tensors)
        if any(tensor.quantized for tensor in tensors):
            return quantized
    elif model.format == "onnx" and model.signature is not None:
        from inference_engine.models.onnx import operator_types

        types = set(operator_types(model.buffer))
        # Scales that follow the values amplify rounding, and token ids cannot be perturbed to
        # measure by how much: ONNX Runtime's own optimisation levels differ by 3% on MiniLM.
        if "DynamicQuantizeLinear" in types and all(
            s.dtype.kind != "f" for s in model.signature.inputs
        ):
            return quantized._replace(mean=0.25)
        if "DynamicQuantizeLinear" in types or types >= {"QuantizeLinear", "DequantizeLinear"}:
            return quantized
    return Tolerance(relative=_HALF_PRECISION, jitter=1e-3, largest=100.0) if fp16 else Tolerance()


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
    return max((_measure(wanted, given).largest for wanted, given in pairs), default=0.0)


def peak(array: Array) -> float:
    """The largest finite magnitude."""
    peaks = (np.abs(part[np.isfinite(part)]).max(initial=0) for part in _chunks(array))
    return float(max(peaks, default=0))


def visible(array: Array, tolerance: Tolerance) -> Iterator[Array]:
    """The values in pieces, with floats rounded to about what the tolerance can tell apart.

    A saturated sigmoid still follows its input, from 1e-20 to 1e-9, but zeros would pass for that.
    """
    if array.dtype.kind != "f":
        return _chunks(array)
    step = 2.0 ** math.floor(math.log2(_allowed(array, tolerance)))
    # Adding zero turns -0.0 into 0.0.
    return (np.rint(part.astype(np.float64) / step) * step + 0.0 for part in _chunks(array))


def _allowed(floats: Array, tolerance: Tolerance) -> float:
    return max(tolerance.relative, 8 * float(np.finfo(floats.dtype).eps)) * peak(floats) + _TINY


def _compare(
    spec: TensorSpec, wanted: Array, given: Array, tolerance: Tolerance, noise: Noise
) -> str | None:
    if (given.dtype, given.shape) != (wanted.dtype, wanted.shape):
        if given.dtype == wanted.dtype and noise.largest == np.inf:
            return None  # The reference's own shape turns on a rounding error here.
        return (
            f"is {describe(given.dtype, given.shape)}, not {describe(wanted.dtype, wanted.shape)}"
        )
    gap = _measure(wanted, given)
    if not gap.changed:
        return None
    at = np.unravel_index(gap.at, wanted.shape)
    example = f"{given[at]!s} for {wanted[at]!s} at {list(map(int, at))}"
    step = 256 ** (min(wanted.dtype.itemsize, 2) - 1)
    if wanted.dtype.kind in "fc":
        allowed, unit = _allowed(wanted, tolerance), ""
        if tolerance.mean and gap.mean <= tolerance.mean * float(np.abs(wanted).mean()):
            return None
    elif spec.quantization is not None:
        allowed, unit = tolerance.steps * step, " steps"
    # In a large arg-max map, a few ties flip however well the scores agree.
    elif gap.changed > NOISE_MARGIN * noise.changed + wanted.size // 10_000:
        return f"differs in {gap.changed} of {wanted.size} values: {example}"
    else:
        return None
    if gap.largest > (allowed := allowed + NOISE_MARGIN * noise.largest):
        return f"differs by {gap.largest:.3g}{unit} ({allowed:.2g} allowed): {example}"
    allowed = tolerance.offset * step + NOISE_MARGIN * noise.offset
    if wanted.size >= _MANY and abs(gap.offset) > allowed:
        return f"is off by {gap.offset:+.1f} steps on average ({allowed:.1f} allowed)"
    return None


def _chunks(array: Array) -> Iterator[Array]:
    flat = array.reshape(-1)
    return (flat[start : start + _CHUNK] for start in range(0, flat.size, _CHUNK))


def _measure(wanted: Array, given: Array) -> _Gap:
    largest, at, total, changed, spread = -1.0, 0, 0.0, 0, 0.0
    kinds = {wanted.dtype.kind, given.dtype.kind}
    for number, (right, other) in enumerate(zip(_chunks(wanted), _chunks(given), strict=True)):
        if "O" in kinds:  # One runtime gives a string as str, and another as bytes.
            right, other = (
                np.array([s.encode() if isinstance(s, str) else s for s in each], object)
                for each in (right, other)
            )
        differs = (other != right) & ((other == other) | (right == right))
        if not differs.any():
            continue
        changed += int(np.count_nonzero(differs))
        gaps = differs.astype(np.float64)
        if "O" not in kinds:
            with np.errstate(all="ignore"):
                signed = other.astype(np.complex128 if "c" in kinds else np.float64) - right
            total += float(signed.sum()) if kinds <= set("iu") else 0.0
            gaps = np.where(differs, np.nan_to_num(np.abs(signed), nan=np.inf, posinf=np.inf), -1)
        spread += float(gaps[differs].sum())
        if gaps.max() > largest:
            largest, at = float(gaps.max()), number * _CHUNK + int(gaps.argmax())
    return (
        _Gap(largest, at, total / wanted.size, changed, spread / wanted.size) if changed else _Gap()
    )
