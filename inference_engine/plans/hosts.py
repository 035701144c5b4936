"""The backends of one plan. Each has at most one worker, which serves all of its segments."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from inference_engine.isolation import software
from inference_engine.isolation.binding import Binding
from inference_engine.runner import Model, Runner, open_runner

if TYPE_CHECKING:
    from inference_engine.isolation.supervisor import Worker


class Hosts:
    """Opens models on bindings, by label.

    With `isolate`, even a binding whose route runs in process gets a worker. `limits` replace the
    workers' own settings.
    """

    def __init__(self, bindings: Mapping[str, Binding], isolate: bool, **limits: Any) -> None:
        self.bindings = bindings
        #: What each backend's runtime said of itself when it last opened something.
        self.identities: dict[str, list[Any]] = {}
        self._isolate, self._limits = isolate, limits
        self._workers: dict[str, Worker] = {}

    def open(self, label: str, model: Model) -> Runner:
        binding = self.bindings[label]
        spec = binding.spec(model)
        if self._isolate or binding.route.isolation == "process":
            if label not in self._workers:
                self._workers[label] = binding.worker(**self._limits)
            runner: Runner = self._workers[label].open(spec)
        else:
            runner = open_runner(spec)
        self.identities[label] = identity(runner)
        return runner

    def libraries(self) -> set[str]:
        """Those that the living workers have loaded."""
        return software.libraries(pid for worker in self._workers.values() for pid in worker.pids)

    def load_timeout(self, label: str) -> float:
        return self._workers[label].load_timeout if label in self._workers else math.inf

    def succeeded(self) -> None:
        """Only a whole run clears a worker's failures, or an earlier segment's success would."""
        for worker in self._workers.values():
            worker.health.succeeded()

    def release(self, label: str) -> None:
        """End a backend's worker, if it has one."""
        if worker := self._workers.pop(label, None):
            worker.close()

    def close(self) -> None:
        for label in list(self._workers):
            self.release(label)


def identity(runner: Runner) -> list[Any]:
    return [runner.info.get("version"), runner.info.get("provider")]
