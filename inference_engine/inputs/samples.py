"""Which files under a folder are samples."""

from __future__ import annotations

import os
from collections.abc import Iterator

from inference_engine.errors import InputError

_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "lost+found", "readme", "license"}
#: Notes, annotations, scripts and results, which data sets keep beside their samples.
_NOTES = (".md", ".json", ".jsonl", ".xml", ".yaml", ".yml", ".ini", ".py", ".sh", "~")
_TABLES = (".txt", ".csv", ".tsv")


def samples(directory: str | os.PathLike[str], *, tables: bool = False) -> Iterator[str]:
    """The relative paths of the samples at any depth, lazily, in the order `sorted` gives them.

    Left out are hidden files and folders, what file managers and editors leave behind, text files
    such as .txt and .json, pipes and devices. Links are followed, except in a circle. A broken link
    and a folder that cannot be listed (with a final "/") are included, so that reading them fails
    and nothing is missed in silence. With `tables`, .csv, .tsv and .txt files are samples too.
    """
    root = os.fspath(directory)
    try:
        os.scandir(root).close()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(f"{root} cannot be read as a folder of samples: {reason}.") from None
    return _walk(root, "", _NOTES if tables else _NOTES + _TABLES, ())


def _walk(
    root: str, folder: str, left_out: tuple[str, ...], ancestors: tuple[tuple[int, int], ...]
) -> Iterator[str]:
    path = os.path.join(root, folder)
    try:
        status = os.stat(path)
        if (identity := (status.st_dev, status.st_ino)) in ancestors:
            return
        names = sorted(_names(path, left_out))
    except OSError as error:
        if not folder:
            raise InputError(f"{root} can no longer be read: {error.strerror}.") from None
        yield folder
        return
    for name in names:
        if name.endswith("/"):
            yield from _walk(root, folder + name, left_out, (*ancestors, identity))
        else:
            yield folder + name


def _names(path: str, left_out: tuple[str, ...]) -> Iterator[str]:
    """A folder's name ends in "/", so that it sorts as the paths below it do."""
    with os.scandir(path) as entries:
        for entry in entries:
            name, lower = entry.name, entry.name.lower()
            if name.startswith(".") or lower in _LITTER:
                continue
            try:
                is_folder, is_file = entry.is_dir(), entry.is_file()
            except OSError:
                is_folder = is_file = False
            if is_folder:
                yield name + "/"
            elif not lower.endswith(left_out) and (is_file or not os.path.exists(entry.path)):
                yield name
