"""What a plugin's decoder is, and how one is chosen for a model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

from inference_engine._util.log import warn
from inference_engine._util.text import did_you_mean, listing
from inference_engine.config.registry import discover, plugin_title
from inference_engine.errors import InputError, ModelError
from inference_engine.models.decode import OTHER_TASK_NAMES, Decode
from inference_engine.pictures.fitter import Origin
from inference_engine.pictures.preprocess import SETTINGS, choice
from inference_engine.tensors import Array
from inference_engine.vision.outputs import Facts
from inference_engine.vision.results import Result

_BY_HAND = "With `decode: {kind: raw}` you get the outputs, to decode them yourself."


class Layout(NamedTuple):
    """One way in which a decoder could read a model's outputs."""

    #: The exporters that write it.
    makers: str
    #: The keys of `decode` that tell it from the decoder's other layouts.
    settings: Mapping[str, Any] = {}
    #: Whether the file or the settings rule out every other layout, so that nobody need be asked.
    known: bool = False


class Decoder:
    """Reads one kind of output. Threads share it."""

    #: What `decode: {kind: ...}` calls it.
    kind: ClassVar[str]
    task: ClassVar[str]
    #: The outputs that it reads, for messages.
    needs: ClassVar[str] = "other outputs"
    #: How it reads them, for the Predictor's description.
    steps = ""
    #: How many classes the outputs have, where their shape says.
    classes: int | None = None
    #: Once it is made, these get every class's name, and the ids that `decode.classes` keeps.
    names: tuple[str, ...] = ()
    wanted: list[int] | None = None

    def __init__(self, facts: Facts) -> None:
        """It raises `facts.misfit` for outputs that prove not to be of its kind."""

    @classmethod
    def layouts(cls, facts: Facts) -> Iterable[Layout]:
        """Those that fit the outputs. By default it is used only where it is named."""
        return [Layout(cls.kind)] if facts.decode.kind == cls.kind else []

    def name_classes(self, facts: Facts) -> tuple[str, ...]:
        return facts.names(self.classes)

    def __call__(self, outputs: Sequence[Array], origin: Origin) -> Result:
        raise NotImplementedError

    def labels(self, class_ids: Sequence[int]) -> tuple[str, ...]:
        if not (names := self.names):
            return tuple([f"class {i}" for i in class_ids])
        if (highest := max(class_ids, default=0)) >= len(names):
            raise ModelError(
                f"The model gives class {highest}, but its labels end at class {len(names) - 1}.",
                advice="Give the model's own labels, up to its last class.",
                code=SETTINGS,
            )
        return tuple([names[i] or f"class {i}" for i in class_ids])


Offer = tuple[type[Decoder], Layout]


def installed() -> list[type[Decoder]]:
    """Every plugin's decoders. A kind belongs to the first that has it, and ours are first."""
    decoders: list[type[Decoder]] = []
    for point, hook in discover().hooks:
        taken = {each.kind for each in decoders}
        try:
            declared = [each for found in hook.inference_engine_decoders() for each in found]
            for each in declared:
                if not (issubclass(each, Decoder) and each.kind.islower() and each.task.islower()):
                    raise TypeError(f"{each} is no Decoder with a kind and a task in lower case")
        except (Exception, SystemExit) as error:
            warn(f"{plugin_title(point)} gives no decoders: {type(error).__name__}: {error}.")
            continue
        for kind in taken & {each.kind for each in declared}:
            warn(
                f'{plugin_title(point)} claims the kind "{kind}", which another plugin already has.'
            )
        decoders += [each for each in declared if each.kind not in taken]
    return decoders


