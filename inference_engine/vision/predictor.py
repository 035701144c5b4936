"""A picture in, a result out, on a session or a pool."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import numpy as np

from inference_engine._util.text import did_you_mean, listing
from inference_engine.errors import InferenceEngineError, InferenceError, InputError, ModelError
from inference_engine.models.decode import Decode, task_name
from inference_engine.models.labels import given_labels
from inference_engine.models.preprocessing import for_kind
from inference_engine.pictures.fitter import Fitter, Origin
from inference_engine.pictures.frames import frame_color
from inference_engine.pictures.pixels import raise_if_too_large
from inference_engine.pictures.preprocess import Geometry, Preprocess
from inference_engine.runner import Model
from inference_engine.session.session import Session
from inference_engine.tensors import Array
from inference_engine.vision.decoder import choose
from inference_engine.vision.inputs import blank_inputs, picture_input
from inference_engine.vision.outputs import Facts, Output
from inference_engine.vision.results import Scored
from inference_engine.vision.stream import Stream
from inference_engine.vision.video import TIMEOUT, open_video

if TYPE_CHECKING:
    from inference_engine.session.pool import Pool

_Section = TypeVar("_Section", Preprocess, Decode)


class Predictor:
    """Gives a picture's Classification, Detections, Segmentation or Keypoints.

    Its settings are the keywords, then the model's descriptor, then the model's metadata. The
    keywords are a descriptor's: `task`, `labels` (a list, a dict by id or a file), and the keys of
    `preprocess` and `decode`, each alone or in a dict. `inputs` gives by name the value of any
    input besides the picture. Threads may share it. It does not close the session.
    """

    #: classify, detect, segment or pose, or a plugin's own.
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
        inputs: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        if not hasattr(session, "stored_inputs"):
            raise InputError(
                f"A Predictor needs a Session or a Pool, not {repr(session)[:60]}.",
                advice="Pass it what ie.load returns.",
            )
        self._session, descriptor = session, session.descriptor
        self._run = session.run if isinstance(session, Session) else self._run_on_pool
        steps = _section(session.source.preprocess, preprocess, settings)
        decode = _section(descriptor.decode if descriptor else Decode(), decode, settings)
        if unknown := next(iter(settings), None):
            known = ["task", "labels", *vars(steps), *vars(decode)]
            raise InputError(
                f"{unknown} is not a setting.{did_you_mean(unknown, known)} "
                f"They are {listing(known)}."
            )
        task = task or (descriptor and descriptor.task) or None
        steps = for_kind(steps, decode.kind)
        self._position = position = picture_input(session.stored_inputs, inputs or {})
        spec = session.stored_inputs[position]
        canvas = session.completed(position, steps).canvas(spec, (-1, -1))
        if -1 in canvas:
            raise ModelError(
                f'Input "{spec.name}" is {spec}, so its size is open.',
                advice="Add a size to its descriptor, such as `preprocess: {size: 640x480}`.",
            )
        self._inputs = blank_inputs(session.inputs, position, canvas, inputs or {})
        trial = functools.cache(self._run_blank)
        shapes = [output.shape for output in session.outputs]
        if any(output.dynamic for output in session.outputs):
            shapes = [array.shape for array in trial()]
        facts = Facts(
            inputs=session.stored_inputs,
            outputs=tuple(map(Output, range(len(shapes)), session.outputs, shapes)),
            canvas=canvas,
            channels_first=Geometry.of(spec).layout.endswith("CHW"),
            labels=session.given_labels if labels is None else given_labels(labels),
            metadata=session.metadata,
            model=next((form for form in session.source.forms if isinstance(form, Model)), None),
            task=task and task_name(task),
            decode=decode,
            trial=trial,
        )
        # The layout is asked for before the normalisation, since a kind may settle that too.
        try:
            self._decoder = decoder = choose(facts)
        except Exception as error:
            _raise_as_ours(error, ModelError)
        self._fitter = fitter = session.fitter(position, steps)
        self.task, self.labels = decoder.task, tuple(decoder.names)
        reading = decoder.steps or decoder.kind
        self.description = f"{self.task}: {_described(fitter, steps)}; {reading}"
        if isinstance(session, Session) and session.stateful:
            self.description += "; each picture leaves state for the next, until session.reset()"

    def __call__(self, picture: Any, color: str = "rgb", *, region: Any = None) -> Any:
        """The result for a path, encoded bytes, a PIL image, or uint8 pixels in this `color`.

        `color` is rgb, bgr, rgba, bgra, grey, nv12, nv21, i420 or yuyv. With a `region` of
        (x1, y1, x2, y2) the model sees only that, and places still refer to the whole picture.
        """
        inputs, origin = self.prepare(picture, color, region=region)
        return self.finish(self._run(*inputs), origin)

    def stream(
        self, source: Any, color: str = "rgb", *, region: Any = None, timeout: float = TIMEOUT
    ) -> Stream:
        """(frame, result) for a video file, a camera's number or path, a URL, or an iterable.

        A file gives every frame. Of a live source the newest wins, and `dropped` counts the rest.
        A URL is reconnected until it has given no frame for `timeout` seconds. Frames come in
        `color`, which is rgb or bgr. Those of an iterable may have any.
        """
        color = frame_color(color)
        prepare = functools.partial(self.prepare, color=color, region=region)
        return Stream(open_video(source, color, timeout), self._session, prepare, self._work)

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

    def prepare(
        self, picture: Any, color: str = "rgb", *, region: Any = None
    ) -> tuple[list[Array], Origin]:
        """The first half of a call: the model's inputs, and what `finish` needs of the picture."""
        inputs = self._inputs.copy()
        inputs[self._position], origin = self._fitter(picture, color, region)
        return inputs, origin

    def finish(self, outputs: Sequence[Array], origin: Origin) -> Any:
        """The second half: the result, from what the model gave for the inputs of `prepare`."""
        try:
            result, wanted = self._decoder(outputs, origin), self._decoder.wanted
            result.color, result.bits = origin.color, self._fitter.steps.bits
            if wanted is not None and isinstance(result, Scored):  # A plugin's may not have.
                return result[np.isin(result.class_ids, wanted)]
        except Exception as error:
            raise_if_too_large(error)
            _raise_as_ours(error, InferenceError)
        return result

    def __str__(self) -> str:
        return self.description

    def __repr__(self) -> str:
        return f"<Predictor {self.description}>"

    def _run_on_pool(self, *inputs: Array) -> list[Array]:
        assert not isinstance(self._session, Session)
        return self._session.submit(*inputs).result()

    def _run_blank(self) -> list[Array]:
        outputs = self._run(*self._inputs)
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
    fill += f", {steps.align}" if fill and steps.align else ""
    fitting = "{} to {}x{} ({}{})".format(steps.fit, *fitter.canvas, steps.resample, fill)
    refitted = steps.fit != (given.fit or "stretch")
    recolored = steps.color != given.color
    from_metadata = refitted or recolored or steps.is_normalizing != given.is_normalizing
    source = " (from the model's metadata)" if from_metadata else ""
    return f"{fitting}, {fitter.description}{source}"


def _is_one_picture(given: object) -> bool:
    if isinstance(given, np.ndarray) and given.dtype == np.uint8:  # Its rows would pass for some.
        return given.ndim < 3 or given.shape[2:] in ((1,), (3,), (4,))
    return isinstance(given, str | bytes) or not isinstance(given, Iterable)


def _raise_as_ours(error: Exception, kind: type[InferenceEngineError]) -> NoReturn:
    if isinstance(error, InferenceEngineError):
        raise error
    raise kind(f"The outputs cannot be decoded: {type(error).__name__}: {error}") from error
