"""A model's `samples`: real inputs, some of which hold their right answers."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from inference_engine._util.text import listing
from inference_engine.config.settings import Config
from inference_engine.errors import ConfigError, InferenceEngineError, InputError, ModelError
from inference_engine.inputs.patterns import Span, picture_geometry
from inference_engine.inputs.samples import samples
from inference_engine.models.info import ModelInfo
from inference_engine.models.source import Source
from inference_engine.routing.request import samples_path
from inference_engine.runner import Runner
from inference_engine.tensors import Array, Signature, TensorSpec
from inference_engine.verification.trials import (
    KNOWN,
    REAL,
    SERIES_LENGTH,
    Series,
    Trial,
    shapes_of,
)

if TYPE_CHECKING:
    from inference_engine.pictures.preprocess import Preprocess

#: The `code` of an error in the samples, which no other route would escape.
UNUSABLE = "unusable samples"
#: Of a larger folder, so many are taken, evenly spread.
_MOST = 36
_SERIES_BYTES = 64 << 20


class Samples:
    """Those of one model: `path` is a file or a folder, or None where it has none."""

    def __init__(
        self, source: Source, path: str | None = None, preprocess: Preprocess | None = None
    ) -> None:
        self.source, self.path, self.preprocess = source, path, preprocess

    @classmethod
    def of(cls, source: Source, config: Config, options: Mapping[str, Any]) -> Samples:
        return cls(source, samples_path(source, config.model_section(source.name), options))

    @functools.cached_property
    def all_files(self) -> list[str]:
        if self.path is None or not os.path.isdir(self.path):
            return [self.path] if self.path else []
        try:
            names = list(samples(self.path)) or list(samples(self.path, tables=True))
        except InputError as error:
            raise self.unusable(error) from None
        return [os.path.join(self.path, name) for name in names]

    @property
    def files(self) -> list[str]:
        count = min(len(self.all_files), _MOST)
        return [self.all_files[n * len(self.all_files) // count] for n in range(count)]

    @property
    def key(self) -> list[Any]:
        """What a verdict depends on, apart from the content of the files."""
        descriptor = self.source.descriptor
        stated = descriptor and {k: v for k, v in vars(descriptor.preprocess).items() if v}
        return [list(map(os.path.abspath, self.files)), stated]

    def pixel_spans(self, runner: Runner) -> dict[int, Span]:
        """What black and white are in each float input, where its normalisation is stated."""
        model, spans = self.describe(runner), {}
        for n in (n for n, spec in enumerate(runner.inputs) if spec.dtype.kind == "f"):
            with contextlib.suppress(InputError, ModelError):
                steps = model.fitter(n, self.preprocess).steps
                mean, std = float(np.mean(steps.mean or 0)), float(np.mean(steps.std or 1))
                spans[n] = -mean / std, (255 - mean) / std
        return spans

    def describe(self, runner: Runner | Signature) -> ModelInfo:
        return ModelInfo(self.source, runner.inputs, runner.outputs)

    def read(self, runner: Runner | Signature) -> tuple[list[Series], list[Series]]:
        """The known answers, and all the inputs for a reference to answer."""
        if self.path is None:
            return [], []
        try:
            if not self.files:
                raise InputError(f"{self.path} holds none.")
            model = self.describe(runner)
            trials = [self.trial(model, [path])[0] for path in self.files]
        except (InputError, ModelError) as error:
            raise self.unusable(error) from None
        known = in_series((trial for trial in trials if trial.expected), KNOWN)
        inputs = in_series(sorted(trials, key=lambda trial: shapes_of(trial.inputs)), REAL)
        return list(known), [_with_variants(series, runner.inputs) for series in inputs]

    def unusable(self, error: InferenceEngineError) -> ConfigError:
        reason = f"The samples of {self.source.name} cannot be used. {error.reason}"
        return ConfigError(reason, advice=error.advice, code=UNUSABLE)

    def trial(self, model: ModelInfo, files: Sequence[str]) -> tuple[Trial, list[str]]:
        """The inputs that `run` would make of these files, and how they were made."""
        from inference_engine.inputs.files import read_inputs, read_known_answer

        arrays, notes, optional = read_inputs(files, model, self.preprocess)
        if optional:
            raise InputError(
                f"Routes are compared with the model's own value for {listing(optional)}.",
                advice=f"Leave it out of {files[0]}.",
            )
        inside = self.path and files[0].startswith(os.path.join(self.path, ""))
        name = os.path.relpath(files[0], self.path) if inside else os.path.basename(files[0])
        whole = len(files) == 1 and os.path.exists(files[0])
        known = read_known_answer(files[0], model) if whole else None
        return Trial(name, arrays, known, is_sample=True), notes


def in_series(trials: Iterable[Trial], origin: str) -> Iterator[Series]:
    """Neighbours of one size, as many at a time as are judged together and memory allows."""
    for _, alike in itertools.groupby(trials, lambda trial: shapes_of(trial.inputs)):
        for first in alike:
            yield Series([first, *itertools.islice(alike, _room_beside(first))], origin)  # noqa: B031


def with_lead_in(known: list[Series]) -> list[Series]:
    """After a run on other values, so that a route that repeats its last answer shows."""
    if not known:
        return []
    inputs = known[0].trials[0].inputs
    other = [array if array.dtype.kind == "i" else np.flip(array).copy() for array in inputs]
    return [Series([Trial("a reversed sample", other)], optional=True), *known]


def _room_beside(trial: Trial) -> int:
    nbytes = sum(array.nbytes for array in (*trial.inputs, *(trial.expected or ())))
    return min(SERIES_LENGTH - 1, _SERIES_BYTES // (nbytes + 1))


def _with_variants(series: Series, specs: Iterable[TensorSpec]) -> Series:
    """Too few pictures cannot tell a fault from noise, so each is also shifted and mirrored."""
    trials, random = list(series.trials), np.random.default_rng(0)
    geometries = list(map(picture_geometry, specs, shapes_of(trials[0].inputs)))
    missing = _room_beside(trials[0]) + 1 - len(trials) if any(geometries) else 0
    for number, trial in zip(range(missing), itertools.cycle(series.trials), strict=False):
        shift, inputs = random.uniform(-1 / 12, 1 / 12, 2), list[Array]()
        for array, geometry in zip(trial.inputs, geometries, strict=True):
            if geometry:
                axes = geometry.layout.index("H"), geometry.layout.index("W")
                array = array if number % 2 else np.flip(array, axes[1])
                array = np.roll(array, (shift * geometry[:2]).astype(int), axes).copy()
            inputs.append(array)
        trials.append(Trial(f"{trial.name}, shifted", inputs))
    return Series(trials, REAL)
