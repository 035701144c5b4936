"""Request → Runner, through the fallbacks that someone declared."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from inference_engine._util.frozen import FrozenDict
from inference_engine._util.log import warn
from inference_engine.config.reader import Config, read_config
from inference_engine.dispatch.binding import Binding
from inference_engine.dispatch.registry import discover
from inference_engine.dispatch.request import Request
from inference_engine.dispatch.route import Route, with_reasons
from inference_engine.dispatch.routing import Candidate, Router
from inference_engine.errors import ConfigError, InferenceEngineError, ModelError, RouteGivenUpError
from inference_engine.models.reader import read_source
from inference_engine.models.source import ModelPath, Package, Source, formats_of
from inference_engine.runner import Model, Runner
from inference_engine.session.checks import changed_meaning
from inference_engine.session.session import Session, checked_profiler
from inference_engine.tensors import Signature

if TYPE_CHECKING:
    from inference_engine.session.profiler import Profiler
    from inference_engine.verification.reference import Reference

ConfigSource = Config | str | os.PathLike[str] | None


class Loader:
    """Serves requests by one configuration. Several can live in one process.

    The board's service has one that is `serving`, for which `isolation = service` means a worker.
    """

    def __init__(self, config: ConfigSource = None, *, serving: bool = False) -> None:
        self.serving = serving
        self.config = config if isinstance(config, Config) else read_config(config)
        self.registry = discover()

    def read(self, model: ModelPath | Source) -> Source:
        return model if isinstance(model, Source) else read_source(model, self.registry.formats)

    def candidates(self, request: Request) -> Iterator[Candidate]:
        return Router(request, self.config, self.registry, self.serving).candidates()

    def route(self, request: Request, *, installed: bool = False) -> Route:
        """The first route that is allowed, and `installed` if asked. No runtime is loaded."""
        attempts = _Attempts()
        for candidate in self.candidates(request):
            try:
                route = self.bind(candidate).route if installed else _route_of(candidate)
            except InferenceEngineError as error:
                attempts.failed(candidate, error)
            else:
                return with_reasons(route, attempts.explain(candidate))
        raise attempts.error()

    def bind(self, wanted: Request | Candidate) -> Binding:
        """A candidate, or a request's first, made ready. Else the error that rules it out."""
        candidate = next(self.candidates(wanted)) if isinstance(wanted, Request) else wanted
        return Binding(_route_of(candidate), self.registry)

    def load(self, request: Request, profiler: Profiler | None = None) -> Session:
        failover = _Failover(self, request, checked_profiler(profiler))
        return Session(*failover.next(), failover.next, failover.source, profiler)

    def open(self, request: Request) -> tuple[Runner, Route]:
        """What `load` would wrap in a session, for the caller to close."""
        return _Failover(self, request, None).next()


def _route_of(candidate: Candidate) -> Route:
    if not isinstance(candidate.outcome, Route):
        raise candidate.outcome
    return candidate.outcome


class _Attempts:
    """The candidates that could not serve, kept to explain a fallback or the final error."""

    def __init__(self) -> None:
        self._failures: list[tuple[str, InferenceEngineError]] = []

    def failed(self, candidate: Candidate, error: InferenceEngineError) -> None:
        # A copy, since the traceback would keep a half-loaded runtime alive.
        self._failures.append((candidate.label, error.reworded(error.reason)))

    def explain(self, candidate: Candidate) -> list[str]:
        if not self._failures:
            return []
        reasons = [f"{label} cannot serve: {error}" for label, error in self._failures]
        return [*reasons, f"{candidate.allowed_by}, so it falls back to {candidate.label}."]

    def error(self, kind: type[InferenceEngineError] | None = None) -> InferenceEngineError:
        first = self._failures[0][1]
        kind = kind or type(first)
        if len(self._failures) == 1:
            return kind(first.reason, **first.fields())
        causes = (f"- {label}: {error}".replace("\n", "\n  ") for label, error in self._failures)
        transient = any(error.transient for _, error in self._failures)
        return kind("\n".join(["No route can serve this request:", *causes]), transient=transient)


