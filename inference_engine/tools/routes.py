"""Lists the routes, and opens each where it cannot harm the tool that is trying it."""

from __future__ import annotations

import pickle
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from inference_engine import errors
from inference_engine._util.frozen import FrozenDict
from inference_engine.config import table
from inference_engine.config.reader import NPU_SECTION
from inference_engine.config.settings import serving
from inference_engine.models.source import Source, models_of
from inference_engine.routing.request import Request
from inference_engine.routing.route import Route
from inference_engine.runner import Runner, deliver
from inference_engine.session.loader import Loader
from inference_engine.session.session import Session
from inference_engine.tensors import Array
from inference_engine.tools.timing import TimedSession, timed_runs
from inference_engine.verification.tolerance import Tolerance
from inference_engine.verification.trials import shapes_of
from inference_engine.verification.verify import route_tolerance

#: No other backend takes even one operator from the route under test.
UNAIDED: Mapping[str, Any] = FrozenDict({"op_fallback": (), "op_backends": ()})
#: The tools judge outputs themselves: verification would turn "wrong" into "cannot load".
_BARE = {"fallback": (), "verify": "no", "spot_check": "no", "float_io": False}
_STATUSES = (
    (errors.ConfigError, "invalid"),
    (errors.BackendUnavailableError, "unavailable"),
    (errors.ModelError, "refused"),
    (errors.InferenceTimeoutError, "timed out"),
    (errors.BackendCrashError, "crashed"),
)


def matches(request: Request, backend: str | None, device: str | None) -> bool:
    """Whether --backend and --device let it through. `device` may be a list: `cpu,gpu`."""
    named = (backend or "auto").strip().lower() in (request.backend, "auto")
    return named and (not device or request.device in device.split(","))


def reads(loader: Loader, request: Request, source: Source) -> bool:
    return request.on(source).is_read_by(loader.registry.backends.get(_server(loader, request)))


def idle_backends(loader: Loader, source: Source) -> set[str]:
    """Those that do not read this model's format, and so need no row in a table."""
    return {each.backend for each in choices(loader) if not reads(loader, each, source)}


def is_offered(loader: Loader, request: Request) -> bool:
    """Whether no `enabled = no` rules out the backend that would serve it."""
    return loader.config.enabled(_server(loader, request))


def is_redirected(loader: Loader, request: Request) -> bool:
    """Whether `served by` gives it to another route."""
    own = request.backend, str(request.device)
    return serving(loader.config, loader.registry, *own)[:2] != own


def _server(loader: Loader, request: Request) -> str:
    return serving(loader.config, loader.registry, request.backend, str(request.device)).name


def served_by(request: Request, route: Route | None) -> str:
    """The route's label, where that is not the one that the request names."""
    asked = request.backend if request.backend != table.MLAPI else table.DEFAULT_RUNTIME
    if route is None or (asked in (route.runtime, "auto") and request.device == route.device):
        return ""
    return route.label


def choices(
    loader: Loader, backend: str | None = None, device: str | None = None, redirected: bool = False
) -> list[Request]:
    """Every backend on each of its devices, CPUs first.

    Unless `backend` names it, one that is not enabled is left out, and without `redirected` so is
    one that another serves.
    """
    registry, npu = loader.registry, loader.config.section(NPU_SECTION).get("type")
    found = []
    for name in registry.names:
        declared = registry.backends[name].devices if name in registry.backends else ["cpu"]
        # Any NPU request is served by the [NPU backend] type, whichever backend it names.
        devices = set(declared) if npu and npu.value == name else set(declared) - {"npu"}
        found += [Request(name, each) for each in ({"npu"} if registry.is_npu(name) else devices)]
    found = [request for request in found if matches(request, backend, device)]
    if not found and (backend or device):
        raise errors.ConfigError(
            "No route has that --backend and --device. For the NPU, give only --device."
        )
    if (backend or "auto").strip().lower() == "auto":
        found = [r for r in found if is_offered(loader, r)]
        found = [r for r in found if redirected or not is_redirected(loader, r)]
    return sorted(found, key=lambda request: str(request.device))


