"""A loaded model, under the tensor contract that is the same on every backend."""

from __future__ import annotations

import math
import signal
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, Self

from numpy import ndarray

from inference_engine import contract
from inference_engine._util import forks
from inference_engine.errors import ConfigError, InferenceEngineError, InferenceError
from inference_engine.models.info import ModelInfo
from inference_engine.models.source import Source
from inference_engine.routing.route import Route
from inference_engine.session.failover import FailoverRunner, try_out
from inference_engine.session.faults import Stats
from inference_engine.tensors import Array

if TYPE_CHECKING:
    from inference_engine.session.batching import Batcher, Waiting
    from inference_engine.session.profiler import Profiler

_CLOSED = "This session is closed. Load the model again."
_FORKED = (
    "This session belongs to the process that loaded it, and this one is a fork of that. "
    "Load the model after forking."
)


class Session(ModelInfo):
    """What `load` returns. Threads may share it; their calls take turns."""

    # What the usual call touches is quicker to reach here than in so large a dictionary.
    __slots__ = ("_any_layout", "_run", "_runs", "_usual_dtype", "_usual_shape", "turn")
    #: Whether a run depends on earlier ones, until `reset`.
    stateful: bool
    #: What `start_batching` found.
    batcher: Batcher | None = None

    def __init__(
        self, runner: FailoverRunner, source: Source, profiler: Profiler | None = None
    ) -> None:
        self._route, self._faults = runner.route, runner.faults
        super().__init__(source, runner.inputs, runner.outputs, self._route.options["float_io"])
        self.stateful = runner.stateful
        #: Whoever holds it keeps other threads' calls waiting.
        self.turn = threading.RLock()
        self._runner: FailoverRunner | None = runner
        self._runs = self._errors = 0
        #: Why it takes no more calls.
        self._refusal: str | None = None
        #: Whether an interrupted call has left it unknown how far a stateful model got.
        self._state_is_lost = False
        #: Those of the last call's one input, which a call with the same need not check again.
        self._usual_dtype: object = None
        self._usual_shape: object = None
        self._any_layout = runner.takes_any_layout
        self.profiler = profiler
        forks.watch(self)

    def run(self, *inputs: Any, out: Sequence[Array] | None = None) -> list[Array]:
        """Run the model on arrays in its input order, or on one dict of them by name.

        Returns a list in the model's output order. The arrays are the caller's: new ones, or those
        of `out`. Inputs are never changed.
        """
        # This path is tuned: `with` on the lock would add a tenth to the smallest model's call.
        turn = self.turn
        try:
            turn.acquire()
            if out is None and len(inputs) == 1:
                array = inputs[0]
                if (
                    type(array) is ndarray
                    and array.dtype is self._usual_dtype
                    and array.shape == self._usual_shape
                    and (self._any_layout or array.flags.carray)
                ):
                    outputs = self._run(inputs)
                    self._runs += 1
                    return outputs
            return self._run_checked(inputs, out)
        except BaseException as error:
            self._raise(error)
        finally:
            try:  # noqa: SIM105
                turn.release()
            except RuntimeError:  # Ctrl-C came while it was waiting for its turn.
                pass

    def infer(self, inputs: Mapping[str, Any], *, signature: str | None = None) -> dict[str, Array]:
        """`run`, from a dict to a dict. The keys are the signature's names, else the tensors'.

        `signature` names another of the file's entry points, which shares the model's variables.
        """
        contract.check_is_dict(inputs)
        if signature is None:
            return self.by_name(self.run(inputs))
        names = self.entry_point(signature).outputs
        with self.turn:
            try:
                outputs = self._run_checked([inputs], None, signature)
            except BaseException as error:
                self._raise(error)
        return dict(zip(names, outputs, strict=True))

    def reset(self) -> None:
        """Put a stateful model back as it was when loaded."""
        with self.turn:
            runner = self._open_runner()
            try:
                runner.reset()
                self._state_is_lost = False
            except BaseException as error:
                self._raise(error)

    def ready(self) -> None:
        """Do now any loading that the next run would have to do."""
        with self.turn:
            try:
                self._open_runner().ready()
            except BaseException as error:
                self._raise(error)

    def try_out(self) -> InferenceEngineError | None:
        """Put its route to the smoke test, on the model's samples if it has any. It is no call.

        It raises if the route fails or misses a known answer. It returns the route's refusal of
        made-up inputs, where those may be at fault.
        """
        with self.turn:
            return try_out(self._open_runner().serving)

    def start_batching(self, earlier: Batcher | None = None) -> None:
        """Make the trial that `max batch` needs, unless an `earlier` one holds for this route."""
        runner = self._open_runner()
        if earlier is not None and earlier.covers(runner.route):
            self.batcher = earlier
        elif runner.route.options["max_batch"] > 1:
            from inference_engine.session.batching import Batcher

            with self.turn:
                self.batcher = Batcher(runner.serving)

    def companions(
        self, first: Waiting, others: Sequence[Waiting], timeout: float = math.inf
    ) -> list[Waiting]:
        """Those of the other calls that may share a run with the first, within a `timeout`."""
        if others and self.batcher and self.batcher.covers(self.route):
            return self.batcher.companions(first, others, timeout)
        return []

    def run_together(self, calls: Sequence[Waiting]) -> list[list[Array]]:
        """The outputs of a call and its companions, from one run.

        If that fails there are none. Each call is then to be run alone, which shows whose fault it
        was, and gives it an error that tells nothing of the others.
        """
        assert self.batcher is not None
        with self.turn:
            try:
                runner = self._open_runner()
                inputs = [call.inputs for call in calls]
                results = self.batcher.run(runner.serving, inputs, self._profiled)
            except (Exception, SystemExit):
                return []
            if not self.batcher.covers(runner.route):  # The service has moved it meanwhile.
                return []
            self._runs += len(calls)
            self.report("batch", "")
        return results

    def report(self, event: str, cause: str) -> None:
        """Log something that has happened to its route."""
        self._faults.report(self.route, event, cause)

    def close(self) -> None:
        """Free everything. A run in a worker that is under way is ended. Twice is harmless."""
        self._refusal = self._refusal or _CLOSED
        self._usual_shape = None
        # Then a signal handler has broken into a call, which still uses the runner.
        within_call = self.turn._is_owned()  # type: ignore[attr-defined]
        if within_call or not self.turn.acquire(blocking=False):
            if runner := self._runner:
                runner.interrupt()
            if within_call or (runner and runner.is_moving):
                return  # That call frees what is left.
            self.turn.acquire()
        try:
            self._free()
        except InferenceEngineError:
            raise
        except Exception as error:
            raise InferenceError(f"{self.route.runtime} failed to close: {error!r}") from error
        finally:
            self.turn.release()

    @property
    def route(self) -> Route:
        """What really serves this session, and why."""
        route = runner.route if (runner := self._runner) else self._route
        return self.batcher.noted(route) if self.batcher else route

    @property
    def stats(self) -> Stats:
        """Counts of runs, errors, faults, spot checks and batches."""
        return Stats(self._runs, self._errors, **self._faults.counts)

    @property
    def profiler(self) -> Profiler | None:
        """Set it to measure the runs that follow, or to None to stop."""
        return self._profiler

    @profiler.setter
    def profiler(self, profiler: Profiler | None) -> None:
        with self.turn:
            runner = self._open_runner()
            self._profiler = checked_profiler(profiler)
            runner.observer = profiler.record if profiler else None
            self._run = self._profiled(runner.run)

    @property
    def worker_pids(self) -> tuple[int, ...]:
        """The ids of the worker processes that serve this session now."""
        return tuple(runner.pids) if (runner := self._runner) else ()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Session {self.route}{'' if self._refusal is None else ', closed'}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Session cannot be copied or pickled. Load the model where it is used.")

    def _run_checked(
        self, given: Sequence[Any], out: Sequence[Array] | None, signature: str | None = None
    ) -> list[Array]:
        runner = self._open_runner()
        if self._state_is_lost:
            raise InferenceError(
                f"{self.source.name} lost its state when a call was interrupted.",
                advice="Call reset(), and start the sequence again.",
            )
        if entry := self.entry_for_call(given, signature):
            outputs = self._run_entry(runner, entry, given)
            if out is not None:
                outputs = contract.deliver(outputs, contract.check_out(out, self.outputs, given))
        else:
            inputs = contract.check_inputs(given, self.inputs, self.input_names)
            if len(inputs) == 1 and not inputs[0].dtype.hasobject and signature is None:
                self._usual_shape = None  # So that an interrupt cannot leave half of the pair.
                self._usual_dtype, self._usual_shape = inputs[0].dtype, inputs[0].shape
            outputs = self._run(inputs) if out is None else self._run_into(out, inputs, given)
        self._runs += 1
        if runner.inputs is not self.stored_inputs:  # A fallback has taken over, or handed back.
            self._set_tensors(runner.inputs, runner.outputs)
        return outputs

    def _run_into(self, out: Any, inputs: Sequence[Array], given: Sequence[Any]) -> list[Array]:
        outputs = contract.check_out(out, self.outputs, given)
        fixed = not any(spec.dynamic for spec in self.outputs)
        if fixed and all(array.flags.carray for array in outputs):
            self._run(inputs, outputs)
        else:
            contract.deliver(self._run(inputs), outputs)
        return outputs

    def _run_entry(self, runner: FailoverRunner, name: str, given: Sequence[Any]) -> list[Array]:
        entry = self.entry_point(name)
        specs = list(entry.inputs.values())
        run: Callable[..., list[Array]] = partial(runner.run_entry, name)
        if self.float_io:
            run = contract.with_float_io(run, specs, entry.outputs.values())
            specs = list(map(contract.as_float, specs))
        return self._profiled(run)(contract.check_inputs(given, specs, entry.inputs))

    def _profiled(self, run: Callable[..., list[Array]]) -> Callable[..., list[Array]]:
        if self._profiler is None:
            return run
        return self._profiler.watch(run, self._open_runner(), self.source.name)

    def _raise(self, error: BaseException) -> NoReturn:
        if not isinstance(error, Exception) or _from_signal_handler(error):
            if self.stateful:
                self._state_is_lost, self._usual_shape = True, None
            raise error
        if self._refusal is not None:
            self._free()
            raise InferenceError(self._refusal) from None
        self._errors += 1
        self._faults.failed(self.route, error)
        if isinstance(error, InferenceEngineError):
            raise error
        raise InferenceError(
            f"{self.route.runtime} failed: {type(error).__name__}: {error}"
        ) from error

    def _open_runner(self) -> FailoverRunner:
        if self._refusal is not None or self._runner is None:
            raise InferenceError(self._refusal)
        return self._runner

    def _let_go(self) -> FailoverRunner | None:
        runner, self._route = self._runner, self.route
        self._usual_shape = self._runner = None
        self._run = partial(_refuse, self._refusal)
        return runner

    def _free(self) -> None:
        if runner := self._let_go():
            runner.close()
            self._free_model()

    def on_fork(self) -> None:
        import ctypes

        self.turn = threading.RLock()  # Its holder may be a thread that the fork left behind.
        self._refusal = self._refusal or _FORKED
        # Never freed here: a runtime's destructor would wait for threads that no longer exist.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._let_go()))


def checked_profiler(profiler: Any) -> Profiler | None:
    if profiler is None:
        return None
    from inference_engine.session.profiler import Profiler

    if not isinstance(profiler, Profiler):
        raise ConfigError(f"profiler must be an ie.Profiler() or None, not {profiler!r}.")
    return profiler


def _refuse(reason: str | None, *arguments: Any) -> NoReturn:
    raise InferenceError(reason)


def _from_signal_handler(error: Exception) -> bool:
    """Such an exception is the app's own, though it comes out of the middle of a run."""
    handlers = [getattr(signal.getsignal(n), "__code__", None) for n in signal.valid_signals()]
    step = error.__traceback__
    while step is not None and step.tb_frame.f_code not in handlers:
        step = step.tb_next
    return step is not None
