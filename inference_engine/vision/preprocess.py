"""Turns a picture into a model's input, and says how, since a wrong guess raises no error."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from inference_engine.errors import InputError
from inference_engine.tensors import Array, TensorSpec

if TYPE_CHECKING:
    from PIL.Image import Image

_CHANNELS = (1, 3, 4)
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_ORIENTATION = 0x0112
#: The `code` of an error in the settings, which no other picture would escape.
SETTINGS = "preprocess settings"


class _Geometry(NamedTuple):
    height: int
    width: int
    channels: int
    #: The axes of the tensor, from N, H, W and C.
    layout: str


@dataclass(frozen=True, kw_only=True)
class Preprocess:
    """real = (pixel - mean) / std, with pixels from 0 to 255 and one value or one a channel.

    A quantised input gets those real values, quantised. With neither `mean` nor `std` it gets the
    pixels as they are (less 128 for int8). `size` is (width, height), by default the model's.
    `color` is rgb, bgr or grey; an input of one channel gets grey in any case.
    """

    size: tuple[int, int] | None = None
    color: str = "rgb"
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        color = str(self.color).lower().replace("gray", "grey").replace("greyscale", "grey")
        if color not in ("rgb", "bgr", "grey"):
            raise InputError(f"color={self.color!r} is not a colour order. Use rgb, bgr or grey.")
        object.__setattr__(self, "color", color)
        for name in ("size", "mean", "std"):
            if (given := getattr(self, name)) is not None:
                object.__setattr__(self, name, _numbers(name, given))

    def apply(self, picture: Any, spec: TensorSpec) -> tuple[Array, str]:
        """The tensor, and the steps taken. `picture` is a path, a PIL image or RGB uint8 pixels."""
        from PIL.Image import Resampling

        geometry = _geometry(spec)
        image, steps = _upright(picture)
        size = self._size(geometry, image.size, spec)
        image = _in_mode(image, _MODES[geometry.channels], steps)
        if self.color == "grey":
            image = image.convert("LA" if image.mode == "RGBA" else "L").convert(image.mode)
        if image.size != size:
            steps.append(
                f"resized from {image.width}x{image.height} to {size[0]}x{size[1]} (bilinear)"
            )
            image = image.resize(size, Resampling.BILINEAR)
        pixels = np.asarray(image).reshape(1, size[1], size[0], geometry.channels)
        if geometry.channels > 1 and self.color == "bgr":
            pixels = pixels[..., [2, 1, 0, 3][: geometry.channels]]
        grey = geometry.channels == 1 or self.color == "grey"
        order = "grey" if grey else self.color.upper() + image.mode[3:]
        steps.append(f"{order}, {geometry.layout}")
        values = self._values(pixels, spec, steps)
        axes = [*geometry.layout, *(axis for axis in "NHWC" if axis not in geometry.layout)]
        values = values.transpose(["NHWC".index(axis) for axis in axes])
        return np.ascontiguousarray(values.reshape(values.shape[: len(spec.shape)])), ", ".join(
            steps
        )

    def fits(self, spec: TensorSpec) -> bool:
        """Whether this input takes a picture, and one of this size."""
        try:
            return bool(self._size(_geometry(spec), (1, 1), spec))
        except InputError:
            return False

    def _size(self, geometry: _Geometry, own: tuple[int, int], spec: TensorSpec) -> tuple[int, int]:
        fixed = (geometry.width, geometry.height)
        width, height = (f if f > 0 else s for f, s in zip(fixed, self.size or own, strict=True))
        if self.size not in (None, (width, height)):
            raise InputError(
                f'The preprocessing asks for the size {self.size}, but input "{spec.name}" is '
                f"{spec}. Correct the size, or leave it out.",
                code=SETTINGS,
            )
        return width, height

    def _values(self, pixels: Array, spec: TensorSpec, steps: list[str]) -> Array:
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
            return real.astype(spec.dtype)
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


def _numbers(name: str, given: Any) -> tuple[float, ...]:
    """A field of Preprocess as a tuple. One number may stand for all."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if name != "size":
            return tuple(map(float, np.ravel(given)))
        if min(size := tuple(map(int, np.broadcast_to(given, 2)))) > 0:
            return size
    wanted = "(width, height), both above 0" if name == "size" else "one number, or one a channel"
    raise InputError(f"{name}={given!r} is not valid. Give {wanted}.")


def _geometry(spec: TensorSpec) -> _Geometry:
    layouts = {4: ("NHWC", "NCHW"), 3: ("HWC", "CHW", "NHW"), 2: ("HW",)}.get(len(spec.shape), ())
    for layout in layouts if spec.dtype.kind in "iuf" else ():
        sizes = {"N": 1, "C": 1} | dict(zip(layout, spec.shape, strict=True))
        flat = layout == "HW" and sizes["H"] in (1, -1)
        if sizes["N"] in (1, -1) and sizes["C"] in _CHANNELS and not flat:
            return _Geometry(sizes["H"], sizes["W"], sizes["C"], layout)
    raise InputError(
        f'Input "{spec.name}" is {spec}, which is not the shape of one picture. '
        "Give it an .npy or a raw file."
    )


def _upright(picture: Any) -> tuple[Image, list[str]]:
    from PIL import Image, ImageOps

    is_path = isinstance(picture, str | os.PathLike)
    try:
        if isinstance(picture, np.ndarray):
            if picture.dtype != np.uint8:
                raise ValueError(f"its pixels are {picture.dtype}, not uint8")
            picture = Image.fromarray(picture[..., 0] if picture.shape[2:] == (1,) else picture)
        given = isinstance(picture, Image.Image)
        with contextlib.nullcontext(picture) if given else Image.open(picture) as image:
            turned = image.getexif().get(_ORIENTATION, 1) != 1
            return ImageOps.exif_transpose(image), ["turned upright (EXIF)"] * turned
    except Exception as error:  # Each of Pillow's decoders has its own ways to fail.
        reason = getattr(error, "strerror", None) or error
        raise InputError(
            f"{picture if is_path else 'The picture'} cannot be read: {reason}."
        ) from None


def _in_mode(image: Image, mode: str, steps: list[str]) -> Image:
    from PIL import Image

    if image.mode.startswith("I"):  # Pillow would clip 16-bit values rather than scale them.
        steps.append("reduced from 16 bits to 8")
        image = Image.fromarray(np.rint(np.asarray(image).clip(0, 65535) / 257).astype(np.uint8))
    if image.has_transparency_data and mode != "RGBA":
        steps.append("transparency laid on white")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    try:
        return image.convert(mode)
    except ValueError as error:
        raise InputError(f"A picture in {image.mode} colours cannot be used: {error}.") from None


def _shown(numbers: tuple[float, ...]) -> str:
    text = ", ".join(f"{number:g}" for number in numbers)
    return text if len(numbers) == 1 else f"[{text}]"
