"""A folder run's output file, which is also the only record of how far the run got."""

from __future__ import annotations

import contextlib
import heapq
import json
import os
from collections.abc import Iterator
from typing import Any, Self

from inference_engine._util.files import lock
from inference_engine._util.text import listing
from inference_engine.errors import InferenceEngineError

_PARTS = ("another model", "another folder", "other settings")
_OPENING = b'{"job": "%s"'
_WAY_OUT = "Name another output file, or delete this one to start again."


def is_begun_with(path: str | os.PathLike[str], stamp: str) -> bool:
    """Whether this is a results file whose first row bears the stamp."""
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(256).lstrip().startswith(_OPENING % stamp.encode())
    return False


class Ledger:
    """Locks the file, checks that all its rows bear `stamp`, and drops a half-written last one.

    Each run appends its rows in order of name, so the file is a few sorted stretches. Merging
    those tells what is done without holding the names in memory.
    """

    def __init__(self, path: str | os.PathLike[str], stamp: str) -> None:
        self._path, self._stamp = os.fspath(path), stamp
        self.rows = self.failed = 0
        #: Where each sorted stretch starts, and then where the last one ends.
        self._bounds: list[int] = []
        if os.path.exists(path) and not os.path.isfile(path):
            raise InferenceEngineError(
                f"{self._path} is not a regular file. Name a file, or none for standard output."
            )
        with self._explained(), contextlib.ExitStack() as stack:
            self._file = stack.enter_context(open(path, "ab"))
            lock(self._file.fileno(), wait=False)
            # Opened apart: old rows are read while new ones are written, which moves the position.
            self._reader = stack.enter_context(open(path, "rb"))
            self._read()
            stack.pop_all()

    def missing(self, names: Iterator[str]) -> Iterator[str]:
        """Those of the sorted `names` that had no row when the file was opened."""
        done = heapq.merge(*map(self._names, self._bounds, self._bounds[1:]))
        latest = next(done, None)
        for name in names:
            while latest is not None and latest < name:
                latest = next(done, None)
            if name != latest:
                yield name

    def write(self, line: str) -> None:
        data = memoryview(line.encode())
        with self._explained():
            while data:
                data = data[os.write(self._file.fileno(), data) :]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._explained(), self._file, self._reader:
            os.fsync(self._file.fileno())

    def _read(self) -> None:
        file, end, previous = self._reader, 0, None
        opening = _OPENING % self._stamp.encode()
        # The first byte alone, as someone else's file may be one huge line.
        if file.peek(1)[:1] not in b"{\n":
            raise self._foreign(1)
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):
                # A power cut can leave zeros where the last bytes should be.
                if not opening.startswith(line.rstrip(b"\0")[: len(opening)]):
                    self._check(line, number)
                self._file.truncate(end)
                break
            if not line.isspace():
                row = self._check(line, number)
                if previous is None or row["file"] < previous:
                    self._bounds.append(end)
                previous = row["file"]
                self.rows += 1
                self.failed += "error" in row
            end += len(line)
        self._bounds.append(end)

    def _check(self, line: bytes, number: int) -> dict[str, Any]:
        try:
            row: dict[str, Any] = json.loads(line)
            parts = zip(_PARTS, row["job"].split("-"), self._stamp.split("-"), strict=True)
            differences = [part for part, theirs, ours in parts if theirs != ours]
            if not isinstance(row["file"], str):
                raise TypeError
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise self._foreign(number) from None
        if differences:
            raise InferenceEngineError(
                f"{self._path}:{number}: this row was made with {listing(differences)}, so the run "
                f"cannot be resumed. {_WAY_OUT}"
            )
        return row

    def _foreign(self, number: int) -> InferenceEngineError:
        return InferenceEngineError(
            f"{self._path}:{number}: this is not a row of a folder run, so the file is left as it "
            f"is. {_WAY_OUT}"
        )

    def _names(self, position: int, end: int) -> Iterator[str]:
        while position < end:
            self._reader.seek(position)
            if not (line := self._reader.readline()):
                return
            position += len(line)
            if not line.isspace():
                yield json.loads(line)["file"]

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except BlockingIOError:
            raise InferenceEngineError(
                f"Another run is writing to {self._path}. Wait for it, or name another output file."
            ) from None
        except OSError as error:
            raise InferenceEngineError(
                f"{self._path} cannot be written: {error.strerror}."
            ) from None
