"""Reads the files that are zipped onto the end of a .tflite: labels, and an exporter's settings."""

from __future__ import annotations

import io
import zipfile

from inference_engine._util.log import warn
from inference_engine.errors import ModelError
from inference_engine.models.label_forms import parse_literal
from inference_engine.models.labels import LARGEST_FILE, packed_lines
from inference_engine.models.metadata import as_properties
from inference_engine.models.tflite.flatbuffer import Bytes

#: Where Ultralytics' exports keep their settings.
_SETTINGS_FILES = ("metadata.json", "TFLITE_ULTRALYTICS_METADATA.json", "temp_meta.txt")


class Packed:
    """The zip at the end of a model, if there is one."""

    def __init__(self, data: Bytes, title: str) -> None:
        self._title = title
        self._lines: dict[str, tuple[str, ...]] = {}
        self._allowance = LARGEST_FILE
        try:
            self._zip: zipfile.ZipFile | None = zipfile.ZipFile(_Reader(data))
        except Exception:  # Most models have none, and weights can look like the end of one.
            self._zip = None

    def lines(self, name: str) -> tuple[str, ...]:
        """Those of a file with one for each class. There are none if it cannot be read."""
        if name not in self._lines:
            try:
                self._lines[name] = packed_lines(self._read(name), name)
            except ModelError as error:  # The normalisation matters more, and still holds.
                self._lines[name] = ()
                warn(f"The metadata of {self._title} is damaged, so {name} is not used: {error}")
        return self._lines[name]

    def settings(self) -> dict[str, str]:
        for name in _SETTINGS_FILES:
            if self._zip is not None and name in self._zip.namelist():
                text = self._read(name).decode(errors="replace")
                return as_properties(parse_literal(text, name), name)
        return {}

    def _read(self, name: str) -> bytes:
        if self._zip is None or name not in self._zip.namelist():
            raise ModelError(f"it names the file {name}, which is not packed in the model.")
        member = self._zip.getinfo(name)
        self._allowance -= max(member.file_size, LARGEST_FILE // 64)  # So at most 64 are read.
        # zipfile bounds what it unpacks at a time for these two methods only.
        is_bounded = member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        if self._allowance < 0 or not is_bounded:
            raise ModelError(f"{name} is over {LARGEST_FILE >> 20} MiB, or oddly compressed.")
        try:
            with self._zip.open(member) as file:
                return file.read(member.file_size)
        except Exception as error:  # zipfile and zlib each have their own errors.
            raise ModelError(f"{name} cannot be unpacked: {error}.") from None


class _Reader(io.RawIOBase):
    """A buffer as a file. BytesIO would copy it."""

    def __init__(self, data: Bytes) -> None:
        self._data, self._position = data, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, len(self._data))[whence])
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        end = None if size is None or size < 0 else self._position + size
        part = bytes(self._data[self._position : end])
        self._position += len(part)
        return part
