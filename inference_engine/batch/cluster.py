"""Sends a folder's samples to a Dask cluster in batches, and collects their rows in order.

Dask places the batches, and runs them again when a worker fails, dies or stops answering. Tasks
hold only standard functions and bytes, so the scheduler needs nothing but Dask.
"""

from __future__ import annotations

import operator
import os
import pickle
import time
import warnings
from collections import deque
from collections.abc import Generator, Iterator
from typing import Any

from inference_engine._util.libraries import needed_for
from inference_engine._util.version import VERSION
from inference_engine.batch.node import Node
from inference_engine.batch.rows import Recipe, Row, content_stamp
from inference_engine.errors import (
    BackendCrashError,
    BackendUnavailableError,
    ConfigError,
    InferenceEngineError,
    InputError,
)

_TIME_TO_CONNECT = 10.0
#: How long a run waits while the cluster has no worker.
_TIME_WITHOUT_WORKERS = 120.0
#: A batch grows until it takes this long, which hides the cost of a task.
_BATCH_SECONDS = 0.25
_BATCH_SAMPLES, _BATCH_BYTES = 256, 4 << 20
_LARGEST_SAMPLE = 256 << 20
#: Limits on what is sent ahead of the oldest unfinished batch. The first is for each worker.
_BATCHES_AHEAD, _BYTES_AHEAD = 4, 64 << 20
_RETRIES = 3

_Batch = list[tuple[str, bytes]]
#: Each batch with its task, or a row that needed none.
_Ahead = deque[tuple[_Batch | Row, Any]]


def rows_from_cluster(
    recipe: Recipe, names: Iterator[str], address: str
) -> Generator[Row, None, None]:
    with _connect(address) as client:
        try:
            yield from _ClusterRun(client, recipe).rows(names)
        except InferenceEngineError:
            raise
        except Exception as error:  # Dask has many ways to say that a connection is gone.
            raise BackendUnavailableError(
                f"The run lost its scheduler at {address} ({type(error).__name__}: {error}). "
                "Run it again to resume."
            ) from error


def _connect(address: str) -> Any:
    if not isinstance(address, str) or not address.strip():  # Dask would start a cluster.
        raise ConfigError(f"scheduler must be an address such as tcp://host:8786, not {address!r}.")
    with needed_for("A cluster"):
        import distributed
    try:
        return distributed.Client(address, timeout=_TIME_TO_CONNECT, set_as_default=False)
    except Exception as error:
        raise BackendUnavailableError(
            f"No Dask scheduler answers at {address}: {str(error).rstrip('.')}. Check the address, "
            "or start one with: dask scheduler"
        ) from None


