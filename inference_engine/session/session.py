"""A loaded model, under the tensor contract that is the same on every backend."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn, Self

from numpy import ndarray

from inference_engine._util import forks
from inference_engine.dispatch.route import Route
from inference_engine.errors import (
    ConfigError,
    InferenceEngineError,
    InferenceError,
    InputError,
    RouteGivenUpError,
)
from inference_engine.runner import Runner, deliver
from inference_engine.session import checks
from inference_engine.tensors import Array, TensorSpec

if TYPE_CHECKING:
    from inference_engine.models.source import Source
    from inference_engine.session.profiler import Profiler

_CLOSED = "This session is closed. Load the model again."
_FORKED = (
    "This session belongs to the process that loaded it, and this one is a fork of that. "
    "Load the model after forking."
)


class Session:
    """What `load` returns. Threads may share it; their calls take turns."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    #: What really serves this session, and why.
    route: Route
    #: Whether a run depends on earlier ones, until `reset`.
    stateful: bool
    _usual_dtype: object
    _usual_shape: object

    def __init__(
        self,
        runner: Runner,
        route: Route,
        successor: Callable[[InferenceEngineError], tuple[Runner, Route]],
        source: Source,
        profiler: Profiler | None = None,
    ) -> None:
        #: The classes' names, where the model came from a descriptor that gives them.
        self.labels: tuple[str, ...] = source.descriptor.labels if source.descriptor else ()
        self._name, self._descriptor = source.name, source.descriptor
        self._profiler = profiler
        self._successor = successor
        self._lock = threading.RLock()
        self._refusal: str | None = None
        self._moving = False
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
                    and array.flags.carray
                ):
                    run = self._run
                    return run(inputs)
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

    def preprocess(self, picture: Any, input: int = 0) -> Array:
        """A picture as the array for one input, made as the model's descriptor says.

        `picture` is a path, a PIL image, or RGB uint8 pixels. Without a descriptor it is resized
        and its pixel values are left as they are.
        """
        from inference_engine.vision.preprocess import Preprocess

        if input not in range(len(self.inputs)):
            raise InputError(f"input is a position below {len(self.inputs)}, not {input!r}.")
        spec = self._stored_inputs[input]
        steps = self._descriptor.preprocess if self._descriptor else Preprocess()
        array, _ = steps.apply(picture, spec)
        return checks.dequantize(array, spec) if self.route.options["float_io"] else array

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
            runner = self._let_go()
            runner.close()
        except InferenceEngineError:
            raise
        except Exception as error:
            raise InferenceError(f"{self.route.runtime} failed to close: {error!r}") from error
        finally:
            self._lock.release()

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
        self._runner, self.route, self.stateful = runner, route, runner.stateful
        self._run: Callable[..., list[Array]] = runner.run
        # A route that takes over keeps the names that the app was told.
        self.inputs, self.outputs = map(_named, (runner.inputs, runner.outputs), self._names)
        self._stored_inputs = self.inputs
        specs = self.inputs + self.outputs
        if route.options["float_io"] and any(spec.quantization for spec in specs):
            self.inputs = tuple(map(checks.as_float, self.inputs))
            self.outputs = tuple(map(checks.as_float, self.outputs))
            self._run = _with_float_io(runner)
        if self._profiler is not None:
            self._run = self._profiler.watch(self._run, runner, route, self._name)
        runner.observer = None if self._profiler is None else self._profiler.record
        self._static_outputs = not any(spec.dynamic for spec in self.outputs)
        self._usual_dtype = self._usual_shape = None

    def _run_checked(self, given: Sequence[Any], out: Sequence[Array] | None) -> list[Array]:
        self._check_open()
        inputs = checks.check_inputs(given, self.inputs)
        if len(inputs) == 1:
            self._usual_dtype, self._usual_shape = inputs[0].dtype, inputs[0].shape
        if out is None:
            return self._run(inputs)
        out = checks.check_out(out, self.outputs, given)
        if self._static_outputs and all(array.flags.carray for array in out):
            self._run(inputs, out)
            return out
        return deliver(self._run(inputs), out)

    def _move_on(self, cause: RouteGivenUpError) -> None:
        """Leave a route that keeps failing for its declared fallback, or raise its history."""
        self._check_open()
        given_up = self._runner
        self._moving = True  # Loading can take minutes, which `close` must not wait for.
        try:
            self._adopt(*self._successor(cause))
            given_up.close()
        finally:
            self._moving = False
            if self._refusal is not None:
                self._let_go().close()
                raise InferenceError(self._refusal) from None

    def _raise(self, error: Exception) -> NoReturn:
        if _from_signal_handler(error):
            raise error
        if self._refusal is not None:
            self._let_go().close()
            raise InferenceError(self._refusal) from None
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

        self._runner = Runner.__new__(Runner)
        self._run = self._successor = refuse
        return runner

    def _inherited(self) -> None:
        import ctypes

        self._lock = threading.RLock()  # Its holder may be a thread that the fork left behind.
        self._refusal = self._refusal or _FORKED
        # Never freed here: a runtime's destructor would wait for threads that no longer exist.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._let_go()))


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
    import signal
    import traceback

    handlers = [getattr(signal.getsignal(n), "__code__", None) for n in signal.valid_signals()]
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


def _with_float_io(runner: Runner) -> Callable[..., list[Array]]:
    def run(inputs: Sequence[Array], out: Sequence[Array] | None = None) -> list[Array]:
        results = runner.run(list(map(checks.quantize, inputs, runner.inputs)))
        return deliver(list(map(checks.dequantize, results, runner.outputs)), out)

    return run
