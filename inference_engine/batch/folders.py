"""Runs a model on every sample under a folder, here or on a cluster, to JSON Lines."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from inference_engine._util.files import save
from inference_engine.batch.results import ResultsFile, holds_rows
from inference_engine.batch.rows import Recipe, Row, make_recipe
from inference_engine.errors import ConfigError, InputError
from inference_engine.inputs.samples import samples
from inference_engine.models.source import MANIFEST, ModelPath, Source
from inference_engine.pictures.preprocess import Preprocess
from inference_engine.routing.request import Request
from inference_engine.session.loader import ConfigSource, Loader

__all__ = ["Tally", "run_folder"]

Output = str | os.PathLike[str] | TextIO
#: The extended attribute of a drawing or a mask that lies among the samples.
_IS_RESULT = "user.inference-engine.result"


class Tally(NamedTuple):
    """How far a run has got."""

    #: The samples in the folder when it started.
    total: int
    #: Those that had a row already.
    resumed: int
    #: The rows that it has added.
    written: int
    #: The rows in the output that hold an error, earlier ones included.
    failed: int


def run_folder(
    model: ModelPath | Source,
    directory: str | os.PathLike[str],
    output: Output,
    backend: str = "auto",
    device: str | Sequence[str] | None = None,
    *,
    config: ConfigSource = None,
    signature: str | None = None,
    jobs: int = 1,
    scheduler: str | None = None,
    preprocess: Preprocess | None = None,
    top: int | None = None,
    labels: Sequence[str] | str | os.PathLike[str] = (),
    progress: Callable[[Tally], object] | None = None,
    **options: Any,
) -> Tally:
    """Write a row for each sample. Where `output` is a path, only for those that it lacks.

    `jobs` samples run at once: here, or on each worker of the Dask cluster whose `scheduler` is at
    that address. `progress` is called at the start and after each row. The other arguments are
    those of `load`, except `profiler`, and of the `run` command; `labels` is a list or a file. A
    bad sample is a row, never an exception.
    """
    if scheduler is not None and config is not None:
        raise ConfigError("On a cluster each machine routes by its own INI. Leave out config.")
    loader = Loader(config)
    source = loader.read(model, signature, Request(backend, device, options))
    recipe = make_recipe(
        source, directory, backend, device, jobs, preprocess, top, labels, **options
    )
    config = loader.config if scheduler is None else None
    return write_rows(recipe, directory, output, config, scheduler, progress)


def write_rows(
    recipe: Recipe,
    directory: str | os.PathLike[str],
    output: Output,
    config: ConfigSource,
    scheduler: str | None,
    progress: Callable[[Tally], object] | None,
) -> Tally:
    own = tuple(
        os.path.relpath(spelling, recipe.directory) + "/"
        for path in _own_files(recipe.source, output)
        # A link is listed under its own name, and so is the file that it leads to.
        for spelling in (os.path.realpath(path), Path(os.path.realpath(path.parent), path.name))
    )

    def names() -> Iterator[str]:
        for name in samples(directory):
            is_result = any(_leads_into(each, directory, name) for each in recipe.destinations)
            if not (is_result or f"{name}/".startswith(own)):
                yield name

    # Earlier rows show where their run wrote, since a file of other settings is refused below.
    resumes = isinstance(output, str | os.PathLike) and holds_rows(output)
    for destination in recipe.destinations:
        _check_holds_no_samples(destination, directory, resumes)
    if not (total := sum(1 for _ in names())):
        raise InputError(f"{directory} holds no samples: pictures, .npy, .npz or raw files.")
    with contextlib.ExitStack() as stack:
        write: Callable[[str], object]
        if isinstance(output, str | os.PathLike):
            _check_not_read(output, recipe.source.paths)
            results = stack.enter_context(ResultsFile(output, recipe))
            left = sum(1 for _ in results.missing(names())) if results.rows else total
            tally = Tally(total, total - left, 0, results.failed)
            wanted, write = results.missing(names()), results.write
        else:
            tally, wanted, write = Tally(total, 0, 0, 0), names(), _flushing(output)
        if progress:
            progress(tally)
        if tally.resumed == total:
            return tally
        if scheduler is None:
            rows = _rows_here(recipe, wanted, config)
        else:
            from inference_engine.batch.cluster import rows_from_cluster

            rows = rows_from_cluster(recipe, wanted, scheduler)
        for row in stack.enter_context(contextlib.closing(rows)):
            for path, content in row.files:  # First, since the row says that the sample is done.
                _check_not_read(path, [os.path.join(directory, json.loads(row.line)["file"])])
                save(path, content)
                if Path(path).is_relative_to(recipe.directory):
                    with contextlib.suppress(OSError):
                        os.setxattr(path, _IS_RESULT, b"yes")
            write(row.line)
            tally = tally._replace(written=tally.written + 1, failed=tally.failed + row.failed)
            if progress:
                progress(tally)
    return tally


def _check_not_read(target: str | os.PathLike[str], read: Iterable[str]) -> None:
    """Refuse to write over a file that is being read, by whatever name or link."""
    for path in read:
        if os.path.exists(target) and os.path.exists(path) and os.path.samefile(target, path):
            raise InputError(f"Writing {target} would overwrite {path}.", advice="Name another.")


def _check_holds_no_samples(
    destination: str, directory: str | os.PathLike[str], resumes: bool
) -> None:
    """A file's name shows that it is a result only where an earlier run is known to have begun."""
    for name in (name for name in samples(directory) if _leads_into(destination, directory, name)):
        path = os.path.realpath(os.path.join(directory, name))
        with contextlib.suppress(OSError):
            if os.getxattr(path, _IS_RESULT):
                continue
        source = os.path.join(directory, os.path.relpath(path, destination))
        if not (resumes and any(map(os.path.exists, (source, source.removesuffix(".png"))))):
            raise InputError(
                f"{destination} holds samples, such as {name}, which results could overwrite.",
                advice="Name another folder. If it holds only earlier results, remove them.",
            )


def _leads_into(destination: str, directory: str | os.PathLike[str], name: str) -> bool:
    return os.path.realpath(os.path.join(directory, name)).startswith(destination + os.sep)


def _own_files(source: Source, output: object) -> Iterator[Path]:
    """The model and the output, which are no samples even where they lie among them."""
    for path in map(Path, source.paths):
        yield path
        yield from (package for package in path.parents if (package / MANIFEST).is_file())
    if isinstance(output, str | os.PathLike):
        yield Path(output)


def _flushing(stream: TextIO) -> Callable[[str], None]:
    def write(line: str) -> None:
        stream.write(line)
        stream.flush()

    return write


def _rows_here(
    recipe: Recipe, names: Iterator[str], config: ConfigSource
) -> Generator[Row, None, None]:
    executor = recipe.executor(config)
    try:
        yield from executor.map(recipe.row, ((n, os.path.join(recipe.directory, n)) for n in names))
    finally:
        executor.close(cancel=True)
