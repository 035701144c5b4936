"""Tries routes on a model, with a row for each. doctor, compare and tune are views of it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from inference_engine.errors import InferenceEngineError
from inference_engine.models.scores import only_row
from inference_engine.routing.request import Request
from inference_engine.routing.route import Route
from inference_engine.tensors import Array
from inference_engine.tools.baseline import Baseline
from inference_engine.tools.routes import status_of
from inference_engine.tools.timing import TimedRoute
from inference_engine.verification.judge import Judge
from inference_engine.verification.tolerance import largest_difference
from inference_engine.verification.trials import Series
from inference_engine.verification.verify import finding_of

OK, WRONG, NOT_COMPARED = "ok", "wrong", "not compared"
_IsTrue = Callable[[str, Sequence[Array]], bool]


@dataclass(eq=False)
class Row:
    """One route. `status` is one of the three above, or a word for why it gave no answer."""

    request: Request
    threads: int | None = None
    status: str = OK
    #: What was run, or what went wrong.
    detail: str | None = None
    #: The `code` of its error, if it had one.
    code: str | None = None
    route: Route | None = None
    #: Whether every output was compared with a right answer, and found right.
    verified: bool = False
    #: The inputs that it ran and got wrong, and the first that it got wrong or failed on.
    compared: int = 0
    wrong: int = 0
    suspect: list[Array] | None = None
    largest_difference: float | None = None
    #: For a classifier, how often its best class was the baseline's, and how often the true one.
    same_top1: int | None = None
    correct: int | None = None
    #: For each of the user's files that it ran, whether any best class was the baseline's.
    samples: dict[str, bool] = field(default_factory=dict)
    #: In seconds: its load, one run as an app would see it, and the same for each batch of runs.
    load_seconds: float | None = None
    seconds: float = math.inf
    rounds: list[float] = field(default_factory=list)
    #: What a view has to add, by its key in the JSON report.
    more: dict[str, Any] = field(default_factory=dict)
    #: It stays loaded after the survey, until `close`.
    runner: TimedRoute | None = None

    def __str__(self) -> str:
        threads = f", {self.threads} thread{'s' * (self.threads > 1)}" if self.threads else ""
        return f"{self.request}{threads}{', fast math' * self.is_fast}"

    @property
    def is_fast(self) -> bool:
        """Whether it is one of tune's tries with fast math."""
        return self.request.judges_fast_math

    @property
    def load_ms(self) -> float | None:
        return self.load_seconds and 1e3 * self.load_seconds

    @property
    def latency_ms(self) -> float | None:
        return 1e3 * self.seconds if self.seconds < math.inf else None

    def to_dict(self, *names: str) -> dict[str, Any]:
        """What every view reports, and these fields."""
        plain = {name: getattr(self, name) for name in ("status", "detail", "verified", *names)}
        asked = {"backend": self.request.backend, "device": self.request.device}
        return {**asked, **plain, **self.more, "route": self.route and self.route.to_dict()}

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        """Makes an error this row's outcome. It does not hide an earlier wrong answer."""
        try:
            yield
        except InferenceEngineError as error:
            if self.wrong:
                self.detail = f"{self.detail}\nLater: {error}"
            else:
                self.status, self.detail, self.code = status_of(error), str(error), error.code
            self.verified, self.seconds, self.rounds = False, math.inf, []
            self.close()

    def close(self) -> None:
        runner, self.runner = self.runner, None
        if runner is not None:
            runner.close()


def survey(
    rows: Sequence[Row],
    baseline: Baseline,
    load: Callable[[Row], TimedRoute],
    goes_on: Callable[[TimedRoute], bool],
    is_true: _IsTrue | None = None,
) -> None:
    """Load these routes, and give each the baseline's trials for as long as it `goes_on`.

    Each gets at least one. `is_true` says by a trial's name whether an answer has the true class.
    """
    judges: dict[Row, Judge] = {}
    for row in rows:
        with row.catching():
            row.runner = runner = load(row)
            row.route, row.load_seconds = runner.route, runner.load_seconds
            judges[row] = Judge(
                runner, runner.tolerance, baseline.oracle, trusted=not baseline.excuse
            )
    for series in baseline.series if judges else ():
        for row, judge in judges.items():
            if row.runner is None or (row.compared and not goes_on(row.runner)):
                continue
            with row.catching():
                if suited := judge.suited(series):
                    _count(row, suited, judge.run(suited, partial(goes_on, row.runner)), is_true)
            row.suspect = judge.suspect and judge.suspect.inputs
            if judge.fault and judge.suspect and row.runner:
                row.status, row.detail = WRONG, f"On {judge.suspect.name}, {judge.fault}."
                row.wrong = judge.wrong
    for row, judge in judges.items():
        if row.runner is not None and row.status == OK:
            finding = finding_of(judge, str(baseline.request), baseline.excuse)
            row.verified = finding.compared
            row.status, row.detail = (OK, None) if row.verified else (NOT_COMPARED, finding.text)


def _count(
    row: Row,
    series: Series,
    answers: Sequence[list[Array]],
    is_true: _IsTrue | None,
) -> None:
    assert row.runner is not None
    outputs = row.runner.outputs
    scores = only_row(row.runner.inputs, outputs)
    for trial, answer in zip(series.trials, answers, strict=False):
        if trial.expected is None:
            continue
        row.compared += 1
        difference = largest_difference(trial.expected, answer)
        row.largest_difference = max(row.largest_difference or 0.0, difference)
        if trial.is_sample:
            row.samples[trial.name] = True
        if scores is None or len(answer) != len(trial.expected):
            continue
        wanted, given = (each[outputs.index(scores)] for each in (trial.expected, answer))
        if wanted.size == max(wanted.shape, default=1) > 1:
            best = int(given.argmax()) if given.shape == wanted.shape else None
            # Quantised scores often tie for the baseline's best, and then any of them will do.
            same = best is not None and wanted.flat[best] == wanted.max()
            row.same_top1 = (row.same_top1 or 0) + bool(same)
            if trial.is_sample:
                row.samples[trial.name] = bool(same)
        if is_true is not None and wanted.size == max(wanted.shape, default=1):
            is_right = given.shape == wanted.shape and is_true(trial.name, answer)
            row.correct = (row.correct or 0) + is_right
