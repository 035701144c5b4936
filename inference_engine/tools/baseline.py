"""The route whose answers count as right, and the inputs on which others are held to them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from inference_engine.errors import (
    InferenceEngineError,
    InferenceTimeoutError,
    InputError,
    ModelError,
)
from inference_engine.models.signatures import check_chosen
from inference_engine.models.source import Source, formats_of
from inference_engine.pictures.preprocess import SETTINGS, Preprocess
from inference_engine.routing.request import Request
from inference_engine.runner import Model, Runner
from inference_engine.session.loader import Loader
from inference_engine.tools.routes import choices, reads, status_of
from inference_engine.tools.timing import UNAIDED, TimedRoute
from inference_engine.verification.reference import Reference, answer_all
from inference_engine.verification.samples import UNUSABLE, Samples, with_lead_in
from inference_engine.verification.smoke import smoke_test
from inference_engine.verification.trials import KNOWN, REAL, Oracle, Series


@dataclass
class Baseline:
    """Trials with their answers. `request` is the route that gave them, unless all are known."""

    series: Iterable[Series]
    request: Request | None = None
    runner: TimedRoute | None = None
    oracle: Oracle | None = None
    #: Why its answers vouch for nothing, where it is not the reference.
    excuse: str | None = None
    #: How the inputs were made.
    notes: list[str] = field(default_factory=list)

    @property
    def title(self) -> str:
        if self.request is None:
            return "the known answers in its samples"
        if self.excuse is None:
            return f"{self.request}, the reference, with its own kernels"
        return f"{self.request}, the first route that runs this model, as no reference does"


def samples_of(
    loader: Loader, request: Request, given: Sequence[str], preprocess: Preprocess | None
) -> Samples:
    """The folder that is `given`, or else the model's own."""
    assert request.source is not None
    if len(given) == 1 and os.path.isdir(given[0]):
        return Samples(request.source, given[0], preprocess)
    options = getattr(next(loader.candidates(request)).outcome, "options", request.options)
    own = Samples.of(request.source, loader.config, options)
    return Samples(request.source, own.path, preprocess)


@contextlib.contextmanager
def open_baseline(
    loader: Loader,
    samples: Samples,
    options: Mapping[str, Any],
    *,
    files: Sequence[str] = (),
    generate: bool = True,
    limit: Callable[[], float],
    seconds: float,
) -> Iterator[Baseline]:
    """The reference on the CPU whatever the INI says of delegates, else the first route that runs.

    Its trials are one for `files`, and if it is to `generate` them, those of verification, made
    within about `seconds`. `limit` gives the seconds for a route's load and for each run.
    """
    source, causes = samples.source, []
    check_chosen(source)
    reference = Reference(loader.config, loader.registry)
    for serving, choice, settings in _attempts(loader, reference, source, options):
        request, is_reference = choice.on(source, **settings), serving is not loader
        load = partial(TimedRoute, serving, request, limit(), limit(), **UNAIDED)
        with contextlib.ExitStack() as stack:
            try:
                runner = stack.enter_context(load())
                series, notes = _given(runner, samples, files)
                if generate:
                    series += answer_all(runner, samples, runner.tolerance, seconds=seconds)
                elif not files and not is_reference:  # Some load a model that they cannot run.
                    smoke_test(runner)
            except InferenceEngineError as error:
                if isinstance(error, InputError) or error.code in (SETTINGS, UNUSABLE):
                    raise  # The user's files or flags are at fault, not this route.
                if isinstance(error, InferenceTimeoutError) and is_reference:
                    # Haste is no reason to trust another route's answers.
                    raise InferenceTimeoutError(
                        f"The baseline, {choice}, did not finish {source.name} in time. Allow more "
                        "with --timeout, or for tune with --budget."
                    ) from None
                causes.append(f"- {choice} {status_of(error)}: {error.reason} {error.advice}")
                continue
            baseline = Baseline(series, choice, runner, Oracle.of(runner), notes=notes)
            if is_reference:
                form = serving.builds(runner.route, source)[0].file
                if isinstance(form, Model):
                    baseline.oracle = reference.oracle(form, runner)
            else:
                baseline.excuse = "no reference runs this model"
                if series:  # Its work is done, and an NPU may admit only one process.
                    stack.close()
                    baseline.oracle = Oracle(load)
                if known := [each for each in series if each.origin == KNOWN]:
                    baseline.series, baseline.request = with_lead_in(known), None
            yield baseline
            return
    causes = causes or ["- No installed plugin reads its format."]
    raise ModelError(f"No route can run {source.name}:", details=map(str.strip, causes))


def _attempts(
    loader: Loader, reference: Reference, source: Source, options: Mapping[str, Any]
) -> list[tuple[Loader, Request, dict[str, Any]]]:
    """Each route that could be the baseline, with the INI and the options that it is under."""
    plain = Loader(reference.config)
    names = (reference.name(format) for form in source.forms for format in formats_of(form))
    trusted = [Request(name, "cpu") for name in dict.fromkeys(names) if name]
    others = [choice for choice in choices(loader) if choice not in trusted]
    # A custom operator may come with the INI's delegate.
    others += [choice for choice in trusted if loader.config.section(choice.backend) or options]
    settings = {key: value for key, value in options.items() if key not in UNAIDED}
    attempts = [(plain, choice, dict[str, Any]()) for choice in trusted]
    attempts += [(loader, choice, settings) for choice in others]
    return [each for each in attempts if reads(each[0], each[1], source)]


def _given(
    runner: Runner, samples: Samples, files: Sequence[str]
) -> tuple[list[Series], list[str]]:
    if not files:
        return [], []
    trial, notes = samples.trial(samples.describe(runner), files)
    series = Series([trial], KNOWN) if trial.expected else Series([trial], REAL).answered(runner)
    return [series], notes
