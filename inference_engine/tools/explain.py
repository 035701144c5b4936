"""The route of every backend and device, with its reasons. It loads no runtime."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import resources
from typing import Any, NamedTuple

from inference_engine.config.options import NPUS
from inference_engine.dispatcher import Dispatcher
from inference_engine.errors import ConfigError, InferenceEngineError
from inference_engine.models.source import Source
from inference_engine.routing import Candidate, Route, with_reasons


class Explanation(NamedTuple):
    """One request. `problem` says why it has no route, or why its route cannot work here."""

    request: str
    route: Route | None
    problem: str | None

    def to_dict(self) -> dict[str, Any]:
        return {**self._asdict(), "route": self.route and self.route.to_dict()}


def explain(
    dispatcher: Dispatcher,
    backend: str,
    device: str | None,
    options: Mapping[str, Any],
    source: Source | None = None,
) -> list[Explanation]:
    """What one request would try, in order: its route, then any fallbacks."""
    candidates = dispatcher.router(backend, device, options, source).candidates()
    return [_explained(dispatcher, candidate) for candidate in candidates]


def explain_all(
    dispatcher: Dispatcher, device: str | None, options: Mapping[str, Any], source: Source | None
) -> list[Explanation]:
    """The first choice of every backend on each device that it has, and of any NPU request."""
    requests = []
    for name in dispatcher.registry.names:
        backend = dispatcher.registry.backends.get("tflite" if name == "mlapi" else name)
        devices = {"npu"} if name in NPUS else {"cpu", *(backend.devices if backend else ())}
        requests += [(name, each) for each in sorted(devices)]
    rows = []
    for name, each in [*requests, ("auto", "npu")]:
        if device is None or each in device.split(","):
            try:
                row = explain(dispatcher, name, each, options, source)[0]
            except ConfigError as error:
                row = Explanation("", None, str(error))
            rows.append(row._replace(request=f"{'any' if name == 'auto' else name}/{each}"))
    return rows


def template() -> str:
    """The commented INI that ships with the package."""
    return resources.files("inference_engine.config").joinpath("template.ini").read_text("utf-8")


def _explained(dispatcher: Dispatcher, candidate: Candidate) -> Explanation:
    route = candidate.outcome if isinstance(candidate.outcome, Route) else None
    if route is not None and candidate.allowed_by:
        route = with_reasons(route, [f"{candidate.allowed_by}, so this is tried next."])
    try:
        dispatcher.target(candidate)
    except InferenceEngineError as error:
        return Explanation(candidate.label, route, str(error))
    return Explanation(candidate.label, route, None)
