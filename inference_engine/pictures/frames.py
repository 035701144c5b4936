"""Checks an array of pixels against the colour that its caller says it has."""

from __future__ import annotations

import numpy as np

from inference_engine.errors import InputError
from inference_engine.pictures.fitting import Size
from inference_engine.pictures.preprocess import choice, color_name
from inference_engine.tensors import Array, describe

#: These hold a plane of brightness, and below it the colour of each 2x2 block.
YUV_420 = ("nv12", "nv21", "i420")
YUV = (*YUV_420, "yuyv")
#: Each colour, with the array that it needs.
COLORS = {
    **dict.fromkeys(
        ("rgb", "bgr"), "uint8 pixels of [height, width] or [height, width, 1, 3 or 4]"
    ),
    **dict.fromkeys(("rgba", "bgra"), "uint8 [height, width, 4]"),
    "grey": "uint8 [height, width]",
    **dict.fromkeys(YUV_420, "uint8 [height * 3 / 2, width], with an even height and width"),
    "yuyv": "uint8 [height, width, 2], with an even width",
}


def frame_color(color: str) -> str:
    known = isinstance(color, str) and color in COLORS
    return color if known else choice("color", color_name(color), COLORS)


def read_frame(frame: Array, color: str, *, keeps_alpha: bool = False) -> tuple[Array, str]:
    """The pixels, and the order of their channels. Padding to four bytes shows there as alpha."""
    if frame.shape[2:] == (1,):
        frame = frame[..., 0]
    shape, channels = frame.shape, frame.shape[2:]
    if frame.dtype == np.uint8 and frame.size:
        if channels == (3,) and color in ("rgb", "bgr"):
            # OpenCV would copy the whole of a frame[..., ::-1].
            return (frame[..., ::-1], color[::-1]) if frame.strides[2] < 0 else (frame, color)
        if len(shape) == 2 and color in ("rgb", "bgr", "grey"):
            return frame, "grey"
        if len(shape) == 2 and color in YUV_420 and shape[0] % 3 == shape[1] % 2 == 0:
            return frame, color
        if channels == (2,) and color == "yuyv" and shape[1] % 2 == 0:
            return frame, color
        if channels == (4,) and color in ("rgba", "bgra"):
            return frame, color
        if channels == (4,) and color in ("rgb", "bgr"):
            if keeps_alpha:
                raise InputError(
                    f"The model takes four channels, but in {color} a frame's fourth is ignored.",
                    advice=f'To use it, pass color="{color}a". Else pass frame[..., :3].',
                )
            return frame, f"{color}a"
    got = describe(frame.dtype, shape)
    raise InputError(f"A frame in {color} needs {COLORS[color]}, got {got}.")


def frame_size(pixels: Array, order: str) -> Size:
    return pixels.shape[1], len(pixels) * 2 // 3 if order in YUV_420 else len(pixels)
