"""A plugin's computing side.

A worker may import this under another interpreter, so it needs only the standard library and NumPy.
"""

from __future__ import annotations

import contextlib
import importlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from inference_engine.errors import (
    BackendUnavailableError,
    InferenceEngineError,
    InputError,
    ModelError,
)
from inference_engine.system import cache_directory, find_library, scratch_directory
from inference_engine.tensors import Array, Signature, TensorSpec, describe

__all__ = [
    "Model",
    "Runner",
    "RunnerSpec",
    "cache_directory",
    "deliver",
    "find_library",
    "open_runner",
    "scratch_directory",
]


@dataclass(frozen=True, kw_only=True)
class Model:
    """A model, held in memory so that nothing that happens to its files can reach a session.

    `paths` say where it came from, and are empty for a plan's segment. Where a format needs
    several files, `data` is the first and `companions` are the others. `signature` is None where
    only the runtime can tell it.
    """

    format: str
    data: bytes = field(default=b"", repr=False)
    paths: tuple[str, ...] = ()
    signature: Signature | None = None
    companions: tuple[bytes, ...] = field(default=(), repr=False)

    @property
    def name(self) -> str:
        """What a message calls this model."""
        return os.path.basename(self.paths[0]) if self.paths else "the model"

    @contextlib.contextmanager
    def as_files(self) -> Iterator[tuple[str, ...]]:
        """Private copies on disk, for a runtime that loads only from a path.

        The first is `model.<format>`; companions keep their extensions. All lie in one directory,
        which the caller may add to and which is removed on exit.
        """
        names = [f"model.{self.format}"]
        names += [f"model{i}{os.path.splitext(p)[1]}" for i, p in enumerate(self.paths[1:], 1)]
        with scratch_directory() as directory:
            paths = tuple(os.path.join(directory, name) for name in names)
            for path, data in zip(paths, (self.data, *self.companions), strict=True):
                with open(path, "wb") as file:
                    file.write(data)
            yield paths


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

    def reset(self) -> None:
        """Put a stateful model back as it was when loaded."""

    def interrupt(self) -> None:
        """End a run early, where that is possible, because `close` is waiting for it.

        This alone may be called from another thread while `run` is under way.
        """

    def close(self) -> None:
        """Free everything. Twice is harmless."""


@dataclass(frozen=True, kw_only=True)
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
