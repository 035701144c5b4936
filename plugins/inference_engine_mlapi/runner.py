"""Chooses who serves an MLAPI route: the platform's ML API, or the runtime's own plugin."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from inference_engine.errors import BackendUnavailableError, ModelError
from inference_engine.runner import Model, Runner, RunnerSpec, open_runner
from inference_engine_mlapi.library import Library

#: Only the platform's filter can run this format.
_PLATFORM_ONLY = "nb"


def open_filter(model: Model, device: str, options: Mapping[str, Any]) -> Runner:
    provider, missing = options.get("provider", "auto"), options.get("builtin_unavailable")
    if provider == "builtin":
        return _open_builtin(model, device, options, "The provider is set to builtin.")
    if provider == "auto" and options.get("filter") == "triv2" and not missing:
        why = "The plugin's own driver binding uses every TRIV2 device, and the ML API only one."
        return _open_builtin(model, device, options, why)
    library = None
    try:
        library = Library(options.get("mlapi_library"))

        from inference_engine_mlapi.provider import open_platform

        has_builtin = provider == "auto" and not missing
        return open_platform(library, model, device, options, has_builtin=has_builtin)
    except (BackendUnavailableError, ModelError) as error:
        kind, why = type(error), str(error)
    if model.format == _PLATFORM_ONLY:
        raise kind(f"{model.name} needs the platform ML API with its vivante filter. {why}")
    if library is None and options.get("mlapi_library"):
        raise kind(f"{why} Correct the `mlapi library` option.")
    if provider == "platform":
        raise kind(f"{why} With provider = auto, the built-in filter would be tried.")
    return _open_builtin(model, device, options, why)


def _open_builtin(model: Model, device: str, options: Mapping[str, Any], why: str) -> Runner:
    if missing := options.get("builtin_unavailable"):
        raise BackendUnavailableError(f"{missing} {why}", code="not-installed")
    spec = RunnerSpec(runner=options["builtin"], model=model, device=device, options=options)
    runner = open_runner(spec)
    notes = [f"{why} So the built-in filter serves it.", *runner.info.get("notes", ())]
    runner.info = {**runner.info, "provider": "builtin", "notes": notes}
    return runner
