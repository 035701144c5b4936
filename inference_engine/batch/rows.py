"""What a folder run does with each sample: a file in, a line of JSON out."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from inference_engine._util.contents import digest_of, hash_file
from inference_engine._util.json_data import plain
from inference_engine.config.options import CORE, as_text
from inference_engine.errors import ConfigError, InputError, ModelError, printable
from inference_engine.inputs.files import read_inputs
from inference_engine.models.info import ModelInfo
from inference_engine.models.labels import given_labels
from inference_engine.models.scores import best_of
from inference_engine.models.signatures import check_chosen
from inference_engine.models.source import Package, Source, models_of
from inference_engine.pictures.preprocess import SETTINGS, Preprocess
from inference_engine.routing.request import Request
from inference_engine.runner import Model
from inference_engine.session.executor import Executor, Steps, is_members_fault, joinable_run
from inference_engine.session.loader import ConfigSource, Loader
from inference_engine.session.session import Session

Files = tuple[tuple[str, bytes], ...]
#: A row's own fields, and its files.
Result = tuple[dict[str, Any], Files]


class Row(NamedTuple):
    line: str
    failed: bool = False
    #: (path, content) of the files that go with the row, for whoever started the run to write.
    files: Files = ()


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """All that a machine needs besides its INI. `directory` only tells one run from another."""

    source: Source
    directory: str
    backend: str
    device: str | Sequence[str] | None
    options: Mapping[str, Any]
    jobs: int
    preprocess: Preprocess
    top: int | None
    labels: tuple[str, ...]

    @property
    def destinations(self) -> tuple[str, ...]:
        """The folders that rows' files go to."""
        return ()

    @cached_property
    def stamp(self) -> str:
        """Digests of the model, the folder and the settings, which each row carries."""
        contents: list[object] = []
        for form in self.source.forms:
            for model in models_of(form):
                files = (*model.contents, *(model.external[n] for n in sorted(model.external)))
                contents += [bytes.fromhex(digest_of(each)) for each in files]
                if model.signature:  # A descriptor's can change while the file does not.
                    contents += [model.signature.inputs, model.signature.outputs]
            if isinstance(form, Package):
                contents += [form.inputs, form.outputs, form.edges]
        steps = {k: v for k, v in vars(self.completed(self.preprocess)).items() if v is not None}
        settings = [*self.routing, steps, self.top, tuple(self.labels), *self.decoding]
        return "-".join(map(short_digest, (contents, self.directory, settings)))

    @property
    def routing(self) -> list[object]:
        """The request, less the options that cannot change a result."""
        request = [as_text(value).lower().replace(" ", "") for value in (self.backend, self.device)]
        relevant = (key for key in self.options if key not in CORE or CORE[key].affects_results)
        return [request, sorted((key, as_text(self.options[key])) for key in relevant)]

    @property
    def decoding(self) -> list[object]:
        """Any settings that say how outputs become a result."""
        return []

    @cached_property
    def model(self) -> ModelInfo | None:
        """What the file says, where it says what its tensors are. It needs no runtime."""
        for form in self.source.forms:
            if isinstance(form, Model) and (tensors := form.signature):
                source = self.source._replace(forms=(form,))
                return ModelInfo(source, tensors.inputs, tensors.outputs)
        return None

    def completed(self, steps: Preprocess) -> Preprocess:
        """These steps as they would be applied, so that two ways to say them count as one."""
        model = self.model
        if model is None or not model.inputs or not Preprocess().fits(model.inputs[0]):
            return steps.without_preset()
        try:
            return model.completed(0, steps)
        except ModelError:  # It matters only once a sample is a picture.
            return steps

    def __getstate__(self) -> dict[str, Any]:
        names = [field.name for field in fields(self)]
        return {name: getattr(self, name) for name in (*names, "stamp")}

    @property
    def source_to_load(self) -> Source:
        """The recipe has what a descriptor said, but for its samples."""
        has_samples = self.source.descriptor and self.source.descriptor.samples
        return self.source if has_samples else self.source._replace(descriptor=None)

    def executor(self, config: ConfigSource) -> Executor:
        request = Request(self.backend, self.device, self.options, self.source_to_load)
        return Executor([partial(Loader(config).load, request)] * self.jobs)

    def row(self, session: Session, sample: tuple[str, str]) -> Steps[Row]:
        """The row for a (name, path). It raises only what would be true of every sample."""
        name, path = sample
        content = content_stamp(path)  # First, so that a change meanwhile shows at the next run.
        try:
            result, files = yield from self._result(session, name, path)
        except Exception as error:  # No file, however odd, may keep a run from getting past it.
            if is_members_fault(error) or getattr(error, "code", None) == SETTINGS:
                raise
            return self.error_row(name, content, str(session.route), error, path)
        return Row(self._line(name, content, str(session.route), result), files=files)

    def error_row(
        self, name: str, content: str | None, route: str | None, error: Exception, path: str = ""
    ) -> Row:
        message = str(error).replace(printable(path or name), name)
        result = {"error": message, "error_type": type(error).__name__}
        return Row(self._line(name, content, route, result), failed=True)

    def _result(self, session: Session, name: str, path: str) -> Steps[Result]:
        inputs = read_inputs([path], session, self.preprocess)
        outputs = yield from joinable_run(session, inputs.arguments(session))
        try:
            best = best_of(session.outputs, outputs, self.top, self.labels)
        except (InputError, ModelError) as error:
            if isinstance(error, InputError) and any(spec.dynamic for spec in session.outputs):
                raise
            raise error.reworded(error.reason, code=SETTINGS) from None
        if best is not None:
            return {"top": plain(best)}, ()
        pairs = zip(session.outputs, outputs, strict=True)
        named = [{"name": spec.name, "values": plain(array)} for spec, array in pairs]
        return {"outputs": named}, ()

    def _line(
        self, name: str, content: str | None, route: str | None, result: dict[str, Any]
    ) -> str:
        # All ASCII, so that a name that is not valid UTF-8 comes back as it was.
        row = {"job": self.stamp, "file": name, "content": content, "route": route, **result}
        return json.dumps(row) + "\n"


