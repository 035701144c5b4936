"""The tensor contract's checks: makes what an app passed fit a model, or says why it cannot."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from inference_engine._util.text import did_you_mean, listing
from inference_engine.errors import InputError
from inference_engine.tensors import STRING, Array, Signature, TensorSpec, describe


def as_float(spec: TensorSpec) -> TensorSpec:
    """A tensor as an app sees it with float_io=True."""
    if spec.quantization is None:
        return spec
    return replace(spec, dtype=np.dtype(np.float32), quantization=None)


def changed_meaning(before: Signature, after: Signature, float_io: bool = False) -> str | None:
    """How an app's arrays would mean something else under other tensors, or None.

    This is the one rule for when a route may stand in for another, in a pool or after a failover.
    Tensors go by position, so their names may differ, and a runtime may fix a dynamic size at 1.
    """
    if (len(before.inputs), len(before.outputs)) != (len(after.inputs), len(after.outputs)):
        return (
            f"its inputs and outputs number {len(after.inputs)} and {len(after.outputs)}, "
            f"not {len(before.inputs)} and {len(before.outputs)}"
        )
    for pair in zip(before.inputs + before.outputs, after.inputs + after.outputs, strict=True):
        old, new = map(as_float, pair) if float_io else pair
        fits = old.unknown_rank or new.accepts(old.shape)
        if old.dtype != new.dtype or not (fits or old.smallest_shape == new.smallest_shape):
            return f'its "{new.name}" is {new}, not {old}'
        # As text, a scale has six digits: a descriptor's need not be typed to the last bit.
        if str(old.quantization) != str(new.quantization):
            return (
                f'its "{new.name}" has {new.quantization}, not {old.quantization}; '
                "float_io=True would hide that"
            )
    return None


def narrowest(*alike: TensorSpec) -> TensorSpec:
    """The first of these, with a dynamic size only where all of them have one."""
    ranked = [spec for spec in alike if not spec.unknown_rank] or alike
    shapes = zip(*(spec.shape for spec in ranked), strict=True)
    return replace(alike[0], shape=tuple(map(max, shapes)), unknown_rank=ranked[0].unknown_rank)


def refine(spec: TensorSpec, actual: TensorSpec) -> TensorSpec:
    """The file's own tensor, with whatever a runtime has settled of the shape that it left open."""
    if not spec.shape:
        return replace(spec, shape=actual.shape, unknown_rank=actual.unknown_rank)
    if len(spec.shape) != len(actual.shape):
        return spec
    sizes = zip(spec.shape, actual.shape, strict=True)
    return replace(spec, shape=tuple(new if old == -1 else old for old, new in sizes))


def check_inputs(
    given: Sequence[Any], specs: Sequence[TensorSpec], names: Collection[str] = ()
) -> list[Array]:
    """Aligned, contiguous arrays of the model's dtypes, copied only where they have to be.

    `given` are arrays in order, or one dict by the tensors' names or the signature's `names`.
    """
    if is_by_name(given):
        given = _by_name(given[0], specs, names)
    if len(given) != len(specs):
        listed = len(given) == 1 and isinstance(given[0], list | tuple)
        hint = " Pass them as separate arguments: run(*inputs)." if listed and specs else ""
        raise InputError(f"The model takes {_summary(specs, names=names)}, got {len(given)}.{hint}")
    return list(map(_fit, given, specs))


def output_names(specs: Sequence[TensorSpec], names: Collection[str] = ()) -> list[str]:
    """The signature's `names`, else the tensors' where those are distinct, else y0, y1 and on."""
    keys = list(names or (spec.name for spec in specs))
    if all(keys) and len(set(keys)) == len(specs):
        return keys
    return [f"y{index}" for index in range(len(specs))]


def check_out(out: Any, specs: Sequence[TensorSpec], inputs: Sequence[Any]) -> list[Array]:
    if not isinstance(out, list | tuple) or len(out) != len(specs):
        raise InputError(f"out must be a list of {_summary(specs, 'output')}.")
    if is_by_name(inputs):
        inputs = list(inputs[0].values())
    for index, (array, spec) in enumerate(zip(out, specs, strict=True)):
        if fault := _out_fault(array, spec, (*inputs, *out[:index])):
            raise InputError(f'out[{index}], for output "{spec.name}", {fault}')
    return list(out)


def _out_fault(array: Any, spec: TensorSpec, others: Sequence[Any]) -> str | None:
    if not isinstance(array, np.ndarray):
        return f"must be a NumPy array, got {type(array).__name__}."
    if array.dtype != spec.dtype or not spec.accepts(array.shape):
        return f"needs {spec}, got {describe(array.dtype, array.shape)}."
    if not array.flags.writeable:
        return "is read-only."
    for other in others:
        if isinstance(other, np.ndarray) and np.shares_memory(array, other):
            return "shares memory with an input or another output. Give it its own array."
    return None


