"""(request, Config) → Route. It decides and explains; it loads nothing and prints nothing."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from inference_engine._util.frozen import FrozenDict
from inference_engine._util.text import listing
from inference_engine.config import options as opts
from inference_engine.config import table
from inference_engine.config.registry import Registry
from inference_engine.config.settings import MODEL_PREFIX, NPU_SECTION, Config, Setting, serving
from inference_engine.errors import (
    BackendUnavailableError,
    ConfigError,
    InferenceEngineError,
    ModelError,
)
from inference_engine.models.formats import KNOWN_FORMATS
from inference_engine.models.markers import built_for
from inference_engine.models.source import formats_of
from inference_engine.plugin import HALVES, Backend
from inference_engine.routing.builds import builds_among, check_built_for, foreign_kernels
from inference_engine.routing.layers import WORKER_KEYS, Layers, from_call, is_set
from inference_engine.routing.request import Request, reads, samples_path
from inference_engine.routing.route import Route


class Candidate(NamedTuple):
    """One way to serve a request: a route, or the error that rules it out.

    `allowed_by` cites who asked for it to be tried, and is empty for the first choice.
    """

    label: str
    outcome: Route | InferenceEngineError
    allowed_by: str = ""
    #: What the app should be told if this one serves.
    warnings: tuple[str, ...] = ()
    #: This one alone as a request, without the model, for the service to route by its own INI.
    request: Request = Request()

    def route(self) -> Route:
        """Its route, or else its error is raised."""
        if not isinstance(self.outcome, Route):
            # A copy, or each attempt would add to one traceback.
            raise self.outcome.reworded(self.outcome.reason)
        return self.outcome


class Router:
    """Routes one request. A slip in the request's backend or options is a ConfigError at once.

    For the board's service, which is `serving`, every route has a worker.
    """

    def __init__(
        self, request: Request, config: Config, registry: Registry, serving: bool = False
    ) -> None:
        if not isinstance(request.backend, str):
            raise ConfigError(f'backend must be a name such as "tflite", not {request.backend!r}.')
        self._request, self._config, self._registry = request, config, registry
        self._in_service = serving
        self._name = request.backend.strip().lower()
        if self._name != "auto":
            registry.check_name(self._name)
        self._model_name = request.source.name if request.source else "a model"
        if request.section is not None:
            self._model = config.section(MODEL_PREFIX + request.section)
        else:
            self._model = config.model_section(self._model_name) if request.source else {}
        self._npu = config.section(NPU_SECTION).get("type")
        self._layers = Layers(config, registry, self._model, self._name, request.options)
        self._compiled = self._layers.compiled(self._model_name) if request.source else None

    def candidates(self) -> Iterator[Candidate]:
        """Everything that may serve the request, in order: each device, then its fallbacks."""
        devices, asked = self._devices()
        for position, device in enumerate(devices):
            reasons = [f"{asked}."] if asked and self._request.device is None else []
            name = self._choose(device, reasons) if self._name == "auto" else self._name
            device = device or self._registry.default_device(name)
            candidate, fallback = self._candidate(name, device, True, reasons)
            named = device if self._request.device is not None else None
            request = replace(candidate.request, backend=self._name, device=named)
            yield candidate._replace(allowed_by=asked if position else "", request=request)
            if fallback:
                yield from (self.entry(entry, fallback.citation) for entry in fallback.value)

    def entry(self, entry: str, allowed_by: str = "") -> Candidate:
        """A NAME[/device] of `fallback`, `op fallback` or `op backends`."""
        named = Request.parse(entry)
        device = str(named.device or self._registry.default_device(named.backend))
        return self._candidate(named.backend, device, False, [])[0]._replace(allowed_by=allowed_by)

    def _devices(self) -> tuple[tuple[str | None, ...], str]:
        if self._request.device is not None:
            asked = from_call("device", self._request.device, [opts.DEVICE])
        elif self._name == "auto" and "device" in self._model:
            asked = self._model["device"]
        else:
            return (None,), ""
        return asked.value, asked.citation

    def _choose(self, device: str | None, reasons: list[str]) -> str:
        """The name that `auto` stands for."""
        registry, named = self._registry, self._model.get("backend")
        if named and named.value != "auto":
            served = serving(self._config, registry, named.value, device)
            if self._layers.disabling(served.name, served.device):
                reasons.append(f"{named.citation}, but that backend is not enabled.")
            elif device in (None, "npu") or not registry.is_npu(named.value):
                reasons.append(f"{named.citation}, which auto follows.")
                return str(named.value)
        # An NPU may be chosen only if it is the board's own, and no other device was asked for.
        npu: str | None = self._npu.value if self._npu and device in (None, "npu") else None
        if device == "npu" or (npu and npu in built_for(self._request.forms, registry.backends)):
            return npu or "auto"
        ranked = [name for name in registry.ranked() if self.reads(name)]
        readers = [name for name in ranked if name == npu or not registry.is_npu(name)]
        able = [name for name in readers if device in (None, *registry.backends[name].devices)]
        enabled = list(filter(self._config.enabled, able))
        for name in enabled:
            served = serving(self._config, registry, name, device)
            runtime, settings = served.name, self._layers.settings(name, served, primary=True)[0]
            options = {key: each.value for key, each in settings.items()}
            usable = self._config.enabled(runtime) and self._has_file_for(runtime, options)
            # The service has runtimes of its own, and its client needs none.
            remote = options.get("isolation") == "service" and not self._in_service
            if usable and (remote or not registry.probe(runtime, options).unavailable):
                what = self._model_name
                reasons.append(f"auto chose {name}, the first installed backend that reads {what}.")
                return name
        # None is installed. The platform's ML API may yet serve it; if not, its error says why.
        return next(iter(enabled or able or readers or ranked), table.DEFAULT_RUNTIME)

    def _has_file_for(self, name: str, options: Mapping[str, Any]) -> bool:
        """Of a descriptor's files, those that it reads may all be for some NPU."""
        backend, forms = self._registry.backends.get(name), self._request.forms
        if backend is None or len(forms) < 2 or foreign_kernels(backend, options):
            return self.reads(name)
        npus = built_for([form for form in forms if reads(backend, form)], self._registry.backends)
        return self.reads(name) and (not npus or name in npus)

    def reads(self, name: str) -> bool:
        """Whether this backend reads the model, or the file that was compiled from it."""
        backend = self._registry.backends.get(name)
        return self._request.is_read_by(backend) or self._reads_compiled(backend)

    def _reads_compiled(self, backend: Backend | None) -> bool:
        """By the file's extension. Of an unknown one, only the loader can tell, by the content."""
        if backend is None or self._compiled is None or not self._compiled.value:
            return False
        file, formats = self._compiled.value[0].lower(), (*KNOWN_FORMATS, *self._registry.formats)
        names = {format.name for format in formats if file.endswith(tuple(format.extensions))}
        return not names or not names.isdisjoint(backend.format_names)

    def _candidate(
        self, asked: str, device: str, primary: bool, reasons: list[str]
    ) -> tuple[Candidate, Setting | None]:
        """The candidate, and the setting that names its fallbacks."""
        label = f"{asked}/{device}"
        served = serving(self._config, self._registry, asked, device)
        name, served_on, steps = served.name, served.device, served.steps
        if redirected := (name, served_on) != (asked, device):
            reasons += [f"{step.citation}." for step in steps]
        settings, overruled = self._layers.settings(asked, served, primary)
        reasons += overruled
        outcome: Route | InferenceEngineError
        try:
            if off := self._layers.disabling(name, served_on):
                raise BackendUnavailableError(
                    f"{off.citation}, so {name} is not offered on this platform.",
                    advice="Ask for auto or another backend, or let `served by` name one for it.",
                )
            outcome = replace(self._route(name, served_on, settings, reasons), backend=asked)
        except (BackendUnavailableError, ModelError) as error:
            how = "".join(f"{step.citation}, but " for step in steps[-1:] if redirected)
            outcome = error.reworded(how + error.reason)
        request = Request(asked, device, self._layers.of_the_call(settings))
        return Candidate(label, outcome, "", tuple(overruled), request), settings.get("fallback")

    def _route(
        self, name: str, device: str, settings: dict[str, Setting], reasons: list[str]
    ) -> Route:
        framework, runtime, why = self._rule(name, device, settings)
        reasons.append(why)
        plugin = table.MLAPI if framework == table.MLAPI else runtime
        self._registry.get(plugin)  # It raises where that is missing or broken.
        backend = self._registry.get(runtime)
        self._check_able(runtime, backend, device)

        settings = {key: each for key, each in settings.items() if key != "compiled"}
        needs_compiled = device == "npu" or not self._request.is_read_by(backend)
        if self._compiled and needs_compiled and self._reads_compiled(backend):
            settings["compiled"] = self._compiled
        elif self._compiled:
            reasons.append(f"{self._compiled.citation}, but this route runs the app's own file.")
        values = self._layers.values(plugin, runtime, settings, reasons)
        forms, takes_any = self._request.forms, bool(foreign_kernels(backend, values))
        # A library that the INI names, or another backend in a plan, may have the NPU's operator.
        if not (takes_any or values["op_fallback"] or values["op_backends"] or values["compiled"]):
            check_built_for(forms, backend, self._registry, self._npu.value if self._npu else None)
        if (chosen := settings.get("api_framework")) and chosen.value != framework:
            reasons.append(f"{chosen.citation}, which cannot apply to this request.")
        values["api_framework"] = framework
        isolation = "process"
        if not self._in_service:
            isolation = _isolation(backend, device, values, settings, reasons)
        if isolation == "process" and "timeout" not in settings:
            values["timeout"] = opts.WORKER_TIMEOUT
            if backend.enforces_timeout:  # Its driver may want a default of its own.
                values["timeout_is_default"] = True
        if isolation == "none" and "load_timeout" in settings:
            reasons.append("Without a worker, nothing holds the load itself to its load timeout.")
        if values["verify"] == "auto":
            builds = builds_among(forms, backend, takes_any, self._registry)
            is_compiled = values["compiled"] or any(build.original for build in builds)
            formats = {format for form in forms for format in formats_of(form)}
            is_reference = device == "cpu" and formats and formats <= set(backend.reference_for)
            doubted = _wants(backend.wants_verify, device) and not is_reference
            wanted = doubted or takes_any or is_compiled
            samples = samples_path(self._request.source, self._model, values)
            has_samples = samples and not backend.reference_for
            values["verify"] = "yes" if wanted or has_samples else "no"
        can_halve = device != "cpu" or backend.fast_math.get(device) == HALVES
        return Route(
            backend=name,
            device=device,
            framework=framework,
            plugin=plugin,
            runtime=runtime,
            isolation=isolation,
            options=FrozenDict(values),
            reasons=tuple(reasons),
            half_precision=can_halve and bool(values.get("allow_fp16")),
        )

    def _rule(self, name: str, device: str, settings: dict[str, Setting]) -> tuple[str, str, str]:
        """The routing table: the framework, the runtime, and the reason."""
        by_name = self._registry.is_npu(name)
        if by_name or device == "npu":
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
            return name, table.DEFAULT_RUNTIME, "The backend mlapi means tflite through MLAPI."
        if fixed := self._registry.fixed_framework(name):
            return fixed, name, f"{name.upper()} is always served {table.SERVED[fixed]}."
        if framework := settings.get("api_framework"):
            return framework.value, name, f"{framework.citation}."
        key = f"[{name.upper()}] API framework"
        return "internal", name, f"Internal is the default: {self._config.title} has no {key}."

    def _check_able(self, name: str, backend: Backend, device: str) -> None:
        if device not in backend.devices:
            raise BackendUnavailableError(
                f"{name} does not run on the {device.upper()}.",
                advice=f"Ask for {listing(sorted(backend.devices), 'or')}, or for another backend.",
            )
        if not self.reads(name):
            formats = listing(sorted(frozenset().union(*map(formats_of, self._request.forms))))
            readers = list(filter(self.reads, self._registry.backends))
            readers = [each for each in readers if not self._registry.is_npu(each)] or readers
            raise ModelError(
                f"{self._model_name} is in the {formats} format, which {name} does not read.",
                advice=f"Ask for {listing(readers, 'or')}." if readers else "No plugin here does.",
            )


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
        for key in WORKER_KEYS:
            if is_set(values[key]) and not (key == "timeout" and backend.enforces_timeout):
                raise ConfigError(
                    f"{settings[key].citation}, which needs a worker for {backend.name}. "
                    f"{settings['isolation'].citation}, which forbids one. Remove one of the two."
                )
    if values["isolation"] != "auto":
        return str(values["isolation"])
    keys = [key for key in WORKER_KEYS if is_set(values[key])] + foreign_kernels(backend, values)
    if values["api_framework"] == table.MLAPI:
        cause = "every MLAPI route does"
    elif keys:
        cause = f"`{opts.spelled(keys[0])}` is set"
    elif _wants(backend.wants_worker, device):
        cause = f"the {backend.name} plugin asks for one"
    else:
        return "none"
    reasons.append(f"It runs in a worker process, because {cause}.")
    return "process"