def unlocked(loader: Loader) -> Loader:
    sections = {
        title: {key: setting for key, setting in settings.items() if key != "locked"}
        for title, settings in loader.config.sections.items()
    }
    return Loader(replace(loader.config, sections=sections))


def status_of(error: errors.InferenceEngineError) -> str:
    """A word or two for a table."""
    return next((word for kind, word in _STATUSES if isinstance(error, kind)), "failed")


def tolerance_of(source: Source, device: str, options: Mapping[str, Any]) -> Tolerance:
    """The widest that any model in the source calls for."""
    models = (model for form in source.forms for model in models_of(form))
    return max(route_tolerance(model, options, device) for model in models)


class Contender(Runner):
    """One route with a model loaded, in a worker, and with no fallback behind it.

    `route` and all times are those that an app would get: where the app would run it in its own
    process, the times are taken inside the worker. `timeout` and `load_timeout` are in seconds.
    The INI's `locked` holds against the request's options, and not against the tool's `own`.
    """

    route: Route
    #: Before this contender's own limits, so with the timeouts that an app would have.
    configured: Route
    load_seconds: float

    def __init__(
        self,
        loader: Loader,
        request: Request,
        timeout: float | None,
        load_timeout: float | None,
        **own: Any,
    ) -> None:
        source = request.source
        assert source is not None
        candidate = next(loader.candidates(request))
        options = {**own, **candidate.request.options, **_BARE}
        if getattr(candidate.outcome, "isolation", None) == "service":
            options["isolation"] = "process"
        request, loader = replace(request, options=options), unlocked(loader)
        limits = {"timeout": timeout, "load_timeout": load_timeout}
        binding = loader.bind(request)
        self.configured = binding.route
        #: The seconds that calls of `run` have taken: by their inputs' shapes, the last, and all.
        self.times: dict[object, list[float]] = {}
        self.last = self.spent = 0.0
        self._held: Session | Runner
        if binding.route.isolation == "process":
            start = time.perf_counter()
            self._held = loader.load(request.on(source, **limits))
            self.route, self.load_seconds = self._held.route, time.perf_counter() - start
        else:
            factory = f"{TimedSession.__module__}:{TimedSession.__name__}"
            argument = pickle.dumps((loader.config, request))
            self._held = binding.worker(**limits).host(source.name, factory, argument)
            loaded, self.load_seconds = self._held.info["route"], self._held.info["load_seconds"]
            self.route = replace(
                binding.route,
                version=loaded["version"],
                provider=loaded["provider"],
                reasons=tuple(loaded["reasons"]),
                shares=FrozenDict(loaded["shares"]),
            )
        self.tolerance = tolerance_of(source, self.route.device, self.route.options)
        self.inputs, self.outputs = self._held.inputs, self._held.outputs
        self.stateful = self._held.stateful

    def timed(self, inputs: Sequence[Array], count: int = 1) -> tuple[list[Array], float]:
        """The outputs of the last of `count` runs, and the seconds that one took on average."""
        if isinstance(self._held, Session):
            return timed_runs(self._held, inputs, count)
        *outputs, seconds = self._held.run([*inputs, np.array(count)])
        return outputs, float(seconds)

    def run(self, inputs: Sequence[Array], out: Sequence[Array] | None = None) -> list[Array]:
        outputs, seconds = self.timed(inputs)
        self.times.setdefault(tuple(shapes_of(inputs)), []).append(seconds)
        self.last, self.spent = seconds, self.spent + seconds
        return deliver(outputs, out)

    def reset(self) -> None:
        self._held.reset()

    def close(self) -> None:
        self._held.close()


def runs_in(seconds: float, each: float) -> int:
    """How many runs of `each` seconds fill `seconds`: at least one."""
    return max(1, int(seconds / max(each, 1e-7)))
