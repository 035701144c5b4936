"""Runs a model on every route, and holds each to the baseline's answers."""

from __future__ import annotations

import contextlib
import itertools
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from inference_engine.config.options import WORKER_TIMEOUT
from inference_engine.errors import InferenceEngineError, InferenceError, InputError
from inference_engine.models.source import Source
from inference_engine.pictures.preprocess import Preprocess
from inference_engine.routing.request import Request
from inference_engine.runner import Runner
from inference_engine.session.loader import Loader
from inference_engine.tools.baseline import open_baseline, samples_of
from inference_engine.tools.routes import choices, reads, unlocked
from inference_engine.tools.survey import NOT_COMPARED, OK, WRONG, Row, survey
from inference_engine.tools.timing import UNAIDED, TimedRoute
from inference_engine.tools.truth import Truth
from inference_engine.verification.samples import Samples, in_series
from inference_engine.verification.trials import KNOWN, REAL, Series, Trial

#: A route gets no further input once its runs have taken this long, and over a folder so many times
#: as long as the baseline's. A slow route therefore sees an evenly spread share of that.
_PATIENCE, _SLOWER = 2.0, 20
_BASELINE_SECONDS = 10.0
_BATCHES, _SKIPS_SHOWN = 5, 5
_REPORTED = "compared", "wrong", "largest_difference", "same_top1", "correct"


@dataclass
class Comparison:
    """A row's `status` is agrees, disagrees, not compared, baseline, or why it gave no answer."""

    model: str
    baseline: str
    #: How the inputs were made, and how many there were.
    notes: list[str]
    rows: list[Row]
    min_accuracy: float | None = None
    inputs: int = 0
    #: A folder's files that were no input for this model, and why for the first few.
    skipped: int = 0
    skip_reasons: list[str] = field(default_factory=list)

    @property
    def inaccurate(self) -> list[Row]:
        """The routes that ran, and fall short of `min_accuracy`."""
        ran = (row for row in self.rows if row.compared)
        return [row for row in ran if (self.accuracy(row) or 0) < (self.min_accuracy or 0)]

    @property
    def passed(self) -> bool:
        """Some route ran, and none was wrong."""
        wrong = any(row.wrong for row in self.rows) or self.inaccurate
        return any(row.compared for row in self.rows) and not wrong

    def accuracy(self, row: Row) -> float | None:
        """An input that it failed on, or never reached, counts against it."""
        return None if row.correct is None else row.correct / self.inputs

    def skip(self, reason: str) -> None:
        self.skipped += 1
        self.skip_reasons = [*self.skip_reasons, reason][:_SKIPS_SHOWN]

    def to_dict(self) -> dict[str, Any]:
        routes = [
            row.to_dict(*_REPORTED, "load_ms", "latency_ms") | {"accuracy": self.accuracy(row)}
            for row in self.rows
        ]
        fields = {key: value for key, value in vars(self).items() if key != "rows"}
        return {**fields, "passed": self.passed, "routes": routes}


