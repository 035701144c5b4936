"""Reads a model's inputs from files: pictures, .npy, .npz, text and raw bytes."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from inference_engine._util.frozen import FrozenDict
from inference_engine._util.text import did_you_mean, listing, without_secrets
from inference_engine.contract import check_inputs, dequantize, output_names, quantize
from inference_engine.errors import InputError, ModelError
from inference_engine.inputs import tables
from inference_engine.inputs.patterns import seeded_inputs
from inference_engine.models.files import check_fits
from inference_engine.models.info import ModelInfo
from inference_engine.models.signatures import check_chosen
from inference_engine.pictures.preprocess import Preprocess
from inference_engine.pictures.reading import EXTENSIONS, is_picture
from inference_engine.tensors import Array, TensorSpec, describe

_RAW = (".raw", ".bin")
_TEXT = (".csv", ".tsv", ".txt")
#: What TensorFlow puts around the name that an input was given, as in serving_default_left:0.
_EXPORTERS_AFFIXES = re.compile(r"^serving_default_|^.*/|:\d+$")
_ZIP = b"PK\x03\x04"
#: Kinds that could pass for raw values by their size alone: their extensions and magic numbers.
_NOT_READ = {
    "WAV audio": ("wav", (b"RIFF", b"RIFX", b"RF64")),
    "compressed audio": ("mp3 flac ogg opus m4a aac aiff", (b"ID3", b"fLaC", b"OggS")),
    "a HEIC picture": ("heic heif", ()),
    "a picture in a format that Pillow lacks": ("avif jxl svg exr dng dcm", ()),
    "a video": ("mp4 mov avi mkv webm", (b"\x1aE\xdf\xa3",)),
    "JSON": ("json jsonl", ()),
    "YAML": ("yaml yml", ()),
    "XML or HTML": ("xml html htm", ()),
    "a PDF": ("pdf", (b"%PDF-",)),
    "a spreadsheet": ("xlsx xls ods", (b"\xd0\xcf\x11\xe0",)),
    "a Parquet or Arrow table": ("parquet arrow feather", (b"PAR1", b"ARROW1")),
    "an HDF5 or MATLAB file": ("h5 hdf5 mat", (b"\x89HDF", b"MATLAB ")),
    "a pickle or PyTorch file": ("pkl pickle pt pth", ()),
    "a protobuf or safetensors file": ("pb tfrecord safetensors", ()),
    "a compressed archive": ("gz tgz bz2 xz zst 7z tar", (b"\x1f\x8b\x08",)),
    "a model": ("tflite circle onnx", ()),
    "a Git LFS pointer": ("", (b"version https://git-lfs",)),
}


class Inputs(NamedTuple):
    """Arrays that fit the model, and for each a sentence that says how it was made."""

    arrays: list[Array]
    notes: list[str]
    #: Values for inputs that have a default, by name.
    optional: Mapping[str, Array] = FrozenDict()

    def arguments(self, model: ModelInfo) -> list[Any]:
        """What to pass to `Session.run`."""
        if not self.optional:
            return self.arrays
        names = (spec.name for spec in model.inputs)
        return [{**dict(zip(names, self.arrays, strict=True)), **self.optional}]


def read_inputs(
    paths: Sequence[str | os.PathLike[str]], model: ModelInfo, preprocess: Preprocess | None = None
) -> Inputs:
    """One file or NAME=FILE for each input, or one .npz or CSV for all. With none, seeded values.

    `preprocess` takes the place of the descriptor's.
    """
    check_chosen(model.source)
    files, specs = [os.fspath(path) for path in paths], model.inputs
    titles = list(model.input_names) or [spec.name for spec in specs]
    if not files:
        return _seeded(model, titles)

    optional: dict[str, Array] = {}
    kind = _kind(files[0]) if len(files) == 1 and os.path.exists(files[0]) else None
    columns = None
    if kind == "text" and len(specs) > 1:
        columns = tables.read_columns(files[0], specs, _positions(specs, titles))
    if kind == "npz":
        loaded = _from_npz(files[0], specs, titles)
        optional = _optional_arrays(files[0], model)
        files *= len(specs)
    elif columns:
        loaded, files = columns, files * len(specs)
    elif len(files) == len(specs):
        files = _in_order(files, specs, titles)
        loaded = [_from_file(path, model, i, titles[i], preprocess) for i, path in enumerate(files)]
    else:
        wanted = listing(f'"{title}" {spec}' for title, spec in zip(titles, specs, strict=True))
        raise InputError(
            f"The model takes {len(specs)} input(s) ({wanted}), but got {len(files)} file(s). "
            "Give one for each input, one .npz for all, a CSV with a column of each name, or a "
            "folder of samples."
        )

    arrays, notes = [], []
    for path, spec, title, (array, how) in zip(files, specs, titles, loaded, strict=True):
        if not spec.accepts(array.shape) and spec.accepts((1, *array.shape)):
            array, how = array[None], f"{how}, batch axis added"
        arrays.append(_checked(path, array, spec))
        notes.append(f'"{title}" {spec}: {os.path.basename(path)}, {how}')
    notes += [f'"{name}": its array, in place of the default value' for name in optional]
    return Inputs(arrays, notes, optional)


def _seeded(model: ModelInfo, titles: Sequence[str]) -> Inputs:
    arrays, notes = seeded_inputs(model.stored_inputs), []
    if model.float_io:
        arrays = list(map(dequantize, arrays, model.stored_inputs))
    for title, spec, array in zip(titles, model.inputs, arrays, strict=True):
        size = f" as {describe(array.dtype, array.shape)}" if spec.dynamic else ""
        notes.append(f'"{title}": seeded random values{size}, as no file was given')
    return Inputs(arrays, notes)


def _picture(
    model: ModelInfo, index: int, steps: Preprocess | None, path: str
) -> tuple[Array, str]:
    fitter = model.fitter(index, steps)
    array, origin = fitter(path)
    given = steps or model.source.preprocess
    from_metadata = fitter.steps.is_normalizing and not given.is_normalizing
    source = ", as the model's metadata says" if from_metadata else ""
    return array, fitter.explain(origin) + source


def _optional_arrays(path: str, model: ModelInfo) -> dict[str, Array]:
    present = _array_names(path)
    specs = [spec for name, spec in model.optional_inputs.items() if name in present]
    names = [spec.name for spec in specs]
    return {n: array for n, (array, _) in zip(names, _from_npz(path, specs, names), strict=True)}


def read_known_answer(path: str, model: ModelInfo) -> list[Array] | None:
    """The outputs that an .npz holds by name beside the inputs, if it holds any."""
    if _kind(path) != "npz":
        return None
    specs, present = model.outputs, _array_names(path)
    titles = model.input_names or [spec.name for spec in model.inputs]
    others = set(present) - set(_keys(path, present, model.inputs, titles))
    names = output_names(specs, model.output_names)
    choices = _namings(names, specs, "y", "output")
    keys = max(choices, key=lambda keys: len(others.intersection(keys)))
    if others.isdisjoint(keys):
        return None
    if missing := [key for key in keys if key not in others]:
        raise InputError(f"{path} holds some of the outputs, but not {listing(missing)}. Add them.")
    answer = []
    for spec, key, (array, _) in zip(specs, keys, _from_npz(path, specs, keys), strict=True):
        if not spec.accepts(array.shape):
            array = array[None]
        if array.dtype.kind == "f" and spec.dtype.kind != "f":  # Real values, as with float_io.
            array = quantize(array, spec)
        answer.append(_checked(f"{path}, output {key}", array, spec))
    return answer


def _array_names(path: str) -> list[str]:
    import zipfile

    try:
        with zipfile.ZipFile(path) as archive:
            return [name.removesuffix(".npy") for name in archive.namelist()]
    except Exception as error:
        raise InputError(f"{path} is not a sound .npz file of numbers: {error}") from None


def split_argument(argument: str) -> tuple[str | None, str]:
    """The name, if any, and the path of FILE or NAME=FILE."""
    name, equals, path = argument.partition("=")
    named = equals and not os.path.exists(argument) and os.path.exists(path)
    return (name, path) if named else (None, argument)


def _in_order(files: list[str], specs: Sequence[TensorSpec], titles: list[str]) -> list[str]:
    pairs = list(map(split_argument, files))
    if all(name is None for name, _ in pairs):
        return _by_own_names(files, _positions(specs, titles))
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


def _positions(specs: Sequence[TensorSpec], titles: Sequence[str]) -> dict[str, int]:
    """The input that each plain name stands for. The signature's meaning wins."""
    own = [spec.name for spec in specs]
    positions: dict[str, int] = {}
    for names in ([_EXPORTERS_AFFIXES.sub("", name) for name in own], own, titles):
        plain = list(map(tables.plain_name, names))
        positions |= {name: i for i, name in enumerate(plain) if name and plain.count(name) == 1}
    return positions


