"""A plugin's computing side.

A worker may import this under another interpreter, so it needs only the standard library and NumPy.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import field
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
from inference_engine._util.files import (
    CachePath,
    cache_directory,
    find_library,
    locked_directory,
    replacing,
    scratch_directory,
    writing_scratch,
)
from inference_engine._util.records import record
from inference_engine._util.stderr import captured_stderr
from inference_engine.errors import (
    BackendUnavailableError,
    InferenceEngineError,
    InputError,
    ModelError,
)
from inference_engine.tensors import Array, Signature, TensorSpec, describe

if TYPE_CHECKING:
    from typing import Self

__all__ = [
    "Model",
    "Runner",
    "RunnerSpec",
    "cache_directory",
    "cached_weights",
    "captured_stderr",
    "deliver",
    "find_library",
    "locked_directory",
    "open_runner",
    "replacing",
    "scratch_directory",
]

# Empty, yet told from a caller's own empty value, which `dataclasses.replace` must not ignore.
_NO_DATA: Any = type("NoData", (bytes,), {})()
_NO_COMPANIONS: Any = type("NoCompanions", (tuple,), {})()


@record(frozen=True, kw_only=True, init=False)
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
        contents: tuple[Contents, ...] = (b"",),
        external: Mapping[str, Contents] | None = None,
    ) -> None:
        first = contents[0] if data is _NO_DATA else data
        vars(self).update(
            format=format,
            paths=paths,
            signature=signature,
            operator_numbers=operator_numbers,
            contents=(first, *(contents[1:] if companions is _NO_COMPANIONS else companions)),
            external=dict(external or {}),
        )

    @property
    def name(self) -> str:
        """What a message calls this model."""
        return os.path.basename(self.paths[0]) if self.paths else "the model"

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
    def as_files(self, *, copy: bool = True) -> Iterator[tuple[str, ...]]:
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

        with self.as_files(copy=False) as (path, *_):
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
            contents=tuple(parts[:count]),
            external=dict(zip(fields["external"], parts[count:], strict=True)),
        )

    @functools.cached_property
    def _shareable(self) -> list[Contents]:
        """Kept, so that all workers map one copy of a model that is held as bytes."""
        return shareable([*self.contents, *self.external.values()])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_shareable"}


class Runner:
    """Something that computes. A subclass loads in `__init__` and overrides `run`.

    It is given checked, aligned, C-contiguous arrays of the right dtypes, by one thread at a time.
    It must not change them or keep them. The base takes `inputs`, `outputs` and `stateful` from
    the model's signature; a subclass may refine a shape that the file leaves open.

    `info` is plain data. The session's route shows these keys, all optional:

    - `version`: the runtime's version.
    - `notes`: sentences that join `route.reasons`.
    - `shares`: how many operators each engine took, where the runtime split the model itself.
    - `provider`: who serves an MLAPI route.
    """

    inputs: tuple[TensorSpec, ...] = ()
    outputs: tuple[TensorSpec, ...] = ()
    stateful: bool = False
    info: Mapping[str, Any] = {}
    #: Whether it computes in another process.
    isolated: bool = False
    #: The ids of the other processes that compute for it now.
    pids: tuple[int, ...] = ()
    #: A runner of several parts calls it after each, with a label and two `time.perf_counter()`s.
    observer: Callable[[str, float, float], object] | None = None
    #: A runner that survives faults calls it with each event's name and cause, from any thread.
    reporter: Callable[[str, str], object] | None = None
    #: It copies its inputs, so the usual call need not see that they are aligned and contiguous.
    _takes_any_layout = False

    def __init__(self, model: Model, device: str, options: Mapping[str, Any]) -> None:
        if model.signature is not None:
            self.inputs = model.signature.inputs
            self.outputs = model.signature.outputs
            self.stateful = model.signature.stateful

    def run(self, inputs: Sequence[Array], out: Sequence[Array] | None = None) -> list[Array]:
        """Return the outputs as arrays that the runner will not touch again, or in `out`.

        `return deliver(results, out)` does the right thing with `out`.
        """
        raise NotImplementedError

    def run_entry(self, name: str, inputs: Sequence[Array]) -> list[Array]:
        """Run another of the model's entry points, which shares its variables with the main one."""
        raise ModelError(
            f'This route cannot run the signature "{name}" beside the one that it loaded.',
            advice=f"Load the model with signature={name!r}.",
        )

    def run_until(
        self,
        deadline: float,
        inputs: Sequence[Array],
        out: Sequence[Array] | None = None,
        limit: str = "timeout",
    ) -> list[Array]:
        """`run`, which an `isolated` runner ends at a `time.monotonic()` that `limit` has set."""
        return self.run(inputs, out)

    def ready(self) -> None:
        """An `isolated` runner loads again now if it has to, so that the next run need not."""

    def reset(self) -> None:
        """Put a stateful model back as it was when loaded."""

    def interrupt(self) -> None:
        """End a run early, where that is possible, because `close` is waiting for it.

        This alone may be called from another thread while `run` is under way.
        """

    def close(self) -> None:
        """Free everything. Twice is harmless."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


@record(frozen=True, kw_only=True)
class RunnerSpec:
    """What to open, as plain data. `runner` is an import string: `package.module:Name`."""

    runner: str
    model: Model
    device: str = "cpu"
    options: Mapping[str, Any] = field(default_factory=dict)


def open_runner(spec: RunnerSpec) -> Runner:
    """Open a runner in this process. Whatever goes wrong is raised as one of our errors."""
    module, _, name = spec.runner.partition(":")
    try:
        factory = getattr(importlib.import_module(module), name)
    except InferenceEngineError:
        raise
    except Exception as error:
        raise BackendUnavailableError(f"{spec.runner} cannot be imported: {error}") from error
    try:
        runner: Runner = factory(spec.model, spec.device, spec.options)
    except InferenceEngineError:
        raise
    except ImportError as error:
        raise BackendUnavailableError(f"{module} cannot import its runtime: {error}") from error
    except MemoryError as error:
        raise ModelError(f"{spec.model.name} needs more memory than is free.") from error
    except Exception as error:
        raise ModelError(
            f"{name} cannot load {spec.model.name}: {type(error).__name__}: {error}"
        ) from error
    return runner


def cached_weights(
    model: Model, variant: str, size: int, make: Callable[[int], object], root: CachePath = None
) -> Mapped | None:
    """What a runtime makes of a model's weights, as an intact, read-only file in the cache.

    It has an open `descriptor`. `variant` names whatever else it depends on. Where it is missing,
    `make` writes about `size` bytes to an empty descriptor. None if the cache cannot take it.
    """
    from inference_engine._util import store

    held = model.contents[0]  # Whoever may not read the model may not read its weights either.
    public = isinstance(held, Mapped) and held.public
    return store.find_or_make(f"{model.digest}-{variant}", size, make, root, public=public)


def deliver(results: list[Array], out: Sequence[Array] | None) -> list[Array]:
    """Return `results`, or copy them into `out` where the caller gave that."""
    if out is None:
        return results
    for index, target in enumerate(out):
        if (result := results[index]).shape != target.shape:
            raise InputError(
                f"out[{index}] must be {describe(result.dtype, result.shape)} for this input, "
                f"got {describe(target.dtype, target.shape)}."
            )
    for index, target in enumerate(out):
        target[...] = results[index]
    return list(out)
