"""Finds the fastest route and thread count that gives a model's right answers."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from inference_engine.config import table
from inference_engine.config.options import core_options, spelled
from inference_engine.config.reader import MODEL_PREFIX, Setting
from inference_engine.config.settings import backend_sections, safeguards, stricter
from inference_engine.errors import InferenceEngineError, InferenceTimeoutError
from inference_engine.models.source import Source
from inference_engine.pictures.preprocess import Preprocess
from inference_engine.routing.layers import from_call
from inference_engine.routing.request import Request
from inference_engine.routing.route import Route
from inference_engine.session.loader import Loader
from inference_engine.tools.baseline import open_baseline
from inference_engine.tools.routes import Contender, choices, runs_in, status_of
from inference_engine.verification.judge import judge
from inference_engine.verification.trials import Trial, shapes_of

BUDGET = 60.0

#: The shares of the budget for choosing the trial inputs, and that is kept for the race.
_BASELINE_SHARE, _RACE_SHARE = 0.15, 0.25
#: An entry that first takes this many times as long as the best stays out of the race.
_HOPELESS = 2.0
#: A CPU route's run is ended after so many times the best time, or so many seconds if that is more.
_SLOWEST, _WARM_UP = 20, 2.0
_BATCH_SECONDS, _ROUNDS = 0.03, 25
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


@dataclass(eq=False)
class Entry:
    """One setting. `status` is ok, slower (than the best by far), or why it is out."""

    choice: Request
    threads: int | None
    status: str = "ok"
    detail: str | None = None
    route: Route | None = None
    #: For one run as an app would see it, and the same for each round of the race.
    seconds: float = math.inf
    rounds: list[float] = field(default_factory=list)
    #: Whether it got every trial input right. A slower one may not have been given them all.
    checked: bool = False
    #: Whether `seconds` was measured in the same way as the winner's.
    comparable: bool = False

    @property
    def values(self) -> dict[str, str | None]:
        """The keys of a [model …] section that select it."""
        threads = None if self.threads is None else str(self.threads)
        texts = self.choice.backend.upper(), str(self.choice.device), threads
        return dict(zip(_KEYS, texts, strict=True))

    def __str__(self) -> str:
        threads = f", {self.threads} thread{'s' * (self.threads > 1)}" if self.threads else ""
        return f"{self.choice}{threads}"

    def to_dict(self) -> dict[str, Any]:
        return {
            "backend": self.choice.backend,
            "device": self.choice.device,
            "threads": self.threads,
            "status": self.status,
            "detail": self.detail,
            "latency_ms": 1e3 * self.seconds if self.comparable else None,
            "rounds": len(self.rounds),
            "route": self.route and self.route.to_dict(),
        }


@dataclass
class Tuning:
    model: str
    baseline: str
    notes: list[str]
    #: The fastest first, and then those that are out.
    entries: list[Entry]
    winner: Entry | None

    def to_dict(self) -> dict[str, Any]:
        entries = [entry.to_dict() for entry in self.entries]
        return {**vars(self), "entries": entries, "winner": self.winner and self.winner.to_dict()}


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
    progress: Callable[[str, float], None] = lambda doing, spent: None,
) -> Tuning:
    """Try everything within `budget` seconds, each under the INI as it would be if it won."""
    start = time.monotonic()
    routes = choices(loader, backend, device)
    progress("the baseline", 0.0)
    opening = open_baseline(
        loader,
        source,
        options or {},
        files=inputs,
        preprocess=preprocess,
        limit=lambda: max(start + budget - time.monotonic(), 1e-3) / 2,
        seconds=budget * _BASELINE_SHARE,
    )
    with opening as baseline:
        sequences = [baseline.trials]
        # An app's load is verified on seeded inputs, so the winner must get those right too.
        if inputs:
            with contextlib.suppress(InferenceEngineError):
                sequences.append(baseline.seeded())
    stored = _stored(loader.config.model_section(source.name))
    # What is likeliest to win comes first, in case the time runs out.
    first = [stored and stored[0], baseline.choice]
    routes.sort(key=lambda choice: (choice != first[0], choice != first[1], choice.device != "npu"))
    with contextlib.ExitStack() as stack:
        contest = _Contest(loader, source, options or {}, sequences, start, budget, progress, stack)
        for choice in routes:
            contest.screen(choice, stored[1] if stored and stored[0] == choice else None)
        contest.race()
    entries = sorted(contest.entries, key=lambda e: (not e.rounds, e.seconds))
    raced = any(entry.rounds for entry in entries)
    for entry in entries:
        entry.comparable = bool(entry.rounds) if raced else entry.checked
    return Tuning(source.name, baseline.title, baseline.notes, entries, pick(entries, stored))


def pick(entries: Sequence[Entry], stored: tuple[Request, int | None] | None) -> Entry | None:
    """Of those within noise of the best: the one already stored, else that with fewest threads."""
    able = [entry for entry in entries if entry.checked and entry.status in ("ok", "slower")]
    able = [entry for entry in able if entry.rounds] or able
    if not able:
        return None
    best = min(able, key=lambda entry: entry.seconds)
    tied = []
    for entry in able:
        behind, noise = entry.seconds / best.seconds - 1, _noise(entry, best)
        if (entry.choice, entry.threads) == stored and behind <= max(_STORED_MARGIN, 1.5 * noise):
            return entry
        if behind <= min(max(noise, _NOISE_RANGE[0]), _NOISE_RANGE[1]):
            tied.append(entry)
    return min(tied, key=lambda entry: (entry.threads or 1, entry.seconds))


def carried_safeguards(loader: Loader, source: Source, winner: Request) -> dict[str, str | None]:
    """The keys that keep for the winner the safeguards of the backend that `auto` means now."""
    config, registry = loader.config, loader.registry
    present = next(loader.candidates(Request(source=source))).outcome
    if not isinstance(present, Route):
        return {}
    left = backend_sections(config, registry, present.backend, present.device)
    joined = backend_sections(config, registry, winner.backend, str(winner.device))
    if left == joined:
        return {}
    carried = stricter(safeguards(config.layered(*left)), than=config.layered(*joined))
    own = config.model_section(source.name)
    if "locked" in own and "locked" in carried:
        locks = dict.fromkeys(own.pop("locked").value + carried["locked"].value)
        carried["locked"] = carried["locked"]._replace(text=", ".join(map(spelled, locks)))
    return {spelled(k): s.text or s.value for k, s in carried.items() if k not in (*own, *_KEYS)}


def thread_counts() -> list[int]:
    cores = len(os.sched_getaffinity(0))
    return sorted({*range(1, min(cores, 8) + 1), *(n for n in (12, 16, 32) if n < cores), cores})


def _noise(entry: Entry, best: Entry) -> float:
    """Twice the standard error of the median of their ratios, round by round."""
    ratios = [own / other for own, other in zip(entry.rounds, best.rounds, strict=False)]
    if len(ratios) < 2:
        return 0.0
    low, _, high = statistics.quantiles(ratios, n=4)
    return 1.86 * (high - low) / math.sqrt(len(ratios))


def _hold_to_limits(entry: Entry, runner: Contender) -> None:
    """A contender runs under the budget's limits, but an app will have those of the INI."""
    route = runner.configured
    if not entry.checked or route.isolation != "process":
        return
    for key, seconds in (("load_timeout", runner.load_seconds), ("timeout", entry.seconds)):
        if seconds > (limit := route.options[key] or math.inf):
            entry.status, entry.checked = _OVER_LIMIT, False
            entry.detail = f"It needs {seconds:.3g} s, and its `{spelled(key)}` is {limit:g} s."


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


