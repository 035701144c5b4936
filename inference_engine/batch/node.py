"""A folder run's side on one machine of a cluster."""

from __future__ import annotations

import pickle
import re
import tempfile
import threading
import time
from collections.abc import Container
from functools import partial

from inference_engine._util.version import VERSION
from inference_engine.batch.rows import Recipe, Row
from inference_engine.errors import BackendUnavailableError, InferenceEngineError
from inference_engine.session.executor import Steps
from inference_engine.session.session import Session

#: How long a model stays after its run has left the worker. Dask drops idle copies of data too.
_LINGER = 2.0
#: By the key of each run. Dask would spill a loaded model that was a task's result, and with it
#: unload it.
_runs: dict[str, _Run] = {}
_lock = threading.Lock()


class Node:
    """What Dask sends to each worker. It takes pickled (name, content) pairs."""

    def __init__(self, recipe: Recipe, key: str) -> None:
        self._recipe, self._key, self._version = pickle.dumps(recipe), key, VERSION

    def __call__(self, batch: bytes) -> bytes:
        """The rows and the seconds that they took, pickled."""
        from distributed import get_worker

        worker = get_worker()
        try:
            if self._version != VERSION:
                raise BackendUnavailableError(
                    f"It has inference-engine {VERSION}, and the run needs {self._version}.",
                    advice="Install one version on every machine.",
                )
            with _lock:
                if self._key not in _runs:
                    _runs[self._key] = _Run(pickle.loads(self._recipe), self._key, worker.data)
                run = _runs[self._key]
                run.batches += 1
            return run.rows(batch)
        except InferenceEngineError as error:
            reason = f"The worker {worker.address} cannot serve: {error.reason}"
            raise error.reworded(reason) from None


class _Run:
    """A model that is loaded by this machine's INI, for as long as Dask holds its run's Node."""

    def __init__(self, recipe: Recipe, key: str, held: Container[str]) -> None:
        self._recipe, self._executor = recipe, recipe.executor(None)
        #: How many are under way. It changes under `_lock`.
        self.batches = 0
        threading.Thread(target=self._close_when_over, args=(key, held), daemon=True).start()

    def rows(self, batch: bytes) -> bytes:
        try:
            start = time.perf_counter()
            rows = list(self._executor.map(partial(_row, self._recipe), iter(pickle.loads(batch))))
            return pickle.dumps((rows, time.perf_counter() - start))
        finally:
            with _lock:
                self.batches -= 1

    def _close_when_over(self, key: str, held: Container[str]) -> None:
        last_seen = time.monotonic()
        while True:
            time.sleep(_LINGER / 10)
            with _lock:
                if self.batches or key in held:
                    last_seen = time.monotonic()
                elif time.monotonic() > last_seen + _LINGER:
                    del _runs[key]
                    break
        self._executor.close(cancel=True)


def _row(recipe: Recipe, session: Session, sample: tuple[str, bytes]) -> Steps[Row]:
    name, content = sample
    # Only the extension: this machine's file system may not be able to spell the rest.
    extension = re.search(r"\.[A-Za-z0-9]{1,8}\Z", name)
    with tempfile.NamedTemporaryFile(suffix=extension[0] if extension else "") as file:
        file.write(content)
        file.flush()
        return (yield from recipe.row(session, (name, file.name)))
