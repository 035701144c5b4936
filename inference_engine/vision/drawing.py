"""Draws results on a copy of their picture, at a scale that suits its size."""

from __future__ import annotations

import colorsys
import functools
import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from inference_engine._util.libraries import needed_for
from inference_engine.errors import InputError, printable
from inference_engine.pictures.fitting import Size
from inference_engine.pictures.frames import frame_color, read_frame
from inference_engine.pictures.pixels import converted, opencv
from inference_engine.pictures.reading import read_picture
from inference_engine.tensors import Array

#: Pairs of COCO's 17 keypoints: the face, the arms, the trunk and the legs.
_BONES = (
    (0, 1), (0, 2), (1, 3), (2, 4), (5, 7), (7, 9), (6, 8), (8, 10),
    (5, 6), (5, 11), (6, 12), (11, 12), (11, 13), (13, 15), (12, 14), (14, 16),
)  # fmt: skip
#: A keypoint with a lower score is a guess at a hidden joint, and is not drawn.
_VISIBLE = 0.2

#: A class, which gives the colour, and the text.
Caption = tuple[int, str]


class Canvas:
    def __init__(self, picture: Any, color: str, size: Size, bits: int | None) -> None:
        self._cv2 = opencv()
        if isinstance(picture, np.ndarray):
            color = frame_color(color)
            pixels, order = read_frame(picture, color)
        else:
            read = read_picture(picture, bits=bits)
            pixels, order, color = np.asarray(read.image), read.order, "rgb"
        wanted = "bgr" if color in ("bgr", "bgra") else "rgb"
        self.pixels = pixels.copy() if order == wanted else converted(pixels, order, wanted)
        if (own := self.pixels.shape[1::-1]) != size:
            raise InputError(
                "This was found in a picture of {}x{}, and cannot be drawn on one of {}x{}.".format(
                    *size, *own
                )
            )
        self._size = size
        self._palette = _palette()[:, ::-1] if wanted == "bgr" else _palette()
        self._line = max(1, round(sum(size) / 600))
        self._font = (
            self._cv2.FONT_HERSHEY_SIMPLEX,
            max(0.4, sum(size) / 2000),
            max(1, self._line // 2),
        )

    def legend(self, captions: Sequence[Caption]) -> None:
        bottom = 0
        for caption in captions:
            if bottom + self._extent(caption[1])[1] > self._size[1] // 2 and bottom:
                break
            bottom += self._caption(caption, 0, bottom)

    def boxes(self, boxes: Array, captions: Sequence[Caption]) -> None:
        # The best comes last, and no line crosses a caption.
        rows = list(zip(boxes.round().astype(int).tolist(), captions, strict=True))[::-1]
        for box, (class_id, _) in rows:
            self._cv2.rectangle(self.pixels, box[:2], box[2:], self._color(class_id), self._line)
        for (x, y, _, _), caption in rows:
            self._caption(caption, x - self._line // 2, y - self._extent(caption[1])[1])

    def tint(self, mask: Array) -> None:
        """Colours every class but 0, the background."""
        cv2, ids = self._cv2, mask.astype(np.uint8, copy=False)
        colors = cv2.LUT(cv2.merge([ids] * 3), np.ascontiguousarray(self._palette[:, None]))
        blend = cv2.addWeighted(self.pixels, 0.45, colors, 0.55, 0)
        cv2.copyTo(blend, (mask > 0).view(np.uint8), self.pixels)

    def skeleton(self, points: Array, scores: Array, person: int) -> None:
        cv2, color, seen = self._cv2, self._color(person), scores >= _VISIBLE
        places = points.clip(-(1 << 20), 1 << 20).round().astype(int).tolist()
        for a, b in _BONES if len(points) == 17 else ():
            if seen[a] and seen[b]:
                cv2.line(self.pixels, places[a], places[b], color, self._line + 1, cv2.LINE_AA)
        for index in np.flatnonzero(seen):
            for radius, fill in ((self._line + 3, color), (self._line + 1, (255, 255, 255))):
                cv2.circle(self.pixels, places[index], radius, fill, cv2.FILLED, cv2.LINE_AA)

    def _color(self, class_id: int) -> Any:
        return self._palette[class_id % 256].tolist()

    def _extent(self, text: str) -> Size:
        width = self._cv2.getTextSize(_shown(text), *self._font)[0][0]
        height = self._cv2.getTextSize("H", *self._font)[0][1]
        return width + height // 2, height * 3 // 2

    def _caption(self, caption: Caption, x: int, y: int) -> int:
        """Black text on the class's colour, moved inside the picture. Returns its height."""
        cv2, (width, height) = self._cv2, self._extent(caption[1])
        x, y = max(0, min(x, self._size[0] - width)), max(0, y)
        corner = (x + width, y + height - 1)
        cv2.rectangle(self.pixels, (x, y), corner, self._color(caption[0]), cv2.FILLED)
        face, scale, weight = self._font
        start = (x + height // 6, y + height * 3 // 4)
        cv2.putText(self.pixels, _shown(caption[1]), start, face, scale, 0, weight, cv2.LINE_AA)
        return height


@needed_for("Saving a picture")
def encoded(pixels: Array, name: str) -> bytes:
    """RGB pixels as a file of the kind that this name says."""
    from PIL import Image

    file = io.BytesIO()
    file.name = name
    # A PNG takes four times as long at the usual level.
    Image.fromarray(pixels).save(file, quality=90, compress_level=1)
    return file.getvalue()


@needed_for("Saving a picture")
def mask_png(mask: Array) -> bytes:
    """Its values are the class ids. A palette makes them visible, up to 256 classes."""
    from PIL import Image

    image, file = Image.fromarray(mask), io.BytesIO()
    if image.mode == "L":
        image.putpalette(bytes(3) + _palette()[1:].tobytes())
    image.save(file, "png")
    return file.getvalue()


def _shown(text: str) -> str:
    text = text if len(text) < 48 else f"{text[:38]}...{text[-5:]}"
    return printable(text).encode(errors="replace").decode()


@functools.cache
def _palette() -> Array:
    """256 light colours. Steps of the golden ratio keep the hues of near classes far apart."""
    hues = (0.33 + 0.618034 * np.arange(256)) % 1
    return np.array([colorsys.hsv_to_rgb(hue, 0.6, 255) for hue in hues], np.uint8)
