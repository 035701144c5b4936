"""A YAML file that stands for a model: its files, labels, signature, and how to use it."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from inference_engine._util.text import did_you_mean, listing
from inference_engine.errors import InputError, ModelError, printable
from inference_engine.models import yaml_nodes
from inference_engine.models.decode import CHOICES, Decode, task_name, typed_classes
from inference_engine.models.files import Opener, hold_file, peek_file, read_file
from inference_engine.models.formats import NEEDS_PLUGIN, identify
from inference_engine.models.forms import read_form
from inference_engine.models.labels import from_ids, read_labels
from inference_engine.models.preprocessing import for_kind
from inference_engine.models.source import Package, Source, digest_of
from inference_engine.models.tflite.read import DTYPES
from inference_engine.models.yaml_nodes import Value
from inference_engine.pictures.preprocess import Preprocess
from inference_engine.plugin import Format
from inference_engine.runner import Model
from inference_engine.tensors import Quantization, Signature, TensorSpec

_KEYS = (
    "model", "labels", "task", "preprocess", "decode", "inputs", "outputs", "name", "description",
    "samples", "sha256",
)  # fmt: skip
_ALIASES = {
    "models": "model", "file": "model", "files": "model", "label": "labels", "classes": "labels",
    "preprocessing": "preprocess", "input": "inputs", "output": "outputs", "colour": "color",
    "color_order": "color", "colour_order": "color", "channel_order": "color",
    "stddev": "std", "type": "dtype", "zeropoint": "zero_point", "dims": "shape",
    "normalise": "normalize", "postprocess": "decode",
    "interpolation": "resample", "iou": "overlap", "conf": "threshold",
    "confidence": "threshold", "score_threshold": "threshold", "iou_threshold": "overlap",
}  # fmt: skip
_UNKNOWN_SIZES = ("?", "none", "null", "n", "batch")
_Made = TypeVar("_Made")


@dataclass(frozen=True)
class Descriptor:
    """What a descriptor adds to a model. `labels` is empty where it gives none."""

    path: str
    labels: tuple[str, ...]
    preprocess: Preprocess
    task: str | None = None
    decode: Decode = field(default_factory=Decode)
    #: Itself and its label file, if it has one. The models have their own `paths`.
    files: tuple[str, ...] = ()
    #: A folder or file of real inputs.
    samples: str | None = None

    @property
    def may_classify(self) -> bool:
        """Whether it names no other task, and no kind but a row of scores."""
        return self.task in (None, "classify") and self.decode.kind in (None, "scores", "logits")


def read_described(path: str, formats: Sequence[Format], opener: Opener = hold_file) -> Source:
    name, data = printable(os.path.basename(path)), read_file(path)
    if identify(path, data, formats):  # A model is told by its content, whatever it is called.
        return Source(name, (read_form([path], formats, opener),))
    root = yaml_nodes.parse(data, path)
    fields = root.fields(_KEYS, _ALIASES)
    if "model" not in fields or not fields["model"].items():
        raise root.error('names no model. Add a line such as "model: detector.tflite".')
    directory = os.path.dirname(path)
    labels, files = _labels(fields["labels"], directory) if "labels" in fields else ((), ())
    task = _checked(fields["task"], task_name, fields["task"].text()) if "task" in fields else None
    decode = _decode(fields["decode"]) if "decode" in fields else Decode()
    preprocess = _preprocess(fields["preprocess"]) if "preprocess" in fields else Preprocess()
    preprocess = for_kind(preprocess, decode.kind)
    signature = _signature(root, fields)
    entries = fields["model"].items()
    read = _forms(entries, directory, formats, signature, opener)
    forms = tuple(filter(None, read))
    for form in forms:
        if isinstance(form, Model) and form.signature and preprocess.size:
            fits = [preprocess.fits(spec) for spec in form.signature.inputs]
            if not any(fits):
                shapes = listing(map(str, form.signature.inputs))
                raise fields["preprocess"].error(f"has a size that {form.name} ({shapes}) lacks.")
    if signature and not any(isinstance(f, Model) and f.signature is signature for f in forms):
        raise fields["inputs"].error("would be ignored: the model's file has its own. Remove it.")
    if "sha256" in fields and opener is not peek_file:
        _check_digests(fields["sha256"], read)
    samples = _located(fields["samples"], directory) if "samples" in fields else None
    descriptor = Descriptor(path, labels, preprocess, task, decode, (path, *files), samples)
    return Source(name, forms, descriptor)


def _check_digests(value: Value, forms: Sequence[Model | Package | None]) -> None:
    stated = value.items()
    if len(stated) != len(forms):
        raise value.error(f"must give one digest for each of the {len(forms)} model(s), in order.")
    for entry, form in zip(stated, forms, strict=True):
        if form and entry.text().lower() != (digest := digest_of(form)):
            raise entry.error(
                f"is not that of {form.name}, which has {digest}. The model is damaged, half "
                "written or another version."
            )


def _located(value: Value, directory: str) -> str:
    path = os.path.join(directory, value.text())
    return path if os.path.exists(path) else path.replace("\\", "/")


def _forms(
    entries: Sequence[Value],
    directory: str,
    formats: Sequence[Format],
    signature: Signature | None,
    opener: Opener,
) -> list[Model | Package | None]:
    """None for a file that is meant for a board with another plugin, unless all are."""
    forms: list[Model | Package | None] = []
    for entry in entries:
        try:
            forms.append(_form(entry, directory, formats, signature, opener))
        except ModelError as error:
            if error.code != NEEDS_PLUGIN or (entry is entries[-1] and not any(forms)):
                raise
            forms.append(None)
    return forms


def _form(
    entry: Value,
    directory: str,
    formats: Sequence[Format],
    signature: Signature | None,
    opener: Opener,
) -> Model | Package:
    if entry.is_list or ".so" in os.path.splitext(entry.text().rstrip(".0123456789"))[1:]:
        raise entry.error(
            "must be one model file. A .param or .xml finds its .bin by itself. A descriptor is "
            "not trusted to name a library, so the app must give both paths of a model with one."
        )
    path = _located(entry, directory)
    try:
        form = read_form([path], formats, opener)
    except ModelError as error:
        raise entry.error(f"cannot be used: {error}", error.code) from None
    if isinstance(form, Model) and form.signature is None:
        return replace(form, signature=signature)
    return form


def _labels(value: Value, directory: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The labels, and the file that they came from."""
    if value.is_list:
        return tuple(item.text() for item in value.items()), ()
    if value.is_mapping:
        by_index: dict[int, str] = {}
        for key, label in value.pairs():
            if (index := key.integers(0)[0]) in by_index:
                raise key.error("is given twice. Remove one.")
            by_index[index] = label.text()
        if max(by_index, default=0) > 100 * len(by_index) + 1000:
            raise value.error("has indices far beyond its number of labels.")
        return from_ids(by_index, "The descriptor"), ()
    path = _located(value, directory)
    try:
        return read_labels(path), (path,)
    except ModelError as error:
        raise value.error(f"must be a list or a file: {error}") from None


