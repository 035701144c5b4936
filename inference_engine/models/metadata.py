"""What a model's file says about its use: normalisation, labels and what each output is."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any

from inference_engine._util.log import warn
from inference_engine.errors import ModelError
from inference_engine.models import onnx
from inference_engine.runner import Model
from inference_engine.tensors import TensorSpec

if TYPE_CHECKING:
    from inference_engine.models.source import Package
    from inference_engine.vision.preprocess import Preprocess


@dataclass(frozen=True, kw_only=True)
class BoxFormat:
    """How an output holds boxes.

    `order` gives the positions of (x1, y1, x2, y2) where `kind` is "corners", and of (x, y, width,
    height) where it is "upper left" or "center". They are fractions of the input unless `pixels`.
    """

    order: tuple[int, ...]
    kind: str
    pixels: bool


@dataclass(frozen=True, kw_only=True)
class TensorMetadata:
    """One input or output. `role` is "image", "boxes", "classes", "scores", "count" or None."""

    name: str = ""
    role: str | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    labels: tuple[str, ...] = field(default=(), repr=False)
    boxes: BoxFormat | None = None


@dataclass(frozen=True, kw_only=True)
class Metadata:
    """`inputs` and `outputs` are in the model's order, or empty where the file says nothing.

    `properties` are ONNX's metadata_props, or the settings that an exporter packed in a .tflite.
    """

    name: str = ""
    inputs: tuple[TensorMetadata, ...] = ()
    outputs: tuple[TensorMetadata, ...] = ()
    labels: tuple[str, ...] = field(default=(), repr=False)
    properties: Mapping[str, str] = field(default_factory=dict, hash=False, repr=False)

    def normalizing(self, steps: Preprocess, index: int, spec: TensorSpec) -> Preprocess:
        """`steps` with the mean and std of an input. They stay the same object if those are unused.

        Steps that have their own keep them. A uint8 input takes pixels as they are: its mean and
        std only say what its quantisation already does.
        """
        given = steps.mean is not None or steps.std is not None
        holds_reals = spec.dtype.kind == "f" or (spec.quantization and spec.dtype != "uint8")
        if given or not holds_reals or index >= len(self.inputs):
            return steps
        mean, std = self.inputs[index].mean, self.inputs[index].std
        if (
            mean is None
            or std is None
            or (spec.dtype.kind == "f" and {*mean} == {0} and {*std} == {1})
        ):
            return steps
        return replace(steps, mean=mean, std=std)

    def to_dict(self) -> dict[str, Any]:
        """Plain data, fit for JSON."""
        return asdict(self)


def read_metadata(model: Model | Package) -> Metadata:
    """Empty where there is none. Damaged metadata is a warning, since the model runs without it."""
    if not isinstance(model, Model) or model.signature is None:
        return Metadata()
    try:
        if model.format in ("tflite", "circle"):
            from inference_engine.models.tflite.metadata import read

            metadata = read(model)
        elif model.format == "onnx":
            metadata = from_properties(onnx.properties(model.buffer))
        else:
            return Metadata()
    except ModelError as error:
        warn(f"The metadata of {model.name} is damaged, so it is not used: {error}")
        return Metadata()
    if not metadata.labels:
        return metadata
    from inference_engine.models.labels import class_count, fit_labels

    if count := class_count(model.signature.outputs):
        return replace(metadata, labels=fit_labels(metadata.labels, count))
    return metadata


def from_properties(properties: Mapping[str, str]) -> Metadata:
    """Exporters write the labels under one of a few keys, as JSON, a Python literal or lines."""
    if not properties:
        return Metadata()
    from inference_engine.models.label_forms import labels_key
    from inference_engine.models.labels import parse_labels

    key = labels_key(key for key, value in properties.items() if value.strip())
    labels = parse_labels(properties[key].encode(), f'"{key}"') if key else ()
    return Metadata(labels=labels, properties=properties)
