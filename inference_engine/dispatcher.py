"""Route → Runner, through the fallbacks that someone declared."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from inference_engine.config.reader import Config, read_config
from inference_engine.contract import changed_meaning
from inference_engine.errors import ConfigError, InferenceEngineError, ModelError, RouteGivenUpError
from inference_engine.frozen import FrozenDict
from inference_engine.log import warn
from inference_engine.models.source import ModelPath, Package, Source, formats_of, read_source
from inference_engine.registry import discover
from inference_engine.routing import Candidate, Request, Route, Router, with_reasons
from inference_engine.runner import Model, Runner
from inference_engine.session import Session, checked_profiler
from inference_engine.target import Target, probe
from inference_engine.tensors import TensorSpec

if TYPE_CHECKING:
    from inference_engine.profiler import Profiler
    from inference_engine.verification.verify import Reference

ConfigSource = Config | str | os.PathLike[str] | None


class Dispatcher:
    """Serves requests by one configuration. Several can live in one process."""

    def __init__(self, config: ConfigSource = None) -> None:
        self.config = config if isinstance(config, Config) else read_config(config)
        self.registry = discover()

    def read(self, model: ModelPath | Source) -> Source:
        return model if isinstance(model, Source) else read_source(model, self.registry.formats)

    def router(
        self, backend: str, device: Any, options: Mapping[str, Any], source: Source | None = None
    ) -> Router:
        request = Request(backend, device, options)
        if source is not None:
            forms = tuple(map(formats_of, source.forms))
            request = request._replace(model_name=source.name, formats=forms)
        return Router(request, self.config, self.registry, self._installed)

    def route(
        self, backend: str, device: Any, options: Mapping[str, Any], source: Source | None = None
    ) -> Route:
        """The first route that the configuration allows. No runtime is loaded."""
        attempts = _Attempts()
        for candidate in self.router(backend, device, options, source).candidates():
            if isinstance(candidate.outcome, Route):
                return with_reasons(candidate.outcome, attempts.explain(candidate))
            attempts.failed(candidate, candidate.outcome)
        raise attempts.error()

    def bind(self, backend: str, device: Any) -> Route:
        """The first route whose runtime is installed, for a request that has no model yet."""
        attempts = _Attempts()
        for candidate in self.router(backend, device, {}).candidates():
            try:
                return with_reasons(self.target(candidate).route, attempts.explain(candidate))
            except InferenceEngineError as error:
                attempts.failed(candidate, error)
        raise attempts.error()

    def target(self, candidate: Candidate) -> Target:
        """The candidate made ready, or the error that rules it out."""
        if not isinstance(candidate.outcome, Route):
            raise candidate.outcome
        return Target(candidate.outcome, self.registry)

    def load(
        self,
        model: ModelPath | Source,
        backend: str,
        device: Any,
        options: Mapping[str, Any],
        profiler: Profiler | None = None,
    ) -> Session:
        source = self.read(model)
        succession = _Succession(self, source, backend, device, options, checked_profiler(profiler))
        return Session(*succession.next(), succession.next, source, profiler)

    def open(
        self, source: Source, backend: str, device: Any, options: Mapping[str, Any]
    ) -> tuple[Runner, Route]:
        """What `load` would wrap in a session, for the caller to close."""
        return _Succession(self, source, backend, device, options, None).next()

    def _installed(self, name: str) -> bool:
        options = {key: option.default for key, option in self.registry.options(name).items()}
        options |= {key: setting.value for key, setting in self.config.section(name).items()}
        return not probe(self.registry.get(name), options).unavailable


class _Attempts:
    """The candidates that could not serve, kept to explain a fallback or the final error."""

    def __init__(self) -> None:
        self._failures: list[tuple[str, type[InferenceEngineError], str]] = []

    def failed(self, candidate: Candidate, error: InferenceEngineError) -> None:
        # Not the error itself, whose traceback would keep a half-loaded runtime alive.
        self._failures.append((candidate.label, type(error), str(error)))

    def explain(self, candidate: Candidate) -> list[str]:
        if not self._failures:
            return []
        reasons = [f"{label} cannot serve: {message}" for label, _, message in self._failures]
        return [*reasons, f"{candidate.allowed_by}, so it falls back to {candidate.label}."]

    def error(self, kind: type[InferenceEngineError] | None = None) -> InferenceEngineError:
        _, first_kind, message = self._failures[0]
        if len(self._failures) > 1:
            causes = (
                f"- {label}: {text}".replace("\n", "\n  ") for label, _, text in self._failures
            )
            message = "\n".join(["No route can serve this request:", *causes])
        return (kind or first_kind)(message)


class _Succession:
    """Opens one request's candidates in turn: at load, and again when a route is given up."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        source: Source,
        backend: str,
        device: Any,
        options: Mapping[str, Any],
        profiler: Profiler | None,
    ) -> None:
        self._dispatcher, self._source, self._profiler = dispatcher, source, profiler
        self._options = options
        router = dispatcher.router(backend, device, options, source)
        # All are routed now, so that a fallback's faulty settings show at load.
        self._waiting = list(_distinct(router.candidates()))
        self._attempts = _Attempts()
        self._serving: Candidate | None = None
        #: The tensors that the app was told of, once a route has served.
        self._promised: tuple[TensorSpec, ...] | None = None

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
            if history := self._attempts.explain(candidate):
                warn(f"{self._source.name}: {' '.join(history)}")
            self._serving = self._waiting.pop(0)
            return runner, with_reasons(route, history)
        kind = None if self._promised is None else RouteGivenUpError
        raise self._attempts.error(kind) from original

    def _hold_to_promise(self, runner: Runner, route: Route) -> None:
        """A descriptor's files may differ, and the app's arrays must go on meaning the same."""
        specs = (*runner.inputs, *runner.outputs)
        if self._promised is None:
            self._promised = specs
        elif change := changed_meaning(self._promised, specs, route.options["float_io"]):
            runner.close()
            raise ModelError(f"It cannot take over a running session, because {change}.")

    def _open(self, candidate: Candidate) -> tuple[Runner, Route]:
        with self._phase("bind"):
            target = self._dispatcher.target(candidate)
        form = next(f for f in self._source.forms if formats_of(f) <= target.backend.format_names)
        with self._phase("load"):
            runner, notes = self._open_form(target, form)
        info = runner.info
        signature = form.signature if isinstance(form, Model) else None
        whole = {target.label: signature.operators} if signature and signature.operators else {}
        return runner, replace(
            with_reasons(target.route, after=[*info.get("notes", ()), *notes]),
            version=info.get("version") or target.probe.version,
            provider=info.get("provider"),
            shares=FrozenDict(info.get("shares") or whole),
        )

    def _open_form(self, target: Target, form: Model | Package) -> tuple[Runner, list[str]]:
        options = target.route.options
        splitting = bool(options["op_fallback"] or options["op_backends"])
        if isinstance(form, Package) or _may_need_plan(target, form, splitting):
            from inference_engine.runtime.compiler import Compiler

            return Compiler(target, self._entry, self._reference()).open(form)
        notes = [f"The {form.format} format cannot be split, so no operator moves."] * splitting
        if options["verify"] == "yes":
            from inference_engine.verification.verify import open_verified

            runner, verdict = open_verified(target, form, self._reference())
            return runner, [*notes, verdict]
        return target.open(form), notes

    def _entry(self, entry: str) -> Target:
        # Routed without the model, since a part of it may be converted for this backend.
        router = self._dispatcher.router("auto", None, self._options)
        return self._dispatcher.target(router.entry(entry))

    def _reference(self) -> Reference:
        from inference_engine.verification.verify import Reference

        return Reference(self._dispatcher.config, self._dispatcher.registry)

    def _phase(self, name: str) -> contextlib.AbstractContextManager[None]:
        return self._profiler.phase(name) if self._profiler else contextlib.nullcontext()


def _may_need_plan(target: Target, model: Model, splitting: bool) -> bool:
    if target.backend.takes_irregular_graphs and not splitting:
        return False
    from inference_engine.runtime.scan import GRAPH_FORMATS, irregularities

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
