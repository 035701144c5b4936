"""Which routes a tool tries, and words for what became of them."""

from __future__ import annotations

from dataclasses import replace

from inference_engine import errors
from inference_engine.config import table
from inference_engine.config.reader import NPU_SECTION
from inference_engine.config.settings import serving
from inference_engine.models.source import Source
from inference_engine.routing.request import Request
from inference_engine.routing.route import Route
from inference_engine.routing.router import Router
from inference_engine.session.loader import Loader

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


def reads(loader: Loader, request: Request, source: Source, runtime: str = "") -> bool:
    router = Router(request.on(source), loader.config, loader.registry)
    return router.reads(runtime or _server(loader, request))


def idle_backends(loader: Loader, source: Source) -> set[str]:
    """Those that do not read this model's format, and so need no row in a table."""
    return {each.backend for each in choices(loader) if not reads(loader, each, source)}


def is_offered(loader: Loader, request: Request) -> bool:
    """Whether no `enabled = no` rules out the backend that would serve it."""
    return loader.config.enabled(_server(loader, request))


def _is_redirected(loader: Loader, request: Request) -> bool:
    """Whether `served by` gives it to another route."""
    own = request.backend, str(request.device)
    return serving(loader.config, loader.registry, *own)[:2] != own


def _is_installed(loader: Loader, npu: str) -> bool:
    backend = loader.registry.backends.get(npu)
    options = {key: setting.value for key, setting in loader.config.settings(npu).items()}
    return bool(backend and backend.probe) and not loader.registry.probe(npu, options).unavailable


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
    one that another serves. Of the many NPUs, only the INI's and those that are installed count.
    """
    registry, npu = loader.registry, loader.config.section(NPU_SECTION).get("type")
    own, found = npu.value if npu else None, []
    for name in registry.names:
        declared = registry.backends[name].devices if name in registry.backends else ["cpu"]
        # Any NPU request is served by the [NPU backend] type, whichever backend it names.
        devices = set(declared) if name == own else set(declared) - {"npu"}
        found += [Request(name, each) for each in ({"npu"} if registry.is_npu(name) else devices)]
    found = [request for request in found if matches(request, backend, device)]
    if not found and (backend or device):
        raise errors.ConfigError(
            "No route has that --backend and --device. For the NPU, give only --device."
        )
    if (backend or "auto").strip().lower() == "auto":
        found = [r for r in found if is_offered(loader, r)]
        found = [r for r in found if redirected or not _is_redirected(loader, r)]
        found = [
            r
            for r in found
            if r.device != "npu" or r.backend == own or _is_installed(loader, r.backend)
        ]
        if not found and device == "npu":
            return [Request("auto", "npu")]  # Its error says how to name one.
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
