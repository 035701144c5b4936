"""A picture in, a result out, on a session or a pool."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from inference_engine._util.text import did_you_mean, listing
from inference_engine.errors import InferenceEngineError, InputError, ModelError
from inference_engine.models.decode import KINDS, TASKS, Decode, task_name
from inference_engine.models.labels import Labels, parse_labels, read_labels
from inference_engine.pictures.fitter import Fitter, Origin
from inference_engine.pictures.frames import frame_color
from inference_engine.pictures.pixels import raise_if_too_large
from inference_engine.pictures.preprocess import Geometry, Preprocess
from inference_engine.runner import Model
from inference_engine.session.session import Session
from inference_engine.tensors import Array, TensorSpec
from inference_engine.vision.decoders import choose
from inference_engine.vision.outputs import Facts, Output

if TYPE_CHECKING:
    from inference_engine.models.metadata import Metadata
    from inference_engine.session.pool import Pool

_Section = TypeVar("_Section", Preprocess, Decode)


class Predictor:
    """Gives a picture's Classification, Detections, Segmentation or Keypoints.

    Its settings are the keywords, then the model's descriptor, then the model's metadata. The
    keywords are a descriptor's: `task`, `labels` (a list, a dict by id or a file), and the keys of
    `preprocess` and `decode`, each alone or in a dict. Threads may share it. It does not close the
    session.
    """

    #: classify, detect, segment or pose.
    task: str
    #: Every class's name, where they are known.
    labels: tuple[str, ...]
    #: What it does to a picture, and how it reads the outputs.
    description: str

    def __init__(
        self,
        session: Session | Pool,
        *,
        task: str | None = None,
        labels: Sequence[str] | Mapping[int, str] | str | os.PathLike[str] | None = None,
        preprocess: Preprocess | Mapping[str, Any] | None = None,
        decode: Decode | Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        if not hasattr(session, "stored_inputs"):
            raise InputError(
                f"A Predictor needs a Session or a Pool, not {repr(session)[:60]}.",
                advice="Pass it what ie.load returns.",
            )
        self._session, descriptor, metadata = session, session.descriptor, session.metadata
        self._run = session.run if isinstance(session, Session) else self._run_on_pool
        steps = _section(session.source.preprocess, preprocess, settings)
        decode = _section(descriptor.decode if descriptor else Decode(), decode, settings)
        if unknown := next(iter(settings), None):
            known = ["task", "labels", *vars(steps), *vars(decode)]
            raise InputError(
                f"{unknown} is not a setting.{did_you_mean(unknown, known)} "
                f"They are {listing(known)}."
            )
        spec = _picture_input(session.stored_inputs)
        self._fitter = fitter = session.fitter(0, steps)
        if -1 in fitter.canvas:
            raise ModelError(
                f'Input "{spec.name}" is {spec}, so its size is open.',
                advice="Add a size to its descriptor, such as `preprocess: {size: 640x480}`.",
            )
        names = session.given_labels if labels is None else _names(labels)
        trial = functools.cache(self._run_blank)
        shapes = [output.shape for output in session.outputs]
        if any(output.dynamic for output in session.outputs):
            shapes = [array.shape for array in trial()]
        facts = Facts(
            outputs=tuple(map(Output, range(len(shapes)), session.outputs, shapes)),
            canvas=self._fitter.canvas,
            channels_first=Geometry.of(spec).layout.endswith("CHW"),
            labels=names,
            metadata=metadata,
            model=next((form for form in session.source.forms if isinstance(form, Model)), None),
            task=_task(task or (descriptor and descriptor.task) or None, decode, metadata),
            decode=decode,
            trial=trial,
        )
        self.task, self._decoder = choose(facts)
        self._decoder.name_classes(names)
        self.labels = tuple(self._decoder.names)
        self.description = f"{self.task}: {_described(fitter, steps)}; {self._decoder.steps}"
        if isinstance(session, Session) and session.stateful:
            self.description += "; each picture leaves state for the next, until session.reset()"

    def __call__(self, picture: Any, color: str = "rgb") -> Any:
        """The result for a path, encoded bytes, a PIL image, or uint8 pixels in this `color`.

        `color` is rgb, bgr, rgba, bgra, grey or nv12.
        """
        inputs, origin = self.prepare(picture, color)
        return self.finish(self._run(inputs[0]), origin)

    def map(
        self, pictures: Iterable[Any], color: str = "rgb", *, return_exceptions: bool = False
    ) -> Iterator[Any]:
        """The result for each picture in order, several at once on a Pool, as `Pool.map` works.

        A frame is read as it is taken, so a camera may reuse its buffer.
        """
        color = frame_color(color)
        if _is_one_picture(pictures):
            raise InputError("map needs an iterable of pictures, such as a list, and not one.")
        if isinstance(self._session, Session):
            return self._map_in_turn(pictures, color, return_exceptions)
        executor, may_pause = self._session.executor, not isinstance(pictures, list | tuple)
        executor.check_open()
        taken = (self._take(picture, color) for picture in pictures)
        return executor.map(self._work, taken, return_exceptions, may_pause=may_pause)

    def prepare(self, picture: Any, color: str = "rgb") -> tuple[list[Array], Origin]:
        """The first half of a call: the model's inputs, and what `finish` needs of the picture."""
        array, origin = self._fitter(picture, color)
        return [array], origin

    def finish(self, outputs: Sequence[Array], origin: Origin) -> Any:
        """The second half: the result, from what the model gave for the inputs of `prepare`."""
        try:
            result = self._decoder(outputs, origin)
        except Exception as error:
            raise_if_too_large(error)
            raise
        result.bits = self._fitter.steps.bits
        return result

    def __str__(self) -> str:
        return self.description

    def __repr__(self) -> str:
        return f"<Predictor {self.description}>"

    def _run_on_pool(self, array: Array) -> list[Array]:
        assert not isinstance(self._session, Session)
        return self._session.submit(array).result()

    def _run_blank(self) -> list[Array]:
        outputs = self._run(self.prepare(np.full((1, 1), 128, np.uint8))[0][0])
        if isinstance(self._session, Session) and self._session.stateful:
            self._session.reset()
        return outputs

    def _map_in_turn(self, pictures: Iterable[Any], color: str, errors: bool) -> Iterator[Any]:
        for picture in pictures:
            try:
                result = self(picture, color)
            except InferenceEngineError as error:
                if not errors:
                    raise
                result = error
            yield result

    def _take(self, picture: Any, color: str) -> Any:
        """Files are left for the members to decode. Anything else could change while it waits."""
        if isinstance(picture, str | bytes | os.PathLike):
            return picture
        try:
            return self.prepare(picture, color)
        except InputError as error:
            return error

    def _work(self, session: Session, taken: Any) -> Any:
        if isinstance(taken, InputError):
            return taken
        inputs, origin = taken if isinstance(taken, tuple) else self.prepare(taken)
        return self.finish(session.run(*inputs), origin)