class _Contest:
    """Screens entries one at a time, keeps the promising ones loaded, and then races those."""

    def __init__(
        self,
        loader: Loader,
        source: Source,
        options: Mapping[str, Any],
        sequences: Sequence[Sequence[Trial]],
        start: float,
        budget: float,
        progress: Callable[[str, float], None],
        stack: contextlib.ExitStack,
    ) -> None:
        self._loader = _untuned(loader, source.name)
        self._source, self._options, self._sequences = source, options, sequences
        self._start, self._budget, self._progress, self._stack = start, budget, progress, stack
        self._inputs = sequences[0][0].inputs
        self._loaded: dict[Entry, Contender] = {}
        self.entries: list[Entry] = []

    def screen(self, choice: Request, stored_threads: int | None) -> None:
        counts: list[int | None] = [None]
        if "threads" in self._options:
            option = core_options(())["threads"]
            counts = [from_call("threads", self._options["threads"], [option]).value]
        elif choice.device == "cpu":
            counts = [*sorted({*thread_counts(), stored_threads or 1})]
        single = Entry(choice, counts[0])
        self._try(single)
        for threads in counts[1:] if single.status in ("ok", "slower", _OVER_LIMIT) else ():
            # Not where even perfect scaling would leave it far behind.
            if single.seconds / (threads or 1) <= _HOPELESS * self._best():
                self._try(Entry(choice, threads))

    def race(self) -> None:
        """Short batches in rotating order, so that the machine's changing speed hits all alike."""
        for number in range(_ROUNDS):
            order = list(self._loaded)
            needed = sum(2 * entry.seconds + _BATCH_SECONDS + _SETTLING for entry in order)
            if not order or needed > self._left() or (len(order) == 1 and number > 4):
                break
            self._announce(f"the best {len(order)} in turn")
            turn = number % len(order)
            for entry in order[turn:] + order[:turn]:
                try:
                    entry.rounds.append(self._batch(self._loaded[entry], entry.seconds))
                except InferenceEngineError as error:
                    self._drop(entry, error)
        for entry in self._loaded:
            entry.seconds = statistics.median(entry.rounds or [entry.seconds])

    def _try(self, entry: Entry) -> None:
        self.entries.append(entry)
        # Loading and one run may each take half, so that together they cannot overrun.
        load_limit = run_limit = self._left(_RACE_SHARE) / 2
        if entry.choice.device == "cpu":
            run_limit = min(run_limit, max(_WARM_UP, _SLOWEST * self._best()))
        if load_limit <= 0:
            entry.status, entry.detail = _OUT_OF_TIME
            return
        self._announce(str(entry))
        try:
            request = entry.choice.on(self._source, **self._options)
            runner = self._loaded[entry] = self._stack.enter_context(
                Contender(self._loader, request, run_limit, load_limit, threads=entry.threads)
            )
            entry.route = runner.route
            direct = Request(runner.route.runtime, entry.choice.device)
            relayed = runner.route.backend == table.MLAPI and runner.route.provider == "builtin"
            if relayed and any(e.choice == direct and e.checked for e in self.entries):
                entry.status, entry.detail = (
                    "same",
                    f"Here this is only {direct.backend} in a worker.",
                )
            else:
                self._check(entry, runner)
                _hold_to_limits(entry, runner)
        except InferenceEngineError as error:
            self._drop(entry, error)
        for other in list(self._loaded):
            if other.status == "ok" and other.seconds > _HOPELESS * self._best():
                other.status = "slower"
            if other.status != "ok":
                self._loaded.pop(other).close()

    def _check(self, entry: Entry, runner: Contender) -> None:
        # Only runs on inputs of one size can be compared.
        times = runner.times.setdefault(tuple(shapes_of(self._inputs)), [])
        for sequence in self._sequences:
            runner.reset()
            trials = itertools.takewhile(lambda _: self._goes_on(entry, times), sequence)
            fault = judge(runner, trials, runner.tolerance).fault
            entry.seconds = math.inf if fault else min(times, default=math.inf)
            if fault:
                entry.status, entry.detail = "disagrees", f"Its {fault}."
            if entry.status != "ok":
                return
        runner.reset()
        for _ in range(2 if entry.seconds < _SETTLING else int(len(times) == 1)):
            if entry.seconds + _SETTLING < self._left(_RACE_SHARE):
                entry.seconds = min(entry.seconds, self._batch(runner, entry.seconds))
        entry.checked = True

    def _goes_on(self, entry: Entry, times: Sequence[float]) -> bool:
        """Whether an entry whose runs took these times is worth another, and else why not."""
        # The first run says little: it may have compiled kernels.
        if len(times) > 1 and min(times) > max(_SLOWEST * self._best(), _BATCH_SECONDS):
            entry.status = "slower"
        elif times and min(times) > self._left(_RACE_SHARE):
            entry.status, entry.detail = _OUT_OF_TIME
        return entry.status == "ok"

    def _batch(self, runner: Contender, each: float) -> float:
        """The time of a run for an app that is busy, with its threads awake and caches warm."""
        lead_in = _BATCH_SECONDS / 4 if runner.route.options["threads"] == 1 else _SETTLING
        if each < 4 * lead_in:
            runner.timed(self._inputs, runs_in(lead_in, each))
        return runner.timed(self._inputs, runs_in(_BATCH_SECONDS, each))[1]

    def _drop(self, entry: Entry, error: InferenceEngineError) -> None:
        entry.status, entry.detail = status_of(error), str(error)
        entry.seconds, entry.rounds = math.inf, []
        if isinstance(error, InferenceTimeoutError):  # The limit was not the INI's to raise.
            entry.detail = "It was ended: too slow to win, or for the time left of --budget."
        if runner := self._loaded.pop(entry, None):
            runner.close()

    def _best(self) -> float:
        return min((entry.seconds for entry in self.entries if entry.checked), default=math.inf)

    def _left(self, kept: float = 0.0) -> float:
        return self._start + self._budget * (1 - kept) - time.monotonic()

    def _announce(self, doing: str) -> None:
        self._progress(doing, time.monotonic() - self._start)
