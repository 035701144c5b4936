"""Finds the fastest route and thread count that gives a model's right answers."""

from __future__ import annotations

import contextlib
import math
import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from inference_engine.config import table
from inference_engine.config.options import CORE, spelled
from inference_engine.config.reader import MODEL_PREFIX, Setting
from inference_engine.config.settings import (
    Section,
    guarding_sections,
    safeguards,
    serving,
    stricter,
)
from inference_engine.models.source import Source
from inference_engine.pictures.preprocess import Preprocess
from inference_engine.routing.layers import from_call
from inference_engine.routing.request import Request
from inference_engine.routing.route import Route
from inference_engine.session.loader import Loader
from inference_engine.tools.baseline import Baseline, open_baseline, samples_of
from inference_engine.tools.routes import choices
from inference_engine.tools.survey import NOT_COMPARED, OK, WRONG, Row, survey
from inference_engine.tools.timing import BATCH_SECONDS, TimedRoute
from inference_engine.verification.reference import time_limited

BUDGET = 60.0

#: The shares of the budget for choosing the trial inputs, and that is kept for the race.
_BASELINE_SHARE, _RACE_SHARE = 0.15, 0.25
#: A setting that first takes this many times as long as the best stays out of the race.
_HOPELESS = 2.0
#: A CPU route's run is ended after so many times the best time, or so many seconds if that is more.
_SLOWEST, _WARM_UP = 20, 2.0
_ROUNDS = 25
#: After a pause, the scheduler takes tens of milliseconds to spread a runtime's threads over the
#: cores again. Timed at once, two threads seem no faster than one.
_SETTLING = 0.1
#: Fewer threads win within the measured noise, held to this range of shares of the best time.
_NOISE_RANGE = (0.03, 0.06)
#: The stored winner has more room, or two close routes would take turns in the file.
_STORED_MARGIN = 0.08
_OUT_OF_TIME = "out of time", "The time was up before it was checked. Raise --budget."
#: Right, but too slow for the INI's timeouts. More threads may yet bring it within them.
_OVER_LIMIT = "over its limit"
_KEYS = ("backend", "device", "threads")
_NOT_USED = "not used"


class FastMath(NamedTuple):
    """What fast math does for the model: its best try, or else why there is no `gain`."""

    route: str | None = None
    #: How many times as fast as the best without it.
    gain: float | None = None
    #: Of the `compared` inputs, on how many the best class, or else the answer, agrees.
    agreeing: int = 0
    compared: int = 0
    by_class: bool = False
    on_samples: bool = False
    detail: str | None = None


@dataclass
class Tuning:
    """A row's `status` is ok, slower (than the best by far), or why it is out."""

    model: str
    baseline: str
    notes: list[str]
    #: The fastest first, and then those that are out. Only times that can be compared are kept.
    rows: list[Row]
    winner: Row | None
    fast_math: FastMath

    def to_dict(self) -> dict[str, Any]:
        def entry(row: Row) -> dict[str, Any]:
            more = {"rounds": len(row.rounds), "fast_math": row.is_fast}
            return row.to_dict("threads", "latency_ms") | more

        results = {
            "entries": list(map(entry, self.rows)),
            "winner": self.winner and entry(self.winner),
            "fast_math": self.fast_math._asdict(),
        }
        return {"model": self.model, "baseline": self.baseline, "notes": self.notes, **results}