def _preprocess(section: Value) -> Preprocess:
    steps = Preprocess()
    # People write both "resize: 224" and "resize: letterbox".
    aliases = _ALIASES | {"resize": "fit" if _resize_is_fit(section) else "size"}
    readers: dict[str, Callable[[Value], Any]]
    readers = {"size": _size, "mean": _channels, "std": _divisors, "fill": _number, "bits": _number}
    for key, entry in section.fields(vars(steps), aliases).items():
        steps = _checked(entry, replace, steps, **{key: readers.get(key, Value.text)(entry)})
    return steps


def _channels(value: Value) -> tuple[float, ...]:
    if len(numbers := value.numbers()) not in (1, 3, 4):
        raise value.error("must be one number, or one for each channel.")
    return numbers


def _divisors(value: Value) -> tuple[float, ...]:
    if 0 in (numbers := _channels(value)):
        raise value.error("cannot be 0: pixels are divided by it.")
    return numbers


def _resize_is_fit(section: Value) -> bool:
    return section.is_mapping and any(
        key.text().lower() == "resize"
        and not (value.is_list or value.is_mapping)
        and value.text().isalpha()
        for key, value in section.pairs()
    )


def _decode(section: Value) -> Decode:
    decode, aliases = Decode(), _ALIASES | {"type": "kind", "classes": "classes"}
    for key, entry in section.fields(vars(decode), aliases).items():
        given: object
        if key in ("columns", "classes"):
            words = [item.text() for item in entry.items()]
            given = words if key == "columns" else typed_classes(words)
        else:
            given = entry.text() if key in ("kind", *CHOICES) else _number(entry)
        decode = _checked(entry, replace, decode, **{key: given})
    return decode


