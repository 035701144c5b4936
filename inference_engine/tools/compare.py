"""Runs a model on every route, and holds each to the baseline's answers."""

from __future__ import annotations

import contextlib
import functools
import os
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from inference_engine.config.options import WORKER_TIMEOUT
from inference_engine.errors import InferenceEngineError, InferenceError, InputError
from inference_engine.inputs.samples import samples
from inference_engine.models.scores import find_scores
from inference_engine.models.source import Source
from inference_engine.pictures.preprocess import Preprocess
from inference_engine.routing.request import Request
from inference_engine.routing.route import Route
from inference_engine.session.loader import Loader
from inference_engine.tensors import Array
from inference_engine.tools.baseline import Baseline, open_baseline
from inference_engine.tools.routes import (
    UNAIDED,
    Contender,
    choices,
    reads,
    runs_in,
    status_of,
    unlocked,
)
from inference_engine.verification.faults import is_refusal
from inference_engine.verification.judge import judge
from inference_engine.verification.tolerance import largest_difference
from inference_engine.verification.trials import Trial, shapes_of

#: A route gets no further input once its runs have taken this long, and so many times as long as
#: the baseline's. Over a folder, a slow route therefore sees an evenly spread share.
_PATIENCE, _SLOWER = 2.0, 20
_BASELINE_SECONDS = 10.0
_BATCHES, _BATCH_SECONDS = 5, 0.03
_SKIPS_SHOWN = 5


@dataclass
class Row:
    """One route. `status` is agrees, disagrees, baseline, or a word for why it gave no answer."""

    backend: str
    device: str
    status: str = "agrees"
    detail: str | None = None
    route: Route | None = None
    load_ms: float | None = None
    latency_ms: float | None = None
    largest_difference: float | None = None
    #: Inputs that it ran, those of them that it got wrong, and those whose best class was the
    #: baseline's. The last is None where the first output is not a row of scores.
    compared: int = 0
    wrong: int = 0
    same_top1: int | None = None
    #: With `locate`: the first operator at fault, as text and as data.
    located: str | None = None
    location: dict[str, Any] | None = None

    @property
    def label(self) -> str:
        return f"{self.backend}/{self.device}"

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "route": self.route and self.route.to_dict()}


@dataclass
class Comparison:
    model: str
    baseline: str
    #: How many inputs there were, and how they were made.
    inputs: int = 0
    notes: list[str] = field(default_factory=list)
    #: A folder's files that were no input for this model, and why for the first few.
    skipped: int = 0
    skip_reasons: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        """Some route ran, and none was wrong."""
        return any(r.compared for r in self.rows) and not any(r.wrong for r in self.rows)

    def to_dict(self) -> dict[str, Any]:
        fields = {key: value for key, value in vars(self).items() if key != "rows"}
        return {**fields, "passed": self.passed, "routes": [row.to_dict() for row in self.rows]}


def compare(
    loader: Loader,
    source: Source,
    inputs: Sequence[str] = (),
    *,
    backend: str | None = None,
    device: str | None = None,
    options: Mapping[str, Any] | None = None,
    preprocess: Preprocess | None = None,
    timeout: float = WORKER_TIMEOUT,
    thorough: bool = False,
    locate: bool = False,
    progress: Callable[[str], None] = lambda doing: None,
) -> Comparison:
    """`inputs` are files for one run, or one folder of samples, or none for seeded inputs.

    `timeout` limits each load and each run. With `thorough`, even a slow route runs every input.
    """
    folder = inputs[0] if len(inputs) == 1 and os.path.isdir(inputs[0]) else None
    settings = options or {}
    routes = choices(loader, backend, device)
    progress("the baseline")
    opening = open_baseline(
        loader,
        source,
        settings,
        files=None if folder else inputs,
        preprocess=preprocess,
        limit=lambda: timeout,
        seconds=_BASELINE_SECONDS,
    )
    with opening as baseline, contextlib.ExitStack() as stack:
        report = Comparison(source.name, baseline.title, len(baseline.trials), baseline.notes)
        tallies = []
        for choice in routes:
            progress(str(choice))
            tally = _Tally(choice, thorough)
            stack.callback(tally.close)
            tallies.append(tally)
            with tally.guard():
                tally.start(
                    Contender(loader, choice.on(source, **settings), timeout, timeout, **UNAIDED)
                )
            if folder is None:  # One at a time, which a small board's memory can bear.
                for number, trial in enumerate(baseline.trials, 1):
                    if tally.wants(0.0):
                        tally.check(f"input {number}", trial)
                tally.finish()
        if folder is not None:
            _stream(folder, preprocess, baseline, tallies, report, progress)
    for tally in tallies:
        row = tally.row
        if tally.choice == baseline.choice and row.status == "agrees" and not baseline.plain:
            row.status = "baseline"
        faulty = row.status not in ("agrees", "baseline", "unavailable")
        if locate and faulty and reads(loader, tally.choice, source):
            progress(f"the operator at fault on {tally.choice}")
            limited = {**settings, "isolation": "process", "timeout": timeout}
            _locate(unlocked(loader), tally.choice.on(source, **limited), row, tally.suspect)
        report.rows.append(row)
    return report