def tune(
    loader: Loader,
    source: Source,
    inputs: Sequence[str] = (),
    *,
    backend: str | None = None,
    device: str | None = None,
    options: Mapping[str, Any] | None = None,
    preprocess: Preprocess | None = None,
    budget: float = BUDGET,
    fast_math: bool = False,
    progress: Callable[[str, float], None] = lambda doing, spent: None,
) -> Tuning:
    """Try everything within `budget` seconds, each under the INI as it would be if it won.

    Fast math is always tried, but may win only with `fast_math`.
    """
    start, settings = time.monotonic(), options or {}
    routes = choices(loader, backend, device)
    request = Request(options=settings, source=source)
    samples = samples_of(loader, request, inputs, preprocess)
    stored = _stored(loader.config.model_section(source.name))
    progress("the baseline", 0.0)
    # An app's load is verified on generated inputs, so the winner must get those right too.
    opening = open_baseline(
        loader,
        samples,
        settings,
        files=() if [samples.path] == list(inputs) else inputs,
        limit=lambda: max(start + budget - time.monotonic(), 1e-3) / 2,
        seconds=budget * _BASELINE_SHARE,
    )
    with opening as baseline:
        if baseline.oracle:
            baseline.oracle = time_limited(baseline.oracle, start + budget)
        # What is likeliest to win comes first, in case the time runs out.
        first = [stored and stored[0], baseline.request]
        routes.sort(key=lambda each: (each != first[0], each != first[1], each.device != "npu"))
        search = _Search(_untuned(loader, source.name), request, baseline, start, budget, progress)
        with contextlib.closing(search):
            for choice in routes:
                search.screen(choice, stored[1] if stored and stored[0] == choice else None)
            search.race()
    rows = sorted(search.rows, key=lambda row: (not row.rounds, row.seconds))
    gain = _fast_math(rows, search.eligible)
    rows = [row for row in rows if not row.is_fast or (fast_math and row.status != _NOT_USED)]
    timed = [row for row in rows if row.rounds] or [row for row in rows if row in search.eligible]
    for row in rows:
        row.seconds = row.seconds if row in timed else math.inf
    if stored and wants_fast_math(loader, source):
        stored = replace(stored[0], judges_fast_math=True), stored[1]
    return Tuning(source.name, baseline.title, baseline.notes, rows, pick(timed, stored), gain)


def wants_fast_math(loader: Loader, source: Source, asked: Request | None = None) -> bool:
    """Whether the INI already asks for it, for this model as `auto` or that backend serves it."""
    request = Request(asked.backend, asked.device) if asked else Request()
    route = next(loader.candidates(request.on(source))).outcome
    return isinstance(route, Route) and bool(route.options["fast_math"])


def pick(rows: Sequence[Row], stored: tuple[Request, int | None] | None) -> Row | None:
    """Of those within noise of the best: the one already stored, else that with fewest threads."""
    if not rows:
        return None
    best, tied = min(rows, key=lambda row: row.seconds), []
    for row in rows:
        behind, noise = row.seconds / best.seconds - 1, _noise(row, best)
        if (row.request, row.threads) == stored and behind <= max(_STORED_MARGIN, 1.5 * noise):
            return row
        if behind <= min(max(noise, _NOISE_RANGE[0]), _NOISE_RANGE[1]):
            tied.append(row)
    return min(tied, key=lambda row: (row.threads or 1, row.seconds))


def section_for(row: Row) -> dict[str, str | None]:
    """The keys of a [model …] section that select it."""
    threads = None if row.threads is None else str(row.threads)
    texts = row.request.backend.upper(), str(row.request.device), threads
    return dict(zip(_KEYS, texts, strict=True))


def carried_safeguards(loader: Loader, source: Source, winner: Request) -> dict[str, str | None]:
    """The keys that keep for the winner the safeguards of the backend that `auto` means now."""
    config, registry = loader.config, loader.registry
    candidates = loader.candidates(Request(source=source))
    present = next((each for each in candidates if isinstance(each.outcome, Route)), None)
    if present is None:
        return {}
    served = serving(config, registry, *present.label.split("/"))
    left = [guarding_sections(config, registry, served.name, served.device), *served.passed_over]
    joined = guarding_sections(config, registry, winner.backend, str(winner.device))
    if left == [joined]:
        return {}
    own, carried, locks = config.model_section(source.name), Section(), list[str]()
    for sections in left:
        kept = safeguards(config.layered(*sections))
        locks += kept.pop("locked").value if "locked" in kept else ()
        carried |= stricter(kept, than=carried)
    carried = stricter(carried, than=config.layered(*joined))
    keys = {spelled(k): s.text or s.value for k, s in carried.items() if k not in (*own, *_KEYS)}
    if locks:
        earlier = own["locked"].value if "locked" in own else ()
        keys["locked"] = ", ".join(map(spelled, dict.fromkeys([*earlier, *locks])))
    return keys


def thread_counts() -> list[int]:
    cores = len(os.sched_getaffinity(0))
    return sorted({*range(1, min(cores, 8) + 1), *(n for n in (12, 16, 32) if n < cores), cores})


