"""In a tool's worker: a session that an app would hold in its own process."""

from __future__ import annotations

import pickle
import time
from collections.abc import Sequence

import numpy as np

from inference_engine.runner import Runner
from inference_engine.session.loader import Loader
from inference_engine.session.session import Session
from inference_engine.tensors import Array


def timed_runs(session: Session, inputs: Sequence[Array], count: int) -> tuple[list[Array], float]:
    """The outputs of the last of `count` runs, and the seconds that one took on average."""
    start = time.perf_counter()
    for _ in range(count):
        outputs = session.run(*inputs)
    return outputs, (time.perf_counter() - start) / count


class TimedSession(Runner):
    """Times its runs where they happen, so that the worker's round trip is no part of the figure.

    It is given the Config and the Request, which the tool that started this worker pickled. A run
    takes a count after the inputs, and gives seconds after the outputs.
    """

    def __init__(self, pickled: bytes) -> None:
        config, request = pickle.loads(pickled)
        loader = Loader(config)
        start = time.perf_counter()
        self._session = session = loader.load(request)
        self.info = {"load_seconds": time.perf_counter() - start, "route": session.route.to_dict()}
        self.inputs, self.outputs, self.stateful = session.inputs, session.outputs, session.stateful

    def run(self, inputs: Sequence[Array], out: Sequence[Array] | None = None) -> list[Array]:
        outputs, seconds = timed_runs(self._session, inputs[:-1], int(inputs[-1]))
        return [*outputs, np.array(seconds)]

    def reset(self) -> None:
        self._session.reset()

    def close(self) -> None:
        self._session.close()
