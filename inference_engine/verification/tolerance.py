"""How far two answers lie apart, measured in what sound kernels may differ by."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from inference_engine.models.tflite.read import read_outline
from inference_engine.routing.route import Route
from inference_engine.runner import Model
from inference_engine.tensors import Array, Signature, TensorSpec, describe

#: Quantised values may differ by this many steps in 256: at any one value, and on average.
_STEPS, _OFFSET_STEPS = 8, 1.5
_TINY = 1e-6
#: A large tensor is never copied whole, and its averages are taken from this many values.
_CHUNK = 1 << 18


class Tolerance(NamedTuple):
    #: For floats, as a share of the output's largest magnitude.
    relative: float = 2e-4
    #: The rounding inside the model, as a share of a float input's range and of each weight.
    jitter: float = 1e-6
    #: The magnitude of the largest trial inputs. Half precision overflows sooner.
    largest: float = 1000.0
    #: The least that counts as an output's largest magnitude.
    least_peak: float = 0.0
    #: A compiled file's own tensors. It is as exact as their quantisation, and has its range.
    compiled: Signature | None = None


QUANTIZED = Tolerance(relative=_STEPS / 256, jitter=1 / 256)
#: bfloat16 has eight significant bits too.
HALF_PRECISION = QUANTIZED._replace(largest=100.0)


class Gap(NamedTuple):
    """How an output differs from the right one. In each measure, 1 is the fixed tolerance."""

    largest: float = 0.0
    #: A bias: how far the values are shifted, and how far they are scaled.
    offset: float = 0.0
    gain: float = 0.0
    mean: float = 0.0
    median: float = 0.0


UNLIKE = Gap(*[np.inf] * len(Gap._fields))


def tolerance_for(models: Iterable[Model], *routes: Route) -> Tolerance:
    """A float output is only as exact as the coarsest arithmetic of these models and routes."""
    for route in routes:
        if route.compiled_tensors:  # A compiler may quantise, and most halve the weights.
            return HALF_PRECISION._replace(compiled=Signature.from_dict(route.compiled_tensors))
    if any(map(_is_quantized, models)):
        return QUANTIZED
    is_coarse = any(route.half_precision or route.fast_math for route in routes)
    return HALF_PRECISION if is_coarse else Tolerance()


def _is_quantized(model: Model) -> bool:
    if model.format in ("tflite", "circle"):
        graphs = read_outline(model.contents[0])
        return any(tensor.quantized for graph in graphs for tensor in graph.tensors)
    if model.signature is None:
        return False
    if model.format == "onnx":
        from inference_engine.models.onnx import operator_types

        types = set(operator_types(model.buffer))
        return "DynamicQuantizeLinear" in types or types >= {"QuantizeLinear", "DequantizeLinear"}
    return any(spec.quantization for spec in model.signature.inputs + model.signature.outputs)


def measure(spec: TensorSpec, wanted: Array, given: Array, tolerance: Tolerance) -> Gap:
    if (given.dtype, given.shape) != (wanted.dtype, wanted.shape):
        return UNLIKE
    largest, _, changed = _differences(wanted, given)
    if not changed:
        return Gap()
    if not _holds_reals(spec, wanted):
        # In a large arg-max map, a few ties flip however well the scores agree.
        allowed = int(wanted.size * max(1e-4, tolerance.relative / 8)) + 0.25
        return Gap(changed / allowed, mean=changed / allowed)
    allowed = _allowed(wanted, tolerance)
    stride = wanted.size // _CHUNK | 1
    right, other = (_centred(spec, array.reshape(-1)[::stride]) for array in (wanted, given))
    finite = np.isfinite(right) & np.isfinite(other)
    # Differences of a step or two in every value are one way to round, and no bias.
    if largest <= allowed / 4 or not finite.any():
        return Gap(largest / allowed)
    right, signed = right[finite], other[finite] - right[finite]
    share = 2 * allowed / max(peak(wanted), _TINY) if spec.quantization is None else _STEPS / 128
    with np.errstate(all="ignore"):
        offset = abs(signed.mean()) / allowed * _STEPS / _OFFSET_STEPS
        return Gap(
            largest / allowed,
            mean=float(np.abs(signed).mean() / (share * np.abs(right).mean() + _TINY)),
            median=float(np.median(np.abs(signed)) / (allowed / 4)),
            offset=float(offset) if spec.quantization else 0.0,
            gain=float(abs(np.vdot(right, signed)) / (share * abs(np.vdot(right, right)) + _TINY)),
        )


def explain(
    spec: TensorSpec, wanted: Array, given: Array, tolerance: Tolerance, how: str, allowed: float
) -> str:
    """What differs, where the measure that `how` names went past `allowed`."""
    if (given.dtype, given.shape) != (wanted.dtype, wanted.shape):
        kinds = describe(given.dtype, given.shape), describe(wanted.dtype, wanted.shape)
        return "is {}, not {}".format(*kinds)
    largest, position, changed = _differences(wanted, given)
    at = np.unravel_index(position, wanted.shape)
    example = f"{given[at]!s} for {wanted[at]!s} at {list(map(int, at))}"
    if not _holds_reals(spec, wanted):
        return f"differs in {changed} of {wanted.size} values: {example}"
    allowed *= _allowed(wanted, tolerance)
    if how == "largest":
        unit = " steps" if spec.quantization else ""
        return f"differs by {largest:.3g}{unit} ({allowed:.2g} allowed): {example}"
    if how == "offset":
        offset = given.mean() - wanted.mean()
        allowed *= _OFFSET_STEPS / _STEPS
        return f"is off by {offset:+.1f} steps on average ({allowed:.1f} allowed)"
    return f"differs throughout by more than rounding explains: {example}"


def largest_difference(expected: Sequence[Array], actual: Sequence[Array]) -> float:
    """Over all outputs, in their own units. It is infinite where shapes differ."""
    if [array.shape for array in expected] != [array.shape for array in actual]:
        return float("inf")
    pairs = zip(expected, actual, strict=True)
    return max((_differences(wanted, given)[0] for wanted, given in pairs), default=0.0)


def peak(array: Array) -> float:
    """The largest finite magnitude."""
    peaks = (np.abs(part[np.isfinite(part)]).max(initial=0) for part in _chunks(array))
    return float(max(peaks, default=0))


def _holds_reals(spec: TensorSpec, array: Array) -> bool:
    return array.dtype.kind in "fc" or spec.quantization is not None


def _allowed(reals: Array, tolerance: Tolerance) -> float:
    """The fixed tolerance for any one value."""
    if reals.dtype.kind in "fc":
        relative = max(tolerance.relative, 8 * float(np.finfo(reals.dtype).eps))
        return relative * max(peak(reals), tolerance.least_peak) + _TINY
    return _STEPS if reals.dtype.itemsize == 1 else 256 * _STEPS


def _centred(spec: TensorSpec, values: Array) -> Array:
    zero = np.mean(spec.quantization.zero_point) if spec.quantization else 0
    return np.asarray(values.astype(np.result_type(values, np.float64)) - zero)


def _chunks(array: Array) -> Iterable[Array]:
    flat = array.reshape(-1)
    return (flat[start : start + _CHUNK] for start in range(0, flat.size, _CHUNK))


def _differences(wanted: Array, given: Array) -> tuple[float, int, int]:
    """The largest difference, its flat position, and how many values differ. NaN equals NaN."""
    largest, position, changed = 0.0, 0, 0
    strings = wanted.dtype.hasobject or given.dtype.hasobject
    for number, (right, other) in enumerate(zip(_chunks(wanted), _chunks(given), strict=True)):
        if strings:  # One runtime gives a string as str, and another as bytes.
            right, other = as_bytes(right), as_bytes(other)
        differs = other != right
        if right.dtype.kind in "fc" and differs.any():
            differs &= (other == other) | (right == right)
        if not differs.any():
            continue
        if strings:
            gaps = differs.astype(np.float64)
        else:
            with np.errstate(all="ignore"):
                gaps = np.abs(other.astype(np.result_type(other, np.float64)) - right)
            if not np.isfinite(gaps.max()):
                gaps = np.where(differs, np.nan_to_num(gaps, nan=np.inf, posinf=np.inf), -1)
        if not changed or gaps.max() > largest:
            largest, position = float(gaps.max()), number * _CHUNK + int(gaps.argmax())
        changed += int(np.count_nonzero(differs))
    return largest, position, changed


def as_bytes(strings: Array) -> Array:
    items = [item.encode() if isinstance(item, str) else item for item in strings.flat]
    return np.array(items, object).reshape(strings.shape)
