"""The models that the daemon holds: which are shared, and when each is replaced or unloaded."""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from collections.abc import Hashable, Sequence
from dataclasses import replace

from inference_engine.config.reader import Config
from inference_engine.config.service import service_settings
from inference_engine.contract import changed_meaning
from inference_engine.errors import (
    BackendCrashError,
    InferenceEngineError,
    InferenceError,
    InferenceTimeoutError,
    ModelError,
)
from inference_engine.inputs.patterns import USUAL_SIZE, seeded_inputs
from inference_engine.isolation.binding import Binding
from inference_engine.isolation.deadline import Deadline
from inference_engine.isolation.sharing import SharedProcess
from inference_engine.models.source import Package, models_of
from inference_engine.routing.request import Request
from inference_engine.routing.route import Route
from inference_engine.routing.router import Candidate
from inference_engine.service.leases import Client, Lease, Loaded
from inference_engine.service.scheduler import Scheduler
from inference_engine.session.loader import Loader
from inference_engine.session.session import Session
from inference_engine.tensors import Array

#: How many models that nobody uses are kept at most, whatever `unload after` says.
MOST_IDLE = 8

_log = logging.getLogger("inference_engine.service")


class _Loader(Loader):
    """Puts every route on the NPU in one process."""

    def __init__(self, config: Config, npu: SharedProcess) -> None:
        super().__init__(config, serving=True)
        self._npu = npu

    def bind(self, wanted: Request | Candidate) -> Binding:
        binding = super().bind(wanted)
        if binding.route.device == "npu":
            binding.shared = self._npu
        return binding


class Store:
    """Any thread may use it. Its lock is never held while a model loads, runs or closes."""

    def __init__(self, config: Config) -> None:
        self.lock = threading.Lock()
        self.models: list[Loaded] = []
        #: The counts of unloaded copies, for as long as another of that name is loaded.
        self.retired: dict[tuple[str, str], list[float]] = {}
        self._shared: dict[Hashable, Loaded] = {}
        self._loading: dict[Hashable, threading.Event] = {}
        self.npu, self._npu_scheduler = SharedProcess(), Scheduler()
        self._closed = False
        #: Whether a copy or a connection has ended since the daemon last collected garbage.
        self.has_garbage = False
        self._generation = 0
        self.configure(config)

    def configure(self, config: Config, *, afresh: bool = False) -> None:
        """Route by this from now on. What is loaded stays until `renew` moves it.

        With `afresh` it moves even where nothing has changed, as for a runtime that was upgraded.
        """
        self._generation += afresh
        self.loader: Loader = _Loader(config, self.npu)
        self.settings = service_settings(config)

    def scheduler_of(self, model: Loaded) -> Scheduler:
        return self._npu_scheduler if model.session.route.device == "npu" else model.scheduler

    def open(self, request: Request, client: Client, limit: float = math.inf) -> Lease:
        lease, loader = Lease(self, request, client, limit), self.loader
        self._move(lease, request, None)
        if loader is not self.loader:  # The INI changed meanwhile, and that reload has missed it.
            with contextlib.suppress(InferenceEngineError):
                self.renew(lease)
        return lease

    def renew(self, lease: Lease, request: Request | None = None) -> bool:
        """Move a lease to this request, or to what the INI now makes of its own. Whether it moved.

        The new copy is loaded and tried beside the old one, which goes on serving if that fails.
        """
        with lease.moving:
            old = lease.model
            # State cannot move, and an app's sequence must not start again under it.
            if lease in old.leases and not (old.session.stateful and lease.client.pid is not None):
                self._move(lease, request or lease.request, old)
        self.sweep()
        return lease.model is not old

    def withdraw(self, model: Loaded, client: Client) -> None:
        """Leave this copy to one client. The others move to a new one at their next call."""
        with self.lock:
            model.left_to = client
            if self._shared.get(model.key) is model:
                del self._shared[model.key]

    def sweep(self, everything_idle: bool = False) -> bool:
        """Unload what nobody uses and is not worth keeping. Whether there was any."""
        oldest = time.monotonic() - (self.settings.unload_after or math.inf)
        with self.lock:
            unused = [model for model in self.models if not (model.leases or model.pins)]
            idle = [m for m in unused if self._shared.get(m.key) is m and m.used_at > oldest]
            kept = [] if everything_idle else sorted(idle, key=lambda m: -m.used_at)[:MOST_IDLE]
            gone = [model for model in unused if model not in kept]
            gone += filter(self._runs_for_nobody, self.models)
            for model in gone:
                self._retire(model)
        for model in gone:
            _close(model)
            self.has_garbage = True
        return bool(gone)

    def close(self) -> None:
        with self.lock:
            self._closed = True
            models, self.models = self.models, []
        for model in models:
            _close(model)

    def _runs_for_nobody(self, model: Loaded) -> bool:
        """Such a run may have no timeout. On the NPU, ending it would harm the others."""
        return (
            bool(model.pins)
            and all(lease.abandoned for lease in (*model.pins, *model.leases))
            and not _may_use_npu(self.loader, model.session.route)
        )

    def _move(self, lease: Lease, request: Request, old: Loaded | None) -> None:
        loader = self.loader
        routes = _routes(loader, request)
        assert request.source is not None
        name, descriptor = request.source.name, request.source.descriptor
        # A descriptor says how pictures go in and answers come out, which is each user's affair.
        shared = _without(request, "service_priority").on(request.source._replace(descriptor=None))
        limit = lease.limit
        if any(_may_use_npu(loader, route) for route in routes):
            # A run that is ended costs every other app the NPU's worker, so only the INI may.
            shared = _without(shared, "timeout", "load_timeout")
            if "timeout" in request.options:
                limit = min(limit, routes[0].options["timeout"] or math.inf)
        key = self._generation, _key(shared, _routes(loader, shared))
        if old is not None and old.key == key and not lease.displaced:
            with self.lock:
                model = old
                model.pins.append(lease)
        else:
            model = self._acquire(loader, shared, key, lease, old)
        try:
            apps = old is not None and lease.client.pid is not None
            if old and apps and (change := changed_meaning(old.tensors, model.tensors)):
                raise ModelError(f"It cannot take over a running session, because {change}.")
            with self.lock:
                if old is not None and old is not model:
                    old.leases.discard(lease)
                    old.used_at = -math.inf
                model.leases.add(lease)
                model.descriptors[lease] = descriptor
                # The copy's own source, so that the files are held once.
                source = model.source._replace(name=name, descriptor=descriptor)
                lease.request, lease.model = replace(request, source=source), model
                lease.priority, lease.limit = routes[0].options["service_priority"], limit
        finally:
            lease.unpin(model)

    def _acquire(
        self, loader: Loader, request: Request, key: Hashable, lease: Lease, old: Loaded | None
    ) -> Loaded:
        """A pinned copy. Of several clients that come at once, one loads it for all."""
        while True:
            with self.lock:
                if model := self._shared.get(key):
                    model.pins.append(lease)
                    return model
                if (loading := self._loading.get(key)) is None:
                    loading = self._loading[key] = threading.Event()
                    break
            loading.wait()
        try:
            assert request.source is not None
            model = Loaded(self._load(loader, request), request.source, key, loader.config.title)
            try:
                if old is not None:
                    _try_out(model.session, lease, old, self.settings.max_request_size)
                with self.lock:
                    if self._closed:
                        raise InferenceError("The service is stopping.", transient=True)
                    model.pins.append(lease)
                    self.models.append(model)
                    if not model.session.stateful:
                        self._shared[key] = model
            except BaseException:
                model.session.close()
                raise
        finally:
            with self.lock:
                del self._loading[key]
            loading.set()
        _log.info("Loaded %s: %s", model.source.name, model.session.route)
        return model

    def _load(self, loader: Loader, request: Request) -> Session:
        try:
            return loader.load(request)
        except InferenceEngineError as error:
            # Models that nobody uses may hold the memory, or the NPU's, that this one needs.
            short = error.transient or (self.npu.workers and isinstance(error, ModelError))
            if not (short and self.sweep(everything_idle=True)):
                raise
        return loader.load(request)

    def _retire(self, model: Loaded) -> None:
        self.models.remove(model)
        if self._shared.get(model.key) is model:
            del self._shared[model.key]
        model.add_counts(self.retired)
        names = {each.name for each in self.models}
        self.retired = {label: c for label, c in self.retired.items() if label[0] in names}


