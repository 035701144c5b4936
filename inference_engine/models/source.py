"""What a model is: a model file, several that make one model, a package or a descriptor."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from inference_engine._util import contents
from inference_engine.errors import ModelError
from inference_engine.runner import Model

if TYPE_CHECKING:
    from inference_engine.models.descriptor import Descriptor
    from inference_engine.pictures.preprocess import Preprocess

#: Within an nnpackage.
MANIFEST = "metadata/MANIFEST"
ModelPath = (
    str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | bytes | bytearray | memoryview
)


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

    `name` is what a [model …] section of the INI is matched against. `files` are the same forms
    as they are stored, before a signature was chosen.
    """

    name: str
    forms: tuple[Model | Package, ...]
    descriptor: "Descriptor | None" = None
    files: tuple[Model | Package, ...] = ()
    #: Whether it has several signatures, of which none was chosen or is the default.
    needs_signature: bool = False

    @property
    def preprocess(self) -> "Preprocess":
        """Its descriptor's preprocessing, or the default."""
        from inference_engine.pictures.preprocess import Preprocess

        return self.descriptor.preprocess if self.descriptor else Preprocess()

    @property
    def paths(self) -> list[str]:
        """Every file that it was read from."""
        models = (model for form in self.files or self.forms for model in models_of(form))
        origins = [path for model in models for path, _ in model.origins]
        return [*origins, *(self.descriptor.files if self.descriptor else ())]


def models_of(form: Model | Package) -> tuple[Model, ...]:
    return form.models if isinstance(form, Package) else (form,)


def digest_of(form: Model | Package) -> str:
    """The SHA-256, in hex. For a package of several models, that of their digests."""
    digests = [model.digest for model in models_of(form)]
    return contents.digest_of("".join(digests).encode()) if len(digests) > 1 else digests[0]


def formats_of(form: Model | Package) -> frozenset[str]:
    return frozenset(model.format for model in models_of(form))


def as_paths(model: ModelPath) -> list[str]:
    items = list(model) if isinstance(model, list | tuple) else [model]
    if not items or not all(isinstance(item, str | os.PathLike) for item in items):
        raise ModelError(f"A model is a path, a list of paths or bytes, not {repr(model)[:60]}.")
    return [os.fspath(item) for item in items]  # type: ignore[arg-type]
