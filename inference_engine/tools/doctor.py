"""Checks the INI, and really runs a model on each route."""

from __future__ import annotations

import contextlib
import os
import platform
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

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
from inference_engine.errors import (
    BackendUnavailableError,
    ConfigError,
    InferenceEngineError,
    ModelError,
)
from inference_engine.inputs.patterns import seeded_inputs
from inference_engine.isolation.binding import NOT_INSTALLED
from inference_engine.models.source import ModelPath, Source
from inference_engine.models.tflite.irregular import GRAPH_FORMATS
from inference_engine.plugin import Backend
from inference_engine.routing.request import Request
from inference_engine.runner import Model
from inference_engine.session.loader import Loader
from inference_engine.tools.baseline import Baseline, open_baseline, samples_of
from inference_engine.tools.deployed import FELL_BACK, ModelCheck, check_model, find_models
from inference_engine.tools.ini_routes import named_routes
from inference_engine.tools.known_answers import tiny_models
from inference_engine.tools.routes import choices, matches, reads, served_by, status_of
from inference_engine.tools.survey import NOT_COMPARED, OK, Row, survey
from inference_engine.tools.timing import UNAIDED, TimedRoute
from inference_engine.verification.trials import KNOWN, Series

#: The seconds after which a slow route gets no further input, and those for choosing the inputs.
_PATIENCE, _BASELINE_SECONDS = 2.0, 10.0
#: The statuses of a route that works. With the last two, no model was run.
WORKING = OK, NOT_COMPARED, "answered", "routed"


@dataclass
class Diagnosis:
    """A check's `more` has the INI line that it is `named_by`, who it is `served_by`, a `fix`, and
    whether it was given the user's `own_model`.
    """

    config: str | None
    versions: dict[str, str]
    config_error: str | None = None
    warnings: list[str] = field(default_factory=list)
    plugin_problems: list[str] = field(default_factory=list)
    tizen: list[tizen_lint.Finding] = field(default_factory=list)
    checks: list[Row] = field(default_factory=list)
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
            "checks": [row.to_dict() | {"request": str(row)} for row in self.checks],
        }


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
    `strict` also fails a warning, a line that Tizen reads otherwise, any broken route, and a model
    that was not compared.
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
    named = named_routes(loader)
    with _own_baseline(loader, source, options, timeout) as own:
        for subject in dict.fromkeys([*choices(loader, redirected=True), *named]):
            if matches(subject, backend, device):
                progress(str(subject))
                # Only the [model …] section under test applies, and to whichever model is run.
                row = Row(replace(subject, options=options, section=subject.section or ""))
                row.more = {"named_by": named.get(subject), "fix": None, "own_model": False}
                if lint:
                    _route_only(loader, row)
                else:
                    _examine(loader, row, source, own, timeout)
                row.more["served_by"] = served_by(subject, row.route) or None
                report.checks.append(row)
    for path in paths:
        progress(path)
        request = Request(backend or "auto", device, options)
        report.models.append(check_model(loader, path, request, timeout))
    report.failures = list(_failures(report, source, strict))
    report.failures += loader.config.near_misses
    for section in () if lint else loader.config.sections.values():
        if (files := section.get("compiled")) and not all(map(os.path.exists, files.value)):
            report.failures.append(f"{files.citation}, which is missing.")
    if folders and not paths:
        report.failures.append(f"There is no model in {listing(folders, 'or')}.")
    return report


def _failures(report: Diagnosis, source: Source | None, strict: bool) -> Iterator[str]:
    for row in report.checks:
        if row.status in WORKING:
            if strict and row.status == NOT_COMPARED:
                yield f"{row} runs the model, but was not compared, which --strict does not allow."
        elif row.more["named_by"]:
            yield f"{row} does not work, but {row.more['named_by']} relies on it."
        elif row.status == "invalid":
            yield f"The settings for {row} cannot be applied."
        elif strict and row.status != "unavailable":
            yield f"{row} is installed, but does not work."
    working = [row for row in report.checks if row.status in WORKING]
    if not any(row.more["own_model"] == bool(source) for row in working):
        yield f"No route that was tried runs {source.name if source else 'a model'}."
    for model in report.models:
        if model.status not in (OK, FELL_BACK, NOT_COMPARED):
            yield f"{model.path} does not load and run."
        elif strict and model.status == FELL_BACK:
            yield f"{model.path} runs only on a fallback, which --strict does not allow."
        elif strict and model.status == NOT_COMPARED:
            yield f"{model.path} was not compared, which --strict does not allow."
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


