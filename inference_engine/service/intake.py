"""Makes a request, or a call's arrays, from what a client sent, trusting none of it."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from inference_engine._util.text import listing
from inference_engine.config.options import CORE, spelled
from inference_engine.config.service import service_settings
from inference_engine.errors import ConfigError, InputError, ModelError, printable
from inference_engine.isolation import channel
from inference_engine.isolation.channel import Layout
from inference_engine.models.files import hold_descriptor
from inference_engine.models.formats import make_model
from inference_engine.models.source import Package, Port, Source
from inference_engine.plugin import Option
from inference_engine.routing.request import Request
from inference_engine.routing.route import Route
from inference_engine.runner import Model
from inference_engine.session.loader import Loader

#: Never `object`, whose items would be addresses of the client's choosing.
_DTYPES = {np.dtype(code).name: np.dtype(code).itemsize for code in "?bBhHiIqQefdFD"}
LONGEST_REQUEST = 1 << 20
MOST_AXES = 32
_MOST_MODELS = 64
_MOST_TENSORS = 1024


def read_request(message: channel.Message, descriptors: Sequence[int], loader: Loader) -> Request:
    """A malformed message raises ValueError, LookupError, TypeError or AttributeError."""
    source = _source(message, list(descriptors), loader)
    options = {key.lower(): str(text) for key, text in message["options"].items()}
    if "threads" in options:
        cores = len(os.sched_getaffinity(0))
        with contextlib.suppress(ValueError):  # The router says what is wrong with it.
            options["threads"] = str(min(int(options["threads"]), cores))
    asked = Request(message["backend"], message["device"], options, source)
    request = replace(asked, options={k: v for k, v in options.items() if _harmless(k, loader)})
    # One that the INI locks, or already gives, changes nothing.
    if request != asked and _settings(loader, request) != _settings(loader, asked):
        keys = listing(f"`{spelled(key)}`" for key in options if key not in request.options)
        raise ConfigError(
            f"An app cannot set {keys} for the service, which takes libraries, interpreters and a "
            "worker's limits from its own INI alone.",
            advice=f"Leave it out of the call, and set it in {loader.config.title}.",
        )
    return request


def read_layout(message: channel.Message, room: int) -> Layout:
    """Where a call's inputs lie, checked before anything is mapped."""
    if len(message["layout"]) > _MOST_TENSORS:
        raise ValueError("there are too many tensors")
    layout = [(dtype, checked_shape(shape, room)) for dtype, shape in message["layout"]]
    if (nbytes := sum(math.prod(shape) * _DTYPES[dtype] for dtype, shape in layout)) > room:
        raise channel.too_large(InputError, "inputs", nbytes, room)
    for _, shape in message["strings"]:
        checked_shape(shape, room)
    positions = [position for position, _ in message["strings"]]
    if len(set(positions) & set(range(len(layout)))) != len(positions):
        raise ValueError("its strings are not among its tensors")
    return layout


def checked_shape(shape: Any, room: float = math.inf) -> tuple[int, ...]:
    """An axis of 0 does not excuse the others, since a runtime may allocate by them."""
    if not (
        isinstance(shape, list)
        and len(shape) <= MOST_AXES
        and all(type(size) is int and 0 <= size < 1 << 63 for size in shape)
    ):
        raise InputError(
            f"A shape is a list of up to {MOST_AXES} whole numbers from 0, not {shape!r:.80}."
        )
    if (count := math.prod(size or 1 for size in shape)) > room:
        raise channel.too_large(InputError, "inputs", count, room)
    return tuple(shape)


def _harmless(key: str, loader: Loader) -> bool:
    registry = loader.registry
    options = [CORE[key]] if key in CORE else registry.options_named(key, *registry.names)
    return bool(options) and all(map(_client_may_set, options))


def _client_may_set(option: Option) -> bool:
    if option.client_may_set is not None:
        return option.client_may_set
    return not option.path and (bool(option.choices) or option.type in (bool, int, float))


def _settings(loader: Loader, request: Request) -> list[object]:
    outcomes = (candidate.outcome for candidate in loader.candidates(request))
    return [outcome.options for outcome in outcomes if isinstance(outcome, Route)]


def _source(message: channel.Message, descriptors: list[int], loader: Loader) -> Source:
    name = _name(message["name"])
    size = sum(os.fstat(descriptor).st_size for descriptor in descriptors)
    if size > (most := service_settings(loader.config).max_model_size or math.inf):
        raise ModelError(
            f"{name} has {size:,} bytes, and the service takes {most:,} from an app.",
            advice="Raise [service] max model size.",
        )
    if not 0 < sum(len(form["models"]) for form in message["forms"]) <= _MOST_MODELS:
        raise ModelError(
            f"The service takes a package or descriptor of 1 to {_MOST_MODELS} models."
        )
    forms: list[Model | Package] = []
    for form in message["forms"]:
        models = []
        for fields in form["models"]:
            own, descriptors = (
                descriptors[: fields["descriptors"]],
                descriptors[fields["descriptors"] :],
            )
            models.append(_model(fields, own, name, loader))
        if all(models):  # A descriptor may offer a model in another form too.
            whole = tuple(filter(None, models))
            forms.append(_package(form["package"], whole) if form["package"] else whole[0])
    if not forms:
        raise ModelError(
            f"{name} comes with native code, which the service does not take from an app.",
            advice="Put it in the folder of [service] models and call it over HTTP, or use the "
            "model that it was compiled from.",
        )
    return Source(name, tuple(forms), files=tuple(forms))


def _model(
    fields: channel.Message, descriptors: list[int], name: str, loader: Loader
) -> Model | None:
    """None for one with native code. Its format, tensors and digest are worked out anew."""
    hold = functools.partial(hold_descriptor, name=name)
    sent = Model.from_shared({**fields, "origins": ()}, descriptors, hold)
    paths = list(map(_name, sent.paths))
    if any(each[:4] == b"\x7fELF" for each in (*sent.contents, *sent.external.values())) or any(
        path.lower().endswith(".so") for path in paths[1:]
    ):
        return None
    model = make_model(paths, sent.contents, loader.registry.formats, external=sent.external)
    # A descriptor gives the tensors of a format whose files do not.
    return model if model.signature else replace(model, signature=sent.signature)


def _package(wiring: channel.Message, models: tuple[Model, ...]) -> Package:
    def ports(pairs: Any) -> tuple[Port, ...]:
        return tuple(Port(range(len(models)).index(model), int(index)) for model, index in pairs)

    edges = tuple((source, target) for source, target in map(ports, wiring["edges"]))
    inputs, outputs = ports(wiring["inputs"]), ports(wiring["outputs"])
    return Package(_name(wiring["name"]), models, inputs, outputs, edges)


def _name(text: str) -> str:
    return printable(os.path.basename(text.rstrip("/"))[-255:])
