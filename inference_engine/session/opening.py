"""Opens a model on one route: which file, whole or as a plan, verified, watched and explained."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from inference_engine._util.frozen import FrozenDict
from inference_engine.config.reader import Config
from inference_engine.errors import (
    BackendUnavailableError,
    ConfigError,
    InferenceEngineError,
    ModelError,
    one_line,
)
from inference_engine.isolation.binding import Binding
from inference_engine.models.source import Package, Source, models_of
from inference_engine.routing.builds import (
    Build,
    builds_among,
    original_among,
)
from inference_engine.routing.request import Request
from inference_engine.routing.route import Route, with_reasons
from inference_engine.routing.router import Candidate, Router
from inference_engine.runner import Model, Runner
from inference_engine.session.failover import Opened

if TYPE_CHECKING:
    from inference_engine.session.loader import Loader
    from inference_engine.session.profiler import Profiler
    from inference_engine.verification.reference import Reference
    from inference_engine.verification.samples import Samples


@contextlib.contextmanager
def within_memory(name: str) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        advice = "Free some, or use a smaller model."
        raise ModelError(f"{name} needs more memory than is free.", advice=advice) from error


class _Loaded(NamedTuple):
    runner: Runner
    #: Sentences for its route.
    findings: list[str]
    verified: bool


class RouteOpener:
    """Opens the model of one request on any of its candidates."""

    def __init__(
        self, loader: Loader, request: Request, profiler: Profiler | None, watching: bool
    ) -> None:
        assert request.source is not None
        self.source = request.source
        self._loader, self._request = loader, request
        self._profiler, self._watching = profiler, watching

    def open(self, candidate: Candidate) -> Opened:
        route = candidate.route()
        with within_memory(self.source.name):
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
        refusal = None
        if binding.route.options["fast_math"]:
            try:
                fast = binding.with_fast_math()
                if _needs_plan(fast, build, bool(fast.route.options["op_backends"])):
                    raise ModelError("the model runs as a plan.")
                note = f"Fast math is in use: {fast.backend.fast_math[fast.route.device]}."
                return self._opened(fast, build, [*notes, note], self._open_whole(fast, build))
            except ConfigError:
                raise
            except InferenceEngineError as error:
                refusal = one_line(error.reason)
                notes = [*notes, f"Fast math is not used: {refusal}"]
        opened = self._opened(binding, build, notes, self._open_usually(binding, build))
        return opened._replace(route=replace(opened.route, fast_math_refusal=refusal))

    def _opened(self, binding: Binding, build: Build, notes: list[str], loaded: _Loaded) -> Opened:
        runner, findings, verified = loaded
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

    def _open_usually(self, binding: Binding, build: Build) -> _Loaded:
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
            return _Loaded(
                *Compiler(binding, bound, self._reference(), readers).open(form, samples)
            )
        loaded = self._open_whole(binding, build)
        if entries:
            format = models_of(form)[0].format
            what = "A compiled file" if build.original else f"The {format} format"
            loaded.findings.insert(0, f"{what} cannot be split, so no operator moves.")
        return loaded

    def _open_whole(self, binding: Binding, build: Build) -> _Loaded:
        route, (file,) = binding.route, models_of(build.file)
        must_verify = route.fast_math and not self._request.judges_fast_math
        if route.options["verify"] == "no" and not must_verify:
            return _Loaded(binding.open(file), [], False)
        from inference_engine.verification.verify import Standard, open_verified

        original = build.original or file
        standard = Standard(self._reference(), original, self._samples(route, original))
        runner, finding = open_verified(binding, file, standard)
        return _Loaded(runner, [finding.text], finding.compared)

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
        request = Request(options=self._request.options)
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
