"""The models that the daemon holds: who uses each, how it is replaced, and when it is unloaded."""

from __future__ import annotations

import bisect
import contextlib
import logging
import math
import os
import threading
import time
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from inference_engine.config.reader import Config
from inference_engine.config.service import service_settings
from inference_engine.dispatch.binding import Binding
from inference_engine.dispatch.loader import Loader
from inference_engine.dispatch.request import Request
from inference_engine.dispatch.route import Route
from inference_engine.dispatch.routing import Candidate
from inference_engine.errors import (
    BackendCrashError,
    InferenceEngineError,
    InferenceError,
    InferenceTimeoutError,
    ModelError,
)
from inference_engine.models.signatures import find_entry
from inference_engine.models.source import Package, Source, models_of
from inference_engine.service.scheduler import Scheduler
from inference_engine.session.checks import changed_meaning
from inference_engine.session.session import Session
from inference_engine.tensors import Array, Signature
from inference_engine.worker.sharing import SharedProcess

#: The upper edges of the latency histogram's buckets, in seconds.
BUCKETS = (
    0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0,
    math.inf,
)  # fmt: skip
#: How many models that nobody uses are kept at most, whatever `unload after` says.
MOST_IDLE = 8
#: After this many crashes or timeouts in a row, a copy is left to the client that had the last.
_STRIKES = 2

_log = logging.getLogger("inference_engine.service")


class Client(NamedTuple):
    """Who calls: a process on the socket, or the models folder, which HTTP serves."""

    name: str
    pid: int | None = None
    uid: int | None = None


class Loaded:
    """One loaded copy of a model."""

    def __init__(self, session: Session, source: Source, key: Hashable, config: str) -> None:
        self.session, self.source, self.key, self.config = session, source, key, config
        self.name, self.digest = os.path.splitext(source.name)[0], session.digest
        self.scheduler = Scheduler()
        self.leases: set[Lease] = set()
        #: How many calls, or leases on their way in, keep it from being unloaded.
        self.pins = 0
        self.used_at = time.monotonic()
        #: The calls in each of BUCKETS, and the time of all of them. Both include waiting.
        self.latencies, self.seconds = [0] * len(BUCKETS), 0.0
        self.strikes = 0
        self.left_to: Client | None = None
        #: What a front end has worked out about it.
        self.derived: dict[str, Any] = {}

    @property
    def tensors(self) -> Signature:
        session = self.session
        return Signature(inputs=session.inputs, outputs=session.outputs, stateful=session.stateful)


class Lease:
    """A client's use of a model. An update moves it to another copy between two calls."""

    model: Loaded
    priority: str

    def __init__(self, store: Store, request: Request, client: Client, limit: float) -> None:
        self.request, self.client = request, client
        #: The timeout that the client itself asks for, which can only shorten the route's.
        self.limit = limit
        self.moving = threading.Lock()
        self._store = store

    @property
    def timeout(self) -> float:
        return min(self.limit, self.model.session.route.options["timeout"] or math.inf)

    def pin(self, extension: Any = None) -> Loaded:
        """The copy that serves now, which stays loaded until `unpin`. See `run` for `extension`."""
        if self.displaced:
            extension, start = [0.0] if extension is None else extension, time.monotonic()
            extension[0] = math.inf
            self._store.renew(self)
            extension[0] = time.monotonic() - start
        with self._store.lock:
            model = self.model
            model.pins += 1
        return model

    def unpin(self, model: Loaded) -> None:
        with self._store.lock:
            model.pins -= 1

    def run(
        self,
        model: Loaded,
        inputs: Sequence[Array],
        caller: Hashable,
        *,
        entry: str | None = None,
        afresh: bool = False,
        extension: Any = None,
    ) -> list[Array]:
        """Wait for the turn, and run a pinned copy. `afresh` resets a stateful one first.

        `extension[0]` is infinite while it loads again, and then has the time that this took.
        """
        session, start = model.session, time.monotonic()
        scheduler = self._store.scheduler_of(model)
        scheduler.enter(
            model, caller, self.priority, self.timeout, self._store.settings.max_waiting
        )
        try:
            if afresh and session.stateful:
                session.reset()
            if extension is not None:
                spent, before = extension[0], time.monotonic()
                extension[0] = math.inf
                session._ready()
                extension[0] = spent + time.monotonic() - before
            results = session.run(*inputs) if entry is None else _run_entry(model, entry, inputs)
            model.strikes = 0
            return results
        except (BackendCrashError, InferenceTimeoutError) as error:
            model.strikes += 1
            if model.strikes == _STRIKES and model.left_to is None:
                self._store.withdraw(model, self.client)
            if isinstance(error, BackendCrashError) and error.printed:
                # It goes back to before this call, so it may tell of other clients' tensors.
                _log.warning("%s: %s", model.source.name, error.printed.strip())
                printed = "\nThe service's log has what the runtime printed."
                raise error.reworded(error.reason, printed=printed) from None
            raise
        finally:
            seconds = time.monotonic() - start
            model.latencies[bisect.bisect_left(BUCKETS, seconds)] += 1
            model.seconds += seconds
            scheduler.leave()

    @property
    def displaced(self) -> bool:
        """Whether its copy has been left to a client whose calls keep crashing it."""
        return self.model.left_to is not None and self.model.left_to != self.client

    def close(self) -> None:
        with self.moving, self._store.lock:
            self.model.leases.discard(self)
            self.model.used_at = time.monotonic()
        self._store.sweep()


