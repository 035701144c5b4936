"""The routes that an INI file relies on."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from inference_engine.config.reader import MODEL_PREFIX, NPU_SECTION, Setting
from inference_engine.config.settings import DEFAULT_SECTION, SERVICE_SECTION
from inference_engine.routing.request import Request
from inference_engine.session.loader import Loader
from inference_engine.tools.routes import choices, is_offered


def named_routes(loader: Loader) -> dict[Request, str]:
    """Each with the citation of the first line that names it. A bare header names nothing."""
    registry, npu = loader.registry, loader.config.section(NPU_SECTION).get("type")
    named: dict[Request, str] = {}
    for title, settings in loader.config.sections.items():
        mentions = list(_listed(settings))
        if settings.keys() - {"enabled"} and title not in (DEFAULT_SECTION, SERVICE_SECTION):
            mentions[:0] = _own(title, settings, loader, npu)
        for request, setting in mentions:
            device = request.device or registry.default_device(request.backend)
            if device == "npu" and not registry.is_npu(request.backend) and npu:
                request = request if request.section else Request(npu.value)
            if is_offered(loader, request := replace(request, device=device)):
                named.setdefault(request, setting.citation)
    return named


def _own(
    title: str, settings: Mapping[str, Setting], loader: Loader, npu: Setting | None
) -> Iterator[tuple[Request, Setting]]:
    first = next(iter(settings.values()))
    if title == NPU_SECTION:
        yield Request("auto", "npu"), npu or first
    elif title.startswith(MODEL_PREFIX):
        backend, devices = settings.get("backend"), settings.get("device")
        name = backend.value if backend else "auto"
        # A section that only picks a route is checked by that route's own row.
        plain = name != "auto" and settings.keys() <= {"backend", "device", "threads"}
        section = None if plain else title.removeprefix(MODEL_PREFIX)
        for device in devices.value if devices else [None]:
            yield Request(name, device, section=section), devices or backend or first
    # One file may hold the settings of several NPUs, with `type` saying which this board has.
    elif not (loader.registry.is_npu(title) and npu and npu.value != title):
        yield [*choices(loader, title), Request(title, "npu")][0], first


def _listed(settings: Mapping[str, Setting]) -> Iterator[tuple[Request, Setting]]:
    for key in ("fallback", "op_fallback", "op_backends"):
        for entry in settings[key].value if key in settings else ():
            yield Request.parse(entry[1] if key == "op_backends" else entry), settings[key]