def _fast_math(rows: Sequence[Row], eligible: Sequence[Row]) -> FastMath:
    """`rows` have the fastest first."""
    usual, fast = ([r for r in rows if r in eligible and r.is_fast == on] for on in (False, True))
    if not (usual and fast):
        tries = (f"{row.request}: {row.detail or row.status}" for row in rows if row.is_fast)
        return FastMath(detail=" ".join(tries) or "No route near the fastest has any.")
    best = fast[0]
    agreeing, compared = sum(best.samples.values()), len(best.samples)
    if not best.samples:
        agreeing = best.compared if best.same_top1 is None else best.same_top1
        compared = best.compared
    gain, by_class = usual[0].seconds / best.seconds, best.same_top1 is not None
    return FastMath(str(best), gain, agreeing, compared, by_class, bool(best.samples))


def _noise(row: Row, best: Row) -> float:
    """Twice the standard error of the median of their ratios, round by round."""
    ratios = [own / other for own, other in zip(row.rounds, best.rounds, strict=False)]
    if len(ratios) < 2:
        return 0.0
    low, _, high = statistics.quantiles(ratios, n=4)
    return 1.86 * (high - low) / math.sqrt(len(ratios))


def _hold_to_limits(row: Row, runner: TimedRoute) -> None:
    """It runs under the budget's limits here, but an app will have those of the INI."""
    options = runner.configured
    if options["verify"] == "strict" and not row.verified:
        row.status = NOT_COMPARED
    needed = {"load_timeout": runner.load_seconds, "timeout": row.seconds}
    for key, seconds in needed.items() if runner.route.isolation == "process" else ():
        if seconds > (limit := options[key] or math.inf):
            row.status = _OVER_LIMIT
            row.detail = f"It needs {seconds:.3g} s, and its `{spelled(key)}` is {limit:g} s."


def _stored(section: Mapping[str, Setting]) -> tuple[Request, int | None] | None:
    if "backend" not in section or "device" not in section:
        return None
    threads = section["threads"].value if "threads" in section else None
    return Request(section["backend"].value, section["device"].value[0]), threads


def _untuned(loader: Loader, name: str) -> Loader:
    """Without the keys of the model's section that a winner would replace."""
    config = loader.config
    section = {k: s for k, s in config.model_section(name).items() if k not in _KEYS}
    sections = {**config.sections, MODEL_PREFIX + name.lower(): section}
    return Loader(replace(config, sections=sections))


