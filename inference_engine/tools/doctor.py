"""Checks the INI, and really runs a model on each route."""

from __future__ import annotations

import contextlib
import itertools
import os
import platform
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from inference_engine._util.frozen import FrozenDict
from inference_engine._util.text import decode, listing
from inference_engine._util.version import VERSION
from inference_engine.config import syntax, tizen_lint
from inference_engine.config.options import WORKER_TIMEOUT
from inference_engine.config.reader import (
    ENVIRONMENT_VARIABLE,
    MAX_BYTES,
    SYSTEM_PATH,
)
from inference_engine.config.registry import discover
from inference_engine.errors import ConfigError, InferenceEngineError, ModelError
from inference_engine.inputs.patterns import seeded_inputs
from inference_engine.isolation.binding import NOT_INSTALLED
from inference_engine.models.source import ModelPath, Source
from inference_engine.models.tflite.irregular import GRAPH_FORMATS
from inference_engine.plugin import Backend
from inference_engine.routing.request import Request
from inference_engine.routing.route import Route
from inference_engine.runner import Model
from inference_engine.session.loader import Loader
from inference_engine.tools.baseline import open_baseline
from inference_engine.tools.deployed import FELL_BACK, ModelCheck, check_model, find_models
from inference_engine.tools.ini_routes import named_routes
from inference_engine.tools.known_answers import tiny_models
from inference_engine.tools.routes import UNAIDED, Contender, choices, matches, served_by, status_of
from inference_engine.verification.judge import judge
from inference_engine.verification.trials import Trial

#: The seconds after which a slow route gets no further input, and those for choosing the inputs.
_PATIENCE, _BASELINE_SECONDS = 2.0, 10.0


@dataclass
class Check:
    """One route. `status` is ok, answered or routed (no model was run), wrong, or why it failed."""

    request: str
    #: The INI line that relies on this route.
    named_by: str | None
    status: str = "ok"
    #: What was run, or what went wrong.
    detail: str = ""
    fix: str | None = None
    route: Route | None = None
    #: Whether it was given the user's own model.
    own_model: bool = False
    served_by: str | None = None

    @property
    def works(self) -> bool:
        return self.status in ("ok", "answered", "routed")


@dataclass
class Diagnosis:
    config: str | None
    versions: dict[str, str]
    config_error: str | None = None
    warnings: list[str] = field(default_factory=list)
    plugin_problems: list[str] = field(default_factory=list)
    tizen: list[tizen_lint.Finding] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    #: The drop-in files that were laid over `config`.
    drop_ins: list[str] = field(default_factory=list)
    models: list[ModelCheck] = field(default_factory=list)
    #: Why the diagnosis fails. Empty where it passes.
    failures: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return {
            **vars(self),
            "passed": not self.failures,
            "models": [vars(check) for check in self.models],
            "tizen": [finding._asdict() for finding in self.tizen],
            "checks": [vars(c) | {"route": c.route and c.route.to_dict()} for c in self.checks],
        }


class _Exercise(NamedTuple):
    """A model with its answers. `judge` is the route that gave them, unless they are trusted."""

    title: str
    source: Source
    trials: Sequence[Trial]
    judge: Request | None = None


def doctor(
    config: str | None = None,
    model: ModelPath | None = None,
    *,
    backend: str | None = None,
    device: str | None = None,
    signature: str | None = None,
    options: Mapping[str, Any] = FrozenDict(),
    folders: Sequence[str] = (),
    lint: bool = False,
    timeout: float = WORKER_TIMEOUT,
    strict: bool = False,
    progress: Callable[[str], None] = lambda doing: None,
) -> Diagnosis:
    """`model` takes the tiny model's place on every route that reads it.

    Each model in `folders` is loaded as an app would load it. `lint` loads nothing at all.
    `strict` also fails a warning, a line that Tizen reads otherwise, and any broken route.
    """
    versions = {"inference-engine": VERSION}
    versions |= {"Python": platform.python_version(), "NumPy": np.__version__}
    report = Diagnosis(None, versions | {platform.system(): platform.machine()})
    report.plugin_problems = [problem.reason for problem in discover().problems]
    try:
        loader = Loader(config)
    except ConfigError as error:
        report.config = config or os.environ.get(ENVIRONMENT_VARIABLE) or SYSTEM_PATH
        report.config_error, report.tizen = str(error), _lint(report.config)
        report.failures = ["The INI is not valid, so no route was tried."]
        return report
    report.config, report.warnings = loader.config.path, list(loader.config.warnings)
    report.tizen = _lint(report.config) if report.config else []
    report.drop_ins = [path for path in loader.config.files if path != report.config]
    paths = [path for folder in folders for path in find_models(folder, loader)]

    source = loader.read(model, signature, Request(options=options)) if model else None
    own = source and _own_exercise(loader, source, options, timeout)
    named = named_routes(loader)
    for subject in dict.fromkeys([*choices(loader, redirected=True), *named]):
        if matches(subject, backend, device):
            progress(str(subject))
            check = Check(str(subject), named.get(subject))
            examination = _Examination(loader, replace(subject, options=options), timeout, check)
            if lint:
                examination.route_only()
            else:
                examination.carry_out(own)
            check.served_by = served_by(subject, check.route) or None
            report.checks.append(check)
    for path in paths:
        progress(path)
        request = Request(backend or "auto", device, options)
        report.models.append(check_model(loader, path, request, timeout))
    report.failures = list(_failures(report, own, strict))
    report.failures += loader.config.near_misses
    if folders and not paths:
        report.failures.append(f"There is no model in {listing(folders, 'or')}.")
    return report


