"""Lists the routes, and opens each where it cannot harm the tool that is trying it."""

from __future__ import annotations

import pickle
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from inference_engine import errors
from inference_engine.config.options import NPUS
from inference_engine.dispatcher import Dispatcher
from inference_engine.frozen import FrozenDict
from inference_engine.models.source import Source, formats_of
from inference_engine.registry import Registry
from inference_engine.routing import Route
from inference_engine.runner import Model, Runner, RunnerSpec, deliver
from inference_engine.session import Session
from inference_engine.tensors import Array
from inference_engine.tools.hosted import HostedSession, timed_runs

#: No other backend takes even one operator from the route under test.
UNAIDED: Mapping[str, Any] = FrozenDict({"op_fallback": (), "op_backends": ()})
#: The tools judge outputs themselves: verification would turn "wrong" into "cannot load".
_BARE = {"fallback": (), "verify": "no", "float_io": False}
_STATUSES = (
    (errors.BackendUnavailableError, "unavailable"),
    (errors.ModelError, "refused"),
    (errors.InferenceTimeoutError, "timed out"),
    (errors.BackendCrashError, "crashed"),
)


class Choice(NamedTuple):
    """A backend on a device, as an app would ask for it."""

    backend: str
    device: str

    def __str__(self) -> str:
        return f"{self.backend}/{self.device}"

    def matches(self, backend: str | None, device: str | None) -> bool:
        """Whether --backend and --device let it through. `device` may be a list: `cpu,gpu`."""
        named = (backend or "auto").strip().lower() in (self.backend, "auto")
        return named and (not device or self.device in device.split(","))

    def reads(self, source: Source, registry: Registry) -> bool:
        backend = registry.backends.get(self.backend)
        return backend is not None and any(
            formats_of(form) <= backend.format_names for form in source.forms
        )


def choices(
    registry: Registry, backend: str | None = None, device: str | None = None
) -> list[Choice]:
    """Every backend on each of its devices, CPUs first."""
    found = []
    for name in registry.names:
        declared = registry.backends[name].devices if name in registry.backends else ["cpu"]
        # Any NPU request is served by the [NPU backend] type, whichever backend it names.
        devices = {"npu"} if name in NPUS else set(declared) - {"npu"}
        found += [Choice(name, each) for each in devices]
    found = [choice for choice in found if choice.matches(backend, device)]
    if not found and (backend or device):
        raise errors.ConfigError(
            "No route has that --backend and --device. For the NPU, give only --device."
        )
    return sorted(found, key=lambda choice: choice.device)


def status_of(error: errors.InferenceEngineError) -> str:
    """A word or two for a table."""
    return next((word for kind, word in _STATUSES if isinstance(error, kind)), "failed")


class Contender(Runner):
    """One route with a model loaded, in a worker, and with no fallback behind it.

    `route` and all times are those that an app would get: where the app would run it in its own
    process, the times are taken inside the worker. `timeout` and `load_timeout` are in seconds.
    """

    route: Route
    #: Before this contender's own limits, so with the timeouts that an app would have.
    configured: Route
    load_seconds: float

    def __init__(
        self,
        dispatcher: Dispatcher,
        source: Source,
        choice: Choice,
        options: Mapping[str, Any],
        timeout: float | None,
        load_timeout: float | None,
    ) -> None:
        options = {**options, **_BARE}
        limits = {"timeout": timeout, "load_timeout": load_timeout}
        target = dispatcher.target(next(dispatcher.router(*choice, options, source).candidates()))
        self.configured = target.route
        self._held: Session | Runner
        if target.route.isolation == "process":
            start = time.perf_counter()
            self._held = dispatcher.load(source, *choice, options | limits)
            self.route, self.load_seconds = self._held.route, time.perf_counter() - start
        else:
            request = pickle.dumps((dispatcher.config, source, *choice, options))
            spec = RunnerSpec(
                runner=f"{HostedSession.__module__}:{HostedSession.__name__}",
                model=Model(format="request", data=request, paths=(source.name,)),
            )
            self._held = target.worker(**limits).open(spec, owner=True)
            loaded, self.load_seconds = self._held.info["route"], self._held.info["load_seconds"]
            self.route = replace(
                target.route,
                version=loaded["version"],
                provider=loaded["provider"],
                reasons=tuple(loaded["reasons"]),
                shares=FrozenDict(loaded["shares"]),
            )
        self.inputs, self.outputs = self._held.inputs, self._held.outputs
        self.stateful = self._held.stateful

    def timed(self, inputs: Sequence[Array], count: int = 1) -> tuple[list[Array], float]:
        """The outputs of the last of `count` runs, and the seconds that one took on average."""
        if isinstance(self._held, Session):
            return timed_runs(self._held, inputs, count)
        *outputs, seconds = self._held.run([*inputs, np.array(count)])
        return outputs, float(seconds)

    def run(self, inputs: Sequence[Array], out: Sequence[Array] | None = None) -> list[Array]:
        return deliver(self.timed(inputs)[0], out)

    def reset(self) -> None:
        self._held.reset()

    def close(self) -> None:
        self._held.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def runs_in(seconds: float, each: float) -> int:
    """How many runs of `each` seconds fill `seconds`: at least one."""
    return max(1, int(seconds / max(each, 1e-7)))