class _Tally:
    """Fills in one row as its route meets one input after another."""

    def __init__(self, choice: Request, thorough: bool) -> None:
        self.choice, self.row = choice, Row(choice.backend, str(choice.device))
        #: The first input that it failed on or got wrong.
        self.suspect: list[Array] | None = None
        self._thorough = thorough
        self._runner: Contender | None = None
        #: The shapes of its last run, and the inputs to time it on, which have those of its first.
        self._last: list[tuple[int, ...]] | None = None
        self._timed: tuple[list[Array], float] | None = None

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Makes an error this row's outcome. It does not hide an earlier disagreement."""
        try:
            yield
        except InferenceEngineError as error:
            if self.row.wrong:
                self.row.detail = f"{self.row.detail}\nLater: {error}"
            else:
                self.row.status, self.row.detail = status_of(error), str(error)
            self.close()

    def start(self, runner: Contender) -> None:
        self._runner = runner
        self.row.route, self.row.load_ms = runner.route, 1e3 * runner.load_seconds

    def wants(self, baseline_spent: float) -> bool:
        allowed = _PATIENCE + _SLOWER * baseline_spent
        return self._runner is not None and (self._thorough or self._runner.spent < allowed)

    def check(
        self, name: str, trial: Trial, refine: Callable[[], list[Trial]] | None = None
    ) -> None:
        """`refine` gives the trial with its noise, which is only measured where it can matter."""
        runner, row, expected = self._runner, self.row, trial.expected
        assert runner is not None and expected is not None
        self.suspect = self.suspect if row.wrong else trial.inputs
        verdict = None
        with self.guard():
            if refine is not None or (self._last and self._last != shapes_of(trial.inputs)):
                runner.reset()
            try:
                verdict = judge(runner, [trial], runner.tolerance, with_noise=refine)
            except InferenceEngineError as error:
                if not (trial.optional and row.compared and is_refusal(error)):
                    raise
        if verdict is None or not verdict.outputs:
            return
        outputs, fault, seconds = verdict.outputs[0], verdict.fault, runner.last
        runner.times.clear()  # A folder may be endless.
        self._last = shapes_of(trial.inputs)
        if self._timed is None or shapes_of(self._timed[0]) == self._last:
            self._timed = trial.inputs, seconds
        row.compared += 1
        row.largest_difference = max(
            row.largest_difference or 0.0, largest_difference(expected, outputs)
        )
        scores = find_scores(runner.outputs[:1], expected[:1])
        if scores is not None and expected[0].size == max(expected[0].shape, default=1) > 1:
            row.same_top1 = (row.same_top1 or 0) + _same_top1(expected[0], outputs)
        if fault:
            row.status, row.detail = "disagrees", row.detail or f"On {name}, {fault}."
            row.wrong += 1

    def finish(self) -> None:
        """Time it, unless it is so slow that the runs so far say enough, and let it go."""
        if self._runner is not None and self._timed is not None:
            inputs, each = self._timed
            times = []
            with self.guard():
                self._runner.reset()
                for _ in range(_BATCHES if each * _BATCHES < _PATIENCE else 0):
                    each = self._runner.timed(inputs, runs_in(_BATCH_SECONDS, each))[1]
                    times.append(each)
                self.row.latency_ms = 1e3 * statistics.median(times or [each])
        self.close()

    def close(self) -> None:
        runner, self._runner = self._runner, None
        if runner is not None:
            runner.close()


def _same_top1(expected: Array, outputs: Sequence[Array]) -> bool:
    """Of classes that tie for the baseline's best, as quantised scores often do, any will do."""
    if not outputs or outputs[0].shape != expected.shape:
        return False
    return bool(expected.ravel()[np.argmax(outputs[0])] == expected.max())


def _stream(
    folder: str,
    preprocess: Preprocess | None,
    baseline: Baseline,
    tallies: Sequence[_Tally],
    report: Comparison,
    progress: Callable[[str], None],
) -> None:
    reference, spent = baseline.runner, 0.0
    report.inputs = 0
    for name in samples(folder):
        progress(name)
        about = ""  # An error from reading a file names it.
        try:
            arrays, _ = baseline.read([os.path.join(folder, name)], preprocess)
            about = f"{name}: "
            reference.reset()
            expected, seconds = reference.timed(arrays)
        except (InputError, InferenceError) as error:
            report.skipped += 1
            if report.skipped <= _SKIPS_SHOWN:
                report.skip_reasons.append(f"{about}{error}")
            continue
        report.inputs += 1
        spent += seconds
        refine = functools.cache(functools.partial(baseline.with_noise, arrays))
        for tally in tallies:
            if tally.wants(spent):
                tally.check(name, Trial(arrays, expected), refine)
    if not report.inputs:
        raise InputError(
            f"{folder} holds no sample that fits {report.model}.", details=report.skip_reasons
        )
    for tally in tallies:
        tally.finish()


def _locate(loader: Loader, request: Request, row: Row, inputs: list[Array] | None) -> None:
    from inference_engine.tools.locate import locate

    try:
        found = locate(loader, request, inputs)
    except InferenceEngineError as error:
        row.located = f"No operator could be located: {error}"
    else:
        row.located = str(found) if found else "No single operator is at fault."
        row.location = found.to_dict() if found else None