def _number(value: Value) -> float:
    """One number, which may be repeated for each channel."""
    number, *others = set(value.numbers())
    if others:
        raise value.error("must be one number.")
    return int(number) if number.is_integer() else number


def _checked(value: Value, make: Callable[..., _Made], *arguments: Any, **settings: Any) -> _Made:
    """Settings check themselves. This adds the file and the line."""
    try:
        return make(*arguments, **settings)
    except InputError as error:
        raise value.error(f"cannot be used: {error}") from None


def _size(value: Value) -> tuple[int, int]:
    if value.is_mapping:
        fields = value.fields(("width", "height"), {"w": "width", "h": "height"})
        if len(fields) < 2:
            raise value.error("must be given both a width and a height.")
        sizes = [fields[key].integers(1)[0] for key in ("width", "height")]
    else:
        sizes = list(value.integers(1))
        by = not value.is_list and any(sign in value.text().lower() for sign in "x×")
        if len(sizes) == 2 and sizes[0] != sizes[1] and not by:
            raise value.error("could be width or height first. Write it as WIDTHxHEIGHT.")
    if len(sizes) not in (1, 2) or max(sizes) > 16384:
        raise value.error("must be one number, or WIDTHxHEIGHT, of at most 16384 each.")
    return sizes[0], sizes[-1]


def _signature(root: Value, fields: dict[str, Value]) -> Signature | None:
    if "inputs" not in fields and "outputs" not in fields:
        return None
    if "inputs" not in fields or "outputs" not in fields:
        raise root.error("must give both inputs and outputs, or neither.")
    inputs, outputs = (
        tuple(_tensor(item, f"{noun}{i}") for i, item in enumerate(fields[f"{noun}s"].items()))
        for noun in ("input", "output")
    )
    return Signature(inputs=inputs, outputs=outputs)


def _tensor(value: Value, default_name: str) -> TensorSpec:
    fields = value.fields(("name", "shape", "dtype", "scale", "zero_point"), _ALIASES)
    if absent := [key for key in ("shape", "dtype") if key not in fields]:
        raise value.error(f"needs a {absent[0]}.")
    typed = fields["dtype"].text().lower()
    dtype = {"float": "float32", "fp32": "float32", "fp16": "float16"}.get(typed, typed)
    if dtype not in DTYPES.values():
        hint = did_you_mean(dtype, DTYPES.values())
        raise fields["dtype"].error(f'= "{typed}" is not a tensor type.{hint}')
    shape: list[int] = []
    for item in fields["shape"].items():
        shape += [-1] if item.text().lower() in _UNKNOWN_SIZES else item.integers(-1)
    quantization = None
    if "scale" in fields:
        scale = fields["scale"].numbers()
        if len(scale) > 1 or scale[0] <= 0 or np.dtype(dtype).kind not in "iu":
            raise fields["scale"].error("must be one number above 0, on an integer tensor.")
        zero = fields["zero_point"].integers(-(2**31)) if "zero_point" in fields else (0,)
        limits = np.iinfo(dtype)
        if len(zero) > 1 or not limits.min <= zero[0] <= limits.max:
            raise fields["zero_point"].error(
                f"must be one number that {dtype} can hold: {limits.min} to {limits.max}."
            )
        quantization = Quantization(scale[0], zero[0])
    elif "zero_point" in fields:
        raise fields["zero_point"].error("needs a scale beside it.")
    name = fields["name"].text() if "name" in fields else default_name
    return TensorSpec(name, tuple(shape), np.dtype(dtype), quantization)
