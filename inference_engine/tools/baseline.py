"""The route whose answers count as right, and the inputs on which others are held to them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from inference_engine.errors import (
    InferenceEngineError,
    InferenceTimeoutError,
    InputError,
    ModelError,
)
from inference_engine.models.signatures import check_chosen
from inference_engine.models.source import formats_of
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

_NO_REFERENCE = "no reference runs this model"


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
    return Samples(
        request.source, Samples.of(request.source, loader.config, options).path, preprocess
    )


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
    plain = Loader(reference.config)
    names = (reference.name(format) for form in source.forms for format in formats_of(form))
    trusted = [Request(name, "cpu") for name in dict.fromkeys(names) if name]
    others = [choice for choice in choices(loader) if choice not in trusted]
    # A custom operator may come with the INI's delegate.
    others += [choice for choice in trusted if loader.config.section(choice.backend) or options]
    for serving, choice in [*((plain, c) for c in trusted), *((loader, c) for c in others)]:
        if not reads(serving, choice, source):
            continue
        settings = {k: v for k, v in options.items() if serving is loader and k not in UNAIDED}
        with contextlib.ExitStack() as stack:
            try:
                request = choice.on(source, **settings)
                runner = TimedRoute(serving, request, limit(), limit(), **UNAIDED)
                stack.enter_context(runner)
                series, notes = _given(runner, samples, files)
                if generate:
                    series += answer_all(runner, samples, runner.tolerance, seconds=seconds)
                elif not files and serving is loader:  # Some load a model that they cannot run.
                    smoke_test(runner)
            except InferenceEngineError as error:
                if isinstance(error, InputError) or error.code in (SETTINGS, UNUSABLE):
                    raise  # The user's files or flags are at fault, not this route.
                if isinstance(error, InferenceTimeoutError) and serving is plain:
                    # Haste is no reason to trust another route's answers.
                    raise InferenceTimeoutError(
                        f"The baseline, {choice}, did not finish {source.name} in time. Allow more "
                        "with --timeout, or for tune with --budget."
                    ) from None
                causes.append(f"- {choice} {status_of(error)}: {error.reason} {error.advice}")
                continue
            oracle = Oracle.of(runner)
            if serving is loader:
                baseline = Baseline(series, choice, runner, oracle, _NO_REFERENCE, notes)
                if known := [each for each in series if each.origin == KNOWN]:
                    baseline = Baseline(with_lead_in(known), excuse=_NO_REFERENCE, notes=notes)
                    runner.close()
            else:
                for form in source.forms:
                    if isinstance(form, Model) and reference.name(form.format) == choice.backend:
                        oracle = reference.oracle(form, runner.tolerance, runner)
                baseline = Baseline(series, choice, runner, oracle, None, notes)
            yield baseline
            return
    causes = causes or ["- No installed plugin reads its format."]
    raise ModelError(f"No route can run {source.name}:", details=map(str.strip, causes))


def _given(
    runner: Runner, samples: Samples, files: Sequence[str]
) -> tuple[list[Series], list[str]]:
    if not files:
        return [], []
    trial, notes = samples.trial(samples.describe(runner), files)
    series = Series([trial], KNOWN) if trial.expected else Series([trial], REAL).answered(runner)
    return [series], notes
