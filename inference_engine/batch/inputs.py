"""Reads a model's inputs from files: pictures, .npy, .npz, text and raw bytes."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import IO, NamedTuple

import numpy as np

from inference_engine._util.log import warn
from inference_engine._util.text import did_you_mean, listing
from inference_engine.batch.tables import read_numbers, read_strings
from inference_engine.errors import InputError, ModelError
from inference_engine.models.files import check_fits
from inference_engine.models.metadata import Metadata
from inference_engine.session.checks import check_inputs, dequantize
from inference_engine.tensors import Array, TensorSpec, describe
from inference_engine.verification.patterns import seeded_inputs
from inference_engine.vision.preprocess import Preprocess, is_picture

_RAW = (".raw", ".bin")
_PICTURES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff")
_TEXT = (".csv", ".tsv", ".txt")
_ZIP = b"PK\x03\x04"
#: Kinds that could pass for raw values by their size alone: their extensions, and how they start.
_NOT_READ = {
    "WAV audio": ("wav", rb"RIF[FX]....WAVE|RF64"),
    "compressed audio": ("mp3 flac ogg opus m4a aac aiff", rb"ID3[\2-\4]\0|fLaC|OggS|FORM....AIF"),
    "a HEIC picture": ("heic heif", rb"....ftyp(hei|hev|mif1|msf1)"),
    "a picture in a format that Pillow lacks": ("avif jxl svg exr dng dcm", rb"....ftypavi"),
    "a video": ("mp4 mov avi mkv webm", rb"....ftyp|RIFF....AVI |\x1aE\xdf\xa3"),
    "JSON": ("json jsonl", rb'(\xef\xbb\xbf)?\s*[\[{][\s\[{]*["\d-][\t\n\r -~]*\Z'),
    "YAML": ("yaml yml", None),
    "XML or HTML": ("xml html htm", rb"(?i:<\?xml|<html|<!doctype)"),
    "a PDF": ("pdf", rb"%PDF-"),
    "a spreadsheet": ("xlsx xls ods", rb"\xd0\xcf\x11\xe0"),
    "a Parquet or Arrow table": ("parquet arrow feather", rb"PAR1|ARROW1"),
    "an HDF5 or MATLAB file": ("h5 hdf5 mat", rb"\x89HDF|MATLAB "),
    "a pickle or PyTorch file": ("pkl pickle pt pth", rb"\x80[\4\5]\x95....\0{4}"),
    "a protobuf or safetensors file": ("pb tfrecord safetensors", None),
    "a compressed archive": ("gz tgz bz2 xz zst 7z tar", rb"\x1f\x8b\x08|BZh\d1AY|\xfd7zXZ"),
    "a model": ("tflite circle onnx", rb"....(TFL3|CIR0)"),
    "a Git LFS pointer": ("", rb"version https://git-lfs"),
}
#: The first bytes of a table of numbers, with or without a header.
_NUMERIC_TEXT = rb"(\xef\xbb\xbf)?(?=.*\d[,;\s])(?=.*\d)[\t\n\r -~]+\Z"


class Inputs(NamedTuple):
    """Arrays that fit the model, and for each a sentence that says how it was made."""

    arrays: list[Array]
    notes: list[str]


def read_inputs(
    paths: Sequence[str | os.PathLike[str]],
    specs: Sequence[TensorSpec],
    preprocess: Preprocess | None = None,
    *,
    names: Collection[str] = (),
    stored: Sequence[TensorSpec] = (),
    metadata: Metadata | None = None,
) -> Inputs:
    """One file or NAME=FILE for each input, or one .npz for all. With none, seeded random values.

    `names` are the signature's for the inputs. `stored` are their specs before float_io, which say
    what real values a picture's pixels stand for. `metadata` normalises unless `preprocess` does.
    """
    files, titles = [os.fspath(path) for path in paths], list(names) or [s.name for s in specs]
    if not files:
        notes = [f'"{title}": seeded random values, as no file was given' for title in titles]
        arrays = seeded_inputs(stored or specs)
        return Inputs(list(map(_as_given, arrays, specs, stored or specs)), notes)
    if len(files) == 1 and os.path.exists(files[0]) and _kind(files[0]) == "npz":
        loaded = _from_npz(files[0], specs, titles)
        files *= len(specs)
    elif len(files) == len(specs):
        files = _in_order(files, specs, titles)
        given, stored = preprocess or Preprocess(), stored or specs

        def picture(index: int, path: str) -> tuple[Array, str]:
            steps = (metadata or Metadata()).normalizing(given, index, stored[index])
            array, how = steps.apply(path, stored[index])
            how += "" if steps is given else ", as the model's metadata says"
            return _as_given(array, specs[index], stored[index]), how

        loaded = [
            _from_file(path, specs[i], titles[i], partial(picture, i))
            for i, path in enumerate(files)
        ]
    else:
        wanted = listing(f'"{title}" {spec}' for title, spec in zip(titles, specs, strict=True))
        raise InputError(
            f"The model takes {len(specs)} input(s) ({wanted}), but got {len(files)} file(s). "
            "Give one for each input, one .npz for all, or a folder of samples."
        )
    arrays, notes = [], []
    for path, spec, title, (array, how) in zip(files, specs, titles, loaded, strict=True):
        if not spec.accepts(array.shape) and spec.accepts((1, *array.shape)):
            array, how = array[None], f"{how}, batch axis added"
        arrays.append(_checked(path, array, spec))
        notes.append(f'"{title}" {spec}: {os.path.basename(path)}, {how}')
    return Inputs(arrays, notes)


def split_argument(argument: str) -> tuple[str | None, str]:
    """The name, if any, and the path of FILE or NAME=FILE."""
    name, equals, path = argument.partition("=")
    named = equals and not os.path.exists(argument) and os.path.exists(path)
    return (name, path) if named else (None, argument)


def _in_order(files: list[str], specs: Sequence[TensorSpec], titles: list[str]) -> list[str]:
    pairs = list(map(split_argument, files))
    if all(name is None for name, _ in pairs):
        stems = [os.path.splitext(os.path.basename(file))[0] for file in files]
        if stems != titles and sorted(stems) == sorted(titles):
            warn(
                f"Files go by position, and the model's inputs are {listing(titles)}, in that "
                f"order. To go by name, write {stems[0]}={files[0]} and so on."
            )
        return files
    positions = {spec.name: i for i, spec in enumerate(specs)}
    positions |= {title: i for i, title in enumerate(titles)}
    ordered = {}
    for name, path in pairs:
        if name is None:
            _kind(path)  # It may be a NAME=FILE whose file is missing.
            raise InputError(f"{path} has no name. Write NAME=FILE for every input, or for none.")
        if name not in positions:
            hint = did_you_mean(name, titles)
            raise InputError(f'The model has no input "{name}".{hint} It has {listing(titles)}.')
        if positions[name] in ordered:
            raise InputError(f'Input "{name}" is given twice. The model has {listing(titles)}.')
        ordered[positions[name]] = path
    return [ordered[position] for position in range(len(specs))]


def _checked(path: str, array: Array, spec: TensorSpec) -> Array:
    try:
        return check_inputs([array], [spec])[0]
    except InputError as error:
        raise error.reworded(f"{path}: {error.reason}") from None


def _as_given(array: Array, spec: TensorSpec, stored: TensorSpec) -> Array:
    return array if spec.dtype == stored.dtype else dequantize(array, stored)


def _kind(path: str, strings: bool = False) -> str:
    """npz, npy, picture, text, raw, or a key of _NOT_READ."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise InputError(f"{path} is not a regular file.")
    try:
        with open(path, "rb") as file:
            head = file.read(512)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    extension = os.path.splitext(path)[1].lower()
    if extension in _RAW:
        return "raw"
    foreign = next((k for k, (ends, _) in _NOT_READ.items() if extension[1:] in ends.split()), None)
    if extension == ".npz" or (head.startswith(_ZIP) and not foreign):
        return "npz"
    if extension == ".npy" or head.startswith(b"\x93NUMPY"):
        return "npy"
    if strings:
        return "text"
    by_start = (k for k, (_, start) in _NOT_READ.items() if start and re.match(start, head, re.S))
    foreign = foreign or next(by_start, None)
    # A plugin may have taught Pillow another format.
    if (not foreign or "picture" in foreign) and extension not in _TEXT and is_picture(path):
        return "picture"
    if foreign:
        return foreign
    if extension in _PICTURES:
        return "picture"
    return "text" if extension in _TEXT or re.match(_NUMERIC_TEXT, head, re.S) else "raw"