class _Search:
    """Surveys one setting at a time, keeps the promising ones loaded, and then races those."""

    def __init__(
        self,
        loader: Loader,
        request: Request,
        baseline: Baseline,
        start: float,
        budget: float,
        progress: Callable[[str, float], None],
    ) -> None:
        self._loader, self._request, self._baseline = loader, request, baseline
        self._start, self._budget, self._progress = start, budget, progress
        self.rows: list[Row] = []
        #: Those that got every trial right, within the INI's limits.
        self._checked: list[Row] = []

    @property
    def eligible(self) -> list[Row]:
        """One that was not compared cannot win against one that was verified."""
        right = [row for row in self._checked if row.status in (OK, "slower")]
        return [row for row in right if row.verified] or right

    def screen(self, choice: Request, stored_threads: int | None) -> None:
        counts: list[int | None] = [None]
        if "threads" in (options := self._request.options):
            counts = [from_call("threads", options["threads"], [CORE["threads"]]).value]
        elif choice.device == "cpu":
            counts = [*sorted({*thread_counts(), stored_threads or 1})]
        self._try(single := Row(choice, counts[0]))
        for threads in counts[1:] if single.status in (OK, "slower", _OVER_LIMIT) else ():
            # Not where even perfect scaling would leave it far behind.
            if single.seconds / (threads or 1) <= _HOPELESS * self._best(single):
                self._try(Row(choice, threads))
        if single in self._checked and single.route and not single.is_fast:
            has_any = (
                single.route.device in self._loader.registry.get(single.route.runtime).fast_math
            )
            if has_any and single.seconds / (counts[-1] or 1) <= 2 * _HOPELESS * self._best(single):
                self.screen(replace(choice, judges_fast_math=True), stored_threads)

    def race(self) -> None:
        """Short batches in rotating order, so that the machine's changing speed hits all alike."""
        for number in range(_ROUNDS):
            order = [row for row in self.rows if row.runner]
            needed = sum(2 * row.seconds + BATCH_SECONDS + _SETTLING for row in order)
            if not order or needed > self._left() or (len(order) == 1 and number > 4):
                break
            self._announce(f"the best {len(order)} in turn")
            turn = number % len(order)
            for row in order[turn:] + order[:turn]:
                with row.catching():
                    row.rounds.append(_batch(row))
        for row in self.rows:
            row.seconds = statistics.median(row.rounds or [row.seconds])

    def close(self) -> None:
        for row in self.rows:
            row.close()

    def _try(self, row: Row) -> None:
        self.rows.append(row)
        if self._left(_RACE_SHARE) <= 0:
            row.status, row.detail = _OUT_OF_TIME
            return
        self._announce(str(row))
        survey([row], self._baseline, self._load, lambda runner: self._goes_on(row, runner))
        with row.catching():
            if row.is_fast and row.status == NOT_COMPARED:  # An app's load has more ways to.
                self._load(row, judged=False).close()
            if row.runner and row.status in (OK, NOT_COMPARED):
                self._time(row, row.runner)
        if row.status == WRONG:
            row.status = "disagrees"
        elif row.status == "timed out":  # The limit was not the INI's to raise.
            row.detail = "It was ended: too slow to win, or for the time left of --budget."
        for each in self.rows:
            if each.status == OK and each not in self.eligible:
                each.status = NOT_COMPARED
            elif each.status == OK and each.seconds > _HOPELESS * self._best(each):
                each.status = "slower"
            if each.status != OK:
                each.close()

    def _load(self, row: Row, judged: bool = True) -> TimedRoute:
        # Loading and one run may each take half, so that together they cannot overrun.
        load_limit = run_limit = max(self._left(_RACE_SHARE) / 2, 1e-3)
        if row.request.device == "cpu":
            run_limit = min(run_limit, max(_WARM_UP, _SLOWEST * self._best(row)))
        options = {**self._request.options, "fast_math": row.is_fast}
        request = replace(row.request, options=options, source=self._request.source)
        request = replace(request, judges_fast_math=judged)
        runner = TimedRoute(self._loader, request, run_limit, load_limit, threads=row.threads)
        # Only runs on inputs of one size can be compared.
        runner.usual = next(iter(self._baseline.series)).trials[0].inputs
        direct = Request(runner.route.runtime, row.request.device)
        relayed = runner.route.backend == table.MLAPI and runner.route.provider == "builtin"
        if relayed and any(each.request == direct for each in self._checked):
            row.status, row.detail = "same", f"Here this is only {direct.backend} in a worker."
        if row.is_fast and not runner.route.fast_math:
            row.status = _NOT_USED
            row.detail = runner.route.fast_math_refusal or "the INI locks `fast math`."
        return runner

    def _goes_on(self, row: Row, runner: TimedRoute) -> bool:
        """Whether it is worth another trial, and else why not."""
        row.seconds = runner.fastest
        if row.status != OK or row.seconds == math.inf:
            return row.status == OK
        # The first run says little: it may have compiled kernels.
        if runner.runs > 1 and row.seconds > max(_SLOWEST * self._best(row), BATCH_SECONDS):
            row.status = "slower"
        elif row.seconds > self._left(_RACE_SHARE):
            row.status, row.detail = _OUT_OF_TIME
        return row.status == OK

    def _time(self, row: Row, runner: TimedRoute) -> None:
        runner.reset()
        row.status, row.seconds = OK, runner.fastest
        if runner.runs == 1 or row.seconds == math.inf:
            row.seconds = min(row.seconds, runner.time_for(0))
        for _ in range(2 if row.seconds < _SETTLING < self._left(_RACE_SHARE) else 0):
            row.seconds = min(row.seconds, _batch(row))
        _hold_to_limits(row, runner)
        self._checked += [row] if row.status == OK else []

    def _best(self, row: Row) -> float:
        """The time that it has to beat. Fast math puts no route without it out of the race."""
        rivals = (each for each in self.eligible if row.is_fast or not each.is_fast)
        return min((each.seconds for each in rivals), default=math.inf)

    def _left(self, kept: float = 0.0) -> float:
        return self._start + self._budget * (1 - kept) - time.monotonic()

    def _announce(self, doing: str) -> None:
        self._progress(doing, time.monotonic() - self._start)


def _batch(row: Row) -> float:
    """The time of a run for an app that is busy, with its threads awake and caches warm."""
    assert row.runner is not None
    lead_in = BATCH_SECONDS / 4 if row.runner.route.options["threads"] == 1 else _SETTLING
    if row.seconds < 4 * lead_in:
        row.runner.time_for(lead_in)
    return row.runner.time_for()