def quantize(array: Array, spec: TensorSpec) -> Array:
    if spec.quantization is None:
        return array
    if np.isnan(array).any():
        raise InputError(f'input "{spec.name}" holds NaN, which cannot be quantised.')
    return spec.quantization.quantize(array, spec.dtype)


def dequantize(array: Array, spec: TensorSpec) -> Array:
    return array if spec.quantization is None else spec.quantization.dequantize(array)


def is_convertible(one: TensorSpec, other: TensorSpec) -> bool:
    """Whether they store values alike, or one is the other's float32 quantised."""
    kinds = {"quantised" if spec.quantization else spec.dtype.name for spec in (one, other)}
    same = (one.dtype, one.quantization) == (other.dtype, other.quantization)
    return same or kinds == {"quantised", "float32"}


def with_quantization(spec: TensorSpec) -> str:
    """A tensor for a message, where its type and shape alone may not show a difference."""
    return f"{spec} ({spec.quantization})" if spec.quantization else str(spec)


def convert(array: Array, given: TensorSpec, wanted: TensorSpec) -> Array:
    return array if given.dtype == wanted.dtype else quantize(dequantize(array, given), wanted)


def is_by_name(given: Sequence[Any]) -> bool:
    return len(given) == 1 and type(given[0]) is not np.ndarray and isinstance(given[0], Mapping)


def _summary(specs: Sequence[TensorSpec], noun: str = "input", names: Collection[str] = ()) -> str:
    if not specs:
        return f"no {noun}s"
    pairs = zip(names or [spec.name for spec in specs], specs, strict=True)
    each = ", ".join(f'"{name}" {spec}' for name, spec in pairs)
    return f"{len(specs)} {noun}{'s' * (len(specs) > 1)} ({each})"


def _by_name(
    given: Mapping[Any, Any], specs: Sequence[TensorSpec], aliases: Collection[str]
) -> list[Any]:
    tensors = [spec.name for spec in specs]
    for kind in (aliases, tensors):
        if len(given) == len(kind) == len(specs) and given.keys() == {*kind}:
            return [given[name] for name in kind]
    names, distinct = list(aliases) or tensors, len(set(tensors)) == len(tensors)
    if not (distinct or aliases):
        raise InputError("The model's inputs do not have distinct names. Pass them in order.")
    # Where a name is of both kinds, the signature's meaning wins.
    positions = {name: i for kind in (tensors * distinct, names) for i, name in enumerate(kind)}
    values = {}
    for name, value in given.items():
        if name not in positions:
            raise InputError(
                f'The model has no input "{name}".{did_you_mean(str(name), positions)} '
                f"It takes {_summary(specs, names=names)}."
            )
        if (position := positions[name]) in values:
            raise InputError(
                f'Input "{names[position]}" is given twice: "{tensors[position]}" is its tensor.'
            )
        values[position] = value
    if missing := [f'"{name}"' for i, name in enumerate(names) if i not in values]:
        raise InputError(
            f"Input {listing(missing)} is missing. The model takes {_summary(specs, names=names)}."
        )
    return [values[position] for position in range(len(specs))]


def _fit(value: Any, spec: TensorSpec) -> Array:
    if type(value) is np.ndarray and value.dtype is spec.dtype and spec.dtype is not STRING:
        flags = value.flags
        if flags.c_contiguous and flags.aligned and spec.accepts(value.shape):
            return value
    start = f'input "{spec.name}" needs {spec}, got'
    if spec.is_string:
        return _fit_strings(value, spec, start)
    try:
        array = np.asarray(value)
    except Exception as error:  # An object's own __array__ may raise anything.
        raise InputError(f"{start} a {type(value).__name__} that is no array: {error}") from None
    if array.dtype.kind not in "biufc":
        raise InputError(f"{start} a {type(value).__name__} of {array.dtype.name}, not numbers.")
    # Python's integers carry no dtype, so they may stand for floats.
    kinds = {"b": "b", "i": "iu", "u": "iu", "f": "f", "c": "c"}[spec.dtype.kind]
    kinds += "iuf" if spec.dtype.kind in "fc" and _is_untyped(value) else ""
    if not spec.accepts(array.shape) or array.dtype.kind not in kinds:
        hints = "" if spec.accepts(array.shape) else _shape_hint(array.shape, spec)
        hints += "" if array.dtype.kind in kinds else _dtype_hint(array.dtype, spec)
        raise InputError(f"{start} {describe(array.dtype, array.shape)}.{hints}")
    if array.dtype != spec.dtype:
        array = _convert(array, spec, start)
    if not (array.flags.c_contiguous and array.flags.aligned):
        array = array.copy(order="C")
    # NumPy has two equal names for int64, and LiteRT takes only the usual one.
    return array if array.dtype is spec.dtype else array.view(spec.dtype)


