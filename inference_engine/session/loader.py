"""Request → Runner, through the fallbacks that someone declared."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from inference_engine._util.frozen import FrozenDict
from inference_engine.cache import Cache
from inference_engine.config.options import WORKER_TIMEOUT
from inference_engine.config.reader import Config, read_config
from inference_engine.config.registry import discover
from inference_engine.config.settings import NPU_SECTION
from inference_engine.errors import (
    BackendUnavailableError,
    ConfigError,
    InferenceEngineError,
    ModelError,
)
from inference_engine.isolation.binding import Binding
from inference_engine.models.files import Opener, hold_file, peek_file
from inference_engine.models.formats import identify
from inference_engine.models.forms import read_form
from inference_engine.models.reader import name_of, read_source
from inference_engine.models.signatures import choose, entry_points
from inference_engine.models.source import ModelPath, Package, Source, models_of
from inference_engine.routing.builds import (
    Build,
    builds_among,
    check_built_for,
    foreign_kernels,
    original_among,
    standing_in,
)
from inference_engine.routing.request import Request, reads
from inference_engine.routing.route import Route, with_reasons
from inference_engine.routing.router import Candidate, Router
from inference_engine.runner import Model, Runner
from inference_engine.session.failover import FailoverRunner, Failures, Opened, combined, explained
from inference_engine.session.faults import FaultLog, Faults
from inference_engine.session.session import Session, checked_profiler

if TYPE_CHECKING:
    from inference_engine.session.profiler import Profiler
    from inference_engine.verification.reference import Reference
    from inference_engine.verification.samples import Samples

ConfigSource = Config | str | os.PathLike[str] | None
#: How the reason starts that says why.
NO_FAST_MATH = "Fast math is not used: "


class Loader:
    """Serves requests by one configuration. Several can live in one process.

    The board's service has one that is `serving`, for which every route has a worker.
    """

    def __init__(self, config: ConfigSource = None, *, serving: bool = False) -> None:
        self.serving = serving
        self.config = config if isinstance(config, Config) else read_config(config)
        self.registry = discover()
        self._log = FaultLog()

    def read(
        self,
        model: ModelPath | Source,
        signature: str | None = None,
        request: Request | None = None,
        *,
        peek: bool = False,
    ) -> Source:
        """Hold a model for this request. What is read with `peek` may be looked at, but not run."""
        if isinstance(model, Source):
            stored = model._replace(forms=model.files or model.forms)
            return model if signature is None else choose(stored, signature)
        placing = partial(self._place, request or Request(), name_of(model))
        opener = peek_file if peek else partial(hold_file, placing=placing)
        with _within_memory("The model"):
            return read_source(model, self.registry.formats, signature, opener)

    def cache(self, request: Request) -> Cache:
        """The one that the request's first route uses."""
        route = self._first_route(request)
        if route is not None:
            return Cache.at(route.options["cache"])
        named = self.config.settings().get("cache")
        return Cache.at(request.options.get("cache") or (named and named.value))

    def _first_route(self, request: Request) -> Route | None:
        outcomes = (candidate.outcome for candidate in self.candidates(request))
        return next((each for each in outcomes if isinstance(each, Route)), None)

    def _place(self, request: Request, name: str, head: bytes) -> tuple[Cache, bool]:
        """Where a large file's copy would lie, and whether the route's runtime would map it."""
        format = identify("", head, self.registry.formats)
        if format is None:
            return self.cache(request), False
        request = request.on(Source(name, (Model(format=format.name),)))
        route = self._first_route(request)
        if route is None or route.isolation == "service":
            return self.cache(request), False
        return self.cache(request), self.registry.get(route.runtime).maps_models

    def candidates(self, request: Request) -> Iterator[Candidate]:
        return Router(request, self.config, self.registry, self.serving).candidates()

    def route(self, request: Request, *, installed: bool = False) -> Route:
        """The first route that is allowed, and `installed` if asked. No runtime is loaded."""
        failures: Failures = []
        for candidate in self.candidates(request):
            try:
                route = self.check(candidate) if installed else _route_of(candidate)
            except InferenceEngineError as error:
                failures.append((candidate.label, error))
            else:
                return with_reasons(route, explained(failures, candidate))
        raise combined(failures)

    def check(self, candidate: Candidate) -> Route:
        """Its route, if what that needs is here. Else the error that rules it out."""
        if (route := _route_of(candidate)).isolation != "service":
            route = self.bind(candidate).route
            if route.options["compiled"]:
                self._compiled(route, peek_file)
            return route
        from inference_engine.isolation.service import unreachable

        if reason := unreachable(self.config):
            raise BackendUnavailableError(reason)
        return route

    def bind(self, wanted: Request | Candidate) -> Binding:
        """A candidate, or a request's first, made ready to open models without the service."""
        candidate = next(self.candidates(wanted)) if isinstance(wanted, Request) else wanted
        if (route := _route_of(candidate)).isolation == "service":
            timeout = route.options["timeout"] or WORKER_TIMEOUT
            options = FrozenDict(route.options, timeout=timeout)
            route = replace(route, isolation="process", options=options)
        return Binding(route, self.registry)

    def builds(self, route: Route, source: Source) -> list[Build]:
        """The files that may serve the model on this route, in the order in which to try them."""
        backend = self.registry.get(route.runtime)
        if not route.options["compiled"]:
            takes_any = bool(foreign_kernels(backend, route.options))
            return builds_among(source.forms, backend, takes_any, self.registry)
        original = original_among(source.forms, self.registry)
        if original is None:
            raise ModelError(
                f"`compiled` is set, but {source.name} is no plain model to hold that file to.",
                advice="Remove the key, or load the .tflite, .circle or .onnx that was compiled.",
            )
        placing = Cache.at(route.options["cache"]), backend.maps_models
        file = self._compiled(route, partial(hold_file, placing=lambda head: placing))
        entry = original.signature and original.signature.entry
        if entry in entry_points(file):
            (file,) = models_of(choose(Source(file.name, (file,)), entry).forms[0])
        return [standing_in(file, original, backend)]

    def _compiled(self, route: Route, opener: Opener) -> Model:
        backend, npu = (
            self.registry.get(route.runtime),
            self.config.section(NPU_SECTION).get("type"),
        )
        try:
            file = read_form(route.options["compiled"], self.registry.formats, opener)
            if not (isinstance(file, Model) and reads(backend, file)):
                raise ModelError(f"{backend.name} cannot read {file.name} as one model.")
            if not foreign_kernels(backend, route.options):
                check_built_for([file], backend, self.registry, npu.value if npu else None)
        except ModelError as error:
            raise error.reworded(f"`compiled` cannot be used: {error.reason}") from None
        return file

    def load(self, request: Request, profiler: Profiler | None = None) -> Session:
        source = request.source
        assert source is not None
        runner = self._failover(_Opener(self, request, checked_profiler(profiler), watching=True))
        place = next(n for n, form in enumerate(source.forms) if form is runner.serving.form)
        loaded = slice(place, place + 1)
        source = source._replace(forms=source.forms[loaded], files=source.files[loaded])
        session = Session(runner, source, profiler)
        Cache.at(runner.serving.route.options["cache"]).prune()
        return session

    def open(self, request: Request) -> FailoverRunner:
        """What `load` would wrap in a session, less any spot checks, for the caller to close."""
        return self._failover(_Opener(self, request, None, watching=False))

    def _failover(self, opener: _Opener) -> FailoverRunner:
        name, candidates = opener.source.name, self.candidates(opener.request)
        return FailoverRunner(name, candidates, opener.open, Faults(name, self._log))


