"""Deals a folder's samples out to the workers of a Dask cluster, and collects their rows in order.

Each task is restricted to one worker. Left to itself, Dask would move work to where the model
cannot load, retry a sample on the worker that failed it, and let one bad sample cost its whole
batch. Tasks hold only standard functions and bytes, so the scheduler needs nothing but Dask, and a
worker that lacks this package fails in a way that can be reported.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import operator
import os
import pickle
import time
import warnings
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from inference_engine.batch.node import Station
from inference_engine.batch.rows import Recipe, Row
from inference_engine.errors import (
    BackendCrashError,
    BackendUnavailableError,
    ConfigError,
    InferenceEngineError,
    InputError,
)

_TIME_TO_CONNECT = 10.0
#: How long a run waits while no worker can serve it.
_TIME_WITHOUT_WORKERS = 120.0
_ROLL_CALL_INTERVAL = 0.5
#: A worker that has not answered for this long, or ten times the slowest batch, counts as frozen.
_TIME_TO_ANSWER = 15.0
#: A batch grows until it takes this long, which hides the cost of a task.
_BATCH_SECONDS = 0.25
_BATCH_SAMPLES, _BATCH_BYTES = 256, 4 << 20
_LARGEST_SAMPLE = 256 << 20
#: Limits on what waits behind the oldest unfinished sample.
_BATCHES_AHEAD, _BYTES_AHEAD = 8, 64 << 20
#: How many machines a sample may fail on, or be lost with, before that is held against it.
_TRIES = 3
#: How many samples in a row a machine may fail that others then run, before it is left out.
_STRIKES = 5

_log = logging.getLogger("inference_engine")


@dataclass(eq=False)
class _Machine:
    address: str
    station: Any
    size: int
    #: It joined after several others had ended while they loaded the model.
    doubted: bool
    batches: dict[Any, list[_Sample]] = field(default_factory=dict)
    loaded: bool = False
    strikes: int = 0
    #: When it last answered, or was given work while it had none.
    heard: float = 0.0
    overdue: bool = False


@dataclass(eq=False)
class _Sample:
    name: str
    #: The final row, or while `failed_on` can grow, the best so far.
    row: Row | None = None
    settled: bool = False
    failed_on: list[_Machine] = field(default_factory=list)
    #: How many workers ended while they held it.
    losses: int = 0


def rows_from_cluster(
    recipe: Recipe, names: Iterator[str], address: str
) -> Generator[Row, None, None]:
    with _connect(address) as client:
        try:
            yield from _Dealer(client, recipe, names).rows()
        except InferenceEngineError:
            raise
        except Exception as error:  # Dask has many ways to say that a connection is gone.
            raise BackendUnavailableError(
                f"The run lost its scheduler at {address} ({type(error).__name__}: {error}). "
                "Run it again to resume."
            ) from error


def _weight(row: Row) -> int:
    return len(row.line) + sum(len(content) for _, content in row.files)


def _connect(address: str) -> Any:
    if not isinstance(address, str) or not address.strip():  # Dask would start a cluster.
        raise ConfigError(f"scheduler must be an address such as tcp://host:8786, not {address!r}.")
    try:
        import distributed
    except ImportError:
        raise BackendUnavailableError(
            'A cluster needs Dask. To install it: pip install "dask[distributed]"'
        ) from None
    try:
        return distributed.Client(address, timeout=_TIME_TO_CONNECT, set_as_default=False)
    except Exception as error:
        raise BackendUnavailableError(
            f"No Dask scheduler answers at {address}: {str(error).rstrip('.')}. Check the address, "
            "or start one with: dask scheduler"
        ) from None


class _Dealer:
    def __init__(self, client: Any, recipe: Recipe, names: Iterator[str]) -> None:
        self._client, self._recipe, self._names = client, recipe, names
        self._machines: dict[str, _Machine] = {}
        self._refusals: dict[str, str] = {}
        self._ahead: deque[_Sample] = deque()
        self._again: list[_Sample] = []
        self._held = self._lost_loading = 0
        self._exhausted = self._served = self._warned = False
        self._called = self._staffed = time.monotonic()
        self._time_to_fetch, self._patience = 2.0, _TIME_TO_ANSWER
        self._send_model(None)

    def rows(self) -> Iterator[Row]:
        self._call_roll()
        while self._ahead or not self._exhausted:
            if time.monotonic() > self._called + _ROLL_CALL_INTERVAL:
                self._call_roll()
                self._pass_over_frozen()
            for machine in self._machines.values():
                self._deal(machine)
            self._collect()
            for sample in self._again[:]:
                if sample.row and not self._untried(sample):
                    self._again.remove(sample)
                    self._settle(sample, sample.row)
            while self._ahead and self._ahead[0].settled and (row := self._ahead.popleft().row):
                self._held -= _weight(row)
                yield row

    def _submit(self, address: str | None, *call: Any) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return self._client.submit(*call, pure=False, workers=address and [address])

    def _call_roll(self) -> None:
        present = self._client.nthreads(callback_timeout=3 * _TIME_TO_CONNECT)
        self._called = time.monotonic()
        for address in self._machines.keys() - present:
            _log.warning("The worker %s is gone. The others take over its samples.", address)
            self._remove(self._machines[address], lost=True)
        # Dask restarts a worker that ends, so a load that crashes would be tried for ever.
        doubted = self._lost_loading >= _TRIES
        if doubted and all(each.doubted and not each.loaded for each in self._machines.values()):
            raise BackendCrashError(
                f"{self._lost_loading} Dask workers ended while they loaded "
                f"{self._recipe.source.name}. Their logs say why. Set isolation = process to keep "
                "such a crash from them."
            )
        self._refusals = {a: why for a, why in self._refusals.items() if a in present}
        for address in sorted(present.keys() - self._machines.keys() - self._refusals.keys()):
            station = self._submit(address, pickle.loads, self._model)
            self._machines[address] = _Machine(address, station, self._recipe.jobs, doubted)
            self._send(self._machines[address], [], [])
        if self._machines:
            self._staffed, self._warned = self._called, False
            return
        hopeless = self._refusals and not self._served
        if hopeless or self._called > self._staffed + _TIME_WITHOUT_WORKERS:
            causes = [f"\n- {address}: {why}" for address, why in self._refusals.items()]
            raise BackendUnavailableError(
                "No worker of the cluster can serve this run:"
                + ("".join(causes) or " there is none. Start one with: dask worker ADDRESS")
            )
        if not self._warned:
            self._warned = True
            _log.warning("Waiting up to %g s for a worker to join.", _TIME_WITHOUT_WORKERS)

    def _send_model(self, address: str | None) -> None:
        # A task rather than scattered data: the scheduler keeps it, whichever workers die.
        self._model = self._submit(address, bytes, pickle.dumps(Station(self._recipe)))

    def _wait(self, tasks: Iterable[Any], seconds: float) -> None:
        import distributed

        with contextlib.suppress(TimeoutError), self._client.as_current():
            distributed.wait(list(tasks), seconds, return_when="FIRST_COMPLETED")

    def _pass_over_frozen(self) -> None:
        """The next roll call offers such a worker the model again, which it takes if it wakes."""
        everyone, since = list(self._machines.values()), time.monotonic() - self._patience
        late = [machine for machine in everyone if machine.batches and machine.heard < since]
        if late and not self._model.done():  # Dask gave the model to a frozen one.
            pings = {self._submit(machine.address, int): machine for machine in everyone}
            self._wait(pings, _TIME_TO_CONNECT)
            if awake := [machine for ping, machine in pings.items() if ping.done()]:
                _log.warning("A worker does not answer, so the model goes to %s.", awake[0].address)
                self._send_model(awake[0].address)
                for machine in everyone:
                    self._remove(machine, lost=False)
                self._patience *= 2
                return
        others = any(machine.loaded and machine not in late for machine in everyone)
        for machine in late:
            silent = f"The worker {machine.address} has not answered for {self._patience:.3g} s."
            if others and machine.loaded:
                _log.warning("%s The others take over its samples.", silent)
                self._remove(machine, lost=False)
                self._patience *= 2  # Or slow samples would pass from one to the other for ever.
            elif not others and not machine.overdue:
                _log.warning("%s No other can take over, so the run waits.", silent)
                machine.overdue = True

    def _deal(self, machine: _Machine) -> None:
        """Keep two batches with it: one to work on, and one on the way."""
        while machine.loaded and len(machine.batches) < 2:
            if any(sample.losses for batch in machine.batches.values() for sample in batch):
                return
            again = [sample for sample in self._again if machine not in sample.failed_on]
            if suspects := [sample for sample in again if sample.losses]:
                # Alone, so that if it ends this worker too, no other sample takes the blame.
                if machine.batches:
                    return
                again, size = suspects, 1
            else:
                size = machine.size
            batch, contents, weight = [], [], 0
            for sample in itertools.islice(itertools.chain(again, self._fresh()), size):
                if sample in self._again:
                    self._again.remove(sample)
                try:
                    content = self._read(sample.name)
                except InputError as error:
                    self._settle(sample, self._recipe.error_row(sample.name, None, error))
                    continue
                batch.append(sample)
                contents.append((sample.name, content))
                if (weight := weight + len(content)) > _BATCH_BYTES:
                    break
            if not batch:
                return
            self._send(machine, batch, contents)

    def _fresh(self) -> Iterator[_Sample]:
        room = _BATCHES_AHEAD * sum(machine.size for machine in self._machines.values())
        while len(self._ahead) < room and self._held < _BYTES_AHEAD:
            if (name := next(self._names, None)) is None:
                self._exhausted = True
                return
            self._ahead.append(_Sample(name))
            yield self._ahead[-1]

    def _read(self, name: str) -> bytes:
        path = os.path.join(self._recipe.directory, name)
        try:
            if os.path.getsize(path) > _LARGEST_SAMPLE:
                raise InputError(f"{name} is over 256 MiB, too large to send to a worker.")
            with open(path, "rb") as file:
                return file.read()
        except OSError as error:
            raise InputError(f"{name} cannot be read: {error.strerror}.") from None

    def _send(self, machine: _Machine, batch: list[_Sample], contents: list[Any]) -> None:
        task = self._submit(machine.address, operator.call, machine.station, pickle.dumps(contents))
        machine.heard = machine.heard if machine.batches else time.monotonic()
        machine.batches[task] = batch

    def _collect(self) -> None:
        import distributed

        tasks = {task: machine for machine in self._machines.values() for task in machine.batches}
        if not tasks:
            if not any(machine.loaded for machine in self._machines.values()):
                time.sleep(_ROLL_CALL_INTERVAL / 2)
            return
        self._wait(tasks, _ROLL_CALL_INTERVAL)
        for task, machine in tasks.items():
            if not (task.done() and task in machine.batches):
                continue
            try:
                rows, seconds = pickle.loads(task.result(self._time_to_fetch))
            except TimeoutError:  # Its worker has just gone, or the link is slow.
                self._time_to_fetch *= 2
            except distributed.KilledWorker:
                self._remove(machine, lost=True)
            except Exception as error:
                if task.status != "error":
                    raise
                self._leave_out(machine, str(error) or repr(error))
            else:
                self._take(machine, machine.batches.pop(task), rows, seconds)

    def _take(
        self, machine: _Machine, batch: list[_Sample], rows: list[Row], seconds: float
    ) -> None:
        machine.heard, machine.overdue = time.monotonic(), False
        self._patience = max(self._patience, 10 * seconds)
        if not machine.loaded:
            machine.loaded, self._lost_loading = True, 0
        if batch:
            self._served = True
            fitting = int(_BATCH_SECONDS * len(batch) / seconds)
            machine.size = max(self._recipe.jobs, min(fitting, 2 * machine.size, _BATCH_SAMPLES))
        for sample, row in zip(batch, rows, strict=True):
            if row.run_failed:
                sample.row = row
                sample.failed_on.append(machine)
                self._again.append(sample)
                continue
            self._settle(sample, row)
            if not row.failed:
                machine.strikes = 0
                for other in sample.failed_on:
                    self._strike(other, sample.name, machine)

    def _strike(self, machine: _Machine, name: str, rescuer: _Machine) -> None:
        if self._machines.get(machine.address) is machine:
            _log.warning("%s failed on %s, but ran on %s.", name, machine.address, rescuer.address)
            machine.strikes += 1
            if machine.strikes >= _STRIKES:
                self._leave_out(machine, f"It failed {_STRIKES} samples in a row that others ran.")

    def _untried(self, sample: _Sample) -> bool:
        others = (machine not in sample.failed_on for machine in self._machines.values())
        return len(sample.failed_on) < _TRIES and any(others)

    def _settle(self, sample: _Sample, row: Row) -> None:
        sample.row, sample.settled = row, True
        self._held += _weight(row)

    def _leave_out(self, machine: _Machine, why: str) -> None:
        _log.warning("The worker %s is left out: %s", machine.address, why)
        self._refusals[machine.address] = why.replace("\n", "\n  ")
        self._remove(machine, lost=False)

    def _remove(self, machine: _Machine, *, lost: bool) -> None:
        del self._machines[machine.address]
        self._lost_loading += lost and not machine.loaded
        for task, batch in machine.batches.items():
            task.release()
            for sample in batch:
                sample.losses += lost
                if sample.losses < _TRIES:
                    self._again.append(sample)
                    continue
                error = BackendCrashError(
                    f"{_TRIES} Dask workers in turn ended while they ran {sample.name}. "
                    "Set isolation = process to keep such a crash from them."
                )
                self._settle(sample, self._recipe.error_row(sample.name, None, error))
        machine.batches = {}
        machine.station.release()
