"""A folder run's output file, which is also the only record of how far the run got."""

from __future__ import annotations

import contextlib
import heapq
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, Self

from inference_engine._util.files import lock, replacing
from inference_engine._util.text import listing
from inference_engine.batch.rows import Recipe, content_stamp
from inference_engine.errors import InferenceEngineError, InputError

_PARTS = ("another model", "another folder", "other settings")
_OPENING = b'{"job": "'
_WAY_OUT = "Name another output file, or delete this one to start again."
#: The extensions that promise no other format than JSON Lines.
LINE_EXTENSIONS = (".jsonl", ".ndjson", ".txt", ".log", ".out", "")
_NO_PICTURES = (".npy", ".npz", ".raw", ".bin")


def holds_rows(path: str | os.PathLike[str]) -> bool:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        return file.read(256).lstrip().startswith(_OPENING)


class ResultsFile:
    """Locks the file, checks that the recipe made all its rows, and drops those that are of no use.

    Those are a half-written last one, and any whose sample has changed. Each run appends its rows
    in order of name, so the file is a few sorted stretches. Merging those tells what is done
    without holding the names in memory.
    """

    def __init__(self, path: str | os.PathLike[str], recipe: Recipe) -> None:
        self._path, self._recipe = os.fspath(path), recipe
        #: By the settings' digest and whether the sample is a picture, what `older` says of it.
        self._older: dict[tuple[str, bool], list[str] | None] = {}
        self._files = contextlib.ExitStack()
        if os.path.exists(path) and not os.path.isfile(path):
            raise InferenceEngineError(
                f"{self._path} is not a regular file. Name a file, or none for standard output."
            )
        with self._explained(), self._files:
            extension = os.path.splitext(self._path)[1].lower()
            if extension not in LINE_EXTENSIONS and not holds_rows(path):
                raise InputError(f"{self._path} would hold JSON Lines.", advice="End it in .jsonl.")
            self._open(self._path)
            if not os.path.samestat(os.fstat(self._file.fileno()), os.stat(path)):
                raise BlockingIOError  # Another run has just rewritten it.
            outdated = self._read(check=True)
            self._replaces_rows = bool(outdated)
            if outdated:
                self._reader.seek(0)
                self._rewrite(line for n, line in enumerate(self._reader, 1) if n not in outdated)
            self._files = self._files.pop_all()

    def missing(self, names: Iterator[str]) -> Iterator[str]:
        """Those of the sorted `names` that had no row when the file was opened."""
        done = (name for name, _ in self._in_order())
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

    def __exit__(self, kind: object, *exception: object) -> None:
        with self._explained(), self._files:
            if self._replaces_rows and kind is None:  # Each takes the place of its old one.
                self._read(check=False)
                self._rewrite(line for _, line in self._in_order())
            os.fsync(self._file.fileno())

    def _open(self, path: str) -> None:
        self._file: BinaryIO = self._files.enter_context(open(path, "ab"))  # noqa: SIM115
        lock(self._file.fileno(), wait=False)
        # Opened apart: old rows are read while new ones are written, which moves the position.
        self._reader: BinaryIO = self._files.enter_context(open(path, "rb"))  # noqa: SIM115

    def _rewrite(self, lines: Iterable[bytes]) -> None:
        """Replace the file whole or not at all, and go on with the new one."""
        real = os.path.realpath(self._path)
        with replacing(real) as draft:
            with open(draft, "xb") as file:
                shutil.copymode(real, draft)
                file.writelines(lines)
                file.flush()
                os.fsync(file)
            self._open(draft)
        self._read(check=False)

    def _read(self, *, check: bool) -> set[int]:
        """Count the rows and find their stretches. Returns the lines whose sample has changed."""
        file, end, previous, outdated = self._reader, 0, None, set()
        self.rows = self.failed = 0
        #: Where each sorted stretch starts, and then where the last one ends.
        self._bounds: list[int] = []
        file.seek(0)
        # The first byte alone, as someone else's file may be one huge line.
        if file.read(1) not in b"{\n":
            raise self._foreign(1)
        file.seek(0)
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):
                self._drop_last(line, number, end)
                break
            if not line.isspace():
                row = self._checked(line, number) if check else json.loads(line)
                if check and self._is_outdated(row):
                    outdated.add(number)
                if previous is None or row["file"] < previous:
                    self._bounds.append(end)
                previous = row["file"]
                self.rows += 1
                self.failed += "error" in row
            end += len(line)
        self._bounds.append(end)
        return outdated

    def _drop_last(self, line: bytes, number: int, start: int) -> None:
        # A power cut can leave zeros where the last bytes should be.
        opening = _OPENING + self._recipe.stamp.encode()
        if self.rows:  # Those have been checked, and may bear an earlier release's stamp.
            opening = opening.rpartition(b"-")[0]
        if not opening.startswith(line.rstrip(b"\0")[: len(opening)]):
            self._checked(line, number)
        self._file.truncate(start)

    def _is_outdated(self, row: dict[str, Any]) -> bool:
        """A row stays if it has no stamp of its sample, or if that can no longer be read."""
        if "content" not in row:
            return False
        now = content_stamp(os.path.join(self._recipe.directory, row["file"]))
        return now is not None and now != row["content"]

    def _checked(self, line: bytes, number: int) -> dict[str, Any]:
        try:
            row: dict[str, Any] = json.loads(line)
            theirs = row["job"].split("-")
            parts = zip(_PARTS, theirs, self._recipe.stamp.split("-"), strict=True)
            differences = [part for part, their, our in parts if their != our]
            is_picture = not row["file"].lower().endswith(_NO_PICTURES)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise self._foreign(number) from None
        if differences == ["other settings"] and "content" not in row:
            from inference_engine.batch import older

            if (key := (theirs[2], is_picture)) not in self._older:
                self._older[key] = older.changes_needed(self._recipe, *key)
            if changes := self._older[key]:
                raise InferenceEngineError(
                    f"{self._path}:{number}: this row was made by an earlier release, which read "
                    "the same settings otherwise.",
                    advice=f"To continue the file as it began, run with {listing(changes)}. For "
                    "today's results, name another output file.",
                )
            differences = differences if changes is None else []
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

    def _in_order(self) -> Iterator[tuple[str, bytes]]:
        """The name and the line of each row, by name."""
        stretches = zip(self._bounds, self._bounds[1:], strict=False)
        return heapq.merge(*(_stretch(self._reader, *bounds) for bounds in stretches))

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


def _stretch(file: BinaryIO, position: int, end: int) -> Iterator[tuple[str, bytes]]:
    while position < end:
        file.seek(position)
        if not (line := file.readline()):
            return
        position += len(line)
        if not line.isspace():
            yield json.loads(line)["file"], line
