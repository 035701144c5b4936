"""A loaded model, under the tensor contract that is the same on every backend."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, Self

from numpy import ndarray

from inference_engine._util import forks
from inference_engine.dispatch.route import Route
from inference_engine.errors import (
    ConfigError,
    InferenceEngineError,
    InferenceError,
    RouteGivenUpError,
)
from inference_engine.runner import Runner, deliver
from inference_engine.session import calls, checks
from inference_engine.session.faults import Stats
from inference_engine.session.loaded import Loaded
from inference_engine.session.recovery import Retry, Successor, in_background
from inference_engine.tensors import Array, TensorSpec

if TYPE_CHECKING:
    from inference_engine.models.source import Source
    from inference_engine.session.profiler import Profiler

_CLOSED = "This session is closed. Load the model again."
_FORKED = (
    "This session belongs to the process that loaded it, and this one is a fork of that. "
    "Load the model after forking."
)


class Session(Loaded):
    """What `load` returns. Threads may share it; their calls take turns."""

    # What the usual call touches is quicker to reach here than in so large a dictionary.
    __slots__ = ("_any_layout", "_lock", "_run", "_runs", "_usual_dtype", "_usual_shape")

    #: Whether a run depends on earlier ones, until `reset`.
    stateful: bool
    _retry: Retry | None
    _usual_dtype: object
    _usual_shape: object

    def __init__(
        self,
        runner: Runner,
        route: Route,
        successor: Successor,
        source: Source,
        profiler: Profiler | None = None,
    ) -> None:
        super().__init__(source, route.options["float_io"])
        self._profiler = profiler
        self._successor: Successor | None = successor
        self._faults, self._retry = successor.faults, None
        self._runs, self._errors = 0.0, 0  # CPython adds to a float without allocating.
        self._lock = threading.RLock()
        self._refusal: str | None = None
        self._moving = self._on_fallback = False
        self._names = [[spec.name for spec in side] for side in (runner.inputs, runner.outputs)]
        self._adopt(runner, route)
        forks.watch(self)

    def run(self, *inputs: Any, out: Sequence[Array] | None = None) -> list[Array]:
        """Run the model on arrays in its input order, or on one dict of them by name.

        Returns a list in the model's output order. The arrays are the caller's: new ones, or those
        of `out`. Inputs are never changed.
        """
        # This path is tuned: `with` on the lock would add a tenth to the smallest model's call.
        lock = self._lock
        try:
            lock.acquire()
            # The usual call: one array, like the last that passed the checks.
            if out is None and len(inputs) == 1:
                array = inputs[0]
                if (
                    type(array) is ndarray
                    and array.dtype is self._usual_dtype
                    and array.shape == self._usual_shape
                    and (self._any_layout or array.flags.carray)
                ):
                    run = self._run
                    outputs = run(inputs)
                    self._runs += 1.0
                    return outputs
            return self._run_checked(inputs, out)
        except RouteGivenUpError as error:
            self._move_on(error)
            return self.run(*inputs, out=out)
        except Exception as error:
            self._raise(error)
        finally:
            try:  # noqa: SIM105
                lock.release()
            except RuntimeError:  # Ctrl-C came while it was waiting for its turn.
                pass

    def infer(self, inputs: Mapping[str, Any], *, signature: str | None = None) -> dict[str, Array]:
        """`run`, from a dict to a dict. The keys are the signature's names, else the tensors'.

        `signature` names another of the file's entry points, which shares the model's variables.
        """
        calls.check_is_dict(inputs)
        if (entry := self._other_entry(signature)) is None:
            return self._by_name(self.run(inputs))
        with self._lock:
            try:
                self._check_open()
                specs = list(self.signatures[entry.name].inputs.values())
                arrays = checks.check_inputs([inputs], specs, entry.inputs)
                run: Callable[..., list[Array]] = partial(self._runner.run_entry, entry.name)
                if self._float_io:
                    run = calls.with_float_io(run, entry.inputs.values(), entry.outputs.values())
                if self._profiler is not None:
                    run = self._profiler.watch(run, self._runner, self.route, self._name)
                outputs = run(arrays)
            except RouteGivenUpError as error:
                self._move_on(error)
                return self.infer(inputs, signature=signature)
            except Exception as error:
                self._raise(error)
            self._runs += 1.0
        return dict(zip(entry.outputs, outputs, strict=True))

    def reset(self) -> None:
        """Put a stateful model back as it was when loaded."""
        with self._lock:
            self._check_open()
            try:
                self._runner.reset()
            except Exception as error:
                self._raise(error)

    def close(self) -> None:
        """Free everything. A run in a worker that is under way is ended. Twice is harmless."""
        self._refusal = self._refusal or _CLOSED
        # Owned means that a signal handler has broken into a call, which still uses the runner.
        if self._lock._is_owned() or not self._lock.acquire(blocking=False):  # type: ignore[attr-defined]
            self._usual_shape = None
            self._runner.interrupt()
            if self._moving or self._lock._is_owned():  # type: ignore[attr-defined]
                return  # That call frees what is left.
            self._lock.acquire()
        try:
            self._let_go().close()
            self._free_model()
        except InferenceEngineError:
            raise
        except Exception as error:
            raise InferenceError(f"{self.route.runtime} failed to close: {error!r}") from error
        finally:
            self._lock.release()

    @property
    def route(self) -> Route:
        """What really serves this session, and why."""
        current = self._runner.info.get("route")  # The service may move a model by itself.
        return current if isinstance(current, Route) else self._route

    @property
    def stats(self) -> Stats:
        """Counts of runs, errors, crashes, timeouts, restarts, spot checks and disagreements."""
        return Stats(int(self._runs), self._errors, **self._faults.counts)

    @property
    def profiler(self) -> Profiler | None:
        """Set it to measure the runs that follow, or to None to stop."""
        return self._profiler

    @profiler.setter
    def profiler(self, profiler: Profiler | None) -> None:
        with self._lock:
            self._check_open()
            self._profiler = checked_profiler(profiler)
            self._adopt(self._runner, self.route)

    @property
    def worker_pids(self) -> tuple[int, ...]:
        """The ids of the worker processes that serve this session now."""
        return tuple(self._runner.pids)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Session {self.route}{'' if self._refusal is None else ', closed'}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Session cannot be copied or pickled. Load the model where it is used.")

    def _adopt(self, runner: Runner, route: Route) -> None:
        self._runner, self._route, self.stateful = runner, route, runner.stateful
        self._run = calls.caller(runner, self._float_io)
        self._any_layout = runner._takes_any_layout and not self._float_io
        # A route that takes over keeps the names that the app was told.
        self.inputs, self.outputs = map(_named, (runner.inputs, runner.outputs), self._names)
        self.stored_inputs = self.inputs
        if self._float_io:
            self.inputs = tuple(map(checks.as_float, self.inputs))
            self.outputs = tuple(map(checks.as_float, self.outputs))
        if self._profiler is not None:
            self._run = self._profiler.watch(self._run, runner, route, self._name)
        runner.observer = None if self._profiler is None else self._profiler.record
        runner.reporter = self._report = partial(self._faults.report, route)
        self._static_outputs = not any(spec.dynamic for spec in self.outputs)
        self._usual_dtype = self._usual_shape = None
        # Its state would be lost, so a stateful model stays where it is.
        successor = None if self.stateful else self._successor
        self._on_fallback = successor is not None and successor.due < math.inf

    def _run_checked(self, given: Sequence[Any], out: Sequence[Array] | None) -> list[Array]:
        self._check_open()
        if self._retry is not None and self._retry.done:
            self._come_back(self._retry)
        inputs = checks.check_inputs(given, self.inputs, self._input_names)
        if self._on_fallback:
            self._look_back(inputs)
        elif len(inputs) == 1 and not inputs[0].dtype.hasobject:
            self._usual_dtype, self._usual_shape = inputs[0].dtype, inputs[0].shape
        if out is None:
            outputs = self._run(inputs)
        else:
            outputs = checks.check_out(out, self.outputs, given)
            if self._static_outputs and all(array.flags.carray for array in outputs):
                self._run(inputs, outputs)
            else:
                deliver(self._run(inputs), outputs)
        self._runs += 1.0
        return outputs

    def _ready(self) -> None:
        """Do now any loading that the next run would have to do."""
        with self._lock:
            try:
                self._check_open()
                self._runner.ready()
            except RouteGivenUpError as error:
                self._move_on(error)
            except Exception as error:
                self._raise(error)

    def _move_on(self, cause: RouteGivenUpError) -> None:
        """Leave a route that keeps failing for its declared fallback, or raise its history."""
        self._check_open()
        assert self._successor is not None
        given_up = self._runner
        self._moving = True  # Loading can take minutes, which `close` must not wait for.
        try:
            self._abandon_retry()
            self._adopt(*self._successor.next(cause)[:2])
            given_up.close()
        except InferenceEngineError:
            if cause.code != "retry-due":  # Else the route itself is worth another try.
                self._errors += 1
                raise
        finally:
            self._moving = False
            if self._refusal is not None:
                self._let_go().close()
                raise InferenceError(self._refusal) from None

    def _look_back(self, inputs: Sequence[Array]) -> None:
        """When a given-up route is due, let it try a copy of this call's inputs."""
        if self._retry is None and self._successor and self._successor.due <= time.monotonic():
            trial = partial(calls.trial, [array.copy() for array in inputs])
            self._retry = Retry(self._successor, trial)

    def _come_back(self, retry: Retry) -> None:
        self._retry = None
        if self._successor is not None and (opened := retry.take()):
            fallback, label = self._runner, self.route.label
            self._successor.serve(opened)
            self._adopt(opened.runner, opened.route)
            self._report("return", f"It works again, and takes over from {label}.")
            if not in_background(fallback.close):
                fallback.close()

    def _abandon_retry(self) -> None:
        retry, self._retry = self._retry, None
        if retry is not None:
            retry.abandon()

    def _raise(self, error: Exception) -> NoReturn:
        if _from_signal_handler(error):
            raise error
        if self._refusal is not None:
            self._let_go().close()
            raise InferenceError(self._refusal) from None
        self._errors += 1
        self._faults.failed(self.route, error)
        if isinstance(error, InferenceEngineError):
            raise error
        raise InferenceError(
            f"{self.route.runtime} failed: {type(error).__name__}: {error}"
        ) from error

    def _check_open(self) -> None:
        if self._refusal is not None:
            raise InferenceError(self._refusal)

    def _let_go(self) -> Runner:
        runner, refusal = self._runner, self._refusal

        def refuse(*arguments: Any) -> NoReturn:
            raise InferenceError(refusal)

        self._route, self._runner = self.route, Runner.__new__(Runner)
        self._run, self._successor = refuse, None
        self._abandon_retry()
        return runner

    def _inherited(self) -> None:
        import ctypes

        self._lock = threading.RLock()  # Its holder may be a thread that the fork left behind.
        self._refusal = self._refusal or _FORKED
        # Never freed here: a runtime's destructor would wait for threads that no longer exist.
        retry, self._retry = self._retry, None
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._let_go(), retry)))


def _named(specs: Sequence[TensorSpec], names: Sequence[str]) -> tuple[TensorSpec, ...]:
    pairs = zip(specs, names, strict=True)
    return tuple(spec if spec.name == name else replace(spec, name=name) for spec, name in pairs)


def checked_profiler(profiler: Any) -> Profiler | None:
    if profiler is None:
        return None
    from inference_engine.session.profiler import Profiler

    if not isinstance(profiler, Profiler):
        raise ConfigError(f"profiler must be an ie.Profiler() or None, not {profiler!r}.")
    return profiler


def _from_signal_handler(error: Exception) -> bool:
    """Such an exception is the app's own, though it comes out of the middle of a run."""
    # Built in. `signal` and `traceback` cannot be imported while no descriptor is free.
    import _signal  # type: ignore[import-not-found]

    handlers = [getattr(_signal.getsignal(n), "__code__", None) for n in _signal.valid_signals()]
    step = error.__traceback__
    while step is not None and step.tb_frame.f_code not in handlers:
        step = step.tb_next
    return step is not None
