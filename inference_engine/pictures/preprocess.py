"""The settings that turn a picture into a model's input."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from inference_engine._util.text import did_you_mean, listing
from inference_engine.errors import InputError
from inference_engine.tensors import Array, TensorSpec

#: The `code` of an error in the settings, which no other picture would escape.
SETTINGS = "preprocess settings"
FITS = ("stretch", "letterbox", "crop")
RESAMPLINGS = ("linear", "antialias")
ALIGNMENTS = ("center", "top-left")
#: The mean and std that each `normalize` stands for, for R, G and B.
PRESETS = {"imagenet": ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375))}


class _Unstated(str):
    """A default that what a model's file says may replace."""


class Geometry(NamedTuple):
    """How an input holds a picture. A side of -1 is dynamic."""

    height: int
    width: int
    channels: int
    #: The axes of the tensor, from N, H, W and C.
    layout: str

    @classmethod
    def of(cls, spec: TensorSpec) -> Geometry:
        layouts = {4: ("NHWC", "NCHW"), 3: ("HWC", "CHW", "NHW"), 2: ("HW",)}
        for layout in layouts.get(len(spec.shape), ()) if spec.dtype.kind in "iuf" else ():
            sizes = {"N": 1, "C": 1} | dict(zip(layout, spec.shape, strict=True))
            flat = layout == "HW" and sizes["H"] in (1, -1)
            if sizes["N"] in (1, -1) and sizes["C"] in (1, 3, 4) and not flat:
                return cls(sizes["H"], sizes["W"], sizes["C"], layout)
        raise InputError(
            f'Input "{spec.name}" is {spec}, which is not the shape of one picture.',
            advice="Give it an .npy or a raw file.",
        )

    def arranged(self, values: Array, dtype: Any = None) -> Array:
        """Values of [height, width] or [height, width, channels], in the input's layout."""
        if self.layout.endswith("CHW"):
            values = values[None] if values.ndim == 2 else values.transpose(2, 0, 1)
        elif "C" not in self.layout:
            values = values.reshape(values.shape[:2])
        elif values.ndim == 2:
            values = values[..., None]
        return np.ascontiguousarray(values[None] if self.layout[0] == "N" else values, dtype)


