"""The two calls that an app starts with."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from inference_engine.models.source import ModelPath
from inference_engine.routing.request import Request
from inference_engine.routing.route import Route
from inference_engine.session.loader import ConfigSource, Loader
from inference_engine.session.session import Session

if TYPE_CHECKING:
    from inference_engine.session.profiler import Profiler


def load(
    model: ModelPath,
    backend: str = "auto",
    device: str | Sequence[str] | None = None,
    *,
    config: ConfigSource = None,
    profiler: Profiler | None = None,
    signature: str | None = None,
    **options: Any,
) -> Session:
    """Load a model on the route that the INI gives this request.

    `model` is a path, several where the format needs them, or bytes. `device` is cpu, gpu or npu,
    or a list such as "npu,cpu" to try in order. `signature` names the file's entry point. An option
    is an INI key with underscores, or `float_io`; it wins over the INI unless that locks it. The
    INI is read anew unless `config` is a Config.
    """
    loader = Loader(config)
    request = Request(backend, device, options)
    return loader.load(request.on(loader.read(model, signature, request)), profiler)


def route(
    backend: str = "auto",
    device: str | Sequence[str] | None = None,
    *,
    model: ModelPath | None = None,
    config: ConfigSource = None,
    signature: str | None = None,
    **options: Any,
) -> Route:
    """Say what `load` would try first, and why, without loading any runtime."""
    loader = Loader(config)
    source = None if model is None else loader.read(model, signature, peek=True)
    return loader.route(Request(backend, device, options, source))
