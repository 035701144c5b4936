"""What a model's file says about its use: normalisation, labels and what each output is."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any

from inference_engine._util.libraries import needed_for
from inference_engine._util.log import warn
from inference_engine.errors import ModelError
from inference_engine.models.formats import ULTRALYTICS_METADATA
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
class Calibration:
    """Each class's score goes through `transform` (identity, log or logit), then a sigmoid.

    A class's line is "scale,slope,offset", and perhaps the lowest score that it applies to. Below
    that, or where the line is empty, the score becomes `default`.
    """

    transform: str
    default: float
    lines: tuple[str, ...] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class TensorMetadata:
    """One input or output. `role` is "image", "boxes", "classes", "scores", "count" or None."""

    name: str = ""
    role: str | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    labels: tuple[str, ...] = field(default=(), repr=False)
    #: The labels as they are shown in English.
    display_names: tuple[str, ...] = field(default=(), repr=False)
    boxes: BoxFormat | None = None
    threshold: float | None = None
    calibration: Calibration | None = None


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
    #: TFLite Metadata's custom entries by name, each in a format of its own.
    custom: Mapping[str, bytes] = field(default_factory=dict, hash=False, repr=False)
    #: Why the file's metadata could not be read, if it could not.
    damage: str = ""

    @property
    def is_ultralytics(self) -> bool:
        return self.properties.get("author") == "Ultralytics"

    @property
    def lists_finished_boxes(self) -> bool:
        """Whether Ultralytics' settings say that the model itself leaves no duplicates."""
        said = self.properties
        with_nms = re.search(r"""["']nms["']: [Tt]rue""", said.get("args", ""))
        is_end_to_end = said.get("end2end", "").lower() == "true"
        return bool(with_nms) or is_end_to_end or said.get("head") == "RTDETRDecoder"

    def to_dict(self) -> dict[str, Any]:
        """Plain data, fit for JSON."""
        return asdict(self) | {"custom": list(self.custom)}


def read_metadata(model: Model | Package) -> Metadata:
    """Empty where there is none. A model with damaged metadata still runs on tensors."""
    if not isinstance(model, Model):
        return Metadata()
    try:
        if ULTRALYTICS_METADATA in model.external:
            return from_properties(_exported_settings(model.external[ULTRALYTICS_METADATA][:]))
        if model.signature is None:
            return Metadata()
        if model.format in ("tflite", "circle"):
            from inference_engine.models.tflite.metadata import read

            return read(model)
        if model.format == "onnx":
            from inference_engine.models import onnx

            metadata = from_properties(onnx.properties(model.buffer))
            return replace(metadata, labels=metadata.labels or onnx.class_names(model.buffer))
    except ModelError as error:
        warn(f"The metadata of {model.name} is damaged, so it is not used: {error}")
        return Metadata(damage=str(error))
    return Metadata()


@needed_for("Ultralytics' metadata")
def _exported_settings(data: bytes) -> dict[str, str]:
    import yaml

    from inference_engine.models import yaml_nodes

    yaml_nodes.parse(data, ULTRALYTICS_METADATA)  # It refuses what would be costly to expand.
    try:
        return as_properties(yaml.safe_load(data), ULTRALYTICS_METADATA)
    except (ValueError, yaml.YAMLError):
        raise ModelError(f"{ULTRALYTICS_METADATA} is not a mapping of plain values.") from None


def as_properties(settings: Any, name: str) -> dict[str, str]:
    """An exporter's settings as text, in the form that its ONNX files have."""
    try:
        return {
            str(key): value if isinstance(value, str) else json.dumps(value, default=str)
            for key, value in settings.items()
        }
    except (AttributeError, TypeError, ValueError, RecursionError):
        raise ModelError(f"{name} is not a mapping of plain values.") from None


def from_properties(properties: Mapping[str, str]) -> Metadata:
    """Exporters write the labels under one of a few keys, as JSON, a Python literal or lines."""
    if not properties:
        return Metadata()
    from inference_engine.models.label_forms import labels_key, parse
    from inference_engine.models.labels import packed_lines, parse_labels

    key = labels_key(key for key, value in properties.items() if value.strip())
    if key is None:
        return Metadata(properties=properties)
    text, name = properties[key], f'"{key}"'
    # As in a packed file, line N names class N, whatever number it starts with.
    is_lines = "\n" in text.strip() and parse(text, name) is None
    labels = (packed_lines if is_lines else parse_labels)(text.encode(), name)
    return Metadata(labels=labels, properties=properties)
