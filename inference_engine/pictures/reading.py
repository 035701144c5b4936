"""Reads a picture from a path, encoded bytes or a PIL image, within a limit on size."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from inference_engine._util.libraries import needed_for
from inference_engine._util.text import without_secrets
from inference_engine.errors import InputError
from inference_engine.pictures.fitting import Size
from inference_engine.tensors import Array

if TYPE_CHECKING:
    from PIL.Image import Image

#: A small file can hold a picture that takes gigabytes once decoded.
MAX_PIXELS, MAX_SIDE = 8192 * 8192, 65535
EXTENSIONS = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff")
#: No camera with fewer than 16 bits gives a value this high.
_SURELY_16_BITS = 1 << 14
#: Their further frames are a camera's previews and depth maps, or layers.
_STILL_FORMATS = ("MPO", "PSD")
_ORIENTATION, _BITS_PER_SAMPLE, _PHOTOMETRIC = 0x0112, 0x0102, 0x0106
_WHITE_IS_ZERO = 0


class Picture(NamedTuple):
    #: In the mode L, RGB or RGBA.
    image: Image
    #: Its width and height when upright. The image is smaller where it was decoded at reduced size.
    size: Size
    notes: tuple[str, ...]

    @property
    def order(self) -> str:
        return "grey" if self.image.mode == "L" else self.image.mode.lower()


@needed_for("A picture")
def read_picture(
    picture: Any,
    keeps_alpha: bool = False,
    bits: int | None = None,
    reduction: Callable[[Size], int] | None = None,
) -> Picture:
    """The picture upright, with 8 bits a channel. `bits` is how many a deeper one really uses.

    `reduction` says by what factor a picture of some size may be reduced while it is decoded.
    """
    from PIL import Image, ImageOps, UnidentifiedImageError

    name = os.fspath(picture) if isinstance(picture, str | os.PathLike) else "The picture"
    notes: list[str] = []
    try:
        with _opened(picture) as image:
            full_size = None
            if image is not picture:
                _check_still(image, name)
                full_size = _reduce(image, name, reduction, notes)
            if _netpbm_white(image) not in (None, 65535):
                bits = 16  # Pillow scales by that white. 65535 is written for any depth.
            if _has_deep_colours(image):
                image = _from_deep_colours(image, picture, bits, name, notes)
            _check_jpeg_2000(image, bits, name)
            image.load()  # First, as some releases of Pillow turn a TIFF upright while loading it.
            if image.getexif().get(_ORIENTATION, 1) != 1:
                notes.append("turned upright (EXIF)")
                image = ImageOps.exif_transpose(image)
            if not min(image.size):
                raise ValueError("it has no pixels")
            image = _plain(image, keeps_alpha, bits, name, notes)
            return Picture(image, full_size or image.size, tuple(notes))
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
        raise InputError(f"{without_secrets(name)} cannot be read: {reason}.") from None


@needed_for("A picture")
def is_picture(path: str) -> bool:
    """Whether Pillow knows the file by its first bytes."""
    from PIL import Image, UnidentifiedImageError

    try:
        with Image.open(path):
            return True
    except UnidentifiedImageError:
        return False
    except Exception:  # It was recognised, and reading it will say what is wrong.
        return True


@needed_for("A picture")
def on_white(pixels: Array) -> Array:
    """Pixels with alpha as the fourth channel, laid on white."""
    from PIL import Image

    image = Image.fromarray(pixels)
    white = Image.new("RGBA", image.size, "white")
    return np.asarray(Image.alpha_composite(white, image).convert("RGB"))


def _opened(picture: Any) -> contextlib.AbstractContextManager[Image]:
    from PIL import Image

    if isinstance(picture, Image.Image):
        return contextlib.nullcontext(picture)
    if isinstance(picture, bytes | bytearray | memoryview):
        image = Image.open(io.BytesIO(picture))
        if image.format == "EPS":  # Bytes may be a stranger's, and Pillow would start Ghostscript.
            raise ValueError("it is a PostScript program")
    elif isinstance(picture, str | os.PathLike) or hasattr(picture, "read"):
        image = Image.open(picture)
    else:
        raise InputError(
            "A picture is a path, encoded bytes, a PIL image or a NumPy array of uint8 pixels, "
            f"not {'None' if picture is None else type(picture).__name__}."
        )
    if image.mode == "RGB" and _netpbm_white(image) == 65535 and image.tile[0][0] == "ppm":
        # Pillow would scale each value in Python, which takes seconds and loses the low bytes.
        image.tile = [_retiled(image.tile[0], "raw", "RGB;16B")]
    return image


def _netpbm_white(image: Image) -> int | None:
    """What the header of a PGM or PPM says, where Pillow has to scale by it."""
    tiles = getattr(image, "tile", None)
    is_scaled = tiles and tiles[0][0] in ("ppm", "ppm_plain") and image.mode != "1"
    return int(tiles[0][3][-1]) if tiles and is_scaled else None


def _check_still(image: Image, name: str) -> None:
    if getattr(image, "is_animated", False) and image.format not in _STILL_FORMATS:
        raise InputError(
            f"{name} has several frames or pages, so it is not one picture.",
            advice="Save each as a file of its own.",
        )


def _reduce(
    image: Image, name: str, reduction: Callable[[Size], int] | None, notes: list[str]
) -> Size | None:
    """Has a JPEG decoded at 1/2, 1/4 or 1/8 of its size, and then gives its full size upright."""
    width, height = image.size
    large, upright = width * height > MAX_PIXELS, None
    # A progressive JPEG is held at full size, whatever size is asked for.
    if image.format in ("JPEG", "MPO") and not (large and image.info.get("progressive")):
        turned = image.getexif().get(_ORIENTATION) in (5, 6, 7, 8)
        upright = (height, width) if turned else (width, height)
        factor = max(reduction(upright) if reduction else 1, 2 if large else 1)
        if factor > 1:
            image.draft(None, (width // factor or 1, height // factor or 1))
            notes.append(f"decoded at {image.width}x{image.height}")
    check_size(name, *image.size)
    return upright


def check_size(name: str, width: int, height: int) -> None:
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise _too_large(name, f"is {width:,}x{height:,} pixels")


def _too_large(name: str, fact: str) -> InputError:
    return InputError(
        f"{name} {fact}: the limit is {MAX_PIXELS:,} pixels, and {MAX_SIDE:,} a side.",
        advice="Scale it down first.",
    )


def _plain(image: Image, keeps_alpha: bool, bits: int | None, name: str, notes: list[str]) -> Image:
    from PIL.Image import fromarray

    if image.mode[0] in "IF":  # Pillow would clip such values rather than scale them.
        image = _from_deep_grey(image, bits, name, notes)
    if keeps_alpha:
        return image.convert("RGBA")
    if image.has_transparency_data:
        notes.append("transparency laid on white")
        return fromarray(on_white(np.asarray(image.convert("RGBA"))))
    try:
        return image if image.mode in ("L", "RGB") else image.convert("RGB")
    except ValueError as error:
        raise InputError(f"A picture in {image.mode} colours cannot be used: {error}.") from None


def _from_deep_grey(image: Image, bits: int | None, name: str, notes: list[str]) -> Image:
    from PIL.Image import fromarray

    values = np.asarray(image)
    grey = _in_8_bits(values, _white(image, values, bits, name), notes)
    if getattr(image, "tag_v2", {}).get(_PHOTOMETRIC) == _WHITE_IS_ZERO:
        grey = 255 - grey  # Pillow does this for 8 bits only.
    if (transparent := image.info.get("transparency")) is not None:
        return fromarray(np.dstack([grey, np.uint8(255) * (values != transparent)]))
    return fromarray(grey)


def _in_8_bits(values: Array, white: int, notes: list[str]) -> Array:
    notes.append(f"values read as 0 to {white}")
    scaled = values.astype(np.float32)
    scaled *= 255 / white
    return np.asarray(np.rint(scaled, out=scaled), np.uint8)


def _white(image: Image, values: Array, bits: int | None, name: str) -> int:
    """The value that stands for white."""
    low, high = values.min(), values.max()
    if bits is None and getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE) == (12,):
        return 4095
    has_16_bits = image.mode.startswith("I;16") or (image.format, image.mode) == ("PPM", "I")
    if bits is None and not has_16_bits and low >= 0:
        if high <= 1:
            return 1
        if 16 <= high <= 255:  # Under 16 of 255, the picture would pass for black.
            return 255
    if not 0 <= low <= high <= 65535:
        raise InputError(
            f"{name} has 32-bit values from {low:g} to {high:g}, so it is unclear which is white.",
            advice="Scale them to 0 to 1 or 0 to 255, or save it with 8 bits.",
        )
    return _white_of_depth(high, bits, name)


def _white_of_depth(highest: float, bits: int | None, name: str) -> int:
    if bits is None and 0 < highest < _SURELY_16_BITS:
        raise InputError(
            f"{name} has values up to {highest:g}, so it is unclear which is white: it may be "
            "dark, or use fewer than 16 bits.",
            advice="Say how many it uses, as in `preprocess: {bits: 12}`, bits=12 or --bits 12.",
        )
    white: int = 2 ** (bits or 16) - 1
    if highest > white:
        raise InputError(
            f"{name} has values up to {highest:g}, which {bits} bits cannot hold.",
            advice="Correct `bits`.",
        )
    return white


def _raw_mode(tile: Any) -> str:
    """How the bytes of a part of a file are unpacked, such as RGB;16B."""
    arguments = tile[3]
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _has_deep_colours(image: Image) -> bool:
    tiles = getattr(image, "tile", None)
    return bool(tiles and image.mode in ("RGB", "RGBA") and _raw_mode(tiles[0])[-4:-1] == ";16")


def _from_deep_colours(
    image: Image, picture: Any, bits: int | None, name: str, notes: list[str]
) -> Image:
    """Pillow keeps only the high byte of a 16-bit colour, which is too few of a 12-bit one."""
    from PIL import Image

    high = np.asarray(image)
    if bits == 16 or (bits is None and int(high[..., :3].max()) << 8 >= _SURELY_16_BITS):
        return image
    if isinstance(picture, Image.Image):
        raise InputError(f"{name} has 16-bit colours.", advice="Give its path or its bytes.")
    with _opened(picture) as again:
        if _raw_mode(again.tile[0]) == "LA;16B":  # type: ignore[attr-defined]
            raise InputError(
                f"{name} is grey with alpha, and may use fewer than its 16 bits.",
                advice="If it is only dark, give `bits: 16`. Otherwise save it without alpha.",
            )
        again.tile = list(map(_with_bytes_swapped, again.tile))  # type: ignore[attr-defined]
        values = (high.astype(np.uint16) << 8) | np.asarray(again)
    white = _white_of_depth(values[..., :3].max(), bits, name)
    # Alpha may be as deep as the colours, or use all 16 bits.
    scaled = Image.fromarray(_in_8_bits(values.clip(max=white), white, notes))
    scaled.info = image.info
    return scaled


def _check_jpeg_2000(image: Image, bits: int | None, name: str) -> None:
    """Of its 16-bit colours Pillow gives only the high byte, and has no way to the low one."""
    file = getattr(image, "fp", None)
    if image.format != "JPEG2000" or image.mode not in ("RGB", "RGBA") or not file or bits == 16:
        return
    file.seek(0)
    size_segment = file.read(1 << 20).partition(b"\xff\x4f\xff\x51")[2]
    has_16_bits = size_segment[38:39] == b"\x0f"  # Ssiz, the first channel's depth less one.
    if has_16_bits and (bits or int(np.asarray(image)[..., :3].max()) << 8 < _SURELY_16_BITS):
        raise InputError(
            f"{name} is a JPEG 2000 picture that may use fewer than its 16 bits a colour.",
            advice="If it is only dark, give `bits: 16`. Otherwise save it as PNG or TIFF.",
        )


def _with_bytes_swapped(tile: Any) -> Any:
    """The same part of a file in the other byte order, so that Pillow keeps the low byte."""
    mode = _raw_mode(tile)
    swapped = mode[:-1] + ("L" if mode.endswith("B") else "B")
    arguments = (swapped, *tile[3][1:]) if isinstance(tile[3], tuple) else swapped
    return _retiled(tile, tile[0], arguments)


def _retiled(tile: Any, decoder: str, arguments: Any) -> Any:
    """A tile is a named tuple from Pillow 11 on, and a plain one before."""
    parts = decoder, tile[1], tile[2], arguments
    return tile._make(parts) if hasattr(tile, "_make") else parts