def _from_file(
    path: str, spec: TensorSpec, title: str, picture: Callable[[str], tuple[Array, str]]
) -> tuple[Array, str]:
    kind = _kind(path, spec.is_string)
    if kind == "npz":
        return _from_npz(path, [spec], [title])[0]
    if kind == "npy":
        with open(path, "rb") as file:
            return _read_array(path, file, spec, ".npy"), "as stored"
    if kind == "picture":
        return picture(path)
    if kind == "text":
        return read_strings(path, spec) if spec.is_string else read_numbers(path, spec)
    if kind == "raw":
        return _from_raw(path, spec)
    raise InputError(
        f"{path} is {kind}, which is not read as an input. Convert it to "
        f"{'a PNG or JPEG' if 'picture' in kind else 'an .npy or CSV'} file, or name it .raw if "
        "its bytes are the tensor's."
    )


def _read_array(path: str, file: IO[bytes], spec: TensorSpec, kind: str) -> Array:
    """The header is checked first, since a small archive can unpack to gigabytes."""
    layout = np.lib.format
    try:
        first = layout.read_magic(file) == (1, 0)
        shape, _, dtype = (layout.read_array_header_1_0 if first else layout.read_array_header_2_0)(
            file
        )
        if dtype.hasobject:
            raise ValueError("it holds Python objects")
        fits = spec.accepts(shape) or spec.accepts((1, *shape))
        if not fits or dtype.kind not in ("SU" if spec.is_string else "biufc"):
            if dtype.kind in "biufc" and not spec.is_string:  # For the hints.
                _checked(path, np.broadcast_to(np.zeros((), dtype), shape), spec)
            raise InputError(
                f'{path}: input "{spec.name}" needs {spec}, got {describe(dtype, shape)}.'
            )
        check_fits(math.prod(shape) * dtype.itemsize, "its array")
        file.seek(0)
        return layout.read_array(file, allow_pickle=False)
    except InputError:
        raise
    except ModelError as error:
        raise InputError(f"{path} is larger than memory: {describe(dtype, shape)}.") from error
    except MemoryError as error:
        raise InputError(f"{path} needs more memory than is free.") from error
    except Exception as error:  # zipfile, zlib and NumPy each have their own errors.
        raise InputError(f"{path} is not a sound {kind} file of numbers: {error}") from None


