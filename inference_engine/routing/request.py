"""What an app or a tool asks for. It travels whole from the call to the router and the loader."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from inference_engine._util.frozen import FrozenDict
from inference_engine.config.settings import Setting
from inference_engine.models.source import Package, Source, formats_of
from inference_engine.plugin import Backend
from inference_engine.runner import Model


@dataclass(frozen=True)
class Request:
    """The arguments of `load`. Two that differ only in their models are equal."""

    backend: str = "auto"
    device: str | Sequence[str] | None = None
    options: Mapping[str, Any] = field(default_factory=FrozenDict, hash=False)
    source: Source | None = field(default=None, compare=False, repr=False)
    #: The title of the [model …] section that applies whatever the model's name, or "" for none.
    section: str | None = None
    #: Whether the caller is a tool that verifies fast math itself, so that the load need not.
    judges_fast_math: bool = False

    @classmethod
    def parse(cls, entry: str) -> Request:
        """From the NAME[/device] that `fallback` and its like hold."""
        backend, _, device = entry.partition("/")
        return cls(backend, device or None)

    def on(self, source: Source, **options: Any) -> Request:
        """The same for this model, with these options on top."""
        return replace(self, source=source, options={**self.options, **options})

    @property
    def forms(self) -> tuple[Model | Package, ...]:
        return self.source.forms if self.source else ()

    def is_read_by(self, backend: Backend | None) -> bool:
        """Whether the backend reads one of the model's forms. Without a model, any does."""
        forms = self.forms
        return backend is not None and (not forms or any(reads(backend, form) for form in forms))

    def __str__(self) -> str:
        text = f"{self.backend}/{self.device}" if self.device else self.backend
        return f"{text} for [model {self.section}]" if self.section else text


def samples_path(
    source: Source | None, section: Mapping[str, Setting], options: Mapping[str, Any]
) -> str | None:
    """A model's `samples`: those of a route's options, else of its section, else its descriptor's.

    The model's section counts on every route, since it is the model that they belong to.
    """
    setting = section.get("samples")
    described = source.descriptor.samples if source and source.descriptor else None
    return options.get("samples") or (setting.value if setting else None) or described


def reads(backend: Backend, form: Model | Package) -> bool:
    formats, own = formats_of(form), backend.format_names
    if formats <= own:
        return True
    if formats <= {"tflite", "circle"}:
        return False  # One backend can read both, so such a package is not split.
    # Of a package that mixes kinds of model, such as .tvn and .circle, one kind is enough.
    return not formats.isdisjoint(own)