def _section(base: _Section, given: object, settings: dict[str, Any]) -> _Section:
    """A descriptor's section with the keywords on top, which it takes out of `settings`."""
    if isinstance(given, type(base)):
        base, given = given, None
    if not isinstance(given, Mapping | None) or not vars(base).keys() >= set(given or ()):
        name = type(base).__name__.lower()
        raise InputError(f"{name} must be a dict of {listing(vars(base), 'or')}, not {given!r}.")
    own = {name: settings.pop(name) for name in vars(base) if name in settings}
    changes = {**(given or {}), **own}
    return base.updated(**changes)


def _described(fitter: Fitter, given: Preprocess) -> str:
    steps = fitter.steps
    fill = f", fill {steps.fill}" if steps.fit == "letterbox" else ""
    fitting = "{} to {}x{} ({}{})".format(steps.fit, *fitter.canvas, steps.resample, fill)
    refitted = steps.fit != (given.fit or "stretch")
    from_metadata = refitted or steps.is_normalizing != given.is_normalizing
    source = " (from the model's metadata)" if from_metadata else ""
    return f"{fitting}, {fitter.description}{source}"


def _is_one_picture(given: object) -> bool:
    if isinstance(given, np.ndarray) and given.dtype == np.uint8:  # Its rows would pass for some.
        return given.ndim < 3 or given.shape[2:] in ((1,), (3,), (4,))
    return isinstance(given, str | bytes) or not isinstance(given, Iterable)


def _names(labels: object) -> tuple[str, ...]:
    if isinstance(labels, str | os.PathLike):
        return read_labels(os.fspath(labels))
    if isinstance(labels, Mapping):
        by_id = json.dumps({str(key): str(value) for key, value in labels.items()})
        return parse_labels(by_id.encode(), "labels")
    if isinstance(labels, Set) or not isinstance(labels, Iterable):
        raise InputError(f"labels must be a list, a dict by id or a file, not {labels!r:.60}.")
    return labels if isinstance(labels, Labels) else tuple(map(str, labels))


def _picture_input(specs: Sequence[TensorSpec]) -> TensorSpec:
    if len(specs) != 1 or not Preprocess().fits(specs[0]):
        inputs = listing(f'"{spec.name}" {spec}' for spec in specs)
        raise ModelError(
            f"A Predictor needs a model whose only input is one picture, but this takes {inputs}.",
            advice="Use session.run.",
        )
    return specs[0]


def _task(given: str | None, decode: Decode, metadata: Metadata) -> str | None:
    if given is not None:
        task = task_name(given)
        if decode.kind and KINDS[decode.kind] != task:
            raise InputError(
                f"The task is {task}, but kind {decode.kind} is for {KINDS[decode.kind]}."
            )
        return task
    if decode.kind:
        return KINDS[decode.kind]
    stated = metadata.properties.get("task")
    if stated == "obb":
        raise ModelError("The model gives rotated boxes, which a Predictor does not decode.")
    return stated if stated in TASKS else None
