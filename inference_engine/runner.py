"""A plugin's computing side.

A worker may import this under another interpreter, so it needs only the standard library and NumPy.
"""

from __future__ import annotations

import contextlib
import importlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from inference_engine._util.files import (
    cache_directory,
    find_library,
    locked_directory,
    replacing,
    scratch_directory,
)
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
    "captured_stderr",
    "deliver",
    "find_library",
    "locked_directory",
    "open_runner",
    "replacing",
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
    #: For a plan's segment, the number that each of its operators has in the whole model.
    operator_numbers: Sequence[int] = field(default=(), repr=False)

    @property
    def name(self) -> str:
        """What a message calls this model."""
        return os.path.basename(self.paths[0]) if self.paths else "the model"

    @property
    def buffer(self) -> memoryview:
        """The bytes of `data`, read-only and with no copy."""
        return memoryview(self.data)

    @property
    def digest(self) -> str:
        """The SHA-256 of its bytes, companions included, in hex."""
        import hashlib

        digest = hashlib.sha256(self.data)
        for companion in self.companions:
            digest.update(companion)
        return digest.hexdigest()

    def operator_number(self, position: int) -> int:
        """What a message calls an operator of the main graph. Users know only the whole model."""
        return self.operator_numbers[position] if self.operator_numbers else position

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
    #: Whether it computes in another process.
    isolated: bool = False
    #: The ids of the other processes that compute for it now.
    pids: tuple[int, ...] = ()
    #: A runner of several parts calls it after each, with a label and two `time.perf_counter()`s.
    observer: Callable[[str, float, float], object] | None = None
    #: A runner that survives faults calls it with each event's name and cause, from any thread.
    reporter: Callable[[str, str], object] | None = None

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