def _fit_strings(value: Any, spec: TensorSpec, start: str) -> Array:
    try:
        # Straight to objects: NumPy's own string types would turn 1 into "1" and drop final NULs.
        array = np.array(value, STRING, order="C")
        for item in array.flat:
            if isinstance(item, str):
                item.encode()
            elif not isinstance(item, bytes):
                raise TypeError(f"an item is of type {type(item).__name__}, not str or bytes")
    except Exception as error:  # An object's own __array__ may raise anything.
        raise InputError(f"{start} a {type(value).__name__} that is not text: {error}.") from None
    if not spec.accepts(array.shape):
        hint = _shape_hint(array.shape, spec) if array.ndim else " Put it in a list."
        raise InputError(f"{start} {describe(STRING, array.shape)}.{hint}")
    return array


def _is_untyped(value: Any) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, int | float | list | tuple)


def _convert(array: Array, spec: TensorSpec, start: str) -> Array:
    if spec.dtype.kind in "iu" and array.size:
        limits, low, high = np.iinfo(spec.dtype), int(array.min()), int(array.max())
        if low < limits.min or high > limits.max:
            raise InputError(
                f"{start} {describe(array.dtype, array.shape)} with values from {low} to {high}, "
                f"which do not fit {limits.min} to {limits.max}.{_quantisation_hint(spec)}"
            )
    try:
        with np.errstate(over="raise", under="ignore", invalid="ignore"):
            return array.astype(spec.dtype, order="C")
    except FloatingPointError:
        raise InputError(f"{start} values too large for {spec.dtype.name}.") from None


def _shape_hint(shape: tuple[int, ...], spec: TensorSpec) -> str:
    batched = (1, *shape)
    if spec.accepts(batched):
        return " The batch axis is missing: use x[None]."
    if shape[:1] == (1,) and spec.accepts(shape[1:]):
        return " It has one axis too many: use x[0]."
    for candidate, prefix in ((shape, "x"), (batched, "x[None]")):
        for layout, order in (("NCHW", (0, 2, 3, 1)), ("NHWC", (0, 3, 1, 2))):
            if len(candidate) == 4 and spec.accepts([candidate[axis] for axis in order]):
                return f" It looks like {layout}: use {prefix}.transpose{order}."
    given, wanted = ([size for size in each if size != 1] for each in (shape, spec.smallest_shape))
    # Any other reshaping would mix up the values.
    if given == wanted or given == [math.prod(wanted)]:
        return f" The size is right: use np.reshape(x, {spec.smallest_shape})."
    if len(spec.shape) > 1 and spec.shape[0] == 1 and shape and spec.accepts((1, *shape[1:])):
        return " The model's batch size is fixed at 1: run the samples in turn."
    if len(given) == len(wanted) == 1:
        return f" It takes {wanted[0]:,} values at a time, not {given[0]:,}."
    if sorted(given) == sorted(wanted):
        return " Its axes are in another order: transpose it."
    return ""


def _dtype_hint(dtype: np.dtype[Any], spec: TensorSpec) -> str:
    if dtype.kind == "f" and spec.quantization is not None:
        return _quantisation_hint(spec)
    conversion = f"x.astype('{spec.dtype}')"
    if spec.dtype.kind == "f":
        could_be_picture = len(spec.shape) > 2 and sum(size != 1 for size in spec.shape) > 1
        if dtype == np.uint8 and could_be_picture:
            return f" Scale it as the model was trained, for example {conversion} / 255."
        if dtype == np.int16:
            return f" Scale it as the model was trained: 16-bit audio is {conversion} / 32768."
    return f" Convert it on purpose, with {conversion}."


def _quantisation_hint(spec: TensorSpec) -> str:
    if spec.quantization is None:
        return ""
    return (
        f" The model is quantised ({spec.quantization}): quantise the input, or load with "
        "float_io=True (--float-io) and pass real values."
    )


def with_float_io(
    stored: Callable[..., list[Array]], takes: Collection[TensorSpec], gives: Collection[TensorSpec]
) -> Callable[..., list[Array]]:
    """A run of these tensors that takes and gives real values."""
    if not any(spec.quantization for spec in (*takes, *gives)):
        return stored

    def run(inputs: Sequence[Array], out: Sequence[Array] | None = None) -> list[Array]:
        results = stored(list(map(quantize, inputs, takes)))
        return deliver(list(map(dequantize, results, gives)), out)

    return run


def deliver(results: list[Array], out: Sequence[Array] | None) -> list[Array]:
    """Return `results`, or copy them into `out` where the caller gave that."""
    if out is None:
        return results
    for index, target in enumerate(out):
        if (result := results[index]).shape != target.shape:
            raise InputError(
                f"out[{index}] must be {describe(result.dtype, result.shape)} for this input, "
                f"got {describe(target.dtype, target.shape)}."
            )
    for index, target in enumerate(out):
        target[...] = results[index]
    return list(out)


def check_is_dict(inputs: object) -> None:
    if not isinstance(inputs, Mapping):
        raise InputError(
            f"infer takes a dict of inputs by name, not a {type(inputs).__name__}.",
            advice="To pass arrays in order, use run.",
        )
