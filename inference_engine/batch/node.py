"""A folder run's side on one machine of a cluster."""

from __future__ import annotations

import pickle
import re
import tempfile
import threading
import time
import weakref
from functools import partial
from typing import Any

from inference_engine import __version__
from inference_engine.batch.rows import Recipe, Row
from inference_engine.errors import BackendUnavailableError
from inference_engine.session.members import Crew
from inference_engine.session.session import Session


class Station:
    """Loads the model at its first call, by this machine's INI, and keeps it while it lives.

    Dask holds it as a task's result, so it goes when the run ends, even by SIGKILL.
    """

    def __init__(self, recipe: Recipe, version: str = __version__) -> None:
        if version != __version__:
            raise BackendUnavailableError(
                f"It has inference-engine {__version__}, and the run needs {version}."
            )
        self._recipe = recipe
        self._crew: Crew | None = None
        self._lock = threading.Lock()

    def __call__(self, batch: bytes) -> bytes:
        """Takes pickled (name, content) pairs. Returns their rows and the seconds they took."""
        with self._lock:
            if self._crew is None:
                self._crew = self._recipe.crew(None)
                weakref.finalize(self, self._crew.dismiss).atexit = False
        start = time.perf_counter()
        rows = list(self._crew.map(partial(_row, self._recipe), iter(pickle.loads(batch))))
        return pickle.dumps((rows, time.perf_counter() - start))

    def __reduce__(self) -> tuple[Any, ...]:
        return Station, (self._recipe, __version__)


def _row(recipe: Recipe, session: Session, sample: tuple[str, bytes]) -> Row:
    name, content = sample
    # Only the extension: this machine's file system may not be able to spell the rest.
    extension = re.search(r"\.[A-Za-z0-9]{1,8}\Z", name)
    with tempfile.NamedTemporaryFile(suffix=extension[0] if extension else "") as file:
        file.write(content)
        file.flush()
        return recipe.row(session, (name, file.name))
