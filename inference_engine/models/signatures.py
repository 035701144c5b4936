"""Chooses one of a model's named signatures, and makes it the graph that every backend runs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from inference_engine._util.libraries import needed_for
from inference_engine._util.text import did_you_mean, listing
from inference_engine.errors import InputError, ModelError
from inference_engine.models.files import derived
from inference_engine.models.source import Package, Source
from inference_engine.models.tflite.read import read_signature
from inference_engine.runner import Model
from inference_engine.tensors import EntryPoint

DEFAULT = "serving_default"


def entry_points(form: Model | Package) -> dict[str, EntryPoint]:
    """A form's signatures, by name."""
    signature = form.signature if isinstance(form, Model) else None
    return {entry.name: entry for entry in signature.entry_points} if signature else {}


def find_entry(entries: Mapping[str, EntryPoint], name: object, model: str) -> EntryPoint:
    if isinstance(name, str) and name in entries:
        return entries[name]
    if not entries:
        raise ModelError(
            f'{model} has no named signatures, so "{name}" cannot be chosen.',
            advice="Leave the signature out.",
        )
    raise ModelError(
        f'{model} has no signature "{name}".{did_you_mean(str(name), entries)}',
        advice=f"It has {_listed(entries)}.",
    )


def choose(source: Source, name: str | None) -> Source:
    """The source on the named signature, else on the default one."""
    forms = source.forms
    if name is not None:
        # Another form would run something else in its place, so it cannot be a fallback.
        forms = tuple(form for form in forms if name in entry_points(form)) or forms[:1]
    chosen = tuple(_choose(form, name, source.name) for form in forms)
    entries = entry_points(forms[0])
    open_choice = name is None and len(entries) > 1 and DEFAULT not in entries
    return source._replace(forms=chosen, files=forms, needs_signature=open_choice)


def check_chosen(source: Source) -> None:
    """Refuse to run a model of several signatures, of which none is named or the default."""
    if source.needs_signature:
        raise InputError(
            f"{source.name} has the signatures {_listed(entry_points(source.forms[0]))}, and none "
            f'is "{DEFAULT}".',
            advice="Choose one with signature= or --signature.",
        )


def _choose(form: Model | Package, name: str | None, title: str) -> Model | Package:
    entries = entry_points(form)
    if name is None and not entries:
        return form
    if name is None:
        name = DEFAULT if DEFAULT in entries else min(entries, key=lambda n: entries[n].graph)
    entry = find_entry(entries, name, title)
    assert isinstance(form, Model) and form.signature is not None
    if entry.name == form.signature.entry:
        return form
    if entry.graph == 0:
        return replace(form, signature=replace(form.signature, entry=name))
    with needed_for("Choosing a signature"):
        from inference_engine.models.tflite.promote import promote

    data = derived(form, f"graph{entry.graph}", partial(promote, form.buffer, entry.graph))
    try:
        signature = replace(read_signature(data), entry=name)
    except ModelError as error:
        raise ModelError(f"{title} {error}") from None
    return replace(form, contents=(data,), signature=signature)


def _listed(entries: Mapping[str, EntryPoint]) -> str:
    return listing(f'"{name}"' for name in entries)