@contextlib.contextmanager
def _own_baseline(
    loader: Loader, source: Source | None, options: Mapping[str, Any], timeout: float
) -> Iterator[Baseline]:
    baseline = Baseline((), excuse="no route could serve as a baseline")
    with contextlib.ExitStack() as stack:
        if source is not None:
            samples = samples_of(loader, Request(options=options, source=source), (), None)
            opening = open_baseline(
                loader, samples, options, limit=lambda: timeout, seconds=_BASELINE_SECONDS
            )
            with contextlib.suppress(ModelError):  # Each route's own row then says why.
                baseline = stack.enter_context(opening)
        yield baseline


def _route_only(loader: Loader, row: Row) -> None:
    """What the INI and the plugins' declarations rule out, on whichever machine."""
    with row.catching():
        row.route = next(loader.candidates(row.request)).route()
        row.status, row.detail = "routed", ""


def _examine(
    loader: Loader, row: Row, source: Source | None, own: Baseline, timeout: float
) -> None:
    """Run the user's model if the route reads it, and else a tiny one."""
    try:
        binding = loader.bind(row.request)
    except InferenceEngineError as error:  # It says itself what to install.
        row.status, row.detail = status_of(error), str(error)
        return
    row.route, backend = binding.route, binding.backend
    # The INI's own limits hold too: a route that cannot meet them is of no use to an app.
    run, load = (min(row.route.options[k] or np.inf, timeout) for k in ("timeout", "load_timeout"))

    def open_model(source: Source) -> TimedRoute:
        return TimedRoute(loader, row.request.on(source), run, load, **UNAIDED)

    if source and reads(loader, row.request, source, row.route.runtime):
        row.more["own_model"] = True
        _run(row, source.name, own, partial(open_model, source))
        is_faulty = row.status not in (*WORKING, "invalid", "unavailable")
        if is_faulty and backend.format_names & GRAPH_FORMATS:
            name = row.request.backend
            row.more["fix"] = f"run: inference-engine compare MODEL --locate -b {name}"
        return
    try:
        _run_tiny(row, backend, open_model)
    except BackendUnavailableError as error:  # A minimal install cannot build the model.
        row.status, row.detail = "unavailable", f"It was not tried. {error}"
        return
    # Where a device is absent, the runtime is not at fault.
    absent = row.status == "unavailable" and row.request.device != "cpu"
    if backend.install and not absent and row.status not in (*WORKING, "invalid", "timed out"):
        row.more["fix"] = f"install the runtime again: {backend.install}"


def _run(row: Row, title: str, baseline: Baseline, open_model: Callable[[], TimedRoute]) -> None:
    with contextlib.closing(row):
        survey([row], baseline, lambda _: open_model(), lambda runner: runner.spent <= _PATIENCE)
        if row.runner and not baseline.series:
            with row.catching():
                row.runner.run(seeded_inputs(row.runner.inputs))
    row.detail = row.detail or f"{title}: right answer"


def _run_tiny(row: Row, backend: Backend, open_model: Callable[[Source], TimedRoute]) -> None:
    refusals: dict[str | None, str | None] = {}
    for model, trial in tiny_models(backend.format_names, str(row.request.device)):
        row.status, row.detail = OK, None
        known = Baseline([Series([trial], KNOWN)])
        _run(row, trial.name, known, partial(open_model, Source(model.name, (model,))))
        if row.status != "refused":  # Some accelerators take only floats, or only integers.
            return
        refusals.setdefault(row.code, row.detail)
    refusals.pop(NOT_INSTALLED, None)  # It has the runtime for its other format.
    if refusals and "needs-compiled" not in refusals:
        row.detail = next(iter(refusals.values()))
        return
    format = min(backend.format_names, default="")
    why = "it takes only compiled ones" if refusals else f"none can be built in the {format} format"
    row.status = "answered"
    row.detail = (
        f"Its runtime answered, but no model was run, as {why}. For a full check, run: "
        "inference-engine doctor MODEL"
    )
    if refusals:
        return
    if row.route and row.route.options.get("provider") == "platform":
        row.detail = (
            "The platform's ML API has its filter, but neither the driver nor the device was "
            "reached, as that takes a model. To check them, run: inference-engine doctor MODEL"
        )
    empty = Model(format=format, paths=(f"empty.{format}",))
    # A runner looks for its library and its device before it looks at the model.
    with row.catching(), contextlib.suppress(ModelError):
        open_model(Source(empty.name, (empty,))).close()