def _route_of(candidate: Candidate) -> Route:
    if not isinstance(candidate.outcome, Route):
        # A copy, or each attempt would add to one traceback.
        raise candidate.outcome.reworded(candidate.outcome.reason)
    return candidate.outcome


@contextlib.contextmanager
def _within_memory(name: str) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        advice = "Free some, or use a smaller model."
        raise ModelError(f"{name} needs more memory than is free.", advice=advice) from error


class _Opener:
    """Opens the model of one request on any of its candidates."""

    def __init__(
        self, loader: Loader, request: Request, profiler: Profiler | None, *, watching: bool
    ) -> None:
        self._watching = watching
        assert request.source is not None
        self.source = request.source
        self._loader, self.request, self._profiler = loader, request, profiler

    def open(self, candidate: Candidate) -> Opened:
        route = _route_of(candidate)
        with _within_memory(self.source.name):
            if route.isolation != "service":
                return self._open_here(candidate)
            from inference_engine.isolation.service import connect

            request = replace(candidate.request, source=self.source)
            with self._phase("load"):
                runner, route = connect(request, route, self._loader.config)
            form = self._served_form(route)
            return Opened(runner, route, form, partial(self._samples, route, form))

    def _served_form(self, route: Route) -> Model | Package:
        """The one whose tensors the service shows."""
        registry, forms = self._loader.registry, self.source.forms
        if route.options["compiled"]:
            return original_among(forms, registry) or forms[0]
        backend = registry.backends.get(route.runtime)
        builds = builds_among(forms, backend, True, registry) if backend else []
        builds.sort(key=lambda build: build.file.name != route.file)
        return builds[0].shown if builds else forms[0]

    def _open_here(self, candidate: Candidate) -> Opened:
        with self._phase("bind"):
            binding = self._loader.bind(candidate)
        with self._phase("load"):
            *preferred, last = self._loader.builds(binding.route, self.source)
            notes: list[str] = []
            for build in preferred:
                try:
                    return self._open_build(binding, build, notes)
                except (ModelError, BackendUnavailableError) as error:
                    from inference_engine.verification.verify import FAILED

                    if error.transient or error.code == FAILED:
                        raise
                    notes.append(f"{build.file.name} was tried first. {error}")
            try:
                return self._open_build(binding, last, notes)
            except InferenceEngineError as error:
                if not notes:
                    raise
                raise error.reworded(error.reason, details=[*error.details, *notes]) from None

    def _open_build(self, binding: Binding, build: Build, notes: list[str]) -> Opened:
        """With fast math if that is asked for and does any good, and else as usual."""
        if binding.route.options["fast_math"]:
            try:
                fast = binding.with_fast_math()
                if _needs_plan(fast, build, bool(fast.route.options["op_backends"])):
                    raise ModelError("the model runs as a plan.")
                note = f"Fast math is in use: {fast.backend.fast_math[fast.route.device]}."
                return self._opened(fast, build, [*notes, note], *self._open_whole(fast, build))
            except ConfigError:
                raise
            except InferenceEngineError as error:
                notes = [*notes, NO_FAST_MATH + error.reason]
        return self._opened(binding, build, notes, *self._open_usually(binding, build))

    def _opened(
        self,
        binding: Binding,
        build: Build,
        notes: list[str],
        runner: Runner,
        findings: list[str],
        verified: bool,
    ) -> Opened:
        route, file, form = binding.route, build.file, build.shown
        if build.original or len(self.source.forms) > 1:
            route = replace(route, file=file.name)
        if build.original:
            from inference_engine.verification.wrapper import StandIn, tensors_of

            route = replace(route, compiled_tensors=tensors_of(runner))
            notes = [*notes, f"It runs {file.name}, the compiled form of {build.original.name}."]
            with contextlib.ExitStack() as stack:
                stack.callback(runner.close)
                runner = StandIn(runner, file.name, build.original) if build.stands_in else runner
                stack.pop_all()
        if route.options["spot_check"] and self._watching:
            from inference_engine.verification.spot_checks import watched

            runner = watched(runner, form, route, self._reference())
        info = runner.info
        signature = file.signature if isinstance(file, Model) else None
        whole = {binding.label: signature.operators} if signature and signature.operators else {}
        route = replace(
            with_reasons(route, after=[*notes, *info.get("notes", ()), *findings]),
            version=info.get("version") or binding.probe.version,
            provider=info.get("provider"),
            shares=FrozenDict(info.get("shares") or whole),
            verified=verified,
        )
        return Opened(runner, route, form, partial(self._samples, route, form))

    def _open_usually(self, binding: Binding, build: Build) -> tuple[Runner, list[str], bool]:
        """The runner, sentences for its route, and whether it is verified."""
        options, form = binding.route.options, build.file
        entries = [*options["op_fallback"], *(entry for _, entry in options["op_backends"])]
        if _needs_plan(binding, build, bool(entries)):
            from inference_engine.plans.compiler import Compiler

            # A package's models that this backend does not read go where auto would send them.
            own = binding.backend.format_names
            labels = {m.format: self._auto(m) for m in models_of(form) if m.format not in own}
            bound = self._bind_all([*entries, *labels.values()])
            readers = {format: bound[label] for format, label in labels.items()}
            samples = self._samples(binding.route, form)
            return Compiler(binding, bound, self._reference(), readers).open(form, samples)
        runner, notes, verified = self._open_whole(binding, build)
        if entries:
            what = (
                "A compiled file" if build.original else f"The {models_of(form)[0].format} format"
            )
            notes.insert(0, f"{what} cannot be split, so no operator moves.")
        return runner, notes, verified

    def _open_whole(self, binding: Binding, build: Build) -> tuple[Runner, list[str], bool]:
        route, (file,) = binding.route, models_of(build.file)
        must_verify = route.fast_math and not self.request.judges_fast_math
        if route.options["verify"] == "no" and not must_verify:
            return binding.open(file), [], False
        from inference_engine.verification.verify import Standard, open_verified

        original = build.original or file
        standard = Standard(self._reference(), original, self._samples(route, original))
        runner, finding = open_verified(binding, file, standard)
        return runner, [finding.text], finding.compared

    def _samples(self, route: Route, form: Model | Package) -> Samples:
        from inference_engine.verification.samples import Samples

        source = self.source._replace(forms=(form,))
        if route.isolation == "service":  # An app may have no right to read those of the INI.
            return Samples.of(source, Config(), {})
        return Samples.of(source, self._loader.config, route.options)

    def _auto(self, model: Model) -> str:
        request = Request(source=Source(model.name, (model,)), section="")
        return next(self._loader.candidates(request)).label

    def _bind_all(self, entries: Sequence[str]) -> dict[str, Binding | InferenceEngineError]:
        # Routed without the model, since a part of it may be converted for another backend.
        loader = self._loader
        request = Request(options=self.request.options)
        router = Router(request, loader.config, loader.registry, loader.serving)
        bound: dict[str, Binding | InferenceEngineError] = {}
        for entry in dict.fromkeys(entries):
            try:
                bound[entry] = loader.bind(router.entry(entry))
            except InferenceEngineError as error:
                bound[entry] = error
        return bound

    def _reference(self) -> Reference:
        from inference_engine.verification.reference import Reference

        return Reference(self._loader.config, self._loader.registry)

    def _phase(self, name: str) -> contextlib.AbstractContextManager[None]:
        return self._profiler.phase(name) if self._profiler else contextlib.nullcontext()


def _needs_plan(binding: Binding, build: Build, splitting: bool) -> bool:
    if isinstance(model := build.file, Package):
        return True
    if build.original or (binding.backend.takes_irregular_graphs and not splitting):
        return False
    from inference_engine.models.tflite.irregular import GRAPH_FORMATS, irregularities

    return model.format in GRAPH_FORMATS and (splitting or bool(irregularities(model)))
