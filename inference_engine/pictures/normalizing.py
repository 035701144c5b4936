"""What each pixel value becomes in a model's input."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from inference_engine.errors import InputError, ModelError
from inference_engine.pictures.preprocess import SETTINGS, Preprocess
from inference_engine.tensors import Array, TensorSpec

#: The share of pixel values that may lie beyond what a quantised input holds.
_MOST_CLIPPED = 0.9
#: No data set varies so little, but 1/255 and 1/127.5 are common factors.
_LIKELY_A_FACTOR = 0.02


def value_table(steps: Preprocess, spec: TensorSpec, channels: int) -> tuple[Array, str]:
    """The input's value for each pixel value, as [256, 1, channels], and the formula in words."""
    pixels = np.arange(256, dtype=np.float32).repeat(channels).reshape(256, 1, channels)
    asks_for_pixels = steps.std == (1,) and not steps.mean and spec.dtype.kind == "u"
    if not steps.is_normalizing or (asks_for_pixels and spec.quantization is None):
        _check_takes_pixels(spec)
        if spec.dtype == np.int8:
            return (pixels - 128).astype(np.int8), "pixel - 128"
        return pixels.astype(spec.dtype), "raw pixel values 0 to 255"

    mean, std = steps.mean or (0.0,), steps.std or (1.0,)
    _check_numbers(mean, std, spec, channels)
    real = (pixels - np.array(mean, np.float32)) / np.array(std, np.float32)
    formula = f"(pixel - {shown(mean)}) / {shown(std)}"
    if spec.dtype.kind == "f":
        return real.astype(spec.dtype), formula
    if spec.quantization is None:
        raise InputError(
            f'Input "{spec.name}" is {spec} with no quantisation, so it cannot hold normalised '
            "values. Leave out mean and std.",
            code=SETTINGS,
        )
    quantised = spec.quantization.quantize(real, spec.dtype)
    limits = np.iinfo(spec.dtype)
    if np.isin(quantised, (limits.min, limits.max)).mean() > _MOST_CLIPPED:
        held = spec.quantization.dequantize(quantised)
        raise InputError(
            f'{formula} gives {real.min():.3g} to {real.max():.3g}, but input "{spec.name}" would '
            f"clip that to {held.min():.3g} to {held.max():.3g}.",
            advice="Give the model's own mean and std. Leave them out if it takes plain pixels.",
            code=SETTINGS,
        )
    return quantised, f"{formula}, quantised ({spec.quantization})"


def shown(numbers: Sequence[float]) -> str:
    text = ", ".join(f"{number:g}" for number in numbers)
    return text if len(numbers) == 1 else f"[{text}]"


def _check_takes_pixels(spec: TensorSpec) -> None:
    """Only an 8-bit input, or one of plain integers, shows by its type what a pixel becomes."""
    if spec.dtype.kind == "f" or (spec.quantization and spec.dtype.itemsize > 1):
        raise ModelError(
            f'Input "{spec.name}" is {spec}, and nothing says how its pixels are normalised.',
            advice="Say it under `preprocess` in its descriptor, or as keywords or flags: "
            "`std: 255` for values of 0 to 1, `mean: 127.5, std: 127.5` for -1 to 1, "
            "`normalize: imagenet`, or `std: 1` for raw pixels.",
            code=SETTINGS,
        )


def _check_numbers(
    mean: Sequence[float], std: Sequence[float], spec: TensorSpec, channels: int
) -> None:
    for name, numbers in (("mean", mean), ("std", std)):
        if len(numbers) not in (1, channels):
            raise InputError(
                f'{name} has {len(numbers)} values, but input "{spec.name}" has '
                f"{channels} channel(s). Give one value, or one for each channel.",
                code=SETTINGS,
            )
    if not (all(std) and np.isfinite([*mean, *std]).all()):
        raise InputError(
            "mean and std must be finite, and std cannot be 0: it is a divisor.", code=SETTINGS
        )
    fractional_mean = 0 < max(map(abs, mean)) < 1 and set(std) == {1}
    if min(map(abs, std)) < 1 or fractional_mean:
        scaled_mean, scaled_std = ([255 * value for value in each] for each in (mean, std))
        advice = f"Give them times 255: mean {shown(scaled_mean)} and std {shown(scaled_std)}."
        if max(map(abs, std)) < _LIKELY_A_FACTOR:
            inverse = shown([1 / value for value in std])
            advice += f" If std is a factor to multiply by, give its inverse: std {inverse}."
        raise InputError(
            f"mean {shown(mean)} and std {shown(std)} are for pixels of 0 to 1, but pixels here "
            "run from 0 to 255.",
            advice=advice,
            code=SETTINGS,
        )