def _by_own_names(files: list[str], positions: Mapping[str, int]) -> list[str]:
    """A file that is named for an input goes to that one. The others fill the rest in order."""
    if len(files) == 1:
        return files
    wanted = []
    for file in files:
        names = map(tables.plain_name, _own_names(file))
        wanted.append(next((positions[name] for name in names if name in positions), None))
    named = {p: file for p, file in zip(wanted, files, strict=True) if wanted.count(p) == 1}
    named.pop(None, None)
    others = (file for p, file in zip(wanted, files, strict=True) if p not in named)
    return [named.get(position) or next(others) for position in range(len(files))]


def _own_names(path: str) -> Iterator[str]:
    """That of the file, then that of its only array or column."""
    yield os.path.splitext(os.path.basename(path))[0]
    kind = _kind(path)
    if kind == "npz" and len(names := _array_names(path)) == 1:
        yield names[0]
    elif kind == "text":
        yield from tables.lone_titles(path)


def _checked(path: str, array: Array, spec: TensorSpec) -> Array:
    try:
        return check_inputs([array], [spec])[0]
    except InputError as error:
        raise error.reworded(f"{path}: {error.reason}") from None


def _kind(path: str, strings: bool = False) -> str:
    """npz, npy, picture, text, raw, or a key of _NOT_READ."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise InputError(f"{path} is not a regular file.")
    try:
        with open(path, "rb") as file:
            head = file.read(512)
    except OSError as error:
        raise InputError(f"{without_secrets(path)} cannot be read: {error.strerror}.") from None
    extension = os.path.splitext(path)[1].lower()
    if extension in _RAW:
        return "raw"
    foreign = next((k for k, (ends, _) in _NOT_READ.items() if extension[1:] in ends.split()), None)
    if extension == ".npz" or (head.startswith(_ZIP) and not foreign):
        return "npz"
    if extension == ".npy" or head.startswith(b"\x93NUMPY"):
        return "npy"
    if strings or extension in _TEXT:
        return "text"
    by_magic = (kind for kind, (_, magic) in _NOT_READ.items() if head.startswith(magic))
    foreign = foreign or next(by_magic, None)
    if head[8:12] == b"WEBP":  # It starts as a WAV file does.
        return "picture"
    if extension in EXTENSIONS and not foreign:
        return "picture"
    # A plugin may have taught Pillow another format.
    if (not foreign or "picture" in foreign) and is_picture(path):
        return "picture"
    if foreign:
        return foreign
    is_text = re.fullmatch(rb"(\xef\xbb\xbf)?[\t\n\r -~]+", head) and re.search(rb"[\s,;]", head)
    return "text under another extension than .csv or .txt" if is_text else "raw"


def _from_file(
    path: str, model: ModelInfo, index: int, title: str, steps: Preprocess | None
) -> tuple[Array, str]:
    spec = model.inputs[index]
    kind = _kind(path, spec.is_string)
    if kind == "npz":
        return _from_npz(path, [spec], [title])[0]
    if kind == "npy":
        with open(path, "rb") as file:
            return _read_array(path, file, spec, ".npy"), "as stored"
    if kind == "picture":
        return _picture(model, index, steps, path)
    if kind == "text":
        if columns := tables.read_columns(path, [spec], _positions([spec], [title])):
            return columns[0]
        return (tables.read_strings if spec.is_string else tables.read_numbers)(path, spec)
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
    choices = [*_namings(titles, specs, "x", "input"), [f"arr_{i}" for i in range(len(specs))]]
    if len(specs) == 1:
        choices.append(present)
    for keys in choices:
        if len(keys) == len(specs) and set(keys) <= set(present):
            return keys
    raise InputError(
        f"{path} holds {listing(present[:20])}, but the model's inputs are {listing(titles)}. "
        "Save the arrays under those names, or as x0, x1 and so on."
    )


def _namings(
    titles: Sequence[str], specs: Sequence[TensorSpec], letter: str, word: str
) -> list[Sequence[str]]:
    """The names under which people save these tensors."""
    numbered = ([f"{prefix}{i}" for i in range(len(specs))] for prefix in (letter, f"{word}_"))
    lone = [[word], [f"{word}s"], [letter]] if len(specs) == 1 else []
    return [titles, [spec.name for spec in specs], *numbered, *lone]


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
