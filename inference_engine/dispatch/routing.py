"""(request, Config) → Route. It decides and explains; it loads nothing and prints nothing."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from inference_engine._util.frozen import FrozenDict
from inference_engine._util.text import did_you_mean, listing
from inference_engine.config import options as opts
from inference_engine.config.reader import MODEL_PREFIX, NPU_SECTION, Config, Setting
from inference_engine.dispatch import table
from inference_engine.dispatch.registry import Registry
from inference_engine.dispatch.request import Request
from inference_engine.dispatch.route import Route
from inference_engine.errors import (
    BackendUnavailableError,
    ConfigError,
    InferenceEngineError,
    ModelError,
)
from inference_engine.models.source import formats_of
from inference_engine.plugin import Backend, Option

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
#: Keys that choose the route, and are no option of it.
_SELECTORS = ("type", "backend", "device")


class Candidate(NamedTuple):
    """One way to serve a request: a route, or the error that rules it out.

    `allowed_by` cites who asked for it to be tried, and is empty for the first choice.
    """

    label: str
    outcome: Route | InferenceEngineError
    allowed_by: str = ""


class Router:
    """Routes one request. A slip in the request's backend or options is a ConfigError at once."""

    def __init__(self, request: Request, config: Config, registry: Registry) -> None:
        if not isinstance(request.backend, str):
            raise ConfigError(
                f'backend must be a name such as "{table.DEFAULT_RUNTIME}", '
                f"not {request.backend!r}."
            )
        self._request, self._config, self._registry = request, config, registry
        self._name = request.backend.strip().lower()
        if self._name != "auto":
            registry.check_name(self._name)
        self._core = opts.core_options(registry.names) | {"float_io": opts.FLOAT_IO}
        self._model_name = request.source.name if request.source else "a model"
        if request.section is not None:
            self._model = config.section(MODEL_PREFIX + request.section)
        else:
            self._model = config.model_section(self._model_name) if request.source else {}
        self._npu = config.section(NPU_SECTION).get("type")
        self._call = self._call_settings()

    def candidates(self) -> Iterator[Candidate]:
        """Everything that may serve the request, in order: each device, then its fallbacks."""
        devices, asked = self._devices()
        for position, device in enumerate(devices):
            reasons = [f"{asked}."] if asked and self._request.device is None else []
            name = self._choose(device, reasons) if self._name == "auto" else self._name
            device = device or self._registry.default_device(name)
            settings = self._settings(name, device, primary=True)
            yield self._candidate(name, device, settings, reasons, asked if position else "")
            if fallback := settings.get("fallback"):
                for entry in fallback.value:
                    yield self.entry(entry, fallback.citation)

    def entry(self, entry: str, allowed_by: str = "") -> Candidate:
        """A NAME[/device] of `fallback`, `op fallback` or `op backends`."""
        named = Request.parse(entry)
        device = str(named.device or self._registry.default_device(named.backend))
        settings = self._settings(named.backend, device, primary=False)
        settings.pop("fallback", None)
        return self._candidate(named.backend, device, settings, [], allowed_by)

    def _call_settings(self) -> dict[str, Setting]:
        names, settings = self._registry.names, {}
        for key, value in self._request.options.items():
            key = key.lower()
            receivers = [self._core[key]] if key in self._core else []
            receivers = receivers or self._registry.options_named(key, self._name, *names)
            if not receivers:
                known = sorted(self._registry.options(*names) | self._core)
                raise ConfigError(
                    f"{key}= is not an option.{did_you_mean(key, known)} "
                    f"The options are {listing(known)}."
                )
            if value is not None or key.endswith("timeout"):
                settings[key] = _from_call(key, value, receivers)
        return settings

    def _devices(self) -> tuple[tuple[str | None, ...], str]:
        if self._request.device is not None:
            option = Option(name="device", type=opts.devices)
            asked = _from_call("device", self._request.device, [option])
        elif self._name == "auto" and "device" in self._model:
            asked = self._model["device"]
        else:
            return (None,), ""
        return asked.value, asked.citation

    def _choose(self, device: str | None, reasons: list[str]) -> str:
        """The name that `auto` stands for."""
        registry, named = self._registry, self._model.get("backend")
        if named and named.value != "auto":
            wrong_device = registry.is_npu(named.value) and device not in (None, "npu")
            if not wrong_device:
                reasons.append(f"{named.citation}, which auto follows.")
                return str(named.value)
        own_npu = str(self._npu.value) if self._npu else None
        if device == "npu":
            return own_npu or "auto"
        ranked = [n for n in registry.ranked() if self._request.is_read_by(registry.backends[n])]
        readers = [n for n in ranked if not registry.is_npu(n) or (n, device) == (own_npu, None)]
        able = [name for name in readers if device in (None, *registry.backends[name].devices)]
        for name in able:
            options = {key: setting.value for key, setting in self._config.section(name).items()}
            if not registry.probe(name, options).unavailable:
                what = self._model_name
                reasons.append(f"auto chose {name}, the first installed backend that reads {what}.")
                return name
        # None is installed. The platform's ML API may yet serve it; if not, its error says why.
        return [*able, *readers, *ranked, table.DEFAULT_RUNTIME][0]

    def _on_npu(self, name: str, device: str) -> bool:
        return device == "npu" or self._registry.is_npu(name)

    def _settings(self, name: str, device: str, primary: bool) -> dict[str, Setting]:
        """The call wins over the model's section, which wins over the backend's."""
        if npu := self._on_npu(name, device):
            sections = [NPU_SECTION, *([self._npu.value] if self._npu else [])]
        else:
            sections = [table.DEFAULT_RUNTIME, name] if name == table.MLAPI else [name]
        settings = {k: s for title in sections for k, s in self._config.section(title).items()}
        named = self._model.get("backend")
        if primary and (named is None or named.value in (name, "auto")):
            settings |= self._model
        settings |= {key: each for key, each in self._call.items() if primary or key in _CARRIED}
        chosen = settings.get("api_framework")
        if (
            npu
            or (self._registry.fixed_framework(name) or (chosen and chosen.value)) == table.MLAPI
        ):
            return {**self._config.section(table.MLAPI), **settings}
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
        plugin = table.MLAPI if framework == table.MLAPI else runtime
        self._registry.get(plugin)
        backend = self._registry.get(runtime)
        self._check_able(backend, device)

        values = self._values(plugin, runtime, settings, reasons)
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

    def _values(
        self, plugin: str, runtime: str, settings: Mapping[str, Setting], reasons: list[str]
    ) -> dict[str, Any]:
        """Every option's value, parsed by the backend that receives it.

        Where the framework and the runtime each have an option of one name, the framework's is
        kept as `PLUGIN.KEY`.
        """
        receivers = {
            key: [(key, option)] for key, option in self._registry.options(runtime).items()
        }
        for key, option in self._registry.options(plugin).items() if plugin != runtime else ():
            slot = f"{plugin}.{key}" if key in receivers else key
            receivers.setdefault(key, []).append((slot, option))
        receivers |= {key: [(key, option)] for key, option in self._core.items()}
        values = {slot: option.default for each in receivers.values() for slot, option in each}
        for key, setting in settings.items():
            if key == "api_framework" or (key in _SELECTORS and key not in receivers):
                continue
            refusals = []
            for slot, option in receivers.get(key, ()):
                try:
                    values[slot] = setting.value
                    if key not in self._core and setting.text is not None:
                        values[slot] = opts.parse_value(option, setting.text, setting.directory)
                except ValueError as error:
                    values[slot] = option.default
                    refusals.append(error)
                else:
                    reasons.append(f"{setting.citation}.")
                    break
            else:
                if refusals and setting is self._call.get(key):
                    raise ConfigError(f"{setting.citation}, which for {runtime} {refusals[0]}")
                reasons.append(f"{setting.citation}, which this route has no use for.")
        return values

    def _rule(self, name: str, device: str, settings: dict[str, Setting]) -> tuple[str, str, str]:
        """The routing table: the framework, the runtime, and the reason."""
        if self._on_npu(name, device):
            by_name = self._registry.is_npu(name)
            if self._npu is None:
                types = listing((each.upper() for each in self._registry.npu_types), "or")
                allowing = 'backend="auto", device="npu,cpu"' if by_name else 'device="npu,cpu"'
                raise BackendUnavailableError(
                    f"This platform has no NPU: {self._config.title} has no [NPU backend] type.",
                    advice=f"Set that to {types}, or allow the CPU with {allowing}.",
                )
            if by_name and name != self._npu.value:
                raise BackendUnavailableError(
                    f"{self._npu.citation}, so this platform has no {name.upper()} NPU.",
                    advice='Ask for device="npu" to get whichever it has.',
                )
            why = f"{self._npu.citation}; NPUs are served through MLAPI."
            return table.MLAPI, self._npu.value, why
        if name == table.MLAPI:
            runtime = table.DEFAULT_RUNTIME
            return name, runtime, f"The backend {name} means {runtime} through MLAPI."
        if fixed := self._registry.fixed_framework(name):
            how = "through MLAPI" if fixed == table.MLAPI else "by Internal"
            return fixed, name, f"{name.upper()} is always served {how}."
        if framework := settings.get("api_framework"):
            return framework.value, name, f"{framework.citation}."
        why = (
            f"Internal is the default: {self._config.title} has no [{name.upper()}] API framework."
        )
        return "internal", name, why

    def _check_able(self, backend: Backend, device: str) -> None:
        if device not in backend.devices:
            raise BackendUnavailableError(
                f"{backend.name} does not run on the {device.upper()}.",
                advice=f"Ask for {listing(sorted(backend.devices), 'or')}, or for another backend.",
            )
        reads, source = self._request.is_read_by, self._request.source
        if source and not reads(backend):
            formats = listing(sorted(frozenset().union(*map(formats_of, source.forms))))
            readers = [name for name, each in self._registry.backends.items() if reads(each)]
            raise ModelError(
                f"{source.name} is in the {formats} format, which {backend.name} does not read.",
                advice=f"Ask for {listing(readers, 'or')}." if readers else "No plugin here does.",
            )


def _from_call(key: str, value: Any, receivers: Sequence[Option]) -> Setting:
    citation, text = f"{key}={value!r}", opts.as_text(value)
    try:
        relative = any(option.path for option in receivers) and not os.path.isabs(text)
        directory = os.path.abspath("") if relative else ""
        parsed = opts.parse_for_any(receivers, text, directory)
    except (ValueError, OSError) as error:
        raise ConfigError(f"{citation} {error}") from None
    return Setting(parsed, f"The call sets {citation}", text=text, directory=directory)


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
        "every MLAPI route does": values["api_framework"] == table.MLAPI,
        "a timeout is set": values["timeout"] is not None,
        "another Python is named": values["python"] is not None,
        f"the {backend.name} plugin asks for one": _wants(backend.wants_worker, device),
    }
    if cause := next((cause for cause, holds in causes.items() if holds), None):
        reasons.append(f"It runs in a worker process, because {cause}.")
    return "process" if cause else "none"
