"""Turns a picture into a model's input, and says how, since a wrong guess raises no error."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from inference_engine._util.text import did_you_mean, listing
from inference_engine.errors import InputError
from inference_engine.tensors import Array, TensorSpec

#: The `code` of an error in the settings, which no other picture would escape.
SETTINGS = "preprocess settings"
FITS = ("stretch", "letterbox", "crop")
RESAMPLINGS = ("linear", "antialias")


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

    def arranged(self, values: Array) -> Array:
        """Values of [height, width] or [height, width, channels], in the input's layout."""
        if self.layout.endswith("CHW"):
            values = values[None] if values.ndim == 2 else values.transpose(2, 0, 1)
        elif "C" not in self.layout:
            values = values.reshape(values.shape[:2])
        elif values.ndim == 2:
            values = values[..., None]
        return np.ascontiguousarray(values[None] if self.layout[0] == "N" else values)


@dataclass(frozen=True, kw_only=True)
class Preprocess:
    """real = (pixel - mean) / std, with pixels from 0 to 255 and one value or one a channel.

    A quantised input gets those real values, quantised. With neither `mean` nor `std` it gets the
    pixels as they are (less 128 for int8). `size` is (width, height), by default the model's.
    `color` is rgb, bgr or grey; an input of one channel gets grey in any case.

    `fit` is stretch, letterbox (centred between bars of the grey `fill`) or crop (the middle).
    Left out, it is stretch, unless a Predictor finds another in the model's metadata.
    `resample` is antialias, Pillow's bilinear filter, or linear, OpenCV's. Left out, it is linear
    in a Predictor and antialias elsewhere.
    """

    size: tuple[int, int] | None = None
    color: str = "rgb"
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    fit: str | None = None
    fill: int = 114
    resample: str | None = None

    def __post_init__(self) -> None:
        color = color_name(self.color)
        if color not in ("rgb", "bgr", "grey"):
            raise InputError(f"color={self.color!r} is not a colour order. Use rgb, bgr or grey.")
        object.__setattr__(self, "color", color)
        for name in ("size", "mean", "std"):
            if (given := getattr(self, name)) is not None:
                object.__setattr__(self, name, _numbers(name, given))
        for name, known in (("fit", FITS), ("resample", RESAMPLINGS)):
            if (given := getattr(self, name)) is not None:
                object.__setattr__(self, name, choice(name, given, known))
        if np.ndim(self.fill) or self.fill not in range(256):
            raise InputError(f"fill={self.fill!r} is not valid. Give one number from 0 to 255.")
        object.__setattr__(self, "fill", int(self.fill))

    def apply(self, picture: Any, spec: TensorSpec) -> tuple[Array, str]:
        """The tensor, and the steps taken.

        `picture` is a path, encoded bytes, a PIL image or RGB uint8 pixels.
        """
        from inference_engine.vision.fitting import out_of_room

        try:
            return self._apply(picture, spec)
        except MemoryError as error:
            raise out_of_room(error) from error

    def _apply(self, picture: Any, spec: TensorSpec) -> tuple[Array, str]:
        from inference_engine.vision.fitting import padded, place, resized
        from inference_engine.vision.pictures import read_picture

        geometry, steps = Geometry.of(spec), list[str]()
        is_rgb = type(picture) is np.ndarray and picture.shape[2:] == (3,) and picture.size > 0
        if is_rgb and picture.dtype == np.uint8 and geometry.channels == 3 and self.color != "grey":
            size = picture.shape[1::-1]
        else:
            picture, _, steps = read_picture(picture, geometry.channels)
            if self.color == "grey":
                mode = picture.mode
                picture = picture.convert("LA" if mode == "RGBA" else "L").convert(mode)
            size = picture.size
        placement = place(size, self.canvas(spec, size), self.fit)
        if size != placement.canvas:
            how = {"antialias": "bilinear", "linear": "linear"}[self.resample or "antialias"]
            how += "" if self.fit in (None, "stretch") else f", {self.fit}"
            steps.append("resized from {}x{} to {}x{} ({})".format(*size, *placement.canvas, how))
        pixels = resized(picture, placement, self.resample or "antialias")
        pixels = np.atleast_3d(padded(pixels, placement, self.fill))
        if geometry.channels > 1 and self.color == "bgr":
            pixels = pixels[..., [2, 1, 0, 3][: geometry.channels]]
        steps.append(f"{self.order(geometry)}, {geometry.layout}")
        return geometry.arranged(self.values(pixels, spec, steps)), ", ".join(steps)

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

    def table(self, spec: TensorSpec, steps: list[str]) -> Array:
        """What each pixel value becomes, as [256, 1, channels]."""
        ramp = np.arange(256, dtype=np.uint8).repeat(Geometry.of(spec).channels)
        return self.values(ramp.reshape(256, 1, -1), spec, steps)

    def values(self, pixels: Array, spec: TensorSpec, steps: list[str]) -> Array:
        """Pixels as new values of the input's type. It adds what it did to `steps`."""
        if self.mean is None and self.std is None:
            if spec.dtype == np.int8:
                steps.append("pixel - 128")
                return (pixels.astype(np.int16) - 128).astype(np.int8)
            steps.append("raw pixel values 0 to 255")
            return pixels.astype(spec.dtype)
        mean, std = self.mean or (0.0,), self.std or (1.0,)
        for name, numbers in (("mean", mean), ("std", std)):
            if len(numbers) not in (1, pixels.shape[-1]):
                raise InputError(
                    f'{name} has {len(numbers)} values, but input "{spec.name}" has '
                    f"{pixels.shape[-1]} channel(s). Give one value, or one for each channel.",
                    code=SETTINGS,
                )
        if not (all(std) and np.isfinite([*mean, *std]).all()):
            raise InputError(
                "mean and std must be finite, and std cannot be 0: it is a divisor.", code=SETTINGS
            )
        real: Array = (pixels - np.array(mean, np.float32)) / np.array(std, np.float32)
        steps.append(f"(pixel - {_shown(mean)}) / {_shown(std)}")
        if spec.dtype.kind == "f":
            return real.astype(spec.dtype, copy=False)
        if spec.quantization is None:
            raise InputError(
                f'Input "{spec.name}" is {spec} with no quantisation, so it cannot hold normalised '
                "values. Leave out mean and std.",
                code=SETTINGS,
            )
        steps.append(f"quantised ({spec.quantization})")
        return spec.quantization.quantize(real, spec.dtype)


def is_picture(path: str) -> bool:
    from PIL import Image, UnidentifiedImageError

    try:
        with Image.open(path):
            return True
    except UnidentifiedImageError:
        return False
    except Exception:  # It was recognised, and reading it will say what is wrong.
        return True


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
        if min(size := tuple(map(int, np.broadcast_to(given, 2)))) > 0:
            return size
    wanted = "(width, height), both above 0" if name == "size" else "one number, or one a channel"
    raise InputError(f"{name}={given!r} is not valid. Give {wanted}.")


def _shown(numbers: tuple[float, ...]) -> str:
    text = ", ".join(f"{number:g}" for number in numbers)
    return text if len(numbers) == 1 else f"[{text}]"
