"""Finds the input that takes the picture, and fills any others."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from inference_engine._util.text import listing
from inference_engine.errors import InputError, ModelError
from inference_engine.pictures.fitting import Size
from inference_engine.pictures.preprocess import Geometry, Preprocess
from inference_engine.tensors import Array, TensorSpec

#: Inputs that ask for the picture's size, with the positions of its width and its height. They are
#: given the input's own size, so that boxes take the same way back as any others.
_SIZES = {"orig_target_sizes": (0, 1), "im_shape": (1, 0), "image_shape": (1, 0)}
#: Inputs that are all ones for a picture that is neither padded nor scaled.
_ONES = ("pixel_mask", "scale_factor")


def picture_input(specs: Sequence[TensorSpec], given: Mapping[str, Any]) -> int:
    names = [spec.name for spec in specs]
    if not isinstance(given, Mapping) or not set(given) <= set(names):
        raise InputError(f"inputs must be a dict with keys among {listing(names)}.")
    left = [spec for spec in specs if spec.name not in (*given, *_ONES) and not _is_size(spec)]
    if len(left) != 1 or not Preprocess().fits(left[0]):
        inputs = listing(f'"{spec.name}" {spec}' for spec in specs)
        raise ModelError(
            "A Predictor needs a model whose only input is one picture, perhaps with its size, "
            f"but this takes {inputs}.",
            advice="Give the others as inputs={NAME: VALUE}, or use session.run.",
        )
    return specs.index(left[0])


def blank_inputs(
    specs: Sequence[TensorSpec], picture: int, canvas: Size, given: Mapping[str, Any]
) -> list[Array]:
    """Zeros for the picture, and for each other input the value that every call gives it."""
    arrays = []
    for position, spec in enumerate(specs):
        if position == picture:
            geometry = Geometry.of(spec)
            value = geometry.arranged(np.zeros((*canvas[::-1], geometry.channels), spec.dtype))
        elif spec.name in given:
            value = given[spec.name]
        elif spec.name in _ONES:
            sizes = zip(spec.shape, (1, *canvas[::-1]), strict=False)
            value = np.ones([own if own > 0 else size for own, size in sizes], spec.dtype)
        elif spec.name in _SIZES or canvas[0] == canvas[1]:
            sides = np.take(canvas, _SIZES.get(spec.name, (0, 1)))
            value = np.array(sides, spec.dtype, ndmin=len(spec.shape))
        else:
            raise ModelError(
                f'Nothing says whether input "{spec.name}" takes the width or the height first.',
                advice=f"Give {canvas[0]} and {canvas[1]} in its order, as inputs={{NAME: VALUE}}.",
            )
        arrays.append(value)
    return arrays


def _is_size(spec: TensorSpec) -> bool:
    is_pair = spec.shape in ((2,), (1, 2), (-1, 2))
    return is_pair and bool(re.search("size|shape", spec.name, re.IGNORECASE))