class _ClusterRun:
    def __init__(self, client: Any, recipe: Recipe) -> None:
        self._client, self._recipe = client, recipe
        self._batch_size, self._workers, self._counted_at = recipe.jobs, 1, 0.0
        self._check_versions()
        key = f"inference-engine-{os.urandom(8).hex()}"
        # A task rather than scattered data: the scheduler keeps it, whichever workers die.
        self._node = self._submit(pickle.loads, pickle.dumps(Node(recipe, key)), key=key)
        # Before any sample, or each would be blamed for a load that crashes.
        if self._outcome(self._send([])) is None:
            raise BackendCrashError(
                f"Dask's workers kept ending while they loaded {recipe.source.name}.",
                advice="Their logs say why. Set isolation = process to keep crashes from them.",
            )

    def rows(self, names: Iterator[str]) -> Iterator[Row]:
        ahead: _Ahead = deque()
        for batch in self._batches(names):
            ahead.append((batch, None if isinstance(batch, Row) else self._send(batch)))
            while ahead and self._is_far_ahead([batch for batch, _ in ahead]):
                yield from self._oldest_rows(ahead)
        while ahead:
            yield from self._oldest_rows(ahead)

    def _check_versions(self) -> None:
        """Those of Dask. Each Node checks ours."""
        found = self._client.get_versions()
        ours = found["client"]["packages"]["distributed"]
        machines = {f"The worker {address}": each for address, each in found["workers"].items()}
        for machine, versions in {"The scheduler": found["scheduler"], **machines}.items():
            if (theirs := versions["packages"]["distributed"]) != ours:
                raise BackendUnavailableError(
                    f"{machine} has Dask {theirs}, and this machine has {ours}.",
                    advice="Install one version on every machine.",
                )

    def _batches(self, names: Iterator[str]) -> Iterator[_Batch | Row]:
        """A file that cannot be sent gives its row at once."""
        batch: _Batch = []
        for name in names:
            path = os.path.join(self._recipe.directory, name)
            try:
                batch.append((name, _read(name, path)))
            except InputError as error:
                yield from [batch] if batch else []
                yield self._recipe.error_row(name, content_stamp(path), None, error)
                batch = []
            if len(batch) >= self._batch_size or _weight(batch) > _BATCH_BYTES:
                yield batch
                batch = []
        yield from [batch] if batch else []

    def _is_far_ahead(self, sent: list[_Batch | Row]) -> bool:
        weight = sum(_weight(batch) for batch in sent if not isinstance(batch, Row))
        heavy = weight > _BYTES_AHEAD and len(sent) > self._workers
        return heavy or len(sent) >= _BATCHES_AHEAD * self._workers

    def _oldest_rows(self, ahead: _Ahead) -> Iterator[Row]:
        batch, task = ahead.popleft()
        if isinstance(batch, Row):
            yield batch
        elif (outcome := self._outcome(task)) is not None:
            rows, seconds = outcome
            fitting = int(_BATCH_SECONDS * len(rows) / seconds)
            size = min(fitting, 2 * self._batch_size, _BATCH_SAMPLES)
            self._batch_size = max(size, self._recipe.jobs)
            yield from rows
        else:
            # Dask blames every task that a dying worker had. So the others end first, and then
            # each sample runs alone.
            for _, other in ahead:
                if other is not None:
                    self._outcome(other)
            yield from (self._row_alone(name, content) for name, content in batch)

    def _row_alone(self, name: str, content: bytes) -> Row:
        if (outcome := self._outcome(self._send([(name, content)]))) is not None:
            (row,), _ = outcome
            return row
        error = BackendCrashError(
            f"Dask's workers kept ending while they ran {name}.",
            advice="Set isolation = process to keep such a crash from them.",
        )
        stamp = content_stamp(os.path.join(self._recipe.directory, name))
        return self._recipe.error_row(name, stamp, None, error)

    def _send(self, batch: _Batch) -> Any:
        return self._submit(operator.call, self._node, pickle.dumps(batch))

    def _submit(self, *call: Any, **options: Any) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return self._client.submit(*call, pure=False, retries=_RETRIES, **options)

    def _outcome(self, task: Any) -> tuple[list[Row], float] | None:
        """None if Dask gave the task up, because workers died while they had it."""
        import distributed

        last_staffed = time.monotonic()
        while True:
            if self._count_workers():
                last_staffed = time.monotonic()
            elif time.monotonic() > last_staffed + _TIME_WITHOUT_WORKERS:
                raise BackendUnavailableError(
                    "No worker of the cluster can serve this run: there is none.",
                    advice="Start one with: dask worker ADDRESS",
                )
            try:
                with self._client.as_current():
                    distributed.wait([task], timeout=0.5)
                outcome: tuple[list[Row], float] = pickle.loads(task.result(_TIME_WITHOUT_WORKERS))
                return outcome
            except TimeoutError:
                continue
            except distributed.KilledWorker:
                return None
            except Exception as error:
                if task.status != "error" or isinstance(error, InferenceEngineError):
                    raise
                raise BackendUnavailableError(
                    f"A worker cannot serve this run: {error!r}.",
                    advice=f"Check that every machine has inference-engine {VERSION}.",
                ) from None

    def _count_workers(self) -> int:
        if time.monotonic() > self._counted_at + 0.5:
            self._present = len(self._client.nthreads(callback_timeout=3 * _TIME_TO_CONNECT))
            self._workers, self._counted_at = max(self._present, 1), time.monotonic()
        return self._present


def _read(name: str, path: str) -> bytes:
    try:
        if os.path.getsize(path) > _LARGEST_SAMPLE:
            raise InputError(f"{name} is over 256 MiB, too large to send to a worker.")
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}.") from None


def _weight(batch: _Batch) -> int:
    return sum(len(content) for _, content in batch)
