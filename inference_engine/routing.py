"""(request, Config) → Route. It decides and explains; it loads nothing and prints nothing."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from inference_engine.config import options as opts
from inference_engine.config.reader import NPU_SECTION, Config, Setting
from inference_engine.errors import (
    BackendUnavailableError,
    ConfigError,
    InferenceEngineError,
    ModelError,
)
from inference_engine.frozen import FrozenDict
from inference_engine.plugin import Backend, Option
from inference_engine.registry import STANDARD_NAMES, Registry
from inference_engine.wording import did_you_mean, listing

_AUTO_ORDER = ("tflite", "one", "opencv", "armnn")
#: Options of the call that also hold for a fallback. The rest belong to the backend it named.
_CARRIED = {
    "threads",
    "timeout",
    "load_timeout",
    "isolation",
    "give_up_after",
    "verify",
    "float_io",
}


@dataclass(frozen=True, kw_only=True)
class Route:
    """What serves a request, and why.

    `version`, `provider` and `shares` are known only after loading, so only a session's route has
    them. `shares` is how many of the model's operators each backend runs.
    """

    backend: str
    device: str
    framework: str
    plugin: str
    runtime: str
    isolation: str
    options: Mapping[str, Any] = field(default_factory=FrozenDict)
    reasons: tuple[str, ...] = ()
    version: str | None = None
    provider: str | None = None
    shares: Mapping[str, int] = field(default_factory=FrozenDict)

    def to_dict(self) -> dict[str, Any]:
        """Plain data, fit for JSON."""
        return {**vars(self), "options": dict(self.options), "shares": dict(self.shares)}

    def __str__(self) -> str:
        framework = "MLAPI" if self.framework == "mlapi" else "Internal"
        text = f"{self.backend}/{self.device} -> {framework}"
        text += f" ({self.provider})" if self.provider else ""
        text += f" -> {self.runtime}" + (f" ({self.version})" if self.version else "")
        text += ", in a worker" if self.isolation == "process" else ", in process"
        if len(self.shares) > 1:
            text += "; operators: " + ", ".join(f"{k} {n}" for k, n in self.shares.items())
        return text


class Request(NamedTuple):
    """What an app asked for. `formats` holds, for each form of the model, the formats in it."""

    backend: str = "auto"
    device: str | Collection[str] | None = None
    options: Mapping[str, Any] = FrozenDict()
    model_name: str | None = None
    formats: tuple[frozenset[str], ...] = ()


class Candidate(NamedTuple):
    """One way to serve a request: a route, or the error that rules it out.

    `allowed_by` cites who asked for it to be tried, and is empty for the first choice.
    """

    label: str
    outcome: Route | InferenceEngineError
    allowed_by: str = ""


class Router:
    """Routes one request. `installed` says whether a backend's runtime is here, for `auto`."""

    def __init__(
        self, request: Request, config: Config, registry: Registry, installed: Callable[[str], bool]
    ) -> None:
        if not isinstance(request.backend, str):
            raise ConfigError(f'backend must be a name such as "tflite", not {request.backend!r}.')
        self._request, self._config, self._registry = request, config, registry
        self._installed = installed
        self._name = request.backend.strip().lower()
        if self._name != "auto":
            registry.check_name(self._name)
        self._core = opts.core_options(registry.names) | {"float_io": opts.FLOAT_IO}
        self._model = config.model_section(request.model_name) if request.model_name else {}
        self._npu = config.section(NPU_SECTION).get("type")
        self._call = {key.lower(): value for key, value in request.options.items()}
        known = registry.options(*registry.names) | self._core
        if unknown := sorted(self._call.keys() - known.keys()):
            raise ConfigError(
                f"{unknown[0]}= is not an option.{did_you_mean(unknown[0], known)} "
                f"The options are {listing(sorted(known))}."
            )

    def candidates(self) -> Iterator[Candidate]:
        """Everything that may serve the request, in order: each device, then its fallbacks."""
        devices, asked = self._devices()
        for position, device in enumerate(devices):
            reasons = [f"{asked}."] if asked and self._request.device is None else []
            name = self._choose(device, reasons) if self._name == "auto" else self._name
            device = device or ("npu" if name in opts.NPUS else "cpu")
            settings = self._settings(name, device, primary=True)
            yield self._candidate(name, device, settings, reasons, asked if position else "")
            if fallback := settings.get("fallback"):
                for entry in fallback.value:
                    yield self.entry(entry, fallback.citation)

    def entry(self, entry: str, allowed_by: str = "") -> Candidate:
        """A NAME[/device] of `fallback`, `op fallback` or `op backends`."""
        name, _, device = entry.partition("/")
        device = device or ("npu" if name in opts.NPUS else "cpu")
        settings = self._settings(name, device, primary=False)
        settings.pop("fallback", None)
        return self._candidate(name, device, settings, [], allowed_by)

    def _devices(self) -> tuple[tuple[str | None, ...], str]:
        if self._request.device is not None:
            asked = _from_call(Option(name="device", type=opts.devices), self._request.device)
        elif self._name == "auto" and "device" in self._model:
            asked = self._model["device"]
        else:
            return (None,), ""
        return asked.value, asked.citation

    def _choose(self, device: str | None, reasons: list[str]) -> str:
        """The name that `auto` stands for."""
        named = self._model.get("backend")
        if named and named.value != "auto":
            wrong_device = named.value in opts.NPUS and device not in (None, "npu")
            if not wrong_device:
                reasons.append(f"{named.citation}, which auto follows.")
                return str(named.value)
        if device == "npu":
            return str(self._npu.value) if self._npu else "auto"
        order = [*_AUTO_ORDER, *([self._npu.value] if self._npu and device is None else [])]
        order += [name for name in self._registry.names if name not in STANDARD_NAMES]
        readers = [name for name in order if self._reads(self._registry.backends.get(name))]
        able = [n for n in readers if device in (None, *self._registry.backends[n].devices)]
        for name in able:
            if self._installed(name):
                what = self._request.model_name or "a model"
                reasons.append(f"auto chose {name}, the first installed backend that reads {what}.")
                return name
        # None is installed. The platform's ML API may yet serve it; if not, its error says why.
        others = [name for name in opts.NPUS if self._reads(self._registry.backends.get(name))]
        return [*able, *readers, *others, "tflite"][0]

    def _reads(self, backend: Backend | None) -> bool:
        forms = self._request.formats
        return backend is not None and (not forms or any(f <= backend.format_names for f in forms))

    def _runtime(self, name: str, device: str) -> str | None:
        if device == "npu" or name in opts.NPUS:
            return self._npu.value if self._npu else None
        return "tflite" if name == "mlapi" else name

    def _settings(self, name: str, device: str, primary: bool) -> dict[str, Setting]:
        """The call wins over the model's section, which wins over the backend's."""
        runtime = self._runtime(name, device) or ""
        npu = device == "npu" or name in opts.NPUS
        settings = dict(self._config.section(NPU_SECTION)) if npu else {}
        settings |= self._config.section(runtime)
        if name == "mlapi" and not npu:
            settings |= self._config.section(name)
        named = self._model.get("backend")
        if primary and (named is None or named.value in (name, "auto")):
            settings |= self._model
        declared = self._registry.options(*self._registry.names, "mlapi", runtime) | self._core
        for key, value in self._call.items():
            if (primary or key in _CARRIED) and (value is not None or key.endswith("timeout")):
                settings[key] = _from_call(declared[key], value)
        chosen = settings.get("api_framework")
        if npu or name in ("mlapi", "one") or (chosen and chosen.value == "mlapi"):
            return {**self._config.section("mlapi"), **settings}
        return settings

    def _candidate(
        self, name: str, device: str, settings: dict[str, Setting], reasons: list[str], by: str
    ) -> Candidate:
        try:
            outcome: Route | InferenceEngineError = self._route(name, device, settings, reasons)
        except (BackendUnavailableError, ModelError) as error:
            outcome = error
        return Candidate(f"{name}/{device}", outcome, by)

    def _route(
        self, name: str, device: str, settings: dict[str, Setting], reasons: list[str]
    ) -> Route:
        framework, runtime, why = self._rule(name, device, settings)
        reasons.append(why)
        plugin = "mlapi" if framework == "mlapi" else runtime
        self._registry.get(plugin)
        backend = self._registry.get(runtime)
        self._check_able(backend, device)

        declared = self._registry.options(plugin, runtime) | self._core
        values = {key: option.default for key, option in declared.items()}
        for key, setting in settings.items():
            if key in declared and key != "api_framework":
                values[key] = setting.value
                reasons.append(f"{setting.citation}.")
            elif key not in ("api_framework", "type", "backend", "device"):
                reasons.append(f"{setting.citation}, which this route has no use for.")
        if (chosen := settings.get("api_framework")) and chosen.value != framework:
            reasons.append(f"{chosen.citation}, which cannot apply to this request.")
        values["api_framework"] = framework
        isolation = _isolation(backend, device, values, settings, reasons)
        if isolation == "process" and "timeout" not in settings:
            values["timeout"] = opts.WORKER_TIMEOUT
        if isolation == "none" and "load_timeout" in settings:
            reasons.append("Without a worker, nothing holds the load itself to its load timeout.")
        if values["verify"] == "auto":
            values["verify"] = "yes" if _wants(backend.wants_verify, device) else "no"
        return Route(
            backend=name,
            device=device,
            framework=framework,
            plugin=plugin,
            runtime=runtime,
            isolation=isolation,
            options=FrozenDict(values),
            reasons=tuple(reasons),
        )

    def _rule(self, name: str, device: str, settings: dict[str, Setting]) -> tuple[str, str, str]:
        """The routing table: the framework, the runtime, and the reason."""
        if device == "npu" or name in opts.NPUS:
            if self._npu is None:
                raise BackendUnavailableError(
                    f"This platform has no NPU: {self._config.title} has no [NPU backend] type. "
                    "Set that to VIVANTE or TRIV2, or allow the CPU with "
                    + 'backend="auto", ' * (name in opts.NPUS)
                    + 'device="npu,cpu".'
                )
            if name in opts.NPUS and name != self._npu.value:
                raise BackendUnavailableError(
                    f"{self._npu.citation}, so this platform has no {name.upper()} NPU. Ask for "
                    'device="npu" to get whichever it has.'
                )
            return "mlapi", self._npu.value, f"{self._npu.citation}; NPUs are served through MLAPI."
        if name == "mlapi":
            return "mlapi", "tflite", "The backend mlapi means tflite through MLAPI."
        if name == "one":
            return "mlapi", "one", "ONE is always served through MLAPI."
        if framework := settings.get("api_framework"):
            return framework.value, name, f"{framework.citation}."
        why = (
            f"Internal is the default: {self._config.title} has no [{name.upper()}] API framework."
        )
        return "internal", name, why

    def _check_able(self, backend: Backend, device: str) -> None:
        if device not in backend.devices:
            raise BackendUnavailableError(
                f"{backend.name} does not run on the {device.upper()}. Ask for "
                f"{listing(sorted(backend.devices), 'or')}, or for another backend."
            )
        if not self._reads(backend):
            formats = listing(sorted(frozenset().union(*self._request.formats)))
            readers = [name for name, b in self._registry.backends.items() if self._reads(b)]
            way_out = f"Ask for {listing(readers, 'or')}." if readers else "No plugin here does."
            raise ModelError(
                f"{self._request.model_name} is in the {formats} format, which {backend.name} does "
                f"not read. {way_out}"
            )


