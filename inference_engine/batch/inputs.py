"""Reads a model's inputs from files: pictures, .npy, .npz and raw bytes, told apart by content."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from inference_engine._util.text import listing
from inference_engine.errors import InputError
from inference_engine.session.checks import check_inputs
from inference_engine.tensors import Array, TensorSpec
from inference_engine.verification.trials import seeded_inputs
from inference_engine.vision.preprocess import Preprocess, is_picture

_RAW = (".raw", ".bin")
_PICTURES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".heic")


class Inputs(NamedTuple):
    """Arrays that fit the model, and for each a sentence that says how it was made."""

    arrays: list[Array]
    notes: list[str]


def read_inputs(
    paths: Sequence[str | os.PathLike[str]],
    specs: Sequence[TensorSpec],
    preprocess: Preprocess | None = None,
) -> Inputs:
    """One file for each input, or one .npz for all. With no file at all, seeded random values."""
    files = [os.fspath(path) for path in paths]
    if not files:
        notes = [f'"{spec.name}": seeded random values, as no file was given' for spec in specs]
        return Inputs(seeded_inputs(specs), notes)
    if len(files) == 1 and _head(files[0]).startswith(b"PK\x03\x04"):
        loaded = _from_npz(files[0], specs)
        files *= len(specs)
    elif len(files) == len(specs):
        loaded = [_from_file(*pair, preprocess) for pair in zip(files, specs, strict=True)]
    else:
        wanted = listing(f'"{spec.name}" {spec}' for spec in specs)
        raise InputError(
            f"The model takes {len(specs)} input(s) ({wanted}), but got {len(files)} file(s). "
            "Give one for each input, one .npz for all, or a folder of samples."
        )
    arrays, notes = [], []
    for path, spec, (array, how) in zip(files, specs, loaded, strict=True):
        if not spec.accepts(array.shape) and spec.accepts((1, *array.shape)):
            array, how = array[None], f"{how}, batch axis added"
        try:
            arrays += check_inputs([array], [spec])
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        notes.append(f'"{spec.name}" {spec}: {os.path.basename(path)}, {how}')
    return Inputs(arrays, notes)


def _head(path: str) -> bytes:
    if os.path.exists(path) and not os.path.isfile(path):
        raise InputError(f"{path} is not a regular file.")
    try:
        with open(path, "rb") as file:
            return b"" if path.lower().endswith(_RAW) else file.read(8)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def _from_file(path: str, spec: TensorSpec, preprocess: Preprocess | None) -> tuple[Array, str]:
    head, name = _head(path), path.lower()
    if head.startswith(b"PK\x03\x04") or name.endswith(".npz"):
        return _from_npz(path, [spec])[0]
    if head.startswith(b"\x93NUMPY") or name.endswith(".npy"):
        try:
            return np.load(path, allow_pickle=False), "as stored"
        except Exception as error:  # A damaged header can fail in many ways.
            raise InputError(f"{path} is not a sound .npy file of numbers: {error}") from None
    if name.endswith(_PICTURES) or (head and is_picture(path)):
        return (preprocess or Preprocess()).apply(path, spec)
    return _from_raw(path, spec), f"raw little-endian {spec.dtype.name}"


def _from_npz(path: str, specs: Sequence[TensorSpec]) -> list[tuple[Array, str]]:
    try:
        with open(path, "rb") as file, np.load(file, allow_pickle=False) as archive:
            keys = _keys(path, archive.files, specs)
            return [(np.asarray(archive[key]), f'array "{key}"') for key in keys]
    except InputError:
        raise
    except Exception as error:  # zipfile, zlib and NumPy each have their own errors.
        raise InputError(f"{path} is not a sound .npz file of numbers: {error}") from None


def _keys(path: str, present: Sequence[str], specs: Sequence[TensorSpec]) -> list[str]:
    """Arrays are matched by the inputs' names, else by number, else as the only candidate."""
    choices = [[spec.name for spec in specs]]
    choices += [[f"{prefix}{i}" for i in range(len(specs))] for prefix in ("x", "arr_", "input_")]
    if len(specs) == 1:
        choices += [["input"], ["inputs"], ["x"], list(present)]
    for keys in choices:
        if len(keys) == len(specs) and set(keys) <= set(present):
            return keys
    raise InputError(
        f"{path} holds {listing(present)}, but the model's inputs are {listing(choices[0])}. "
        "Save the arrays under those names, or as x0, x1 and so on."
    )


def _from_raw(path: str, spec: TensorSpec) -> Array:
    size = os.path.getsize(path)
    count, remainder = divmod(size, spec.nbytes or 1)
    if remainder or not count or (count > 1 and spec.shape.count(-1) != 1):
        raise InputError(
            f"{path} is not a picture or a NumPy file, and as raw data it has {size:,} bytes where "
            f'input "{spec.name}" {spec} needs {spec.nbytes:,}.'
        )
    shape = [count if dimension == -1 else dimension for dimension in spec.shape]
    return np.fromfile(path, spec.dtype.newbyteorder("<"), math.prod(shape)).reshape(shape)