def _close(model: Loaded) -> None:
    with contextlib.suppress(InferenceEngineError):
        model.session.close()
    _log.info("Unloaded %s from %s.", model.source.name, model.session.route.label)


def _try_out(session: Session, lease: Lease, old: Loaded, room: int) -> None:
    """Made-up inputs may be invalid, so a mere error counts only where the old copy has none."""
    pairs = zip(session.inputs, USUAL_SIZE.shapes(session.inputs), strict=True)
    if sum(math.prod(shape) * spec.dtype.itemsize for spec, shape in pairs) > room:
        return
    try:
        error = session.try_out()
    except InferenceEngineError as failure:
        error = failure
    if error is None:
        return
    comparable = session.inputs == old.session.inputs
    if isinstance(error, BackendCrashError | InferenceTimeoutError) or (
        comparable and _runs(lease, old, seeded_inputs(session.inputs))
    ):
        raise error.reworded(f"Its trial run failed. {error.reason}") from None


def _runs(lease: Lease, model: Loaded, inputs: Sequence[Array]) -> bool:
    try:
        lease.run(model, inputs, lease.client, Deadline(), afresh=True)
    except InferenceEngineError:
        return False
    return True


def _routes(loader: Loader, request: Request) -> list[Route]:
    outcomes = [candidate.outcome for candidate in loader.candidates(request)]
    return [each for each in outcomes if isinstance(each, Route)] or [loader.route(request)]


def _without(request: Request, *keys: str) -> Request:
    return replace(request, options={k: v for k, v in request.options.items() if k not in keys})


def _may_use_npu(loader: Loader, route: Route) -> bool:
    entries = [*route.options["op_fallback"], *(entry for _, entry in route.options["op_backends"])]
    parts = map(Request.parse, entries)
    return route.device == "npu" or any(
        part.device == "npu" or loader.registry.is_npu(part.backend) for part in parts
    )


def _key(request: Request, routes: Sequence[Route]) -> Hashable:
    """What two requests must have in common to share a copy."""
    assert request.source is not None
    forms = [
        (
            [(model.digest, model.format, model.signature) for model in models_of(form)],
            form[2:] if isinstance(form, Package) else None,
        )
        for form in request.source.forms
    ]
    ignored = {"service_priority": None, "isolation": None}
    ways = [
        (route.plugin, route.label, sorted({**route.options, **ignored}.items()))
        for route in routes
    ]
    return repr((forms, ways))
