"""A plugin's computing side.

A worker may import this under another interpreter, so it needs only the standard library and NumPy.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from inference_engine._util.contents import Mapped
from inference_engine._util.files import (
    find_library,
    locked_directory,
    replacing,
    scratch_directory,
)
from inference_engine._util.memory_file import memory_file, total_memory
from inference_engine._util.stderr import captured_stderr
from inference_engine.cache import WORTH_CACHING, Cache, CachePath, cache_directory
from inference_engine.contract import deliver
from inference_engine.errors import (
    BackendUnavailableError,
    InferenceEngineError,
    InputError,
    ModelError,
)
from inference_engine.runner.model import Model
from inference_engine.tensors import Array, TensorSpec

if TYPE_CHECKING:
    from typing import Self

__all__ = [
    "WORTH_CACHING",
    "Model",
    "Runner",
    "RunnerSpec",
    "cache_directory",
    "cached_directory",
    "cached_weights",
    "captured_stderr",
    "deliver",
    "find_library",
    "locked_directory",
    "memory_file",
    "open_runner",
    "replacing",
    "scratch_directory",
    "total_memory",
]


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
    takes_any_layout = False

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
        """Run another of the model's entry points, which shares its variables with the main one.

        A `name` that is a JSON list stands for the main one, with those of the signature's
        `optional` inputs after the others.
        """
        if name.startswith("["):
            raise InputError(
                f"This route cannot replace the default values of {name}.",
                advice="Leave them out, or ask for another backend.",
            )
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


def cached_weights(
    model: Model, variant: str, size: int, make: Callable[[int], object], root: CachePath = None
) -> Mapped | None:
    """What a runtime makes of a model's weights, as an intact, read-only file in the cache.

    It has an open `descriptor`. `variant` names what it depends on besides the model and the kind
    of CPU. Where it is missing, `make` writes about `size` bytes to an empty descriptor. None if
    the cache cannot take it, as for a model from no file: an entry lasts as long as its source.
    """
    import resource

    from inference_engine.cache import entries, stamps

    # Past a limit on the size of files, the kernel would end the process that writes them.
    unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)[0] == resource.RLIM_INFINITY
    key, origins = (
        f"{model.digest}-{stamps.cpu_kind()}-{variant}",
        model.origins if unlimited else (),
    )
    return entries.find_or_make(Cache.at(root), "weights", key, size, make, origins)


def cached_directory(model: Model, variant: str, root: CachePath = None) -> str:
    """A path in the cache for a folder of what a driver makes of a model, such as a compiled graph.

    Only those who may read the model can reach it, and it goes when the model does.
    """
    from inference_engine.cache import entries

    return entries.directory_for(Cache.at(root), f"{model.digest}-{variant}", model.origins)
