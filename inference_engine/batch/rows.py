"""What a folder run does with each sample: a file in, a line of JSON out."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

from inference_engine._util.contents import digest_of
from inference_engine._util.json_data import plain
from inference_engine.batch.inputs import read_inputs
from inference_engine.batch.scores import DEFAULT_TOP, is_scores, label_mismatch, top_scores
from inference_engine.config.options import as_text
from inference_engine.dispatch.loader import ConfigSource, Loader
from inference_engine.dispatch.request import Request
from inference_engine.errors import InferenceError, InputError
from inference_engine.models.signatures import entry_for
from inference_engine.models.source import Package, Source, models_of
from inference_engine.session.members import Crew, is_members_fault
from inference_engine.session.session import Session
from inference_engine.tensors import Array
from inference_engine.vision.preprocess import SETTINGS, Preprocess

#: Options that cannot change a result, so that a run may be resumed with others.
_PACE = {
    "threads", "timeout", "load_timeout", "give_up_after", "isolation", "retry_after", "spot_check",
    "cpus", "nice", "memory_limit", "cache", "service_priority",
}  # fmt: skip


class Row(NamedTuple):
    line: str
    failed: bool = False
    #: The file was sound and the run failed, so another machine may do better.
    run_failed: bool = False
    #: For whoever started the run, who may be on another machine.
    warning: str | None = None
    #: (path, content) of the files that go with the row, to be written there too.
    files: tuple[tuple[str, bytes], ...] = ()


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
    #: The mean and std that the model's metadata gives pictures, where it is to be applied.
    normalization: tuple[tuple[float, ...] | None, ...] = ()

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
        return "-".join(
            hashlib.sha256(ascii(part).encode()).hexdigest()[:8]
            for part in (contents, self.directory, self._settings())
        )

    def _settings(self) -> list[object]:
        """What release 0.1.0 did not know is left out where it has its default."""
        options = sorted((k, as_text(v)) for k, v in self.options.items() if k not in _PACE)
        request = [as_text(value).lower().replace(" ", "") for value in (self.backend, self.device)]
        steps = list(vars(self.preprocess).values())
        if steps[4:] == list(vars(Preprocess()).values())[4:]:
            del steps[4:]
        return [request, options, steps, self.top, self.labels, *self.normalization]

    def crew(self, config: ConfigSource) -> Crew:
        load = Loader(config).load
        source = self.source._replace(descriptor=None)  # The recipe has what it said.
        return Crew(
            [partial(load, Request(self.backend, self.device, self.options, source))] * self.jobs
        )

    def row(self, session: Session, sample: tuple[str, str]) -> Row:
        """The row for a (name, path). It raises only what would be true of every sample."""
        name, path = sample
        try:
            return self._row(session, name, path)
        except Exception as error:  # No file, however odd, may keep a run from getting past it.
            if is_members_fault(error) or getattr(error, "code", None) == SETTINGS:
                raise
            return self.error_row(name, str(session.route), error, path)

    def _row(self, session: Session, name: str, path: str) -> Row:
        entry = entry_for(self.source, session.inputs)
        inputs = read_inputs(
            [path],
            session.inputs,
            self.preprocess,
            names=entry.inputs if entry else (),
            stored=session.stored_inputs,
            metadata=session.metadata if self.normalization else None,
        )
        results = session.run(*inputs.arrays)
        try:
            result = self._result(session, results)
        except InputError as error:
            if session.outputs[0].dynamic:
                raise
            raise error.reworded(error.reason, code=SETTINGS) from None
        warning = label_mismatch(results[0], self.labels) if "top" in result else None
        return Row(self._line(name, str(session.route), result), warning=warning)

    def error_row(self, name: str, route: str | None, error: Exception, path: str = "") -> Row:
        message = str(error).replace(path or name, name)
        fields = {"error": message, "error_type": type(error).__name__}
        return Row(self._line(name, route, fields), True, isinstance(error, InferenceError))

    def _result(self, session: Session, results: list[Array]) -> dict[str, Any]:
        if results and (self.top or (self.labels and is_scores(results[0]))):
            best = top_scores(results[0], session.outputs[0], self.top or DEFAULT_TOP, self.labels)
            return {"top": plain([score._asdict() for score in best])}
        pairs = zip(session.outputs, results, strict=True)
        return {"outputs": [{"name": spec.name, "values": plain(array)} for spec, array in pairs]}

    def _line(self, name: str, route: str | None, fields: dict[str, Any]) -> str:
        # All ASCII, so that a name that is not valid UTF-8 comes back as it was.
        return json.dumps({"job": self.stamp, "file": name, "route": route, **fields}) + "\n"