class _Failover:
    """Opens one request's candidates in turn: at load, and again when a route is given up."""

    def __init__(self, loader: Loader, request: Request, profiler: Profiler | None) -> None:
        assert request.source is not None
        self.source = request.source
        self._loader, self._request, self._profiler = loader, request, profiler
        # All are routed now, so that a fallback's faulty settings show at load.
        self._waiting = list(_distinct(loader.candidates(request)))
        self._attempts = _Attempts()
        self._serving: Candidate | None = None
        #: The tensors that the app was told of, once a route has served.
        self._promised: Signature | None = None

    def next(self, cause: InferenceEngineError | None = None) -> tuple[Runner, Route]:
        """The next route that works. `cause` is why the one that was serving no longer does."""
        if self._serving is not None and cause is not None:
            self._attempts.failed(self._serving, cause)
            self._serving = None
        original = None
        while self._waiting:
            candidate = self._waiting[0]  # It keeps its place if Ctrl-C ends the attempt.
            try:
                runner, route = self._open(candidate)
                self._hold_to_promise(runner, route)
            except InferenceEngineError as error:
                if isinstance(error, ConfigError) and self._promised is None:
                    raise
                self._attempts.failed(self._waiting.pop(0), error)
                original = error.__cause__
                continue
            for warning in candidate.warnings:
                warn(f"{self.source.name}: {warning}")
            if history := self._attempts.explain(candidate):
                warn(f"{self.source.name}: {' '.join(history)}")
            self._serving = self._waiting.pop(0)
            return runner, with_reasons(route, history)
        kind = None if self._promised is None else RouteGivenUpError
        raise self._attempts.error(kind) from original

    def _hold_to_promise(self, runner: Runner, route: Route) -> None:
        """A descriptor's files may differ, and the app's arrays must go on meaning the same."""
        tensors = Signature(inputs=tuple(runner.inputs), outputs=tuple(runner.outputs))
        if self._promised is None:
            self._promised = tensors
        elif change := changed_meaning(self._promised, tensors, route.options["float_io"]):
            runner.close()
            raise ModelError(f"It cannot take over a running session, because {change}.")

    def _open(self, candidate: Candidate) -> tuple[Runner, Route]:
        with self._phase("bind"):
            binding = self._loader.bind(candidate)
        form = next(f for f in self.source.forms if formats_of(f) <= binding.backend.format_names)
        with self._phase("load"):
            runner, notes = self._open_form(binding, form)
        info = runner.info
        signature = form.signature if isinstance(form, Model) else None
        whole = {binding.label: signature.operators} if signature and signature.operators else {}
        return runner, replace(
            with_reasons(binding.route, after=[*info.get("notes", ()), *notes]),
            version=info.get("version") or binding.probe.version,
            provider=info.get("provider"),
            shares=FrozenDict(info.get("shares") or whole),
        )

    def _open_form(self, binding: Binding, form: Model | Package) -> tuple[Runner, list[str]]:
        options = binding.route.options
        entries = [*options["op_fallback"], *(entry for _, entry in options["op_backends"])]
        if isinstance(form, Package) or _may_need_plan(binding, form, bool(entries)):
            from inference_engine.plans.compiler import Compiler

            return Compiler(binding, self._bind_all(entries), self._reference()).open(form)
        notes = (
            [f"The {form.format} format cannot be split, so no operator moves."] if entries else []
        )
        if options["verify"] != "no":
            from inference_engine.verification.verify import open_verified

            runner, verdict = open_verified(binding, form, self._reference())
            return runner, [*notes, verdict]
        return binding.open(form), notes

    def _bind_all(self, entries: Sequence[str]) -> dict[str, Binding | InferenceEngineError]:
        # Routed without the model, since a part of it may be converted for another backend.
        loader = self._loader
        request = Request(options=self._request.options)
        router = Router(request, loader.config, loader.registry, serving=True)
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


def _may_need_plan(binding: Binding, model: Model, splitting: bool) -> bool:
    if binding.backend.takes_irregular_graphs and not splitting:
        return False
    from inference_engine.models.tflite.irregular import GRAPH_FORMATS, irregularities

    return model.format in GRAPH_FORMATS and (splitting or bool(irregularities(model)))


def _distinct(candidates: Iterator[Candidate]) -> Iterator[Candidate]:
    """Skips a fallback that would do exactly what an earlier candidate did."""
    seen: list[object] = []
    for candidate in candidates:
        identity: object = candidate.label
        if isinstance(route := candidate.outcome, Route):
            identity = route.runtime, route.device, {**route.options, "fallback": ()}
        if identity not in seen:
            seen.append(identity)
            yield candidate
