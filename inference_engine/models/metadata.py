"""What a model's file says about its use: normalisation, labels and what each output is."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any

from inference_engine._util.log import warn
from inference_engine.errors import ModelError
from inference_engine.models import onnx
from inference_engine.runner import Model

if TYPE_CHECKING:
    from inference_engine.models.source import Package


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
    #: Why the file's metadata could not be read, if it could not.
    damage: str = ""

    def to_dict(self) -> dict[str, Any]:
        """Plain data, fit for JSON."""
        return asdict(self)


def read_metadata(model: Model | Package) -> Metadata:
    """Empty where there is none. A model with damaged metadata still runs on tensors."""
    if not isinstance(model, Model) or model.signature is None:
        return Metadata()
    try:
        if model.format in ("tflite", "circle"):
            from inference_engine.models.tflite.metadata import read

            return read(model)
        if model.format == "onnx":
            metadata = from_properties(onnx.properties(model.buffer))
            return replace(metadata, labels=metadata.labels or onnx.class_names(model.buffer))
    except ModelError as error:
        warn(f"The metadata of {model.name} is damaged, so it is not used: {error}")
        return Metadata(damage=str(error))
    return Metadata()


def from_properties(properties: Mapping[str, str]) -> Metadata:
    """Exporters write the labels under one of a few keys, as JSON, a Python literal or lines."""
    if not properties:
        return Metadata()
    from inference_engine.models.label_forms import labels_key
    from inference_engine.models.labels import parse_labels

    key = labels_key(key for key, value in properties.items() if value.strip())
    labels = parse_labels(properties[key].encode(), f'"{key}"') if key else ()
    return Metadata(labels=labels, properties=properties)
