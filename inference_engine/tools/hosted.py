"""The worker's side of a survey: a session that an app would hold in its own process."""

from __future__ import annotations

import pickle
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from inference_engine.dispatcher import Dispatcher
from inference_engine.runner import Model, Runner
from inference_engine.session import Session
from inference_engine.tensors import Array


def timed_runs(session: Session, inputs: Sequence[Array], count: int) -> tuple[list[Array], float]:
    """The outputs of the last of `count` runs, and the seconds that one took on average."""
    start = time.perf_counter()
    for _ in range(count):
        outputs = session.run(*inputs)
    return outputs, (time.perf_counter() - start) / count


class HostedSession(Runner):
    """Times its runs where they happen, so that the worker's round trip is no part of the figure.

    `model.data` is the request, which the process that started this worker pickled. A run takes a
    count after the inputs, and gives seconds after the outputs.
    """

    def __init__(self, model: Model, device: str, options: Mapping[str, Any]) -> None:
        config, *request = pickle.loads(model.data)
        dispatcher = Dispatcher(config)
        start = time.perf_counter()
        self._session = session = dispatcher.load(*request)
        self.info = {"load_seconds": time.perf_counter() - start, "route": session.route.to_dict()}
        self.inputs, self.outputs, self.stateful = session.inputs, session.outputs, session.stateful

    def run(self, inputs: Sequence[Array], out: Sequence[Array] | None = None) -> list[Array]:
        outputs, seconds = timed_runs(self._session, inputs[:-1], int(inputs[-1]))
        return [*outputs, np.array(seconds)]

    def reset(self) -> None:
        self._session.reset()

    def close(self) -> None:
        self._session.close()