def _run_entry(model: Loaded, name: str, inputs: Sequence[Array]) -> list[Array]:
    entry = find_entry(model.session.signatures, name, model.source.name)
    given = dict(zip(entry.inputs, inputs, strict=True))
    return list(model.session.infer(given, signature=name).values())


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
        self._npu, self._npu_scheduler = SharedProcess(), Scheduler()
        self._closed = False
        #: Whether a copy or a connection has ended since the daemon last collected garbage.
        self.littered = False
        self._generation = 0
        self.configure(config)

    def configure(self, config: Config, *, afresh: bool = False) -> None:
        """Route by this from now on. What is loaded stays until `renew` moves it.

        With `afresh` it moves even where nothing has changed, as for a runtime that was upgraded.
        """
        self._generation += afresh
        self.loader: Loader = _Loader(config, self._npu)
        self.settings = service_settings(config)

    def scheduler_of(self, model: Loaded) -> Scheduler:
        return self._npu_scheduler if model.session.route.device == "npu" else model.scheduler

    def open(self, request: Request, client: Client, limit: float = math.inf) -> Lease:
        lease = Lease(self, request, client, limit)
        self._move(lease, request, None)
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
            for model in gone:
                self._retire(model)
        for model in gone:
            _close(model)
            self.littered = True
        return bool(gone)

    def close(self) -> None:
        with self.lock:
            self._closed = True
            models, self.models = self.models, []
        for model in models:
            _close(model)

    def _move(self, lease: Lease, request: Request, old: Loaded | None) -> None:
        loader = self.loader
        routes = _routes(loader, request)
        shared = _without(request, "service_priority")
        limit = lease.limit
        if any(_may_use_npu(loader, route) for route in routes):
            # A run that is ended costs every other app the NPU's worker, so only the INI may.
            shared = _without(shared, "timeout", "load_timeout")
            if "timeout" in request.options:
                limit = min(limit, routes[0].options["timeout"] or math.inf)
        key = self._generation, _key(shared, _routes(loader, shared))
        keeps = old is not None and old.key == key and not lease.displaced
        model = lease.pin() if keeps else self._acquire(loader, shared, key, old is not None)
        try:
            apps = old is not None and lease.client.pid is not None
            if old and apps and (change := changed_meaning(old.tensors, model.tensors)):
                raise ModelError(f"It cannot take over a running session, because {change}.")
            with self.lock:
                if old is not None and old is not model:
                    old.leases.discard(lease)
                    old.used_at = -math.inf
                model.leases.add(lease)
                assert request.source is not None
                # The copy's own source, so that the files are held once.
                source = model.source._replace(name=request.source.name)
                lease.request, lease.model = replace(request, source=source), model
                lease.priority, lease.limit = routes[0].options["service_priority"], limit
        finally:
            lease.unpin(model)

    def _acquire(self, loader: Loader, request: Request, key: Hashable, trial: bool) -> Loaded:
        """A pinned copy. Of several clients that come at once, one loads it for all."""
        while True:
            with self.lock:
                if model := self._shared.get(key):
                    model.pins += 1
                    return model
                if (loading := self._loading.get(key)) is None:
                    loading = self._loading[key] = threading.Event()
                    break
            loading.wait()
        try:
            assert request.source is not None
            model = Loaded(self._load(loader, request), request.source, key, loader.config.title)
            try:
                if trial:
                    _try_out(model.session)
                with self.lock:
                    if self._closed:
                        raise InferenceError("The service is stopping.", transient=True)
                    model.pins = 1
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
            short = error.transient or (self._npu.workers and isinstance(error, ModelError))
            if not (short and self.sweep(everything_idle=True)):
                raise
        return loader.load(request)

    def _retire(self, model: Loaded) -> None:
        self.models.remove(model)
        if self._shared.get(model.key) is model:
            del self._shared[model.key]
        label, counts = counts_of(model)
        earlier = self.retired.get(label, [0] * len(counts))
        self.retired[label] = [a + b for a, b in zip(earlier, counts, strict=True)]
        names = {each.name for each in self.models}
        self.retired = {label: c for label, c in self.retired.items() if label[0] in names}


def counts_of(model: Loaded) -> tuple[tuple[str, str], list[float]]:
    """Its name and route, and its `seconds`, `latencies` and stats as one list."""
    counts = [model.seconds, *model.latencies, *model.session.stats]
    return (model.name, model.session.route.label), counts


def _close(model: Loaded) -> None:
    with contextlib.suppress(InferenceEngineError):
        model.session.close()
    _log.info("Unloaded %s from %s.", model.source.name, model.session.route.label)


def _try_out(session: Session) -> None:
    """Made-up inputs may be invalid, so only a crash or a hang counts against a model."""
    from inference_engine.verification.trials import seeded_inputs

    try:
        session.run(*seeded_inputs(session.inputs))
    except (BackendCrashError, InferenceTimeoutError) as error:
        raise error.reworded(f"Its trial run failed. {error.reason}") from None
    except InferenceEngineError:
        pass
    session.reset()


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
    return repr((forms, ways, request.source.descriptor))
