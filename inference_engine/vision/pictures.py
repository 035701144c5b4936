"""Reads a picture from a path, encoded bytes, a PIL image or an array, within a limit on size."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from inference_engine.errors import InputError
from inference_engine.tensors import describe

if TYPE_CHECKING:
    from PIL.Image import Image

#: A small file can hold a picture that takes gigabytes once decoded.
MAX_PIXELS, MAX_SIDE = 8192 * 8192, 65535
MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_ORIENTATION = 0x0112

Size = tuple[int, int]


class Picture(NamedTuple):
    image: Image
    #: Its width and height when upright. `image` is smaller where it was decoded at reduced size.
    size: Size
    steps: list[str]


def read_picture(
    picture: Any, channels: int, spare: Callable[[Size], int] | None = None
) -> Picture:
    """The picture upright, with 8 bits in each of these channels. It may be the caller's own image.

    `spare` says by what factor a picture of some size may be reduced while it is decoded.
    """
    from PIL import Image, ImageOps, UnidentifiedImageError

    name = os.fspath(picture) if isinstance(picture, str | os.PathLike) else "The picture"
    steps: list[str] = []
    try:
        with _opened(picture) as image:
            size = image.size
            if image is not picture and not isinstance(picture, np.ndarray):
                _reduce(image, name, spare, steps)
            image.load()
            if (orientation := image.getexif().get(_ORIENTATION, 1)) != 1:
                steps.append("turned upright (EXIF)")
                size = size[::-1] if orientation in (5, 6, 7, 8) else size
                image = ImageOps.exif_transpose(image)
            if not min(size):
                raise ValueError("it has no pixels")
            return Picture(_in_mode(image, MODES[channels], name, steps), size, steps)
    except InputError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _too_large(name, "is too large") from None
    except UnidentifiedImageError:
        raise InputError(
            f"{name} cannot be read: it is damaged, or not a kind of picture that Pillow reads.",
            advice="Save it as JPEG or PNG.",
        ) from None
    except Exception as error:  # Each of Pillow's decoders has its own ways to fail.
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise InputError(f"{name} cannot be read: {reason}.") from None


def _opened(picture: Any) -> contextlib.AbstractContextManager[Image]:
    from PIL import Image

    if isinstance(picture, Image.Image):
        return contextlib.nullcontext(picture)
    if isinstance(picture, np.ndarray):
        if picture.dtype != np.uint8:
            raise ValueError(f"its pixels are {picture.dtype}, not uint8")
        if picture.ndim < 2 or picture.shape[2:] not in ((), (1,), (2,), (3,), (4,)):
            shape = describe(picture.dtype, picture.shape)
            raise ValueError(f"it is {shape}, not [height, width] or [height, width, channels]")
        return Image.fromarray(picture[..., 0] if picture.shape[2:] == (1,) else picture)
    if isinstance(picture, bytes | bytearray | memoryview):
        image = Image.open(io.BytesIO(picture))
        if image.format == "EPS":  # Bytes may be a stranger's, and Pillow would start Ghostscript.
            raise ValueError("it is a PostScript program")
        return image
    if isinstance(picture, str | os.PathLike) or hasattr(picture, "read"):
        return Image.open(picture)
    raise InputError(
        "A picture is a path, encoded bytes, a PIL image or a NumPy array of uint8 pixels, "
        f"not {'None' if picture is None else type(picture).__name__}."
    )


def _reduce(image: Image, name: str, spare: Callable[[Size], int] | None, steps: list[str]) -> None:
    """Has a JPEG decoded at 1/2, 1/4 or 1/8 of its size, and refuses what stays too large."""
    width, height = image.size
    large = width * height > MAX_PIXELS
    # A progressive JPEG is held at full size, whatever size is asked for.
    if image.format in ("JPEG", "MPO") and not (large and image.info.get("progressive")):
        turned = image.getexif().get(_ORIENTATION) in (5, 6, 7, 8)
        factor = spare((height, width) if turned else (width, height)) if spare else 1
        if (factor := max(factor, 2 if large else 1)) > 1:
            image.draft(None, (width // factor or 1, height // factor or 1))
            steps.append(f"decoded at {image.width}x{image.height}")
    check_size(name, *image.size)


def check_size(name: str, width: int, height: int) -> None:
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise _too_large(name, f"is {width:,}x{height:,} pixels")


def _too_large(name: str, fact: str) -> InputError:
    return InputError(
        f"{name} {fact}: the limit is {MAX_PIXELS:,} pixels, and {MAX_SIDE:,} a side.",
        advice="Scale it down first.",
    )


def _in_mode(image: Image, mode: str, name: str, steps: list[str]) -> Image:
    from PIL import Image

    if image.mode[0] in "IF":  # Pillow would clip such values rather than scale them.
        white, step = _white(image, name)
        steps.append(step)
        values = np.asarray(image).astype(np.float32)
        values *= 255 / white
        image = Image.fromarray(np.rint(values, out=values).astype(np.uint8))
    if image.has_transparency_data and mode != "RGBA":
        steps.append("transparency laid on white")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    try:
        return image if image.mode == mode else image.convert(mode)
    except ValueError as error:
        raise InputError(f"A picture in {image.mode} colours cannot be used: {error}.") from None


def _white(image: Image, name: str) -> tuple[int, str]:
    """The value that stands for white. A 32-bit file does not say, so its values must show it."""
    sixteen = 65535, "reduced from 16 bits to 8"
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        return sixteen
    values = np.asarray(image)
    low, high = values.min(), values.max()
    # Under 16 of 255, the picture would pass for black.
    for white, least in ((1, 0), (255, 16), (65535, 16 * 257)):
        if low >= 0 and least <= high <= white:
            return white, f"32-bit values read as 0 to {white}"
    raise InputError(
        f"{name} has 32-bit values from {low:g} to {high:g}, so it is unclear which is white.",
        advice="Scale them to 0 to 1 or 0 to 255, or save it with 8 bits.",
    )