def with_reasons(route: Route, before: Collection[str] = (), after: Collection[str] = ()) -> Route:
    return replace(route, reasons=(*before, *route.reasons, *after))


def _from_call(option: Option, value: Any) -> Setting:
    citation = f"{option.name}={value!r}"
    try:
        directory = os.path.abspath("") if option.path and not os.path.isabs(str(value)) else ""
        parsed = opts.parse_value(option, opts.as_text(value), directory)
    except (ValueError, OSError) as error:
        raise ConfigError(f"{citation} {error}") from None
    return Setting(parsed, f"The call sets {citation}")


def _wants(declared: bool | Collection[str], device: str) -> bool:
    return declared if isinstance(declared, bool) else device in declared


def _isolation(
    backend: Backend,
    device: str,
    values: Mapping[str, Any],
    settings: Mapping[str, Setting],
    reasons: list[str],
) -> str:
    if values["isolation"] == "none":
        for key in ("python",) if backend.enforces_timeout else ("python", "timeout"):
            if values[key] is not None:
                raise ConfigError(
                    f"{settings[key].citation}, which needs a worker for {backend.name}. "
                    f"{settings['isolation'].citation}, which forbids one. Remove one of the two."
                )
    if values["isolation"] != "auto":
        return str(values["isolation"])
    causes = {
        "every MLAPI route does": values["api_framework"] == "mlapi",
        "a timeout is set": values["timeout"] is not None,
        "another Python is named": values["python"] is not None,
        f"the {backend.name} plugin asks for one": _wants(backend.wants_worker, device),
    }
    if cause := next((cause for cause, holds in causes.items() if holds), None):
        reasons.append(f"It runs in a worker process, because {cause}.")
    return "process" if cause else "none"