def _from_npz(
    path: str, specs: Sequence[TensorSpec], titles: Sequence[str]
) -> list[tuple[Array, str]]:
    import zipfile

    loaded = []
    try:
        with zipfile.ZipFile(path) as archive:
            members = {each.filename.removesuffix(".npy"): each for each in archive.infolist()}
            for key, spec in zip(_keys(path, list(members), specs, titles), specs, strict=True):
                # zipfile bounds what it unpacks at a time for these two methods only.
                if members[key].compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise ValueError("it is not compressed as NumPy does it")
                with archive.open(members[key]) as file:
                    loaded.append((_read_array(path, file, spec, ".npz"), f'array "{key}"'))
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{path} is not a sound .npz file of numbers: {error}") from None
    return loaded


def _keys(
    path: str, present: Sequence[str], specs: Sequence[TensorSpec], titles: Sequence[str]
) -> Sequence[str]:
    """Arrays are matched by the inputs' names, else by number, else as the only candidate."""
    choices = [titles, [spec.name for spec in specs]]
    choices += [[f"{prefix}{i}" for i in range(len(specs))] for prefix in ("x", "arr_", "input_")]
    if len(specs) == 1:
        choices += [["input"], ["inputs"], ["x"], present]
    for keys in choices:
        if len(keys) == len(specs) and set(keys) <= set(present):
            return keys
    raise InputError(
        f"{path} holds {listing(present[:20])}, but the model's inputs are {listing(titles)}. "
        "Save the arrays under those names, or as x0, x1 and so on."
    )


def _from_raw(path: str, spec: TensorSpec) -> tuple[Array, str]:
    if spec.is_string:
        with open(path, "rb") as file:
            return np.array(file.read(), object, ndmin=len(spec.shape)), "its bytes as one string"
    if spec.unknown_rank:
        raise InputError(
            f'{path} has no shape, and neither has input "{spec.name}". Give it an .npy file.'
        )
    size = os.path.getsize(path)
    count, remainder = divmod(size, spec.nbytes or 1)
    if remainder or not count or (count > 1 and spec.shape.count(-1) != 1):
        raise InputError(
            f"{path} is not a picture or a NumPy file, and as raw data it has {size:,} bytes where "
            f'input "{spec.name}" {spec} needs {spec.nbytes:,}.'
        )
    shape = [count if dimension == -1 else dimension for dimension in spec.shape]
    array = np.fromfile(path, spec.dtype.newbyteorder("<"), math.prod(shape)).reshape(shape)
    return array, f"raw little-endian {spec.dtype.name}"