def _failures(report: Diagnosis, own: _Exercise | None, strict: bool) -> Iterator[str]:
    for check in (check for check in report.checks if not check.works):
        if check.named_by:
            yield f"{check.request} does not work, but {check.named_by} relies on it."
        elif check.status == "invalid":
            yield f"The settings for {check.request} cannot be applied."
        elif strict and check.status != "unavailable":
            yield f"{check.request} is installed, but does not work."
    if not any(check.works and check.own_model == bool(own) for check in report.checks):
        yield f"No route that was tried runs {own.title if own else 'a model'}."
    for model in report.models:
        if model.status not in ("ok", FELL_BACK):
            yield f"{model.path} does not load and run."
        elif strict and model.status == FELL_BACK:
            yield f"{model.path} runs only on a fallback, which --strict does not allow."
    if strict and (report.warnings or report.plugin_problems or report.tizen):
        yield "There are warnings, which --strict does not allow."


def _lint(path: str) -> list[tizen_lint.Finding]:
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return []
    with open(path, "rb") as file:
        data = file.read(MAX_BYTES)
    statements = None
    with contextlib.suppress(ConfigError):
        statements = syntax.parse(decode(data, "replace"), path)
    return tizen_lint.lint(data, statements)


def _own_exercise(
    loader: Loader, source: Source, options: Mapping[str, Any], timeout: float
) -> _Exercise:
    opening = open_baseline(
        loader,
        source,
        options,
        files=(),
        preprocess=None,
        limit=lambda: timeout,
        seconds=_BASELINE_SECONDS,
    )
    # Where no route runs it, each one's own row says why.
    with contextlib.suppress(ModelError), opening as baseline:
        by = None if baseline.plain else baseline.choice
        return _Exercise(source.name, source, baseline.trials, by)
    return _Exercise(source.name, source, ())


class _Examination:
    """Fills in the check of one route."""

    def __init__(self, loader: Loader, subject: Request, timeout: float, check: Check) -> None:
        self._loader, self._check, self._timeout = loader, check, timeout
        # Only the [model …] section under test applies, and to whichever model is run.
        self._request = replace(subject, section=subject.section or "")

    def route_only(self) -> None:
        """What the INI and the plugins' declarations rule out, on whichever machine."""
        check = self._check
        try:
            outcome = next(self._loader.candidates(self._request)).outcome
        except ConfigError as error:
            outcome = error
        if isinstance(outcome, Route):
            check.status, check.route = "routed", outcome
        else:
            check.status, check.detail = status_of(outcome), str(outcome)

    def carry_out(self, own: _Exercise | None) -> None:
        check, choice, backend, hinted = self._check, self._request, None, False
        try:
            binding = self._loader.bind(choice)
            check.route, backend = binding.route, binding.backend
            if own and choice.on(own.source).is_read_by(backend):
                check.own_model = True
                self._run(own)
            else:
                self._run_tiny(backend)
        except InferenceEngineError as error:
            check.status, check.detail = status_of(error), str(error)
            hinted = error.code == NOT_INSTALLED
        # Where a device is absent, or the model is the user's, the runtime is not at fault.
        absent = check.status == "unavailable" and choice.device != "cpu"
        if check.status == "invalid":
            return
        if check.own_model and not check.works and check.status != "unavailable":
            if backend and not backend.format_names.isdisjoint(GRAPH_FORMATS):
                check.fix = f"run: inference-engine compare MODEL --locate -b {choice.backend}"
        elif backend and not (check.works or absent or check.status == "timed out"):
            check.fix = (
                None
                if hinted or not backend.install
                else f"install the runtime again: {backend.install}"
            )

    def _run_tiny(self, backend: Backend) -> None:
        refusals = []
        for title, model, trial in tiny_models(backend.format_names, str(self._request.device)):
            try:
                self._run(_Exercise(title, Source(model.name, (model,)), [trial]))
                return
            except ModelError as error:  # Some accelerators take only floats, or only integers.
                refusals.append(error)
        if refusals:
            raise refusals[0]
        format = min(backend.format_names, default="")
        empty = Model(format=format, paths=(f"empty.{format}",))
        # A runner looks for its library and its device before it looks at the model.
        with contextlib.suppress(ModelError):
            self._open(Source(empty.name, (empty,))).close()
        self._check.status = "answered"
        self._check.detail = (
            f"Its runtime answered, but no model was run, as none can be built in the {format} "
            "format. For a full check, run: inference-engine doctor MODEL"
        )
        if self._check.route and self._check.route.options.get("provider") == "platform":
            self._check.detail = (
                "The platform's ML API has its filter, but neither the driver nor the device was "
                "reached, as that takes a model. To check them, run: inference-engine doctor MODEL"
            )

    def _run(self, exercise: _Exercise) -> None:
        check = self._check
        with self._open(exercise.source) as runner:
            check.route = runner.route
            trials = exercise.trials or [Trial(seeded_inputs(runner.inputs))]
            in_time = itertools.takewhile(lambda _: runner.spent <= _PATIENCE, trials)
            fault = judge(runner, in_time, runner.tolerance).fault
        if fault:
            check.status, check.detail = "wrong", f"On {exercise.title}, {fault}."
        elif not exercise.trials or exercise.judge == replace(
            self._request, section=None, options={}
        ):
            check.detail = f"ran {exercise.title}, with no reference for its answer"
        else:
            check.detail = f"{exercise.title}: " + (
                f"agrees with {exercise.judge}" if exercise.judge else "right answer"
            )

    def _open(self, source: Source) -> Contender:
        """The INI's own limits hold too: a route that cannot meet them is of no use to an app."""
        assert self._check.route is not None
        options = self._check.route.options
        run, load = (min(options[k] or np.inf, self._timeout) for k in ("timeout", "load_timeout"))
        return Contender(self._loader, self._request.on(source), run, load, **UNAIDED)