def compare(
    loader: Loader,
    source: Source,
    inputs: Sequence[str] = (),
    *,
    backend: str | None = None,
    device: str | None = None,
    options: Mapping[str, Any] | None = None,
    preprocess: Preprocess | None = None,
    truth: str | None = None,
    labels: Sequence[str] = (),
    min_accuracy: float | None = None,
    timeout: float = WORKER_TIMEOUT,
    thorough: bool = False,
    locate: bool = False,
    progress: Callable[[str], None] = lambda doing: None,
) -> Comparison:
    """`inputs` are files for one run, or one folder, or none for the trials of verification.

    `timeout` limits each load and each run. With `thorough`, even a slow route runs every input.
    """
    settings = options or {}
    rows = [
        Row(choice.on(source, **settings), more={"located": None, "location": None})
        for choice in choices(loader, backend, device)
    ]
    samples = samples_of(loader, Request(options=settings, source=source), inputs, preprocess)
    # The truth of the model's own samples needs no folder to be named.
    whole_folder = [samples.path] == list(inputs) or bool(truth and samples.path and not inputs)
    if truth and not whole_folder:
        raise InputError("--truth needs a folder of samples as its INPUT.")

    def load(row: Row) -> TimedRoute:
        progress(str(row))
        return TimedRoute(loader, row.request, timeout, timeout, **UNAIDED)

    def goes_on(runner: TimedRoute) -> bool:
        spent = baseline.runner.spent if baseline.runner and whole_folder else 0
        return thorough or bool(truth) or runner.spent < _PATIENCE + _SLOWER * spent

    progress("the baseline")
    opening = open_baseline(
        loader,
        samples,
        settings,
        files=() if whole_folder else inputs,
        generate=not (inputs or whole_folder),
        limit=lambda: timeout,
        seconds=_BASELINE_SECONDS,
    )
    with opening as baseline, contextlib.ExitStack() as stack:
        report = Comparison(source.name, baseline.title, baseline.notes, rows, min_accuracy)
        assert baseline.runner is not None
        model = samples.describe(baseline.runner)
        known = Truth(truth, samples, model, labels) if truth else None
        if whole_folder:
            trials = _read(
                samples, baseline.runner, known.classes if known else None, report, progress
            )
            baseline.series = _in_series(trials)
        else:
            report.inputs = sum(bool(t.expected) for each in baseline.series for t in each.trials)
        # A folder is read once for all routes. Else one at a time, which a small board can bear.
        for together in [rows] if whole_folder else [[row] for row in rows]:
            for row in together:
                stack.callback(row.close)
            survey(together, baseline, load, goes_on, known.is_met if known else None)
            for row in together:
                _time(row)
    for row in rows:
        faulty = row.status not in (OK, NOT_COMPARED, "unavailable")
        if locate and faulty and reads(loader, row.request, source):
            progress(f"the operator at fault on {row}")
            _locate(loader, row.request.on(source, isolation="process", timeout=timeout), row)
        if baseline.excuse and row.status == NOT_COMPARED and str(row) == str(baseline.request):
            row.status = "baseline"
        row.status = {OK: "agrees", WRONG: "disagrees"}.get(row.status, row.status)
    return report


def _read(
    samples: Samples,
    baseline: Runner,
    labelled: Mapping[str, object] | None,
    report: Comparison,
    progress: Callable[[str], None],
) -> Iterator[tuple[str, Trial]]:
    """Each file that fits, with its known answer or else the baseline's, and which of the two."""
    model = samples.describe(baseline)
    for path in samples.all_files:
        progress(path)
        about = ""  # An error from reading a file names it.
        try:
            trial, _ = samples.trial(model, [path])
            about, origin = f"{trial.name}: ", KNOWN if trial.expected else REAL
            if labelled is not None and trial.name not in labelled:
                raise InputError("--truth gives it no label.")
            if origin == REAL:
                (trial,) = Series([trial], REAL).answered(baseline).trials
        except (InputError, InferenceError) as error:
            report.skip(f"{about}{error}")
            continue
        report.inputs += 1
        yield origin, trial
    if not report.inputs:
        reason = f"{samples.path} holds no sample that fits {report.model}."
        raise InputError(reason, details=report.skip_reasons)


def _in_series(trials: Iterable[tuple[str, Trial]]) -> Iterator[Series]:
    for origin, alike in itertools.groupby(trials, lambda pair: pair[0]):
        yield from in_series((trial for _, trial in alike), origin)


def _time(row: Row) -> None:
    """Time it, unless it is so slow that the runs so far say enough, and let it go."""
    if (runner := row.runner) and row.compared:
        with row.catching():
            runner.reset()
            batches = _BATCHES if runner.fastest * _BATCHES < _PATIENCE else 0
            row.rounds = [runner.time_for() for _ in range(batches)]
            row.seconds = statistics.median(row.rounds or [runner.fastest])
    row.close()


def _locate(loader: Loader, request: Request, row: Row) -> None:
    from inference_engine.tools.locate import locate

    try:
        found = locate(unlocked(loader), request, row.suspect)
    except InferenceEngineError as error:
        row.more["located"] = f"No operator could be located: {error}"
    else:
        row.more["located"] = str(found) if found else "No single operator is at fault."
        row.more["location"] = found.to_dict() if found else None