@dataclass(frozen=True, kw_only=True)
class Preprocess:
    """real = (pixel - mean) / std, with pixels from 0 to 255 and one value or one a channel.

    A quantised input gets those real values, quantised. `normalize` names a known mean and std.
    With none of the three, an 8-bit input gets the pixels as they are (less 128 for int8), and a
    float input is refused. `size` is (width, height), by default the model's. `color` is rgb, bgr
    or grey; an input of one channel gets grey in any case.

    `fit` is stretch, letterbox (between bars of the grey `fill`) or crop (the middle). A letterbox
    is centred unless `align` is top-left.
    `resample` is antialias, Pillow's bilinear filter, or linear, OpenCV's. `bits` is how many a
    16-bit picture really uses. What is left out comes from the model's metadata, or is a default.
    """

    size: tuple[int, int] | None = None
    color: str = _Unstated("rgb")
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    fit: str | None = None
    fill: int = 114
    resample: str | None = None
    normalize: str | None = None
    bits: int | None = None
    align: str | None = None

    def __post_init__(self) -> None:
        color = color_name(self.color)
        if color not in ("rgb", "bgr", "grey"):
            raise InputError(f"color={self.color!r} is not a colour order. Use rgb, bgr or grey.")
        if self.states_color:
            object.__setattr__(self, "color", color)
        for name in ("size", "mean", "std"):
            if (given := getattr(self, name)) is not None:
                object.__setattr__(self, name, _numbers(name, given))
        words = {
            "fit": FITS,
            "resample": RESAMPLINGS,
            "normalize": (*PRESETS,),
            "align": ALIGNMENTS,
        }
        for name, known in words.items():
            if (given := getattr(self, name)) is not None:
                object.__setattr__(self, name, choice(name, given, known))
        if np.ndim(self.fill) or self.fill not in range(256):
            raise InputError(f"fill={self.fill!r} is not valid. Give one number from 0 to 255.")
        object.__setattr__(self, "fill", int(self.fill))
        if self.bits is not None and (np.ndim(self.bits) or self.bits not in range(8, 17)):
            raise InputError(f"bits={self.bits!r} is not valid. Give a number from 8 to 16.")
        if self.normalize and (self.mean or self.std):
            raise InputError("normalize stands for a mean and a std. Give it or them, not both.")

    @property
    def is_normalizing(self) -> bool:
        return bool(self.mean or self.std or self.normalize)

    @property
    def states_color(self) -> bool:
        return not isinstance(self.color, _Unstated)

    def with_defaults(self, **defaults: Any) -> Preprocess:
        """With these settings for what is left out. A mean and a std count as one setting."""
        stated = {name for name, value in vars(self).items() if value is not None}
        if self.is_normalizing:
            stated |= {"mean", "std"}
        if not self.states_color:
            stated.remove("color")
        return replace(self, **{name: defaults[name] for name in defaults.keys() - stated})

    def updated(self, **settings: Any) -> Preprocess:
        """With these settings on top. A normalisation replaces one that was given another way."""
        if unknown := next((key for key in settings if key not in vars(self)), None):
            hint = did_you_mean(unknown, vars(self))
            raise InputError(f"{unknown} is not a setting.{hint} They are {listing(vars(self))}.")
        if settings.get("normalize"):
            return replace(replace(self, mean=None, std=None), **settings)
        base = self.without_preset() if settings.keys() & {"mean", "std"} else self
        return replace(base, **settings)

    def without_preset(self) -> Preprocess:
        """With the mean and std that `normalize` stands for."""
        if self.normalize is None:
            return self
        mean, std = PRESETS[self.normalize]
        if self.color == "bgr":
            mean, std = mean[::-1], std[::-1]
        return replace(self, mean=mean, std=std, normalize=None)

    def fits(self, spec: TensorSpec) -> bool:
        """Whether this input takes a picture, and one of this size."""
        try:
            return bool(self.canvas(spec, (1, 1)))
        except InputError:
            return False

    def canvas(self, spec: TensorSpec, own: tuple[int, int]) -> tuple[int, int]:
        """The width and height that this input gets of a picture of its `own` size."""
        geometry = Geometry.of(spec)
        fixed = (geometry.width, geometry.height)
        width, height = (f if f > 0 else s for f, s in zip(fixed, self.size or own, strict=True))
        if self.size not in (None, (width, height)):
            raise InputError(
                f'The preprocessing asks for the size {self.size}, but input "{spec.name}" is '
                f"{spec}. Correct the size, or leave it out.",
                code=SETTINGS,
            )
        return width, height

    def order(self, geometry: Geometry) -> str:
        """The input's channels: grey, RGB, BGR, RGBA or BGRA."""
        if geometry.channels == 1 or self.color == "grey":
            return "grey"
        return self.color.upper() + ("A" if geometry.channels == 4 else "")


def color_name(typed: object) -> str:
    return str(typed).lower().replace("gray", "grey").replace("greyscale", "grey")


def choice(name: str, typed: object, known: Sequence[str] | Mapping[str, Any]) -> str:
    """A setting that is one of a few words, in any letter case."""
    if (word := str(typed).strip().lower()) not in known:
        hint = did_you_mean(word, known)
        raise InputError(f"{name}={typed!r} is not valid.{hint} Use {listing(known, 'or')}.")
    return word


def _numbers(name: str, given: Any) -> tuple[float, ...]:
    """A field of Preprocess as a tuple. One number may stand for all."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if name != "size":
            return tuple(map(float, np.ravel(given)))
        sides = re.split("[xX×]", given) if isinstance(given, str) else given
        if min(size := tuple(map(int, np.broadcast_to(sides, 2)))) > 0:
            return size
    wanted = "(width, height), both above 0" if name == "size" else "one number, or one a channel"
    raise InputError(f"{name}={given!r} is not valid. Give {wanted}.")
