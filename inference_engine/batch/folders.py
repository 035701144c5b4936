"""Runs a model on every sample under a folder, here or on a cluster, to JSON Lines."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from inference_engine._util.files import replacing
from inference_engine._util.log import warn
from inference_engine.batch.results import Ledger, is_begun_with
from inference_engine.batch.rows import Recipe, Row
from inference_engine.batch.samples import samples
from inference_engine.dispatch.loader import ConfigSource
from inference_engine.dispatch.registry import discover
from inference_engine.errors import ConfigError, InferenceEngineError, InputError
from inference_engine.models.labels import read_labels
from inference_engine.models.metadata import read_metadata
from inference_engine.models.nnpackage import MANIFEST
from inference_engine.models.reader import fitted_labels, read_source
from inference_engine.models.source import ModelPath, Source, models_of
from inference_engine.runner import Model
from inference_engine.vision.preprocess import Preprocess

__all__ = ["Tally", "run_folder"]

Output = str | os.PathLike[str] | TextIO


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
    if not isinstance(model, Source):
        model = read_source(model, discover().formats, signature)
    recipe = make_recipe(
        model, directory, output, backend, device, jobs, preprocess, top, labels, **options
    )
    return write_rows(recipe, directory, output, config, scheduler, progress)


def make_recipe(
    source: Source,
    directory: str | os.PathLike[str],
    output: Output,
    backend: str,
    device: str | Sequence[str] | None,
    jobs: int,
    preprocess: Preprocess | None,
    top: int | None,
    labels: Sequence[str] | str | os.PathLike[str],
    **options: Any,
) -> Recipe:
    """The arguments of `run_folder`, then the descriptor, then the model's metadata."""
    for name, count in (("jobs", jobs), ("top", 1 if top is None else top)):
        if not isinstance(count, int) or count < 1:
            raise ConfigError(f"{name} must be a whole number from 1, not {count!r}.")
    described = source.descriptor
    if preprocess is None:
        preprocess = described.preprocess if described else Preprocess()
    if not isinstance(preprocess, Preprocess):
        raise ConfigError(f"preprocess must be an ie.Preprocess, not {preprocess!r}.")
    if isinstance(labels, str | os.PathLike):
        labels = fitted_labels(read_labels(os.fspath(labels)), source)
    labels = labels if len(labels) or not described else described.labels
    recipe = Recipe(
        source=source,
        directory=os.path.realpath(directory),
        backend=backend,
        device=device,
        options=options,
        jobs=jobs,
        preprocess=preprocess,
        top=top,
        labels=tuple(labels),
    )
    released = replace(recipe, labels=tuple(getattr(labels, "released", labels)))
    recipe = _with_metadata(recipe)
    if (released.labels, released.normalization) == (recipe.labels, recipe.normalization):
        return recipe
    if not (isinstance(output, str | os.PathLike) and is_begun_with(output, released.stamp)):
        return recipe
    change = "left out the model's normalisation" if recipe.normalization else "had other labels"
    warn(
        f"{output} was begun by an earlier release, which {change}. It is continued that way, so "
        "that its rows agree. For the corrected results, name another output file."
    )
    return released


def _with_metadata(recipe: Recipe) -> Recipe:
    """It is read only where it could add something."""
    for form in recipe.source.forms:
        steps, unlabelled = recipe.preprocess, recipe.top and not recipe.labels
        if not (isinstance(form, Model) and form.signature and form.signature.inputs):
            continue
        spec = form.signature.inputs[0]
        if unlabelled or (steps.fits(spec) and not (steps.mean or steps.std)):
            metadata = read_metadata(form)
            if (other := metadata.normalizing(steps, 0, spec)) is not steps:
                recipe = replace(recipe, normalization=(other.mean, other.std))
            if unlabelled:
                recipe = replace(recipe, labels=tuple(metadata.labels))
    return recipe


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
        for path in (*_own_files(recipe.source, output), *map(Path, recipe.destinations))
        # A link is listed under its own name, and so is the file that it leads to.
        for spelling in (os.path.realpath(path), Path(os.path.realpath(path.parent), path.name))
    )

    def names() -> Iterator[str]:
        return (name for name in samples(directory) if not f"{name}/".startswith(own))

    if not (total := sum(1 for _ in names())):
        raise InputError(f"{directory} holds no samples: pictures, .npy, .npz or raw files.")
    with contextlib.ExitStack() as stack:
        write: Callable[[str], object]
        if isinstance(output, str | os.PathLike):
            ledger = stack.enter_context(Ledger(output, recipe.stamp))
            left = sum(1 for _ in ledger.missing(names())) if ledger.rows else total
            tally = Tally(total, total - left, 0, ledger.failed)
            wanted, write = ledger.missing(names()), ledger.write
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
        warned = False
        for row in stack.enter_context(contextlib.closing(rows)):
            if row.warning and not warned:
                warned = True
                warn(row.warning)
            for path, content in row.files:  # First, since the row says that the sample is done.
                save(path, content)
            write(row.line)
            tally = tally._replace(written=tally.written + 1, failed=tally.failed + row.failed)
            if progress:
                progress(tally)
    return tally


def save(path: str, content: bytes) -> None:
    """Write a file whole or not at all, and any folders above it."""
    try:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with replacing(path) as draft:
            Path(draft).write_bytes(content)
    except OSError as error:
        raise InferenceEngineError(f"{path} cannot be written: {error.strerror}.") from None


def _own_files(source: Source, output: object) -> Iterator[Path]:
    """The model and the output, which are no samples even where they lie among them."""
    for form in source.forms:
        for model in models_of(form):
            for path in map(Path, model.paths):
                yield path
                # The nnpackage that holds it: a zip, or a directory.
                yield from (p for p in path.parents if any(map(os.path.isfile, (p, p / MANIFEST))))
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
    crew = recipe.crew(config)
    try:
        yield from crew.map(recipe.row, ((n, os.path.join(recipe.directory, n)) for n in names))
    finally:
        crew.close(cancel=True)
