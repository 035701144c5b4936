"""The backends of one plan. Each has at most one worker, which serves all of its segments."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from inference_engine.runner import Model, Runner, open_runner
from inference_engine.target import Target

if TYPE_CHECKING:
    from inference_engine.worker.supervisor import Worker


class Hosts:
    """Opens models on targets, by label.

    With `isolate`, even a target whose route runs in process gets a worker. `limits` replace the
    workers' own settings.
    """

    def __init__(self, targets: Mapping[str, Target], isolate: bool, **limits: Any) -> None:
        self.targets = targets
        #: What each backend's runtime said of itself when it last opened something.
        self.identities: dict[str, list[Any]] = {}
        self._isolate, self._limits = isolate, limits
        self._workers: dict[str, Worker] = {}

    def open(self, label: str, model: Model) -> Runner:
        target = self.targets[label]
        spec = target.spec(model)
        if self._isolate or target.route.isolation == "process":
            if label not in self._workers:
                self._workers[label] = target.worker(**self._limits)
            runner: Runner = self._workers[label].open(spec)
        else:
            runner = open_runner(spec)
        self.identities[label] = identity(runner)
        return runner

    def release(self, label: str) -> None:
        """End a backend's worker, if it has one."""
        if worker := self._workers.pop(label, None):
            worker.close()

    def close(self) -> None:
        for label in list(self._workers):
            self.release(label)


def identity(runner: Runner) -> list[Any]:
    return [runner.info.get("version"), runner.info.get("provider")]
