"""The Pool that apps use: it checks and copies inputs, and hands them to its members."""

from __future__ import annotations

import os
import weakref
from collections.abc import Coroutine, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Self, overload

import numpy as np

from inference_engine.contract import check_inputs, check_is_dict, narrowest
from inference_engine.errors import ConfigError, InputError, ModelError
from inference_engine.models.info import ModelInfo
from inference_engine.models.source import ModelPath, Source
from inference_engine.routing.request import Request
from inference_engine.routing.route import Route
from inference_engine.session.executor import Executor, Steps, joinable_run
from inference_engine.session.faults import Stats, total
from inference_engine.session.loader import ConfigSource, Loader
from inference_engine.session.session import Session
from inference_engine.tensors import Array

if TYPE_CHECKING:
    from inference_engine.session.profiler import Profiler

_LARGEST_DEFAULT_SIZE = 4


class Pool(ModelInfo):
    """Runs many inputs at once: whichever member is free takes the next.

    It takes the arguments of `load`, and one of two more. `size` is how many like members it has,
    by default one a core, up to four. `members` has for each member the arguments in which it
    differs, as in `[{"device": "npu"}, {"device": "cpu"}]`.

    Inputs are copied as they are taken. A failed input fails alone, and a stateful model is reset
    for each input. With `max_batch`, inputs that wait share a run. Threads may share a pool.
    """

    def __init__(
        self,
        model: ModelPath | Source,
        backend: str = "auto",
        device: str | Sequence[str] | None = None,
        *,
        size: int | None = None,
        members: Sequence[Mapping[str, Any]] | None = None,
        config: ConfigSource = None,
        profiler: Profiler | None = None,
        signature: str | None = None,
        **options: Any,
    ) -> None:
        members = _members(size, members)
        loader = Loader(config)
        source = loader.read(model, signature, Request(backend, device, options))
        loaders = []
        for member in members:
            own = {"backend": backend, "device": device, "profiler": profiler, **options, **member}
            load = (Loader(own.pop("config")) if "config" in own else loader).load
            asked = own.pop("backend"), own.pop("device")
            watcher = own.pop("profiler")
            loaders.append(partial(load, Request(*asked, own, source), watcher))
        self.executor = Executor(loaders)
        weakref.finalize(self, self.executor.dismiss).atexit = False
        sessions = [member.session for member in self.executor.members]
        first = sessions[0]
        super().__init__(first.source, first.stored_inputs, first.outputs, first.float_io)
        self.inputs = tuple(map(narrowest, *(session.inputs for session in sessions)))
        self._refused = 0

    @property
    def stats(self) -> Stats:
        """As `Session.stats`, for all members together."""
        return total([self.executor.stats, Stats(errors=self._refused)])

    @property
    def routes(self) -> tuple[Route, ...]:
        """What serves each member now, and why. One that has lost its route is left out."""
        return tuple(
            member.session.route for member in self.executor.members if not member.health.given_up
        )

    def submit(self, *inputs: Any) -> Future[list[Array]]:
        """Queue one call of `Session.run`. Its error, even an InputError, comes in the Future."""
        return self._submit(self._take(inputs))

    def infer(self, inputs: Mapping[str, Any], *, signature: str | None = None) -> dict[str, Array]:
        """`Session.infer` on whichever member is free. It waits for the result."""
        check_is_dict(inputs)
        if signature is None:  # By position: members may differ in their names.
            return self.by_name(self.submit(inputs).result())
        self.entry_point(signature)
        outputs: dict[str, Array] = self.executor.submit(
            partial(_infer, signature), inputs
        ).result()
        return outputs

    def run_async(self, *inputs: Any) -> Coroutine[Any, Any, list[Array]]:
        """`submit` for asyncio: `await pool.run_async(x)`."""
        import asyncio

        taken = self._take(inputs)  # Now, not when the event loop first gets to the coroutine.

        async def run() -> list[Array]:
            return await asyncio.wrap_future(self._submit(taken))

        return run()

    @overload
    def map(
        self, *iterables: Iterable[Any], return_exceptions: Literal[False] = False
    ) -> Iterator[list[Array]]: ...

    @overload
    def map(
        self, *iterables: Iterable[Any], return_exceptions: bool
    ) -> Iterator[list[Array] | Exception]: ...

    def map(
        self, *iterables: Iterable[Any], return_exceptions: bool = False
    ) -> Iterator[list[Array] | Exception]:
        """The outputs for each input in order, as the built-in `map` with `Session.run` gives them.

        It reads a bounded number of inputs ahead, so they may be endless. A failed input raises in
        its turn, which ends the iteration; with `return_exceptions` its error is yielded instead.
        """
        self.executor.check_open()
        if not iterables:
            raise InputError("map needs an iterable for each of the model's inputs.")
        taken = map(self._take, zip(*iterables, strict=False))
        may_pause = not all(isinstance(each, list | tuple | np.ndarray) for each in iterables)
        return self.executor.map(_run, taken, return_exceptions, may_pause=may_pause)

    def close(self, *, cancel: bool = False) -> None:
        """Finish what was submitted, and free everything. Twice is harmless.

        With `cancel`, inputs that wait are cancelled and runs in workers are ended. A `with` block
        that is left by an exception closes that way.
        """
        self.executor.close(cancel=cancel)
        self._free_model()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        self.close(cancel=kind is not None)

    def __repr__(self) -> str:
        return f"<Pool of {len(self.routes)}: {'; '.join(dict.fromkeys(map(str, self.routes)))}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Pool cannot be copied or pickled. Make it where it is used.")

    def _take(self, given: Sequence[Any]) -> list[Any] | InputError:
        """Copies that the caller cannot reach, or the error that is this input's outcome."""
        if len(given) == len(self.inputs) == 1:
            array, spec = given[0], self.inputs[0]
            if (
                type(array) is np.ndarray
                and array.dtype is spec.dtype
                and array.shape == spec.shape
            ):
                return [array.copy()]
        try:
            if entry := self.entry_for_call(given):  # It replaces default values.
                specs = self.entry_point(entry).inputs
                arrays = check_inputs(given, list(specs.values()))
                return [{name: array.copy() for name, array in zip(specs, arrays, strict=True)}]
            return [array.copy() for array in check_inputs(given, self.inputs, self.input_names)]
        except InputError as error:
            self._refused += 1
            return error

    def _submit(self, taken: list[Any] | InputError) -> Future[list[Array]]:
        return self.executor.submit(_run, taken)


def _run(session: Session, taken: list[Any] | InputError) -> Steps[list[Array] | InputError]:
    if isinstance(taken, InputError):
        return taken
    return (yield from joinable_run(session, taken))


def _infer(signature: str | None, session: Session, inputs: Mapping[str, Any]) -> Any:
    try:
        return session.infer(inputs, signature=signature)
    except ModelError as error:  # The route cannot run this entry point, but is not lost.
        return error


def _members(size: Any, members: Any) -> Sequence[Mapping[str, Any]]:
    if size is not None and not (isinstance(size, int | np.integer) and size > 0):
        raise ConfigError(f"size must be a whole number from 1, not {size!r}.")
    if members is None:
        return [{}] * int(size or min(len(os.sched_getaffinity(0)), _LARGEST_DEFAULT_SIZE))
    listed = isinstance(members, Sequence) and all(isinstance(each, Mapping) for each in members)
    if not (listed and members):
        raise ConfigError(
            'members must be a list such as [{"device": "npu"}, {"device": "cpu"}], '
            f"not {members!r}."
        )
    if size not in (None, len(members)):
        raise ConfigError(f"size is {size}, but there are {len(members)} members. Leave size out.")
    return list(members)