def make_recipe(
    source: Source,
    directory: str | os.PathLike[str],
    backend: str,
    device: str | Sequence[str] | None,
    jobs: int,
    preprocess: Preprocess | None,
    top: int | None,
    labels: Sequence[str] | str | os.PathLike[str],
    **options: Any,
) -> Recipe:
    """The arguments of `run_folder`, then the descriptor, then the model's metadata."""
    for name, count in (("jobs", jobs), ("top", 1 if top is None else top)):
        if not isinstance(count, int) or count < 1:
            raise ConfigError(f"{name} must be a whole number from 1, not {count!r}.")
    check_chosen(source)
    preprocess = source.preprocess if preprocess is None else preprocess
    if not isinstance(preprocess, Preprocess):
        raise ConfigError(f"preprocess must be an ie.Preprocess, not {preprocess!r}.")
    recipe = Recipe(
        source=source,
        directory=os.path.realpath(directory),
        backend=backend,
        device=device,
        options=options,
        jobs=jobs,
        preprocess=preprocess,
        top=top,
        labels=given_labels(labels) or (source.descriptor.labels if source.descriptor else ()),
    )
    if top and not recipe.labels and recipe.model:
        return replace(recipe, labels=recipe.model.metadata.labels)
    return recipe


def content_stamp(path: str) -> str | None:
    """A digest of a sample's file, or None if it cannot be read."""
    try:
        with open(path, "rb") as file:
            return hash_file(file.fileno())[:16]
    except OSError:
        return None


def short_digest(data: object) -> str:
    return hashlib.sha256(ascii(data).encode()).hexdigest()[:8]
