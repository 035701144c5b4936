"""What a model path is: a model file, several that make one model, a package or a descriptor."""

from __future__ import annotations

import os
import stat
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from inference_engine.errors import ModelError
from inference_engine.models.formats import make_model
from inference_engine.models.memory import check_fits
from inference_engine.plugin import Format
from inference_engine.runner import Model
from inference_engine.wording import did_you_mean

if TYPE_CHECKING:
    from inference_engine.models.descriptor import Descriptor

ModelPath = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


class Port(NamedTuple):
    """An input or output of one model in a package, by position."""

    model: int
    index: int  # type: ignore[assignment]


class Package(NamedTuple):
    """Several models joined into one. Each edge leads from an output to an input."""

    name: str
    models: tuple[Model, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    edges: tuple[tuple[Port, Port], ...]


class Source(NamedTuple):
    """A model in each of its `forms`, of which a route takes the first that it reads.

    `name` is what a [model …] section of the INI is matched against.
    """

    name: str
    forms: tuple[Model | Package, ...]
    descriptor: Descriptor | None = None


def models_of(form: Model | Package) -> tuple[Model, ...]:
    return form.models if isinstance(form, Package) else (form,)


def formats_of(form: Model | Package) -> frozenset[str]:
    return frozenset(model.format for model in models_of(form))


def read_source(model: ModelPath, formats: Sequence[Format] = ()) -> Source:
    """Read every byte now, so that later changes to the files cannot matter."""
    paths = as_paths(model)
    name = os.path.basename(os.path.normpath(paths[0]))
    if len(paths) == 1 and paths[0].lower().endswith((".yaml", ".yml")):
        from inference_engine.models.descriptor import read_described

        return read_described(paths[0], formats)
    return Source(name, (read_form(paths, formats),))


def read_form(paths: Sequence[str], formats: Sequence[Format]) -> Model | Package:
    """The model, or the nnpackage directory or zip, at these paths."""
    directory = len(paths) == 1 and os.path.isdir(paths[0])
    contents = [] if directory else [read_file(path) for path in paths]
    if directory or (len(paths) == 1 and contents[0].startswith(b"PK\x03\x04")):
        from inference_engine.models.nnpackage import read_package

        return read_package(paths[0], contents[0] if contents else None, formats)
    return make_model(paths, contents, formats)


def as_paths(model: ModelPath) -> list[str]:
    items = list(model) if isinstance(model, list | tuple) else [model]
    if not items or not all(isinstance(item, str | os.PathLike) for item in items):
        raise ModelError(f"A model is a path, or a list of paths, not {repr(model)[:60]}.")
    return [os.fspath(item) for item in items]  # type: ignore[arg-type]


def read_file(path: str) -> bytes:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise ModelError("is not a regular file. Give the path of the model file.")
        check_fits(status.st_size, "the file")
        with open(path, "rb") as file:
            return file.read()
    except ModelError as error:
        raise ModelError(f"{path} {error}") from None
    except FileNotFoundError:
        directory, name = os.path.split(path)
        near = os.listdir(directory or ".") if os.access(directory or ".", os.R_OK) else []
        raise ModelError(f"{path} does not exist.{did_you_mean(name, near[:2000])}") from None
    except (OSError, ValueError) as error:
        raise ModelError(f"{path} cannot be read: {getattr(error, 'strerror', error)}.") from None
