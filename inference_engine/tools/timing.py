"""One route in a worker, where it cannot harm the tool, timed as an app would see it."""

from __future__ import annotations

import math
import pickle
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from inference_engine._util.frozen import FrozenDict
from inference_engine.models.source import models_of
from inference_engine.routing.request import Request
from inference_engine.routing.route import Route
from inference_engine.runner import Runner, deliver
from inference_engine.session.loader import Loader
from inference_engine.session.session import Session
from inference_engine.tensors import Array
from inference_engine.tools.routes import unlocked
from inference_engine.verification.tolerance import tolerance_for
from inference_engine.verification.trials import shapes_of

#: No other backend takes even one operator from the route under test.
UNAIDED: Mapping[str, Any] = FrozenDict({"op_fallback": (), "op_backends": ()})
#: The tools judge outputs themselves: verification would turn "wrong" into "cannot load".
_BARE = {"fallback": (), "verify": "no", "spot_check": "no", "float_io": False}
BATCH_SECONDS = 0.03


class TimedRoute(Runner):
    """A model loaded on one route, with no fallback behind it. All times are in seconds.

    The INI's `locked` holds against the request's options, and not against the tool's `own`.
    """

    route: Route
    load_seconds: float

    def __init__(
        self, loader: Loader, request: Request, timeout: float, load_timeout: float, **own: Any
    ) -> None:
        source = request.source
        assert source is not None
        candidate = next(loader.candidates(request))
        #: The options that an app would have, before the tool's own.
        self.configured = getattr(candidate.outcome, "options", {})
        options = {**own, **candidate.request.options, **_BARE}
        if getattr(candidate.outcome, "isolation", None) == "service":
            options["isolation"] = "process"
        request, loader = replace(request, options=options), unlocked(loader)
        limits = {"timeout": timeout, "load_timeout": load_timeout}
        binding = loader.bind(request)
        self._held: Session | Runner
        if binding.route.isolation == "process":
            start = time.perf_counter()
            self._held = loader.load(request.on(source, **limits))
            self.route, self.load_seconds = self._held.route, time.perf_counter() - start
        else:
            argument = pickle.dumps((loader.config, request))
            self._held = binding.worker(**limits).host(source.name, f"{__name__}:_App", argument)
            loaded, self.load_seconds = self._held.info["route"], self._held.info["load_seconds"]
            self.route = replace(Route(**loaded), options=binding.route.options)
        models = (model for form in source.forms for model in models_of(form))
        self.tolerance = tolerance_for(models, self.route)
        self.inputs, self.outputs = self._held.inputs, self._held.outputs
        self.stateful = self._held.stateful
        #: The inputs to time it on: those of its first run, unless they are set before.
        self.usual: Sequence[Array] | None = None
        #: How many runs it has made, their time together, and the fastest of the usual size.
        self.runs, self.spent, self.fastest = 0, 0.0, math.inf

    def run(self, inputs: Sequence[Array], out: Sequence[Array] | None = None) -> list[Array]:
        outputs, seconds = self.timed(inputs, 1)
        self.usual = inputs if self.usual is None else self.usual
        self.runs, self.spent = self.runs + 1, self.spent + seconds
        if shapes_of(inputs) == shapes_of(self.usual):
            self.fastest = min(self.fastest, seconds)
        return deliver(outputs, out)

    def time_for(self, seconds: float = BATCH_SECONDS) -> float:
        """The time of one run, over as many of them, back to back, as fill these seconds."""
        count = max(1, int(seconds / max(self.fastest, 1e-7)))
        each = self.timed(self.usual or (), count)[1]
        self.fastest = min(self.fastest, each)
        return each

    def timed(self, inputs: Sequence[Array], count: int) -> tuple[list[Array], float]:
        if isinstance(self._held, Session):
            return _timed_runs(self._held, inputs, count)
        *outputs, seconds = self._held.run([*inputs, np.array(count)])
        return outputs, float(seconds)

    def reset(self) -> None:
        self._held.reset()

    def close(self) -> None:
        self._held.close()


def _timed_runs(session: Session, inputs: Sequence[Array], count: int) -> tuple[list[Array], float]:
    """The outputs of the last of `count` runs, and the seconds that one took on average."""
    start = time.perf_counter()
    for _ in range(count):
        outputs = session.run(*inputs)
    return outputs, (time.perf_counter() - start) / count


class _App(Runner):
    """In the worker: a session that an app would hold in its own process, with no round trip.

    A run takes a count after the inputs, and gives seconds after the outputs.
    """

    def __init__(self, pickled: bytes) -> None:
        config, request = pickle.loads(pickled)
        loader = Loader(config)
        start = time.perf_counter()
        self._session = session = loader.load(request)
        self.info = {"load_seconds": time.perf_counter() - start, "route": session.route.to_dict()}
        self.inputs, self.outputs, self.stateful = session.inputs, session.outputs, session.stateful

    def run(self, inputs: Sequence[Array], out: Sequence[Array] | None = None) -> list[Array]:
        outputs, seconds = _timed_runs(self._session, inputs[:-1], int(inputs[-1]))
        return [*outputs, np.array(seconds)]

    def reset(self) -> None:
        self._session.reset()

    def close(self) -> None:
        self._session.close()
