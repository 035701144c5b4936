"""The route whose answers count as right, and the inputs on which others are held to them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from inference_engine._util.text import listing
from inference_engine.errors import (
    InferenceEngineError,
    InferenceTimeoutError,
    InputError,
    ModelError,
)
from inference_engine.inputs.files import read_inputs
from inference_engine.models.info import ModelInfo
from inference_engine.models.signatures import check_chosen
from inference_engine.models.source import Source, formats_of
from inference_engine.pictures.preprocess import SETTINGS, Preprocess
from inference_engine.routing.request import Request
from inference_engine.session.loader import Loader
from inference_engine.tensors import Array
from inference_engine.tools.routes import UNAIDED, Contender, choices, reads, status_of
from inference_engine.verification.reference import Reference
from inference_engine.verification.search import choose_trials
from inference_engine.verification.trials import Trial, answer

#: How many runs it takes to measure one input's rounding noise.
_RUNS_FOR_NOISE = 6


class Baseline:
    """A loaded route that has run the model. `plain` means the reference, untouched by the INI."""

    def __init__(self, choice: Request, plain: bool, runner: Contender, seconds: float) -> None:
        self.choice, self.plain, self.runner = choice, plain, runner
        self._tolerance, self._seconds = runner.tolerance, seconds
        #: Inputs with their answers, and how the inputs were made.
        self.trials: list[Trial] = []
        self.notes: list[str] = []

    @property
    def title(self) -> str:
        if self.plain:
            return f"{self.choice}, the reference, with its own kernels"
        return f"{self.choice}, the first route that runs this model, as no reference does"

    @functools.cached_property
    def _model(self) -> ModelInfo:
        assert self.choice.source is not None
        return ModelInfo(self.choice.source, self.runner.inputs, self.runner.outputs)

    def read(
        self, files: Sequence[str], preprocess: Preprocess | None
    ) -> tuple[list[Array], list[str]]:
        """The inputs that `run` would make, and how they were made."""
        arrays, notes, optional = read_inputs(files, self._model, preprocess)
        if optional:
            raise InputError(
                f"Routes are compared with the model's own value for {listing(optional)}.",
                advice="Leave it out of the file.",
            )
        return arrays, notes

    def given(self, files: Sequence[str], preprocess: Preprocess | None) -> list[Trial]:
        arrays, notes = self.read(files, preprocess)
        self.notes += notes
        outputs, each = self.runner.timed(arrays)
        if each * _RUNS_FOR_NOISE < self._seconds:
            return self.with_noise(arrays)
        self.notes.append("the baseline is too slow to measure its rounding noise")
        return [Trial(arrays, outputs)]

    def seeded(self) -> list[Trial]:
        """The inputs that `verify` would choose, or fewer where the model is slow."""
        return choose_trials(self.runner, self._tolerance, seconds=self._seconds)

    def with_noise(self, inputs: list[Array]) -> list[Trial]:
        return answer(self.runner, [inputs], self._tolerance)


@contextlib.contextmanager
def open_baseline(
    loader: Loader,
    source: Source,
    options: Mapping[str, Any],
    *,
    files: Sequence[str] | None,
    preprocess: Preprocess | None,
    limit: Callable[[], float],
    seconds: float,
) -> Iterator[Baseline]:
    """The reference on the CPU whatever the INI says of delegates, else the first route that runs.

    Its trials are made from `files`, or are seeded where that is empty, within about `seconds`.
    With None there are no trials. `limit` gives the seconds for a route's load and for each run.
    """
    check_chosen(source)
    reference = Reference(loader.config, loader.registry)
    plain = Loader(reference.config)
    names = (reference.name(format) for form in source.forms for format in formats_of(form))
    trusted = [Request(name, "cpu") for name in dict.fromkeys(names) if name]
    others = [choice for choice in choices(loader) if choice not in trusted]
    # A custom operator may come with the INI's delegate.
    others += [choice for choice in trusted if loader.config.section(choice.backend)]
    attempts: list[tuple[Loader, Request, dict[str, Any]]] = [(plain, c, {}) for c in trusted]
    attempts += [
        (loader, choice, {k: v for k, v in options.items() if k not in UNAIDED})
        for choice in others
    ]
    attempts = [each for each in attempts if reads(each[0], each[1], source)]
    causes: list[str] = []
    for serving, choice, settings in attempts:
        with contextlib.ExitStack() as stack:
            try:
                runner = Contender(
                    serving, choice.on(source, **settings), limit(), limit(), **UNAIDED
                )
                stack.enter_context(runner)
                baseline = Baseline(choice.on(source), serving is plain, runner, seconds)
                if files is not None:
                    trials = baseline.given(files, preprocess) if files else baseline.seeded()
                    baseline.trials = trials
                elif not baseline.plain:  # Some runtimes load a model that they cannot run.
                    baseline.seeded()
            except InferenceEngineError as error:
                if isinstance(error, InputError) or error.code == SETTINGS:
                    raise  # The user's files or flags are at fault, not this route.
                if isinstance(error, InferenceTimeoutError) and serving is plain:
                    # Haste is no reason to trust another route's answers.
                    raise InferenceTimeoutError(
                        f"The baseline, {choice}, did not finish {source.name} in time. Allow more "
                        "with --timeout, or for tune with --budget."
                    ) from None
                causes.append(
                    f"- {choice} {status_of(error)}: {error.reason} {error.advice}".strip()
                )
                continue
            yield baseline
            return
    causes = causes or ["- No installed plugin reads its format."]
    raise ModelError(f"No route can run {source.name}:", details=causes)
