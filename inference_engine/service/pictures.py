"""What /predict does with a picture or a raw frame."""

from __future__ import annotations

import functools
import pickle
import re
import threading
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from inference_engine._util.libraries import needed_for
from inference_engine._util.text import listing
from inference_engine.errors import InferenceTimeoutError, InputError
from inference_engine.isolation.supervisor import Worker
from inference_engine.models.preprocessing import for_kind
from inference_engine.pictures.fitter import Fitter
from inference_engine.pictures.frames import frame_color
from inference_engine.pictures.pixels import opencv
from inference_engine.runner import Runner
from inference_engine.service.scheduler import Scheduler
from inference_engine.tensors import Array

if TYPE_CHECKING:
    from inference_engine.models.descriptor import Descriptor
    from inference_engine.service.calls import Call
    from inference_engine.service.leases import Lease
    from inference_engine.session.session import Session
    from inference_engine.vision import Predictor

_BLANK = np.zeros((1, 1), np.uint8)
_KEYS = ("size", "color", "threshold")
#: For each colour, the rows of its array for each of the picture's, and its channels.
_FRAMES = {
    "rgb": (1, 3), "bgr": (1, 3), "rgba": (1, 4), "bgra": (1, 4), "grey": (1, 1),
    "nv12": (1.5, 1), "nv21": (1.5, 1), "i420": (1.5, 1), "yuyv": (1, 2),
}  # fmt: skip


class Pictures:
    """One copy's. A small file can take minutes to decode, so a worker does that."""

    def __init__(self, session: Session) -> None:
        self.queue = Scheduler()
        self._session, self._worker = session, Worker("pictures")
        self._decoder: Runner | None = None
        self._predictor = functools.lru_cache(8)(self._make_predictor)
        self._finishing = threading.Lock()

    @property
    def worker_pids(self) -> tuple[int, ...]:
        return self._worker.pids

    def predict(self, call: Call, body: bytes, query: Mapping[str, str]) -> dict[str, Any]:
        if unknown := [f"{key:.40}" for key in query if key not in _KEYS]:
            raise InputError(
                f"predict takes {listing(_KEYS)} in its query, and not {listing(unknown[:5])}.",
                advice="Other settings belong in the model's descriptor.",
            )
        predictor = self._predictor(call.lease, _threshold(query.get("threshold")))
        if "size" in query or "color" in query:
            inputs, origin = predictor.prepare(*_frame(body, query))
        else:
            inputs, origin = self._decode(call, body, predictor)
        outputs = call.run(inputs)
        with self._finishing:  # A mask is as large as the picture.
            return dict(predictor.finish(outputs, origin).to_dict())

    def close(self) -> None:
        self._worker.interrupt()
        self._worker.close()

    def _make_predictor(self, lease: Lease, threshold: float | None) -> Predictor:
        return make_predictor(self._session, lease.descriptor, threshold)

    def _decode(self, call: Call, body: bytes, predictor: Predictor) -> tuple[list[Array], Any]:
        """`predictor.prepare(body)`, with the picture's own input made in the worker."""
        from inference_engine.vision.inputs import picture_input

        session, descriptor, timeout = self._session, call.lease.descriptor, call.lease.timeout
        position = picture_input(session.stored_inputs, {})
        steps = descriptor and for_kind(descriptor.preprocess, descriptor.decode.kind)
        fitter = session.fitter(position, steps or None)
        fitting = pickle.dumps((fitter.steps, session.stored_inputs[position]))
        given = [np.frombuffer(each, np.uint8) for each in (body, fitting)]
        call.wait(self.queue)
        try:
            with self.queue.paused():
                decoder = self._decoder = self._decoder or self._start(call.lease.name)
                decoder.ready()
            # It gets the whole timeout, or it could be blamed for the pictures before it.
            array, origin = call.watched(self, decoder.run_until, time.monotonic() + timeout, given)
        except InferenceTimeoutError:
            raise InferenceTimeoutError(
                f"The picture was still being decoded at the timeout of {timeout:g} s.",
                advice="Send a smaller one, or a raw frame.",
                limit="timeout",
            ) from None
        finally:
            self.queue.leave()
        inputs = predictor.prepare(_BLANK)[0] if len(session.inputs) > 1 else [array]
        inputs[position] = array
        return inputs, pickle.loads(origin.tobytes())

    def _start(self, name: str) -> Runner:
        self._worker = Worker("pictures")  # One whose first load has failed is closed.
        return self._worker.host(name, f"{__name__}:{_Decoder.__name__}", b"")


class _Decoder(Runner):
    """In the worker: a picture and how to fit it go in, and the model's input comes out."""

    def __init__(self, argument: bytes) -> None:
        with needed_for("A picture"):
            from PIL import Image

        Image.preinit()  # Now, or the first picture's timeout would have to cover the imports.
        opencv()
        self._fitter = functools.lru_cache(8)(lambda pickled: Fitter(*pickle.loads(pickled)))

    def run(self, inputs: Sequence[Array], out: Sequence[Array] | None = None) -> list[Array]:
        picture, fitting = (each.tobytes() for each in inputs)
        array, origin = self._fitter(fitting)(picture)
        return [array, np.frombuffer(pickle.dumps(origin), np.uint8)]


def make_predictor(
    session: Session, descriptor: Descriptor | None, threshold: float | None = None
) -> Predictor:
    """Several names may share a session, each with a descriptor of its own."""
    from inference_engine.vision import Predictor

    settings: dict[str, Any] = {} if threshold is None else {"threshold": threshold}
    if descriptor is not None:
        settings |= {"task": descriptor.task, "labels": descriptor.labels or None}
        settings |= {"preprocess": descriptor.preprocess, "decode": descriptor.decode}
    return Predictor(session, **settings)


def _threshold(text: str | None) -> float | None:
    try:
        return None if text is None else float(text)
    except ValueError:
        raise InputError(f'threshold must be a number from 0 to 1, not "{text:.40}".') from None


def _frame(body: bytes, query: Mapping[str, str]) -> tuple[Array, str]:
    size = re.fullmatch("([1-9][0-9]{0,4})[xX]([1-9][0-9]{0,4})", query.get("size", ""))
    if size is None or "color" not in query:
        raise InputError(
            "A raw frame needs its width, height and colour, and an encoded picture takes none.",
            advice="Give them as in ?size=640x480&color=nv12.",
        )
    color, (width, height) = frame_color(query["color"]), map(int, size.groups())
    rows, channels = _FRAMES[color]
    if (rows > 1 and height % 2) or (rows * channels in (1.5, 2) and width % 2):
        raise InputError(f"A frame in {color} cannot be {size[0]}, since its sides must be even.")
    if len(body) != (nbytes := int(height * rows) * width * channels):
        raise InputError(
            f"A {size[0]} frame in {color} has {nbytes:,} bytes, but the body has {len(body):,}.",
            advice="Send its rows with no padding, and check the size and the colour.",
        )
    frame = np.frombuffer(body, np.uint8).reshape(-1, width, channels)
    return frame[..., 0] if channels == 1 else frame, color
