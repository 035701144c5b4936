"""A picture in, a result out, on a session or a pool."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from inference_engine._util.log import warn
from inference_engine._util.text import did_you_mean, listing
from inference_engine.errors import InferenceEngineError, InputError, ModelError
from inference_engine.models.labels import Labels, count_mismatch, parse_labels, read_labels
from inference_engine.runner import Model
from inference_engine.session.session import Session
from inference_engine.tensors import Array, TensorSpec
from inference_engine.vision.decode import KINDS, TASKS, Decode, task_name
from inference_engine.vision.decoders import choose
from inference_engine.vision.fitting import opencv, out_of_room
from inference_engine.vision.frames import Fitter, Origin, frame_color
from inference_engine.vision.outputs import Facts, Output
from inference_engine.vision.preprocess import Geometry, Preprocess
from inference_engine.vision.yolo import as_trained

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
        steps = _section(
            descriptor.preprocess if descriptor else Preprocess(), preprocess, settings
        )
        decode = _section(descriptor.decode if descriptor else Decode(), decode, settings)
        if unknown := next(iter(settings), None):
            known = ["task", "labels", *vars(steps), *vars(decode)]
            raise InputError(
                f"{unknown} is not a setting.{did_you_mean(unknown, known)} "
                f"They are {listing(known)}."
            )
        spec = _picture_input(session.stored_inputs)
        completed = _completed(steps, spec, metadata)
        self._fitter = Fitter(completed, spec, real=session.inputs[0].dtype != spec.dtype)
        names = session.labels if labels is None else _names(labels)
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
            model=next((form for form in session._source.forms if isinstance(form, Model)), None),
            task=_task(task or (descriptor and descriptor.task) or None, decode, metadata),
            decode=decode,
            trial=trial,
        )
        self.task, self._decoder = choose(facts)
        self._decoder.name_classes(names)
        self.labels = tuple(self._decoder.names)
        # The session has warned of its own labels for a row of scores.
        unwarned = self._decoder.classes if labels is not None or self.task != "classify" else None
        if unwarned and (mismatch := count_mismatch(len(self.labels), unwarned)):
            warn(mismatch)
        source = "" if completed == steps else " (from the model's metadata)"
        self.description = (
            f"{self.task}: {', '.join(self._fitter.steps)}{source}; {self._decoder.steps}"
        )
        if isinstance(session, Session) and session.stateful:
            self.description += "; each picture leaves state for the next, until session.reset()"

    def __call__(self, picture: Any, color: str = "rgb") -> Any:
        """The result for a path, encoded bytes, a PIL image, or uint8 pixels in this `color`.

        `color` is rgb, bgr, grey or nv12.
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
        crew = self._session._crew
        crew.check_open()
        return crew.map(self._work, (self._take(p, color) for p in pictures), return_exceptions)

    def prepare(self, picture: Any, color: str = "rgb") -> tuple[list[Array], Origin]:
        """The first half of a call: the model's inputs, and what `finish` needs of the picture."""
        try:
            array, origin = self._fitter(picture, color)
        except (MemoryError, opencv().error) as error:
            raise out_of_room(error) from error
        return [array], origin

    def finish(self, outputs: Sequence[Array], origin: Origin) -> Any:
        """The second half: the result, from what the model gave for the inputs of `prepare`."""
        try:
            return self._decoder(outputs, origin)
        except (MemoryError, opencv().error) as error:
            raise out_of_room(error) from error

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
    return replace(base, **{**(given or {}), **own})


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


def _completed(steps: Preprocess, spec: TensorSpec, metadata: Metadata) -> Preprocess:
    """With what the metadata adds. Only an 8-bit input shows by its type what a pixel becomes."""
    steps = as_trained(metadata.normalizing(steps, 0, spec), spec, metadata.properties)
    if steps.size is None and -1 in Geometry.of(spec)[:2]:
        raise ModelError(
            f'Input "{spec.name}" is {spec}, so its size is open.',
            advice="Add a size to its descriptor, such as `preprocess: {size: 640x480}`.",
        )
    stated = steps.mean or steps.std or (metadata.inputs and metadata.inputs[0].std)
    holds_reals = spec.dtype.kind == "f" or (spec.quantization and spec.dtype.itemsize > 1)
    if holds_reals and not stated:
        raise ModelError(
            f'Input "{spec.name}" is {spec}, and nothing says how its pixels are normalised.',
            advice="Add `preprocess: {mean: M, std: S}` to its descriptor, or pass mean and std: "
            "0 and 255 for values of 0 to 1, 127.5 and 127.5 for -1 to 1, 0 and 1 for raw pixels.",
        )
    return steps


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
