"""A model as a runner gets it: its bytes, and the ways to hand them to a runtime."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from inference_engine._util.contents import (
    Contents,
    Mapped,
    as_bytes,
    digest_of,
    place,
    receive,
    shareable,
    sharing,
)
from inference_engine._util.files import scratch_directory, writing_scratch
from inference_engine.errors import ModelError, printable
from inference_engine.tensors import Signature

# Empty, yet told from a caller's own empty value, which `dataclasses.replace` must not ignore.
_NO_DATA: Any = type("NoData", (bytes,), {})()
_NO_COMPANIONS: Any = type("NoCompanions", (tuple,), {})()


@dataclass(frozen=True, kw_only=True, init=False)
class Model:
    """A model, held so that nothing that happens to its files can reach a session.

    A large one is a mapping that every process shares. Read it through `buffer`, `mapped_path` or
    `as_files`: `data` and `companions` are bytes, so asking for them makes a private copy.

    `paths` say where it came from, and are empty for a plan's segment. Where a format needs
    several files, `data` is the first and `companions` are the others. `signature` is None where
    only the runtime can tell it.
    """

    format: str
    paths: tuple[str, ...] = ()
    signature: Signature | None = None
    #: For a plan's segment, the number that each of its operators has in the whole model.
    operator_numbers: Sequence[int] = field(default=(), repr=False)
    #: The absolute path of each file that it was read from, and that file's ctime then.
    origins: Sequence[tuple[str, int]] = field(default=(), repr=False, compare=False)
    #: `data` and then `companions`, as they are held.
    contents: tuple[Contents, ...] = field(default=(b"",), repr=False, hash=False)
    #: The files that the model names itself, such as ONNX's external data, by relative path.
    external: Mapping[str, Contents] = field(default_factory=dict, repr=False, hash=False)

    if TYPE_CHECKING:
        data: bytes = b""
        companions: tuple[bytes, ...] = ()
    else:  # Not fields, or `dataclasses.replace` would copy them to change anything else.
        data = property(lambda self: as_bytes(self.contents[0]))
        companions = property(lambda self: tuple(map(as_bytes, self.contents[1:])))

    def __init__(
        self,
        *,
        format: str,
        data: Contents = _NO_DATA,
        paths: tuple[str, ...] = (),
        signature: Signature | None = None,
        companions: Sequence[Contents] = _NO_COMPANIONS,
        operator_numbers: Sequence[int] = (),
        origins: Sequence[tuple[str, int]] = (),
        contents: tuple[Contents, ...] = (b"",),
        external: Mapping[str, Contents] | None = None,
    ) -> None:
        first = contents[0] if data is _NO_DATA else data
        vars(self).update(
            format=format,
            paths=paths,
            signature=signature,
            operator_numbers=operator_numbers,
            origins=origins,
            contents=(first, *(contents[1:] if companions is _NO_COMPANIONS else companions)),
            external=dict(external or {}),
        )

    @property
    def name(self) -> str:
        """What a message calls this model."""
        return printable(os.path.basename(self.paths[0])) if self.paths else "the model"

    @property
    def buffer(self) -> memoryview:
        """The bytes of `data`, read-only and with no copy."""
        return memoryview(self.contents[0])

    @property
    def mapped_path(self) -> str | None:
        """A path to `data` for a runtime that maps files, valid in this process while this lives.

        None where the model is held as bytes, and `data` therefore costs nothing.
        """
        return self.contents[0].path if isinstance(self.contents[0], Mapped) else None

    @functools.cached_property
    def digest(self) -> str:
        """The SHA-256 of its file, in hex. For several files, that of their digests and names."""
        digests = [digest_of(each) for each in self.contents]
        digests += [f"{digest_of(self.external[n])} {n!a}" for n in sorted(self.external)]
        return digest_of("\n".join(digests).encode()) if digests[1:] else digests[0]

    def operator_number(self, position: int) -> int:
        """What a message calls an operator of the main graph. Users know only the whole model."""
        return self.operator_numbers[position] if self.operator_numbers else position

    @contextlib.contextmanager
    def as_files(self, *, copy: bool = False) -> Iterator[tuple[str, ...]]:
        """Private files, for a runtime that loads only from a path.

        The first is `model.<format>`; companions keep their extensions, and `external` files their
        names. All lie in one directory, which the caller may add to and which is removed on exit.
        Without `copy`, a large one is a symbolic link to the shared file, for reading only.
        """
        names = [f"model.{self.format}"]
        names += [f"model{i}{os.path.splitext(p)[1]}" for i, p in enumerate(self.paths[1:], 1)]
        while names[0] in map(os.path.normpath, self.external):
            names[0] = f"_{names[0]}"
        files = dict(zip(names, self.contents, strict=True))
        files.update((os.path.normpath(name), each) for name, each in self.external.items())
        with scratch_directory() as directory:
            for name, contents in files.items():
                path = os.path.abspath(os.path.join(directory, name))
                if not path.startswith(os.path.abspath(directory) + os.sep):
                    raise ModelError(f"{self.name} names a file outside its folder: {name!r}.")
                with writing_scratch():
                    place(contents, path, link=not copy)
            yield tuple(os.path.join(directory, name) for name in names)

    @contextlib.contextmanager
    def as_nnpackage(self) -> Iterator[str]:
        """A private directory with the model and a MANIFEST, for onert. It is removed on exit."""
        import json

        with self.as_files() as (path, *_):
            directory, name = os.path.split(path)
            manifest = {"major-version": "1", "minor-version": "0", "patch-version": "0"}
            with writing_scratch():
                os.mkdir(os.path.join(directory, "metadata"))
                with open(os.path.join(directory, "metadata", "MANIFEST"), "w") as file:
                    json.dump({**manifest, "models": [name], "model-types": [self.format]}, file)
            yield directory

    @contextlib.contextmanager
    def shared(self) -> Iterator[tuple[dict[str, Any], list[int]]]:
        """Plain data, and descriptors that stay open until exit, for `from_shared` elsewhere."""
        with sharing(self._shareable) as (layout, descriptors):
            fields = {
                "format": self.format,
                "paths": list(self.paths),
                "signature": self.signature and self.signature.to_dict(),
                "operator_numbers": list(self.operator_numbers),
                "origins": list(self.origins),
                "external": list(self.external),
                "layout": layout,
            }
            yield fields, descriptors

    @classmethod
    def from_shared(
        cls,
        fields: Mapping[str, Any],
        descriptors: Sequence[int],
        hold: Callable[[int], Contents] | None = None,
    ) -> Model:
        """The model that another process `shared`. The caller closes the descriptors.

        Where that process may change its files or lie about them, `hold` takes each one safely.
        """
        parts = receive(fields["layout"], descriptors, hold)
        count = len(parts) - len(fields["external"])
        return cls(
            format=fields["format"],
            paths=tuple(fields["paths"]),
            signature=fields["signature"] and Signature.from_dict(fields["signature"]),
            operator_numbers=tuple(fields["operator_numbers"]),
            origins=tuple(map(tuple, fields["origins"])),
            contents=tuple(parts[:count]),
            external=dict(zip(fields["external"], parts[count:], strict=True)),
        )

    @functools.cached_property
    def _shareable(self) -> list[Contents]:
        """Kept, so that all workers map one copy of a model that is held as bytes."""
        return shareable([*self.contents, *self.external.values()])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_shareable"}
