"""Request → Runner, through the fallbacks that someone declared."""

from __future__ import annotations

import os
from collections.abc import Iterator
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
    InferenceEngineError,
    ModelError,
)
from inference_engine.isolation.binding import Binding
from inference_engine.models.files import Opener, hold_file, peek_file
from inference_engine.models.formats import identify
from inference_engine.models.forms import read_form
from inference_engine.models.reader import name_of, read_source
from inference_engine.models.signatures import choose, entry_points
from inference_engine.models.source import ModelPath, Source, models_of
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
from inference_engine.runner import Model
from inference_engine.session.failover import FailoverRunner, Failures, combined, explained
from inference_engine.session.faults import FaultLog, Faults
from inference_engine.session.opening import RouteOpener, within_memory
from inference_engine.session.session import Session, checked_profiler

if TYPE_CHECKING:
    from inference_engine.session.profiler import Profiler

ConfigSource = Config | str | os.PathLike[str] | None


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
        with within_memory("The model"):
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
                route = self.check(candidate) if installed else candidate.route()
            except InferenceEngineError as error:
                failures.append((candidate.label, error))
            else:
                return with_reasons(route, explained(failures, candidate))
        raise combined(failures)

    def check(self, candidate: Candidate) -> Route:
        """Its route, if what that needs is here. Else the error that rules it out."""
        if (route := candidate.route()).isolation != "service":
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
        if (route := candidate.route()).isolation == "service":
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
        backend = self.registry.get(route.runtime)
        npu = self.config.section(NPU_SECTION).get("type")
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
        runner = self.open(request, checked_profiler(profiler), watching=True)
        place = next(n for n, form in enumerate(source.forms) if form is runner.serving.form)
        loaded = slice(place, place + 1)
        source = source._replace(forms=source.forms[loaded], files=source.files[loaded])
        session = Session(runner, source, profiler)
        Cache.at(runner.serving.route.options["cache"]).prune()
        return session

    def open(
        self, request: Request, profiler: Profiler | None = None, *, watching: bool = False
    ) -> FailoverRunner:
        """What `load` wraps in a session, for the caller to close. `watching` adds spot checks."""
        opener = RouteOpener(self, request, profiler, watching)
        name = opener.source.name
        return FailoverRunner(name, self.candidates(request), opener.open, Faults(name, self._log))
