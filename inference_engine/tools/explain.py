"""The route of every backend and device, with its reasons. It loads no runtime."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from inference_engine.config import table
from inference_engine.errors import ConfigError, InferenceEngineError
from inference_engine.routing.request import Request
from inference_engine.routing.route import Route, with_reasons
from inference_engine.routing.router import Candidate
from inference_engine.session.loader import Loader
from inference_engine.tools.routes import choices


class Explanation(NamedTuple):
    """One request. `problem` says why it has no route, or why its route cannot work here."""

    request: str
    route: Route | None
    problem: str | None

    def to_dict(self) -> dict[str, Any]:
        return {**self._asdict(), "route": self.route and self.route.to_dict()}


def explain(loader: Loader, request: Request) -> list[Explanation]:
    """What one request would try, in order: its route, then any fallbacks."""
    return [_explained(loader, candidate) for candidate in loader.candidates(request)]


def explain_all(loader: Loader, like: Request) -> list[Explanation]:
    """The first choice of every backend on each device that it has, and of any NPU request.

    `like` gives the model and the options, and any devices to keep to.
    """
    registry, wanted = loader.registry, []
    present = {request.backend for request in choices(loader, redirected=True)}
    for name in registry.names:
        if registry.is_npu(name) and name not in present and name not in table.STANDARD_NAMES:
            continue  # Of the many NPUs, only those that this board has.
        backend = registry.backends.get(table.DEFAULT_RUNTIME if name == table.MLAPI else name)
        devices = {registry.default_device(name), *(backend.devices if backend else ())}
        wanted += [(name, each) for each in sorted(devices)]
    rows = []
    for name, each in [*wanted, ("auto", "npu")]:
        if like.device is None or each in like.device:
            try:
                row = explain(loader, replace(like, backend=name, device=each))[0]
            except ConfigError as error:
                row = Explanation("", None, str(error))
            rows.append(row._replace(request=f"{'any' if name == 'auto' else name}/{each}"))
    return rows


def _explained(loader: Loader, candidate: Candidate) -> Explanation:
    route = candidate.outcome if isinstance(candidate.outcome, Route) else None
    if route is not None and candidate.allowed_by:
        route = with_reasons(route, [f"{candidate.allowed_by}, so this is tried next."])
    try:
        loader.check(candidate)
    except InferenceEngineError as error:
        return Explanation(candidate.label, route, str(error))
    return Explanation(candidate.label, route, None)