def choose(facts: Facts) -> Decoder:
    """The decoder of the layout that is known, or a ModelError that asks which it is."""
    decoders = installed()
    kind = facts.decode.kind or ("rows" if facts.decode.columns else None)
    if kind:
        choice("kind", kind, [*dict.fromkeys(each.kind for each in decoders)])
    named = [each for each in decoders if kind in (None, each.kind)]
    facts = replace(facts, task=_task(facts, named), decode=facts.decode.updated(kind=kind))
    asked = [each for each in named if facts.task in (None, each.task)]
    offers = _offers(asked, facts)
    settled = [offer for offer in offers if offer[1].known]
    if not settled and (kind or facts.task) and len(offers) == 1 and not offers[0][1].settings:
        settled = offers
    if len(settled) == 1:
        return _made(*settled[0], facts)
    if offers:
        advice = "Say which it is in its descriptor, or by keywords:"
        raise facts.misfit("that does not settle how to read them", advice, _shown(offers))
    problem = "that fits no task"
    if kind or facts.task:
        problem = (
            f"{kind or facts.task} needs {'; or '.join(dict.fromkeys(d.needs for d in asked))}"
        )
    unnamed = replace(facts, task=None, decode=facts.decode.updated(kind=None, columns=None))
    others = _offers(decoders, unnamed)
    raise facts.misfit(problem, "They would fit:" if others else _BY_HAND, _shown(others))


def _task(facts: Facts, decoders: Sequence[type[Decoder]]) -> str | None:
    """The one that was given, else the one that the file states."""
    tasks, kind = dict.fromkeys(each.task for each in decoders), facts.decode.kind
    if facts.task and facts.task not in tasks:
        raise InputError(f"The task is {facts.task}, but kind {kind} is for {listing(tasks)}.")
    stated = facts.metadata.properties.get("task", "").strip().lower()
    stated = OTHER_TASK_NAMES.get(stated, stated)
    if facts.task or stated in tasks:
        return facts.task or stated
    if stated and not kind:
        name = "obb (rotated boxes)" if stated == "obb" else stated[:60]
        raise ModelError(f"The model's task is {name}, which no decoder reads.", advice=_BY_HAND)
    return None


def _offers(decoders: Iterable[type[Decoder]], facts: Facts) -> list[Offer]:
    offers: list[Offer] = []
    for decoder in decoders:
        try:
            offers += [(decoder, Layout(*layout)) for layout in decoder.layouts(facts)]
        except Exception as error:
            warn(f"The decoder of kind {decoder.kind} is left out: it failed with {error!r}.")
    return offers


def _shown(offers: Sequence[Offer]) -> Iterator[str]:
    tasks = [decoder.task for decoder, _ in offers]
    for decoder, layout in offers:
        settings = {"kind": decoder.kind, **layout.settings}
        pairs = ", ".join(f"{key}: {value}".replace("'", "") for key, value in settings.items())
        keys = f"decode: {{{pairs}}}"
        if decoder.task in ("classify", "segment", "pose") and tasks.count(decoder.task) == 1:
            keys = keys if layout.settings else f"task: {decoder.task}"
        yield f"- for {layout.makers}, add `{keys}`"


def _made(make: type[Decoder], layout: Layout, facts: Facts) -> Decoder:
    facts = replace(facts, decode=Decode(**{**layout.settings, **facts.decode.given}))
    decoder = make(facts)
    decoder.names = decoder.name_classes(facts)
    if facts.decode.classes:
        decoder.wanted = [i for each in facts.decode.classes for i in _ids(each, decoder)]
        decoder.steps += f", only {listing(map(str, facts.decode.classes))}"
    return decoder


def _ids(wanted: str | int, decoder: Decoder) -> list[int]:
    if isinstance(wanted, int):
        count = decoder.classes or len(decoder.names)
        if count and wanted >= count:
            raise InputError(f"classes has the id {wanted}, but the last class is {count - 1}.")
        return [wanted]
    ids = [i for i, name in enumerate(decoder.names) if name == wanted]
    ids = ids or [i for i, name in enumerate(decoder.names) if name.lower() == wanted.lower()]
    if not ids:
        hint = did_you_mean(wanted, decoder.names) if decoder.names else " Give labels, or ids."
        raise InputError(f'classes has "{wanted}", which is not one of the labels.{hint}')
    return ids
